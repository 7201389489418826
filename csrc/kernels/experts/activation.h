// What stands between an expert's gate and up projections and its down projection.
#pragma once

#include <al/math.h>

namespace experts {

// SwiGLU, clamped before the SiLU. A limit of infinity clamps nothing, and NaN passes through.
template <class Floats>
AL_DEVICE Floats swiglu(Floats gate, Floats up, float limit) {
  const Floats most = Floats{} + limit;
  return al::silu(al::min(gate, most)) * al::max(al::min(up, most), Floats{} - limit);
}

}  // namespace experts
