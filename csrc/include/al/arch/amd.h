// AMD GPUs, from compiler builtins alone: no ROCm header or device library, and no inline assembly.
#pragma once

#ifdef AL_SIM
#include <al/arch/amd_sim.h>
#else
#define AL_DEVICE __attribute__((device, always_inline)) inline
#define AL_SHARED __attribute__((shared))
#define AL_UNROLL _Pragma("unroll")
#define AL_NO_UNROLL _Pragma("unroll 1")
#define AL_KERNEL(name, p)                                                                                     \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(1, al_threads_##name))) void al_kernel_##name( \
      const al_params_##name p)
// Marks for the simulator.
#define AL_CALLER
#define AL_ACCESS(address, bytes, store)
#endif

#include <al/arch/gnu_vector.h>

namespace al {

AL_DEVICE int thread_x() { return __builtin_amdgcn_workitem_id_x(); }
AL_DEVICE int thread_y() { return __builtin_amdgcn_workitem_id_y(); }
AL_DEVICE int threads_x() { return __builtin_amdgcn_workgroup_size_x(); }
AL_DEVICE int threads_y() { return __builtin_amdgcn_workgroup_size_y(); }
AL_DEVICE int block_x() { return __builtin_amdgcn_workgroup_id_x(); }
AL_DEVICE int block_y() { return __builtin_amdgcn_workgroup_id_y(); }

AL_DEVICE void barrier(AL_CALLER) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// Orders LDS alone, so loads from device memory stay in flight across it. An older clang cannot say that.
AL_DEVICE void shared_barrier(AL_CALLER) {
#if __clang_major__ >= 19 && !defined(AL_SIM)
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup", "local");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup", "local");
#else
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
#endif
}

AL_DEVICE void wait_for_inputs() {}
AL_DEVICE void prefetch(const void*) {}

AL_DEVICE float rsqrt(float x) {
  const bool tiny = x < 0x1p-126f;  // v_rsq_f32 takes a subnormal for zero
  return __builtin_amdgcn_rsqf(tiny ? x * 0x1p24f : x) * (tiny ? 0x1p12f : 1.0f);
}

AL_DEVICE float exp2(float x) { return __builtin_exp2f(x); }
AL_DEVICE float log2(float x) { return __builtin_log2f(x); }

// A value that all lanes share, in a scalar register.
AL_DEVICE int wave_wide(int value) {
#ifdef AL_SIM
  return value;
#else
  return __builtin_amdgcn_readfirstlane(value);
#endif
}

AL_DEVICE int wave_number() { return wave_wide(thread_x() / kWave); }

