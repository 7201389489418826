// Scalar types and the target's geometry: all that a kernel and its launcher must agree on.
//
// The builder defines one of AL_GFX (the major version; AL_GFX_ID is the whole name in hex), AL_SM and AL_CPU, and
// AL_KERNEL_PASS in kernel units. The simulator adds AL_SIM to AL_GFX.
#pragma once

namespace al {

using i8 = __INT8_TYPE__;
using u8 = __UINT8_TYPE__;
using u16 = __UINT16_TYPE__;
using i32 = __INT32_TYPE__;
using u32 = __UINT32_TYPE__;
using i64 = __INT64_TYPE__;
using u64 = __UINT64_TYPE__;

// Storage only. Arithmetic is done in fp32: see widen and narrow.
struct f16 {
  u16 bits;
};
struct bf16 {
  u16 bits;
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool First, class A, class B>
struct Picker {
  using type = A;
};
template <class A, class B>
struct Picker<false, A, B> {
  using type = B;
};
template <bool First, class A, class B>
using Pick = typename Picker<First, A, B>::type;

#if defined(AL_GFX)
constexpr int kGfx = AL_GFX, kWave = AL_GFX >= 10 ? 32 : 64;
#elif defined(AL_SM)
constexpr int kGfx = 0, kWave = 32;
#else
constexpr int kGfx = 0, kWave = 1;
#endif

// Whether it has CDNA's matrix instructions, as they are from gfx90a on.
#if AL_GFX == 9 && (AL_GFX_ID == 0x90a || AL_GFX_ID >= 0x940)
#define AL_MFMA 1
#else
#define AL_MFMA 0
#endif

// On the CPU a block is one lane with wide vectors, which may start at any element.
constexpr bool kGpu = kWave > 1;
constexpr int kMaxThreads = kGpu ? 1024 : 1;

// Whether the matrix tile runs on matrix instructions.
constexpr bool kHasMatrix = kGfx ? kGfx >= 11 || AL_MFMA : kGpu;

// Hopper has the TMA and wgmma.
#if AL_SM == 90
constexpr bool kHopper = true;
#else
constexpr bool kHopper = false;
#endif

// The bytes of AL_SHARED variables that a block may have.
constexpr int kMostLds = kHopper ? 227 << 10 : kGpu && !kGfx ? 48 << 10 : 64 << 10;

// Blocks that can reduce together through each other's shared memory.
#if defined(AL_SM) && AL_SM >= 90 && AL_SM < 120
constexpr int kMaxCluster = 8;
#else
constexpr int kMaxCluster = 1;
#endif

// Whether a GPU kernel can ask for memory ahead of time.
#ifdef AL_SM
constexpr bool kPrefetches = true;
#else
constexpr bool kPrefetches = false;
#endif

// Elements that a lane moves at once: 16 bytes on a GPU, a register of floats on the CPU.
#if defined(__AVX512F__)
constexpr int kSimdFloats = 16;
#elif defined(__AVX2__)
constexpr int kSimdFloats = 8;
#else
constexpr int kSimdFloats = 4;
#endif
template <class T>
constexpr int kVector = kGpu ? 16 / int(sizeof(T)) : kSimdFloats;

template <class T>
constexpr T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
constexpr T max(T a, T b) {
  return a < b ? b : a;
}
constexpr i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

constexpr int lowest_bit(int value) { return value & -value; }
constexpr int floor_log2(i64 value) { return value > 1 ? 1 + floor_log2(value / 2) : 0; }

#ifndef AL_KERNEL_PASS
inline bool is_aligned(const void* address, int bytes = 16) { return reinterpret_cast<u64>(address) % bytes == 0; }
#endif

// The block size to launch with when `wanted` threads would suit a GPU.
constexpr int block_size(int wanted) { return min(wanted, kMaxThreads); }

// The geometry of a launch.
struct Grid {
  i64 blocks_x = 1;
  int threads_x = 1;
  int blocks_y = 1;
  int threads_y = 1;
  int cluster = 1;  // consecutive blocks in x that form a cluster, at most kMaxCluster
  // Lets the kernel start while its predecessor drains. Until it calls wait_for_inputs() it must write nothing,
  // and may read only past L1, and only what a predecessor that has itself waited does not write.
  bool early_start = false;
  i64 bytes = -1;  // memory traffic, if known: the CPU keeps small work on the calling thread
};

}  // namespace al
