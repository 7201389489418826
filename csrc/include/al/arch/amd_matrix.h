// The matrix tile on AMD GPUs. See matrix.h.
//
// The instructions give a lane sums of the row that it holds of their second operand, so A is passed second.
#pragma once

namespace al::matrix {

constexpr int kColumns = 16, kLaneRows = 1, kLaneColumns = 1, kLaneSums = kRows * kColumns / kWave;
constexpr int kDepthLanes = AL_MFMA || AL_GFX >= 12 ? kWave / 16 : 1;

AL_DEVICE int row(int) { return lane() % 16; }
AL_DEVICE int column(int) { return kHasMatrix ? lane() % 16 : (lane() + lane() / 16 * kLaneSums) % 16; }
AL_DEVICE int depth_lane() { return kDepthLanes > 1 ? lane() / 16 : 0; }
AL_DEVICE int sum_column(int e) {
  return !kHasMatrix ? (column(0) - e) & 15 : AL_GFX == 11 ? 2 * e + lane() / 16 : lane() / 16 * kLaneSums + e;
}

namespace instruction {

using Floats = Vec<float, kLaneSums>;
#ifdef AL_SIM
using Brain = short;  // g++ 12 has no __bf16
#elif AL_GFX_ID == 0x950 || AL_GFX_ID >= 0x1250
using Brain = __bf16;
#endif

// One instruction, on the first kElements of each lane's part.
#if AL_GFX_ID == 0x950
constexpr int kElements = 8;
#define AL_F16(a, b, c) __builtin_amdgcn_mfma_f32_16x16x32_f16(a, b, c, 0, 0, 0)
#define AL_BF16(a, b, c) __builtin_amdgcn_mfma_f32_16x16x32_bf16(a, b, c, 0, 0, 0)
#elif AL_MFMA
constexpr int kElements = 4;
using Brain = short;
#define AL_F16(a, b, c) __builtin_amdgcn_mfma_f32_16x16x16f16(a, b, c, 0, 0, 0)
#define AL_BF16(a, b, c) __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(a, b, c, 0, 0, 0)
#elif AL_GFX_ID >= 0x1250
constexpr int kElements = 16;
#define AL_F16(a, b, c) __builtin_amdgcn_wmma_f32_16x16x32_f16(false, a, false, b, 0, c, false, false)
#define AL_BF16(a, b, c) __builtin_amdgcn_wmma_f32_16x16x32_bf16(false, a, false, b, 0, c, false, false)
#elif AL_GFX == 12
constexpr int kElements = 8;
using Brain = short;
#define AL_F16(a, b, c) __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(a, b, c)
#define AL_BF16(a, b, c) __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(a, b, c)
#elif AL_GFX == 11
constexpr int kElements = 16;
using Brain = short;
#define AL_F16(a, b, c) __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(a, b, c)
#define AL_BF16(a, b, c) __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(a, b, c)
#endif

}  // namespace instruction

template <class T, int Packs>
AL_DEVICE void multiply(SumsOf<1, kLaneSums>& sums, const Operand<T, 1, Packs>& a, const Operand<T, 1, Packs>& b) {
  static_assert(Packs * 8 * kDepthLanes == kDepth);
#ifdef AL_F16
  using namespace instruction;
  constexpr int kCount = Packs * 8 / kElements;
  struct Pieces {
    Vec<Pick<kSame<T, f16>, _Float16, Brain>, kElements> at[kCount];
  };
  const auto left = bit_cast<Pieces>(a), right = bit_cast<Pieces>(b);
  auto total = bit_cast<Floats>(sums);
  AL_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if constexpr (kSame<T, f16>) {
      total = AL_F16(right.at[i], left.at[i], total);
    } else {
      total = AL_BF16(right.at[i], left.at[i], total);
    }
  }
  sums = bit_cast<SumsOf<1, kLaneSums>>(total);
#undef AL_F16
#undef AL_BF16
#else
  constexpr int kRotate = 0x121;  // row_ror:1. The rows of B go round each 16 lanes.
  AL_UNROLL
  for (int pack = 0; pack < Packs; ++pack) {
    auto words = bit_cast<Vec<float, 4>>(b.at[0][pack]);
    AL_UNROLL
    for (int e = 0; e < kLaneSums; ++e) {
      sums.at[0][e] = dot(sums.at[0][e], a.at[0][pack], bit_cast<Pack<T, 8>>(words));
      AL_UNROLL
      for (int i = 0; i < 4; ++i) words[i] = arch::dpp<kRotate>(words[i]);
    }
  }
#endif
}

#if AL_MATRIX_FP8
template <class T, int Packs>
AL_DEVICE void multiply_fp8(SumsOf<1, kLaneSums>& sums, const Operand<T, 1, Packs>& a, const Operand<T, 1, Packs>& b) {
  using Pieces = Elements<Pick<AL_MFMA, long, Vec<int, 2>>, 2 * Packs>;
  const auto left = bit_cast<Pieces>(a), right = bit_cast<Pieces>(b);
  auto total = bit_cast<instruction::Floats>(sums);
  AL_EACH (i, 2 * Packs) {
#if AL_MFMA
    total = __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(right.at[i], left.at[i], total, 0, 0, 0);
#else
    total = __builtin_amdgcn_wmma_f32_16x16x16_fp8_fp8_w32_gfx12(right.at[i], left.at[i], total);
#endif
  }
  sums = bit_cast<SumsOf<1, kLaneSums>>(total);
}
#endif

}  // namespace al::matrix