namespace arch {

AL_DEVICE float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

// Results below 2^-126 are zero. Keeping them, as al::exp2 does, takes five more instructions.
AL_DEVICE float exp2(float x) {
#if __has_builtin(__builtin_amdgcn_exp2f) || defined(AL_SIM)
  return __builtin_amdgcn_exp2f(x);
#else  // before clang 17 this is the bare instruction
  return __builtin_exp2f(x);
#endif
}

// DPP controls. A row is 16 lanes.
constexpr int kSwapNeighbours = 0xb1;  // quad_perm:[1,0,3,2]
constexpr int kSwapPairs = 0x4e;       // quad_perm:[2,3,0,1]
constexpr int kQuadMirror = 0x1b;      // quad_perm:[3,2,1,0]
constexpr int kRowMirror = 0x140;
constexpr int kRowHalfMirror = 0x141;
constexpr int kRowBroadcast15 = 0x142;  // lane 15 of each row to the next row; before gfx10 only
constexpr int kRowBroadcast31 = 0x143;  // lane 31 to rows 2 and 3; likewise

constexpr int kSwapRows = 0x401f;  // for ds_swizzle: exclusive or with 16

template <int Control>
AL_DEVICE float dpp(float value) {
  return bit_cast<float>(__builtin_amdgcn_update_dpp(0, bit_cast<int>(value), Control, 0xf, 0xf, true));
}

// Lane `Lane` of each aligned run of 2 or 4, as a quad_perm.
template <int N, int Lane>
AL_DEVICE float from_lane(float value) {
  return dpp<Lane * 0x55 + (N == 2 ? 0xa0 : 0)>(value);
}

AL_DEVICE float read_lane(float value, int lane) {
  return bit_cast<float>(__builtin_amdgcn_readlane(bit_cast<int>(value), lane));
}

// Keeps a multiply apart from the convert that follows. LLVM up to 22 joins them as v_fma_mixlo(a, b, +0), which turns
// a product of -0 into +0. A convert of pairs is never joined.
template <int N>
AL_DEVICE Vec<float, N> unfused(Vec<float, N> value) {
#ifndef AL_SIM
  if constexpr (N > 1 && (AL_GFX_ID == 0x950 || AL_GFX_ID >= 0x1250)) return value;
  AL_UNROLL
  for (int i = 0; i < N; ++i) value[i] = __builtin_canonicalizef(value[i]);
#endif
  return value;
}

template <int N>
AL_DEVICE Vec<float, N> widen(f16, Image<f16, N> image) {
  return __builtin_convertvector(bit_cast<Vec<_Float16, N>>(image), Vec<float, N>);
}

template <int N>
AL_DEVICE Image<f16, N> narrow(f16, Vec<float, N> value) {
  return bit_cast<Image<f16, N>>(__builtin_convertvector(unfused<N>(value), Vec<_Float16, N>));
}

template <int N>
AL_DEVICE Vec<float, N> widen(bf16, Image<bf16, N> image) {
  return bit_cast<Vec<float, N>>(__builtin_convertvector(image, Vec<u32, N>) << 16);
}

template <int N>
AL_DEVICE Image<bf16, N> narrow(bf16, Vec<float, N> value) {
#if (AL_GFX_ID == 0x950 || AL_GFX_ID >= 0x1250) && !defined(AL_SIM)
  return bit_cast<Image<bf16, N>>(__builtin_convertvector(unfused<N>(value), Vec<__bf16, N>));  // v_cvt_pk_bf16_f32
#else
  return __builtin_convertvector(round_to_bf16<N>(value) >> 16, Vec<u16, N>);
#endif
}

template <class Raw>
struct Aligned {
  typedef Raw type __attribute__((aligned(sizeof(Raw) < 16 ? sizeof(Raw) : 16), may_alias));
};

template <class Raw>
AL_DEVICE Raw load(const void* from) {
  AL_ACCESS(from, sizeof(Raw), false);
  return *static_cast<const typename Aligned<Raw>::type*>(from);
}

template <class Raw>
AL_DEVICE void store(void* to, Raw raw) {
  AL_ACCESS(to, sizeof(Raw), true);
  *static_cast<typename Aligned<Raw>::type*>(to) = raw;
}

template <class Raw>
AL_DEVICE void store_once(void* to, Raw raw) {
  store(to, raw);
}

}  // namespace arch

template <class Op>
AL_DEVICE float wave_reduce(Op op, float value, int width) {
  using namespace arch;
  if (width > 1) value = op(value, dpp<kSwapNeighbours>(value));
  if (width > 2) value = op(value, dpp<kSwapPairs>(value));
  if (width > 4) value = op(value, dpp<kRowHalfMirror>(value));
  if (width > 8) value = op(value, dpp<kRowMirror>(value));
  if (width <= 16) return value;
#if AL_GFX >= 10
  const int bits = bit_cast<int>(value);  // every lane of a row agrees by now, so any lane of the other row will do
  return op(value, bit_cast<float>(__builtin_amdgcn_permlanex16(bits, bits, 0, 0, false, false)));
#else
  value = op(value, dpp<kRowBroadcast15>(value));  // rows 1 and 3 now cover their half of the wave
  if (width == 64) return read_lane(op(value, dpp<kRowBroadcast31>(value)), 63);
  const float low = read_lane(value, 31), high = read_lane(value, 63);
  return __builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0)) < 32 ? low : high;
#endif
}

}  // namespace al
