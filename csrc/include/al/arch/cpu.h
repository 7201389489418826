// The CPU: a block is one lane with register-wide vectors. x86 instructions that the compilers do not find by
// themselves are inline assembly, since immintrin.h takes longer to parse than a kernel does to compile.
#pragma once

#define AL_DEVICE __attribute__((always_inline)) inline
#define AL_SHARED
#define AL_UNROLL _Pragma("GCC unroll 16")
#define AL_NO_UNROLL
#ifdef __clang__
#define AL_ANYWHERE "v"  // given the choice, it would store a register to make a memory operand
#else
#define AL_ANYWHERE "vm"  // widening from memory saves a move across the halves of a register
#endif
#define AL_KERNEL(name, p)                                                                                  \
  static AL_DEVICE void al_body_##name(const al_params_##name& p);                                          \
  extern "C" void al_kernel_##name(const void* params, const al::Grid& grid, al::i64 first, al::i64 last) { \
    const auto copy = *static_cast<const al_params_##name*>(params); /* which no store can alias */         \
    for (al::arch::Blocks blocks(grid, first, last); blocks.next();) al_body_##name(copy);                  \
  }                                                                                                         \
  static AL_DEVICE void al_body_##name(const al_params_##name& p)

#include <al/arch/gnu_vector.h>

namespace al {
namespace arch {

struct BlockIndex {
  int x, y;
};
static thread_local BlockIndex current_block;

// Steps current_block through this thread's share of a launch.
class Blocks {
 public:
  AL_DEVICE Blocks(const Grid& grid, i64 first, i64 last)
      : width_(grid.blocks_x), left_(last - first), at_{int(first % width_), int(first / width_)} {}

  AL_DEVICE ~Blocks() {
#ifdef __x86_64__
    asm volatile("sfence" ::: "memory");  // store_once is weakly ordered
#endif
  }

  AL_DEVICE bool next() {
    current_block = at_;
    if (++at_.x == width_) at_ = {0, at_.y + 1};
    return left_-- > 0;
  }

