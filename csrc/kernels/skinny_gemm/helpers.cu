// The small kernels that run before and after a product.
#include "../experts/combine_kernel.h"
#include "../experts/route_kernel.h"
#include "../products/prepare_kernel.h"
