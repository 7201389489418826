// Hopper's copy engine, and the barriers that it completes on. Shared memory is named by shared_address().
#pragma once

#include <al/arch/hopper_matrix.h>
#include <al/tensor_map.h>

extern "C" __attribute__((device)) void* __nv_cvta_shared_to_generic_impl(al::u64);  // built into nvcc

namespace al::hopper {

constexpr int kGroup = 128;  // threads of a warpgroup

// A value that all lanes of the wave share, in a form that tells the compiler so.
AL_DEVICE u32 uniform(u32 value) {
  asm("shfl.sync.idx.b32 %0, %0, 0, 31, -1;" : "+r"(value));
  return value;
}

// An object in shared memory, whose address stays in a register. The compiler would rather work it out again, slowly.
template <class T>
AL_DEVICE T& pinned(T& object) {
  return *static_cast<T*>(__nv_cvta_shared_to_generic_impl(uniform(shared_address(&object))));
}

// A barrier in shared memory. A phase ends when so many threads have arrived, and the bytes that they expect too.
struct Barrier {
  u64 state;

  AL_DEVICE void start(u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  // At this barrier of a block of the cluster, if `wanted`. A block that is in none has rank 0.
  AL_DEVICE void arrive_in_block(u32 rank, bool wanted) {
    asm volatile(
        "{.reg .b32 at; .reg .pred p; setp.ne.b32 p, %2, 0; mapa.shared::cluster.u32 at, %0, %1; @p "
        "mbarrier.arrive.shared::cluster.b64 _, [at];}" ::"r"(shared_address(this)),
        "r"(rank), "r"(u32(wanted))
        : "memory");
  }

  AL_DEVICE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Once this thread's calls of copy_word and copy_to_shared have landed.
  AL_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // For the end of a phase whose number has this lowest bit. That before the first counts as ended.
  AL_DEVICE void wait(u32 parity) {
    asm volatile(
        "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}" ::"r"(
            shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// A place in a ring of buffers, and the lowest bit of the number of its lap.
template <int Slots>
struct Turn {
  u32 slot = 0, parity = 0;

  AL_DEVICE void advance() {
    if (++slot == Slots) slot = 0, parity ^= 1;
  }
};

// After barriers are started, and before the barrier that lets others use them.
AL_DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// After stores to shared memory that the copy engine or wgmma will read.
AL_DEVICE void publish_stores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A barrier among some waves of the block. `number` is from 1 to 15.
template <int Threads>
AL_DEVICE void meet(u32 number) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(Threads) : "memory");
}

// Arrives at it, and goes on.
template <int Threads>
AL_DEVICE void pass(u32 number) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(Threads) : "memory");
}

// True in one lane of the wave.
AL_DEVICE bool elected() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, -1; selp.b32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}

// A warpgroup hands registers back to the block, or takes them.
template <int Count>
AL_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}
template <int Count>
AL_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

struct Corner {
  int byte, row, matrix;
};

AL_DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

#define AL_LOAD_BOX(modifiers, operands)                                                               \
  asm volatile(                                                                                        \
      "{.reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once, 1.0; "                       \
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" modifiers          \
      " [%0], [%1, {%2, %3, %4}], [%5]" operands ";}" ::"r"(shared_address(to)),                       \
      "l"(&map), "r"(at.byte), "r"(at.row), "r"(at.matrix), "r"(shared_address(&barrier)), "h"(u16(3)) \
      : "memory")

// With `ToBoth`, it lands at the same place in both blocks of a cluster of two, and counts on the barrier of each. What
// is read `Once` is the first to leave L2.
template <bool ToBoth, bool Once = false>
AL_DEVICE void load_box(void* to, const TensorMap& map, Corner at, Barrier& barrier) {
  if constexpr (ToBoth && Once) {
    AL_LOAD_BOX(".multicast::cluster.L2::cache_hint", ", %6, once");
  } else if constexpr (ToBoth) {
    AL_LOAD_BOX(".multicast::cluster", ", %6");
  } else if constexpr (Once) {
    AL_LOAD_BOX(".L2::cache_hint", ", once");
  } else {
    AL_LOAD_BOX("", "");
  }
}

#undef AL_LOAD_BOX

AL_DEVICE void store_box(const TensorMap& map, Corner at, const void* from) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4]; cp.async.bulk.commit_group;" ::
          "l"(&map),
      "r"(at.byte), "r"(at.row), "r"(at.matrix), "r"(shared_address(from))
      : "memory");
}

// Until all but the last `Pending` of this thread's stores have read their shared memory.
template <int Pending>
AL_DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

// Four bytes from device memory to shared memory, in the background.
AL_DEVICE void copy_word(void* to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// Stores four 8 x 8 matrices of 16-bit elements, each held as a word of mma's sums would be. Lane l gives the address
// of row l % 8 of matrix l / 8, or of its transpose.
template <bool Transposed>
AL_DEVICE void store_matrices(void* to, Vec<u32, 4> words) {
#define AL_STMATRIX(how)                                                                                            \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" how ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(to)), \
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])                                           \
               : "memory")
  if constexpr (Transposed) {
    AL_STMATRIX(".trans");
  } else {
    AL_STMATRIX("");
  }
#undef AL_STMATRIX
}

AL_DEVICE u32 rotate_left(u32 word, u32 bits) {
  asm("shf.l.wrap.b32 %0, %0, %0, %1;" : "+r"(word) : "r"(bits));
  return word;
}

}  // namespace al::hopper
