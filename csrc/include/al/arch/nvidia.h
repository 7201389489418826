// NVIDIA GPUs from sm_80 on, in attributes and PTX. Nothing here needs the CUDA headers that nvcc includes by itself,
// which take longer to parse than a small kernel does to compile: -D__CUDA_RUNTIME_H__ leaves them out.
#pragma once

#include <al/target.h>

#define AL_DEVICE __attribute__((device, always_inline)) inline
#define AL_SHARED __attribute__((shared))
#define AL_UNROLL _Pragma("unroll")
#define AL_NO_UNROLL _Pragma("unroll 1")
// Left to itself, ptxas may spill a few registers to fit one more block. A unit can say how many it wants instead.
#ifdef AL_RESIDENT_BLOCKS
#define AL_BOUNDS(threads) launch_bounds(threads, AL_RESIDENT_BLOCKS)
#else
#define AL_BOUNDS(threads) launch_bounds(threads)
#endif
#define AL_KERNEL(name, p)                                                                \
  extern "C" __attribute__((global, AL_BOUNDS(al_threads_##name))) void al_kernel_##name( \
      const __attribute__((grid_constant)) al_params_##name p)

extern "C" __attribute__((device)) al::u64 __nv_cvta_generic_to_shared_impl(const void*);  // built into nvcc

namespace al {

// nvcc has no vector_size, so this supplies the operators of the other targets' native vectors.
template <class T, int N>
struct alignas(min(sizeof(T) * N, sizeof(u64[2]))) Vec {
  T at[N];

  AL_DEVICE T& operator[](int i) { return at[i]; }
  AL_DEVICE T operator[](int i) const { return at[i]; }

#define AL_VEC_OPERATOR(op)                                   \
  friend AL_DEVICE Vec operator op(Vec a, Vec b) {            \
    AL_UNROLL                                                 \
    for (int i = 0; i < N; ++i) a.at[i] = a.at[i] op b.at[i]; \
    return a;                                                 \
  }                                                           \
  friend AL_DEVICE Vec operator op(Vec a, T b) {              \
    AL_UNROLL                                                 \
    for (int i = 0; i < N; ++i) a.at[i] = a.at[i] op b;       \
    return a;                                                 \
  }                                                           \
  friend AL_DEVICE Vec operator op(T a, Vec b) {              \
    AL_UNROLL                                                 \
    for (int i = 0; i < N; ++i) b.at[i] = a op b.at[i];       \
    return b;                                                 \
  }                                                           \
  template <class Other>                                      \
  AL_DEVICE Vec& operator op## = (Other other) {              \
    return *this = *this op other;                            \
  }
  AL_VEC_OPERATOR(+)
  AL_VEC_OPERATOR(-)
  AL_VEC_OPERATOR(*)
  AL_VEC_OPERATOR(&)
  AL_VEC_OPERATOR(|)
  AL_VEC_OPERATOR(>>)
#undef AL_VEC_OPERATOR
};

template <class T, int N>
AL_DEVICE Vec<T, N> min(Vec<T, N> a, Vec<T, N> b) {
  AL_UNROLL
  for (int i = 0; i < N; ++i) a[i] = min(a[i], b[i]);
  return a;
}

template <class T, int N>
AL_DEVICE Vec<T, N> max(Vec<T, N> a, Vec<T, N> b) {
  AL_UNROLL
  for (int i = 0; i < N; ++i) a[i] = max(a[i], b[i]);
  return a;
}

template <class To, class From>
AL_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

#define AL_SPECIAL_REGISTER(function, name)       \
  AL_DEVICE int function() {                      \
    int value;                                    \
    asm("mov.u32 %0, %%" name ";" : "=r"(value)); \
    __builtin_assume(value >= 0);                 \
    return value;                                 \
  }
AL_SPECIAL_REGISTER(thread_x, "tid.x")
AL_SPECIAL_REGISTER(thread_y, "tid.y")
AL_SPECIAL_REGISTER(threads_x, "ntid.x")
AL_SPECIAL_REGISTER(threads_y, "ntid.y")
AL_SPECIAL_REGISTER(block_x, "ctaid.x")
AL_SPECIAL_REGISTER(block_y, "ctaid.y")
#undef AL_SPECIAL_REGISTER

AL_DEVICE void barrier() { asm volatile("bar.sync 0;" ::: "memory"); }
AL_DEVICE void shared_barrier() { barrier(); }

AL_DEVICE u32 shared_address(const void* pointer) { return __nv_cvta_generic_to_shared_impl(pointer); }

// Programmatic dependent launch. The successor is released only after the wait, so at most two kernels overlap.
AL_DEVICE void wait_for_inputs() {
#if AL_SM >= 90
  asm volatile("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Into L2, which is coherent: safe even before wait_for_inputs().
AL_DEVICE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Has a value computed here. Else nvcc merges the like ends of two branches, and holds all their operands at once.
template <int N>
AL_DEVICE Vec<float, N> settled(Vec<float, N> value) {
  AL_UNROLL
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(value[i]));
  return value;
}

AL_DEVICE i64 settled(i64 value) {
  asm volatile("" : "+l"(value));
  return value;
}

AL_DEVICE float rsqrt(float x) {
  asm("rsqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

AL_DEVICE float exp2(float x) {
  asm("ex2.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

AL_DEVICE float log2(float x) {
  asm("lg2.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

AL_DEVICE int wave_wide(int value) { return value; }
AL_DEVICE int wave_number() { return thread_x() / kWave; }

template <class Op>
AL_DEVICE float wave_reduce(Op op, float value, int width) {
  AL_UNROLL
  for (int step = 1; step < kWave; step *= 2) {
    float other;
    asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(other) : "f"(value), "r"(step));
    if (step < width) value = op(value, other);
  }
  return value;
}

#if AL_SM >= 90
AL_DEVICE void cluster_barrier() { asm volatile("barrier.cluster.arrive;\n\tbarrier.cluster.wait;" ::: "memory"); }
// A barrier that orders no memory, and so waits for none.
AL_DEVICE void cluster_meet() { asm volatile("barrier.cluster.arrive.relaxed;\n\tbarrier.cluster.wait;"); }
AL_DEVICE float* in_cluster_block(float* shared, int rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(shared) : "r"(rank));
  return shared;
}
#endif

namespace arch {

AL_DEVICE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

AL_DEVICE float exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

template <int N, int Lane>
AL_DEVICE float from_lane(float value) {
  asm volatile("shfl.sync.idx.b32 %0, %0, %1, %2, -1;" : "+f"(value) : "n"(Lane), "n"((kWave - N) << 8 | 31));
  return value;
}

AL_DEVICE int leading_zeros(u32 word) {
  asm("clz.b32 %0, %0;" : "+r"(word));
  return word;
}

template <int N>
AL_DEVICE Vec<float, N> magnitude(Vec<float, N> value) {
  AL_UNROLL
  for (int i = 0; i < N; ++i) value[i] = __builtin_fabsf(value[i]);
  return value;
}

AL_DEVICE float peak(float a, float b) {
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(__builtin_fabsf(a)), "f"(__builtin_fabsf(b)));
  return a;
}

template <int N>
AL_DEVICE Vec<float, N> peak(Vec<float, N> a, Vec<float, N> b) {
  AL_UNROLL
  for (int i = 0; i < N; ++i) a[i] = peak(a[i], b[i]);
  return a;
}

// The memory image of N elements, in whole registers so that nothing is unpacked until it is used.
template <int Bytes>
struct Words {
  using type = Vec<u32, Bytes / 4>;
};
template <>
struct Words<2> {
  using type = Vec<u16, 1>;
};
template <>
struct Words<1> {
  using type = Vec<u8, 1>;
};
template <class T, int N>
using Image = typename Words<sizeof(T) * N>::type;

AL_DEVICE float widen_half(f16, u32 word, int half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(half ? word >> 16 : word)));
  return value;
}
AL_DEVICE float widen_half(bf16, u32 word, int half) { return bit_cast<float>(half ? word & 0xffff0000 : word << 16); }

AL_DEVICE u32 narrow_pair(f16, float low, float high) {
  u32 word;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
AL_DEVICE u32 narrow_pair(bf16, float low, float high) {
  u32 word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}

template <int N, class T>
AL_DEVICE Vec<float, N> widen(T type, Image<T, N> image) {
  Vec<float, N> value;
  AL_UNROLL
  for (int i = 0; i < N; ++i) value[i] = widen_half(type, image[i / 2], i % 2);
  return value;
}

template <int N, class T>
AL_DEVICE Image<T, N> narrow(T type, Vec<float, N> value) {
  Image<T, N> image;
  AL_UNROLL
  for (int i = 0; i < N; i += 2) image[i / 2] = narrow_pair(type, value[i], value[(i + 1) % N]);
  return image;
}

template <class Raw>
AL_DEVICE Raw load(const void* from) {
  return *static_cast<const Raw*>(from);
}

template <class Raw>
AL_DEVICE void store(void* to, Raw raw) {
  *static_cast<Raw*>(to) = raw;
}

template <class Raw>
AL_DEVICE void store_once(void* to, Raw raw) {
  store(to, raw);
}

}  // namespace arch
}  // namespace al
