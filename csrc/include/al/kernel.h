// The one include of a kernel or a launcher. Each gets its own half of the library.
//
//   AL_DECLARE_KERNEL(scale, ScaleParams, 256);   in a header that both see: name, parameters, most threads a block
//   AL_KERNEL(scale, p) { ... p.x ... }           in a kernel unit
//   al::launch(scale, grid, stream, params);      in a launcher unit
#pragma once

#include <al/target.h>

#ifdef AL_KERNEL_PASS

#include <al/memory.h>
#include <al/reduce.h>

namespace al {

// A kernel's parameters, to be read afresh. AMD's compiler reads each once, and runs out of scalar registers to keep
// many in.
template <class Params>
AL_DEVICE const Params& reread(const Params& p) {
  u32 zero = 0;
#if defined(AL_GFX) && !defined(AL_SIM)
  asm volatile("" : "+s"(zero));
#endif
  return (&p)[zero];
}

}  // namespace al

#define AL_DECLARE_KERNEL(name, Params, threads) \
  using al_params_##name = Params;               \
  inline constexpr int al_threads_##name = threads

#else

#include <al/launch.h>

#endif