 private:
  i64 width_, left_;
  BlockIndex at_;
};

template <int N, int Lane>
float from_lane(float);  // a block has no second lane

// Every other element of a and then of b, starting with element First.
template <int First, class Floats>
AL_DEVICE Floats alternate(Floats a, Floats b) {
  constexpr int N = sizeof a / sizeof(float);
#ifdef __clang__
  Floats picked;
  AL_UNROLL
  for (int i = 0; i < N; ++i) picked[i] = (i < N / 2 ? a : b)[(2 * i + First) % N];
  return picked;
#else
  Vec<i32, N> places;
  AL_UNROLL
  for (int i = 0; i < N; ++i) places[i] = 2 * i + First;
  return __builtin_shuffle(a, b, places);
#endif
}

// One of the log2(N) rounds of `alternate` that transpose N vectors. AVX is slow to cross the halves of a register, so
// there only the last round does. What all rounds come to is the same.
template <int First, class Floats>
AL_DEVICE Floats deal(Floats a, Floats b, [[maybe_unused]] bool is_last) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (sizeof a == 32) {
    Floats dealt;
    if (is_last) {
      asm("vperm2f128 %3, %2, %1, %0" : "=x"(dealt) : "x"(a), "x"(b), "n"(First ? 0x31 : 0x20));
    } else {
      asm("vshufps %3, %2, %1, %0" : "=x"(dealt) : "x"(a), "x"(b), "n"(First ? 0xdd : 0x88));
    }
    return dealt;
  }
#endif
  return alternate<First>(a, b);
}

// Element places[i] of `words`, for each i.
template <class Words, int N = sizeof(Words) / 4>
AL_DEVICE Words permuted(Words words, Words places) {
#ifdef __clang__
  Words picked;
  AL_EACH (i, N) picked[i] = words[places[i] % N];
  return picked;
#else
  return __builtin_shuffle(words, places);
#endif
}

// Has a vector computed here, in a register, if one holds it.
template <class Vector>
AL_DEVICE void pin([[maybe_unused]] Vector& value) {
#ifdef __x86_64__
  if constexpr (sizeof value <= 4 * kSimdFloats) asm volatile("" : "+v"(value));
#endif
}

// Of each word.
template <class Words>
AL_DEVICE Words byte_sums(Words words) {
#ifdef __AVX2__
  asm("vpmaddubsw %1, %0, %0\n\tvpmaddwd %2, %0, %0"
      : "+&v"(words)
      : "v"(Words{} + 0x01010101), "v"(Words{} + 0x00010001));
  return words;
#else
  const Words pairs = (words & 0x00ff00ff) + (words >> 8 & 0x00ff00ff);
  return (pairs & 0xffff) + (pairs >> 16);
#endif
}

template <int N>
AL_DEVICE Vec<u32, N> extend(Vec<u16, N> halves) {
#ifdef __AVX2__
  if constexpr (N == 8 || N == kSimdFloats) {  // g++ would convert in two halves
    Vec<u32, N> words;
    asm("vpmovzxwd %1, %0" : "=v"(words) : AL_ANYWHERE(halves));
    return words;
  }
#endif
  return __builtin_convertvector(halves, Vec<u32, N>);
}

template <int N>
AL_DEVICE Vec<u16, N> extend_signed(Vec<u8, N> bytes) {
#if defined(__AVX2__) && !defined(__clang__)
  if constexpr (N >= 8) {  // likewise
    Vec<u16, N> halves;
    asm("vpmovsxbw %1, %0" : "=v"(halves) : AL_ANYWHERE(bytes));
    return halves;
  }
#endif
  return __builtin_convertvector(Vec<i8, N>(bytes), Vec<u16, N>);
}

template <int N>
AL_DEVICE Vec<float, N> widen(bf16, Image<bf16, N> image) {
  return bit_cast<Vec<float, N>>(extend<N>(image) << 16);
}

template <int N>
AL_DEVICE Image<bf16, N> narrow(bf16, Vec<float, N> value) {
  return __builtin_convertvector(round_to_bf16<N>(value) >> 16, Vec<u16, N>);
}

template <int N>
AL_DEVICE Vec<float, N> widen(f16, Image<f16, N> image) {
  using Floats = Vec<float, N>;
  using Bits = Vec<u32, N>;
#ifdef __F16C__
  if constexpr (N == 8 || N == kSimdFloats) {
    Floats value;
    asm("vcvtph2ps %1, %0" : "=v"(value) : AL_ANYWHERE(image));
    return value;
  }
  if constexpr (N == 1) return Floats{widen<8>(f16{}, bit_cast<Image<f16, 8>>(Vec<u32, 4>{image[0]}))[0]};
#endif
  const Bits bits = extend<N>(image), exponent = bits & 0x7c00;
  const Bits normal = ((bits & 0x7fff) << 13) + (112u << 23);
  const Floats subnormal = bit_cast<Floats>(normal + (1u << 23)) - 0x1p-14f;
  const Bits finite = exponent == 0 ? bit_cast<Bits>(subnormal) : normal;
  return bit_cast<Floats>((exponent == 0x7c00 ? normal | 0x7f800000 : finite) | (bits & 0x8000) << 16);
}

template <int N>
AL_DEVICE Image<f16, N> narrow(f16, Vec<float, N> value) {
  using Bits = Vec<u32, N>;
#ifdef __F16C__
  if constexpr (N == 8 || N == kSimdFloats) {
    Image<f16, N> image;
    asm("vcvtps2ph $0, %1, %0" : "=v"(image) : "v"(value));
    return image;
  }
#endif
  const Bits bits = bit_cast<Bits>(value), magnitude = bits & 0x7fffffff;
  const auto size = bit_cast<Vec<float, N>>(magnitude);
  // Adding 0.5 makes the hardware round to multiples of 2^-24, the spacing of subnormal halves.
  const Bits subnormal = bit_cast<Bits>(size + 0.5f) - 0x3f000000;
  const Bits normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Bits beyond = size == size ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
  const Bits code = size < 0x1p-14f ? subnormal : size < 65520.0f ? normal : beyond;
  return __builtin_convertvector(code | (bits >> 16 & 0x8000), Vec<u16, N>);
}

template <class Raw>
AL_DEVICE Raw load(const void* from) {
  Raw raw;
  __builtin_memcpy(&raw, from, sizeof raw);
  return raw;
}

template <class Raw>
AL_DEVICE void store(void* to, Raw raw) {
  __builtin_memcpy(to, &raw, sizeof raw);
}

#ifdef __AVX512BW__
template <class Raw>
constexpr bool kMasks = sizeof(Raw) >= 16 && sizeof(Raw) <= 64;
#else
template <class Raw>
constexpr bool kMasks = false;
#endif

// The vector is made in registers: loading one that was just stored in pieces would stall. Out of line, as is scatter,
// since a kernel has many of them to compile.
template <class Raw, class T>
[[gnu::noinline, gnu::pure]] static Raw gather(const T* from, i64 step, int count) {
  constexpr int N = sizeof(Raw) / sizeof(T);
  if (step == 1 && count >= N) return load<Raw>(from);
  Raw raw = {};
  if constexpr (kMasks<Raw>) {
    if (step == 1) {
      const u64 mask = (u64(1) << count * sizeof(T)) - 1;
      asm("vmovdqu8 %1, %0%{%2%}%{z%}" : "=v"(raw) : "m"(*reinterpret_cast<const Raw*>(from)), "Yk"(mask));
      return raw;
    }
  }
  const auto element = [&](int i) { return load<Pick<sizeof(T) == 2, u16, T>>(from + i * step); };
  if (count >= N) {
    AL_UNROLL
    for (int i = 0; i < N; ++i) raw[i] = element(i);
  } else {
    AL_UNROLL
    for (int i = 0; i < N - 1; ++i) {
      if (i >= count) break;
      raw[i] = element(i);
    }
  }
  return raw;
}

template <class Raw, class T>
[[gnu::noinline]] static void scatter(T* to, i64 step, int count, Raw raw) {
  constexpr int N = sizeof(Raw) / sizeof(T);
  if (step == 1 && count >= N) return store(to, raw);
  for (int i = 0; i < min(count, N); ++i) store(to + i * step, raw[i]);
}

// Past the caches, which saves reading the line first. In 16-byte pieces: allocators promise no more alignment.
template <class Raw>
AL_DEVICE void store_once(void* to, Raw raw) {
#ifdef __AVX2__
  if constexpr (sizeof raw % 16 == 0) {
    if (reinterpret_cast<u64>(to) % 16 == 0) {
      using Piece = Vec<u32, 4>;
      struct Pieces {
        Piece at[sizeof raw / 16];
      };
      const auto pieces = bit_cast<Pieces>(raw);
      AL_UNROLL
      for (unsigned i = 0; i < sizeof raw / 16; ++i) {
        asm("vmovntdq %1, %0" : "=m"(static_cast<Piece*>(to)[i]) : "v"(pieces.at[i]));
      }
      return;
    }
  }
#endif
  store(to, raw);
}

}  // namespace arch

AL_DEVICE int wave_wide(int value) { return value; }
AL_DEVICE int thread_x() { return 0; }
AL_DEVICE int thread_y() { return 0; }
AL_DEVICE int threads_x() { return 1; }
AL_DEVICE int threads_y() { return 1; }
static AL_DEVICE int block_x() { return arch::current_block.x; }
static AL_DEVICE int block_y() { return arch::current_block.y; }

AL_DEVICE void barrier() {}
AL_DEVICE void shared_barrier() {}
AL_DEVICE void wait_for_inputs() {}
AL_DEVICE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

AL_DEVICE float rsqrt(float x) { return 1.0f / __builtin_sqrtf(x); }
AL_DEVICE float exp2(float x) { return __builtin_exp2f(x); }
AL_DEVICE float log2(float x) { return __builtin_log2f(x); }

template <class Op>
AL_DEVICE float wave_reduce(Op, float value, int) {
  return value;
}

}  // namespace al
