// The matrix tile on NVIDIA GPUs: two m16n8k16 instructions. See matrix.h.
#pragma once

namespace al::matrix {

constexpr int kColumns = 8, kLaneRows = 2, kLaneColumns = 1, kDepthLanes = 4, kLaneSums = 2;

AL_DEVICE int row(int i) { return lane() / 4 + 8 * i; }
AL_DEVICE int column(int) { return lane() / 4; }
AL_DEVICE int depth_lane() { return lane() % 4; }
AL_DEVICE int sum_column(int e) { return 2 * depth_lane() + e; }

template <class T>
AL_DEVICE void multiply(SumsOf<2, 2>& sums, const Operand<T, 2, 1>& a, const Operand<T, 1, 1>& b) {
  const auto upper = a.at[0][0].image, lower = a.at[1][0].image, right = b.at[0][0].image;
#define AL_MMA(type)                                                                                \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                               \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"               \
               : "+f"(sums.at[0][0]), "+f"(sums.at[0][1]), "+f"(sums.at[1][0]), "+f"(sums.at[1][1]) \
               : "r"(upper[i]), "r"(lower[i]), "r"(upper[i + 1]), "r"(lower[i + 1]), "r"(right[i]), "r"(right[i + 1]))
  AL_UNROLL
  for (int i = 0; i < 4; i += 2) {
    if constexpr (kSame<T, f16>) {
      AL_MMA("f16");
    } else {
      AL_MMA("bf16");
    }
  }
#undef AL_MMA
}

// See matrix.h's read. One instruction fills the registers of an mma's operand in their order.
template <class T, int Count, class Address>
AL_DEVICE void read_matrices(Operand<T, Count, 1>& operand, Address at) {
  AL_EACH (half, Count) {
    const auto word = [&](int i) -> u32& { return operand.at[i % Count][0].image[2 * half + i / Count]; };
    const void* from = at(lane() % (8 * Count), 2 * half + lane() / (8 * Count));
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(word(0)), "=r"(word(1)), "=r"(word(2)), "=r"(word(3))
                 : "r"(shared_address(from))
                 : "memory");
  }
}

}  // namespace al::matrix
