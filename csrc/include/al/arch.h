// Selects the target's primitives. Each file under arch/ defines the same names:
//
//   AL_DEVICE, AL_SHARED, AL_UNROLL, AL_NO_UNROLL, AL_KERNEL
//   Vec<T, N>                                   N values with [] and element-wise + - *
//   thread_x, thread_y, block_x, block_y        this lane's place in the launch
//   threads_x, threads_y                        the size of its block
//   barrier, shared_barrier, wave_reduce        see reduce.h
//   rsqrt, exp2, log2, prefetch, wait_for_inputs, settled
//   arch::peak, arch::magnitude, arch::leading_zeros, arch::from_lane, and on a GPU arch::reciprocal, arch::exp2
//   arch::widen, arch::narrow                   between fp32 and the 16-bit types; see convert.h
//   arch::load, arch::store, arch::store_once   one aligned access; see memory.h
#pragma once

// After the parameters of a lambda in a hot loop. g++ otherwise inlines it too late to keep its captures in registers.
#ifdef AL_SIM
#define AL_INLINE
#else
#define AL_INLINE __attribute__((always_inline))
#endif

// A loop that is unrolled, so that its index may name a register.
#define AL_EACH(index, count) \
  AL_UNROLL                   \
  for (int index = 0; index < (count); ++index)

#if defined(AL_GFX)
#include <al/arch/amd.h>
#elif defined(AL_SM)
#include <al/arch/nvidia.h>
#else
#include <al/arch/cpu.h>
#endif
