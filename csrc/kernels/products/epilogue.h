// From a product's sums to its results.
#pragma once

#include "../experts/activation.h"
#include "product.h"

namespace products {

// Adds the bias, applies the token's gate, and writes the first `count` of the columns from `column` on.
template <class Floats, int N = al::kLength<Floats>>
AL_DEVICE void write_results(const Product& p, i64 slot, int column, int count, Floats values) {
  if (p.bias.data) values += products::read<T, N>(p.bias, slot, column, count);
  if (p.gate.data) values = (p.out.wide ? values : al::round_to<T>(values)) * products::read<T>(p.gate, slot, 0);
  products::write<T>(p.out, slot, column, count, values);
}

}  // namespace products
