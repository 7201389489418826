// The matrix tile: a wave adds A times B transposed to fp32 sums. A has kRows rows and B has kColumns, both of kDepth
// elements of f16 or bf16. It is MFMA on CDNA, WMMA from gfx11 on, mma on NVIDIA, and dot products elsewhere.
//
// Each target's file defines, in al::matrix:
//
//   kColumns                     8 on NVIDIA, else 16
//   kLaneRows, row(i)            the rows of A that this lane holds, which are also those of its sums
//   kLaneColumns, column(i)      the rows of B that it holds
//   kDepthLanes, depth_lane()    it holds part depth_lane() of each of those rows, cut into kDepthLanes equal parts
//   kLaneSums, sum_column(e)     its sums.at[i][e] is the element [row(i), sum_column(e)] of the result
//   multiply(sums, a, b)         every lane of the wave must call it
//   multiply_fp8(sums, a, b)     likewise, where kMatrixFp8: the operands' bytes are twice as many codes of kNativeFp8
//
// Two lanes may hold the same part of an operand, but each sum has one lane. Only the sum over the depth matters, so a
// kernel may fill A and B in any order of depth that they share. A block's rows must be whole waves.
#pragma once

#include <al/dot.h>
#include <al/formats.h>
#include <al/memory.h>

namespace al::matrix {

constexpr int kRows = 16, kDepth = 32;

using al::lane;

// A lane's part of `Count` rows, in packs of 8 elements.
template <class T, int Count, int Packs>
struct Operand {
  Pack<T, 8> at[Count][Packs];
};

template <int Rows, int Columns>
struct SumsOf {
  float at[Rows][Columns];
};

}  // namespace al::matrix

#if !AL_MATRIX_FP8
namespace al::matrix {
template <class Sums, class A, class B>
void multiply_fp8(Sums&, const A&, const B&);
}
#endif

#if defined(AL_GFX)
#include <al/arch/amd_matrix.h>
#elif defined(AL_SM)
#include <al/arch/nvidia_matrix.h>
#else
#include <al/arch/cpu_matrix.h>
#endif

namespace al::matrix {

constexpr int kLanePacks = kDepth / 8 / kDepthLanes;

template <class T>
using A = Operand<T, kLaneRows, kLanePacks>;
template <class T>
using B = Operand<T, kLaneColumns, kLanePacks>;
using Sums = SumsOf<kLaneRows, kLaneSums>;

// Fills A or B from shared memory. at(row, pack) is the address of 8 elements. Operands read so share an order of
// depth.
template <bool IsA, class T, int Count, class Address>
AL_DEVICE void read(Operand<T, Count, kLanePacks>& operand, Address at) {
#ifdef AL_SM
  read_matrices(operand, at);
#else
  AL_EACH (i, Count)
    AL_EACH (pack, kLanePacks) {
      operand.at[i][pack] =
          load<8>(static_cast<const T*>(at(IsA ? row(i) : column(i), depth_lane() * kLanePacks + pack)));
    }
#endif
}

// On gfx11, two lanes hold each part of an operand. Where that is costly to make, twin() 0 can make the first half of
// the packs and twin() 1 the second.
#if AL_GFX == 11
constexpr int kTwins = 2;
#else
constexpr int kTwins = 1;
#endif

AL_DEVICE int twin() { return kTwins > 1 ? lane() / 16 : 0; }

template <class T>
AL_DEVICE A<T> join_twins(const Operand<T, kLaneRows, kLanePacks / kTwins>& own) {
#if AL_GFX == 11
  const auto mine = bit_cast<Elements<u32, 8>>(own);
  Elements<u32, 16> both;
  AL_EACH (i, 8) {
    const u32 other = __builtin_amdgcn_permlanex16(mine.at[i], mine.at[i], 0x76543210, 0xfedcba98, false, false);
    both.at[i] = twin() ? other : mine.at[i], both.at[8 + i] = twin() ? mine.at[i] : other;
  }
  return bit_cast<A<T>>(both);
#else
  return own;
#endif
}

// Combines a value over the lanes that hold sums of the same row, where kDepthLanes > 1.
template <class Op>
AL_DEVICE float row_reduce(Op op, float value) {
#if AL_GFX >= 10
  const int bits = bit_cast<int>(value);
  return op(value, bit_cast<float>(__builtin_amdgcn_permlanex16(bits, bits, 0x76543210, 0xfedcba98, false, false)));
#elif defined(AL_GFX)
  AL_EACH (i, 2) value = op(value, from_partner(value, 16 << i));
  return value;
#else
  return wave_reduce(op, value, kDepthLanes);
#endif
}

// Keeps AMD's compiler from moving any instruction past this point.
AL_DEVICE void keep_order() {
#if defined(AL_GFX) && !defined(AL_SIM)
  __builtin_amdgcn_sched_barrier(0);
#endif
}

// Has four sums computed by now. Plain arithmetic may be put off before keep_order is heeded, with its operands held.
AL_DEVICE void keep_order([[maybe_unused]] float& a, [[maybe_unused]] float& b, [[maybe_unused]] float& c,
                          [[maybe_unused]] float& d) {
#if defined(AL_GFX) && !defined(AL_SIM)
  asm volatile("" : "+v"(a), "+v"(b), "+v"(c), "+v"(d));
#endif
}

// The tile for fp32 on a GPU, in full precision. A lane holds one element of each operand. It is MFMA on CDNA, and
// elsewhere one multiply-add in each lane.
namespace single {

#if AL_MFMA
constexpr int kRows = 16, kColumns = 16, kDepth = 4;
#else
constexpr int kRows = min(kWave, 8), kColumns = kWave / kRows, kDepth = 1;
#endif
constexpr int kLaneSums = kRows * kColumns / kWave;
using Sums = SumsOf<1, kLaneSums>;

AL_DEVICE int row(int) { return lane() % kRows; }
AL_DEVICE int column(int) { return kDepth > 1 ? lane() % kColumns : lane() / kRows; }
AL_DEVICE int depth_lane() { return kDepth > 1 ? lane() / kRows : 0; }
AL_DEVICE int sum_column(int e) { return lane() / kRows * kLaneSums + e; }

AL_DEVICE void multiply(Sums& sums, float a, float b) {
#if AL_MFMA
  sums = bit_cast<Sums>(__builtin_amdgcn_mfma_f32_16x16x4f32(b, a, bit_cast<Vec<float, 4>>(sums), 0, 0, 0));
#else
  sums.at[0][0] += a * b;
#endif
}

}  // namespace single

}  // namespace al::matrix
