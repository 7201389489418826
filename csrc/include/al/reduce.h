// Reductions over a vector, a wave, a row of a block, and a cluster. Every lane receives the same result.
//
// wave_reduce(op, value, width) combines each aligned run of `width` lanes, a power of two up to kWave. All lanes of
// the wave must take part, so give idle lanes the operation's identity rather than returning early.
#pragma once

#include <al/convert.h>

namespace al {

AL_DEVICE int lane() { return u32(thread_x()) % kWave; }

struct Sum {
  static constexpr float kIdentity = 0.0f;
  template <class V>
  AL_DEVICE V operator()(V a, V b) const {
    return a + b;
  }
};

// The largest magnitude. A NaN wins, so that it cannot be hidden.
struct Peak {
  static constexpr float kIdentity = 0.0f;
  template <class V>
  AL_DEVICE V operator()(V a, V b) const {
    return arch::peak(a, b);
  }
};

// A NaN may be passed over.
struct Larger {
  static constexpr float kIdentity = -__builtin_inff();
  AL_DEVICE float operator()(float a, float b) const { return kGpu ? __builtin_fmaxf(a, b) : max(a, b); }
  template <class V>
  AL_DEVICE V operator()(V a, V b) const {
    return max(a, b);
  }
};

// Of a single value this gives the value itself, whatever the operation.
template <class Op, class Floats, int N = kLength<Floats>>
AL_DEVICE float vector_reduce(Op op, Floats value) {
  if constexpr (N == 1) {
    return value[0];
  } else {
    struct Halves {
      Vec<float, N / 2> low, high;
    };
    const auto halves = bit_cast<Halves>(value);
    return vector_reduce(op, op(halves.low, halves.high));
  }
}

#ifdef AL_CPU
// vector_reduce of as many vectors as one has elements, in a fraction of the shuffles. Element i is that of vectors[i].
template <class Op, class Floats, int Count = kLength<Floats>>
AL_DEVICE Floats reduce_each(Op op, const Floats* vectors) {
  if constexpr (Count == 1) {
    return *vectors;
  } else {
    const Floats a = reduce_each<Op, Floats, Count / 2>(op, vectors);
    const Floats b = reduce_each<Op, Floats, Count / 2>(op, vectors + Count / 2);
    constexpr bool kIsLast = Count == kLength<Floats>;
    return op(arch::deal<0>(a, b, kIsLast), arch::deal<1>(a, b, kIsLast));
  }
}

// Of as many vectors as one has elements.
template <class Floats, int N>
AL_DEVICE void transpose(Floats (&vectors)[N]) {
  AL_UNROLL
  for (int round = 1; round < N; round *= 2) {
    Floats before[N];
    AL_EACH (i, N) before[i] = vectors[i];
    AL_EACH (i, N / 2) {
      vectors[i] = arch::deal<0>(before[2 * i], before[2 * i + 1], 2 * round == N);
      vectors[i + N / 2] = arch::deal<1>(before[2 * i], before[2 * i + 1], 2 * round == N);
    }
  }
}
#endif

// The value of the lane whose number differs from this one's in the bits of `mask`.
AL_DEVICE float from_partner(float value, [[maybe_unused]] int mask) {
#if defined(AL_SM)
  asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+f"(value) : "r"(mask));
#elif defined(AL_GFX)
  using namespace arch;
  if (mask == 1) return dpp<kSwapNeighbours>(value);
  if (mask == 2) return dpp<kSwapPairs>(value);
  if (mask == 4) return dpp<kQuadMirror>(dpp<kRowHalfMirror>(value));
  if (mask == 8) return dpp<kRowHalfMirror>(dpp<kRowMirror>(value));
  if (mask == 16) return bit_cast<float>(__builtin_amdgcn_ds_swizzle(bit_cast<int>(value), kSwapRows));
  value = bit_cast<float>(__builtin_amdgcn_ds_bpermute((thread_x() % kWave ^ mask) * 4, bit_cast<int>(value)));
#endif
  return value;
}

// Whether a condition holds in any lane. All lanes of the wave must take part.
AL_DEVICE bool wave_any(bool condition) {
#if defined(AL_SM)
  u32 any;
  asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; vote.sync.any.pred p, p, -1; selp.b32 %0, 1, 0, p;}"
               : "=r"(any)
               : "r"(u32(condition)));
  return any;
#elif defined(AL_GFX) && !defined(AL_SIM)
  constexpr int kNotEqual = 33;
  return __builtin_amdgcn_uicmp(condition, 0, kNotEqual);
#else
  return wave_reduce(Sum{}, condition, kWave) > 0;
#endif
}

// Gives every lane the values of its aligned run of N lanes: 1, 2 or 4. All lanes of the wave must take part.
template <int N>
AL_DEVICE void exchange(float value, float* values) {
  if constexpr (N == 1) {
    values[0] = value;
  } else {
    values[0] = arch::from_lane<N, 0>(value), values[1] = arch::from_lane<N, 1>(value);
    if constexpr (N == 4) values[2] = arch::from_lane<N, 2>(value), values[3] = arch::from_lane<N, 3>(value);
  }
}

#if !defined(AL_SM) || AL_SM < 90  // a cluster is one block
AL_DEVICE void cluster_barrier() {}
AL_DEVICE void cluster_meet() {}
AL_DEVICE float* in_cluster_block(float* shared, int) { return shared; }
#endif

// Shared memory for one reduction. Put a barrier between two uses of the same scratch.
struct ReduceScratch {
  float parts[kMaxThreads / min(kWave, 16)];
  float blocks[kMaxCluster];
};

// Combines `count` values of shared memory, at most `width`, in each run of `width` lanes.
template <class Op>
AL_DEVICE float shared_reduce(Op op, const float* values, int count, int width) {
  const int lane = thread_x() & (width - 1);
  return wave_reduce(op, lane < count ? values[lane] : Op::kIdentity, width);
}

// Combines the `lanes` threads that share a thread_y(). `lanes` is the block's width: a power of two, a multiple of 32,
// or a multiple of 16 up to 256. The whole block must take part, and must consist of whole waves.
template <class Op>
AL_DEVICE float row_reduce(Op op, float value, int lanes, ReduceScratch& scratch) {
  const int width = min(lanes & -lanes, kWave);  // a row is made of aligned runs of this many lanes
  value = wave_reduce(op, value, width);
  if (!kGpu || lanes == width) return value;
  const int shift = 31 - arch::leading_zeros(width), count = lanes >> shift;
  float* parts = scratch.parts + thread_y() * count;
  if ((thread_x() & (width - 1)) == 0) parts[thread_x() >> shift] = value;
  barrier();
  return shared_reduce(op, parts, count, width);
}

// A kernel that calls cluster_reduce calls this once before: a block's shared memory may be written only once that
// block is known to run.
AL_DEVICE void cluster_begin(int blocks) {
  if (kMaxCluster > 1 && blocks > 1) cluster_meet();
}

// Combines a value, already uniform in each block, over a cluster of `blocks` one-row blocks, a power of two.
template <class Op>
AL_DEVICE float cluster_reduce(Op op, float value, int blocks, ReduceScratch& scratch) {
  if (kMaxCluster == 1 || blocks == 1) return value;
  if (thread_x() < blocks) in_cluster_block(scratch.blocks, thread_x())[block_x() & (blocks - 1)] = value;
  cluster_barrier();
  return shared_reduce(op, scratch.blocks, blocks, kMaxCluster);
}

}  // namespace al
