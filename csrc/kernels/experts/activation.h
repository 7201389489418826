// What stands between an expert's gate and up projections and its down projection.
#pragma once

#ifdef AL_KERNEL_PASS
#include <al/math.h>
#endif

namespace experts {

enum { kClampThenSilu, kSiluThenClamp, kGptOss };  // as AL_ACTIVATION_*

constexpr bool is_activation(int variant) { return variant >= kClampThenSilu && variant <= kGptOss; }

struct Activation {
  int variant;
  float limit;  // infinity clamps nothing
};

#ifdef AL_KERNEL_PASS

// A clamped SwiGLU. NaN passes through.
template <class Floats>
AL_DEVICE Floats swiglu(Floats gate, Floats up, Activation by) {
  constexpr float kNone = __builtin_inff(), kOssSlope = 1.702f;
  const bool oss = by.variant == kGptOss, after = by.variant == kSiluThenClamp;
  gate = al::silu(al::min(gate, Floats{} + (after ? kNone : by.limit)) * (oss ? kOssSlope : 1)) *
         (oss ? 1 / kOssSlope : 1);
  return al::min(gate, Floats{} + by.limit) *
         (al::max(al::min(up, Floats{} + by.limit), Floats{} - by.limit) + float(oss));
}

#endif

}  // namespace experts
