// Loads and stores of packs. On a GPU, load and store need an address aligned to the pack's size, or to 16 bytes.
#pragma once

#include <al/convert.h>

namespace al {

template <int N, class T>
AL_DEVICE Pack<T, N> load(const T* from) {
  return {arch::load<arch::Image<T, N>>(from)};
}

// 16 bytes that the launch reads only once, and does not write: they need not displace anything from the nearest cache.
AL_DEVICE Vec<u32, 4> load_once(const void* from) {
#if defined(AL_SM)
  Vec<u32, 4> words;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(from));
  return words;
#elif defined(AL_GFX) && !defined(AL_SIM)
  return __builtin_nontemporal_load(static_cast<const Vec<u32, 4>*>(from));
#else
  return arch::load<Vec<u32, 4>>(from);
#endif
}

// Whether 4, 8 or 16 bytes can go from device memory to shared memory in the background, with no register between.
#ifdef AL_SM
constexpr bool kCopiesToShared = true;

// Unless `wanted`, it reads nothing and writes zeros.
template <int Bytes = 16>
AL_DEVICE void copy_to_shared(void* to, const void* from, bool wanted) {
  const u32 address = shared_address(to), count = Bytes * wanted;
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(count)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %3, %2;" ::"r"(address), "l"(from), "r"(count),
                 "n"(Bytes)
                 : "memory");
  }
}

// Closes a batch of this thread's copies, and waits for all but its last `Pending` batches.
template <int Pending>
AL_DEVICE void wait_for_copies() {
  asm volatile("cp.async.commit_group; cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}
#else
constexpr bool kCopiesToShared = false;
template <int Bytes = 16, class T>
void copy_to_shared(T* to, const void* from, bool wanted);
template <int Pending>
AL_DEVICE void wait_for_copies() {}
#endif

// Keeps the compiler from putting off the loads above to save registers. Every lane of the wave must call it.
AL_DEVICE void issue_loads() {
#if defined(AL_SM)
  asm volatile("bar.warp.sync -1;" ::: "memory");
#elif defined(AL_GFX) && !defined(AL_SIM)
  __builtin_amdgcn_sched_barrier(0);
#endif
}

// Has the sums in an array computed here, before any later load. AMD's compiler would keep all their operands instead.
template <class Array>
AL_DEVICE void finish_sums([[maybe_unused]] Array& sums) {
#if defined(AL_GFX) && !defined(AL_SIM)
  if constexpr (kSame<Array, float>) {
    asm volatile("" : "+v"(sums) : : "memory");
  } else {
    AL_UNROLL
    for (auto& each : sums) finish_sums(each);
  }
#endif
}

template <class T, int N>
AL_DEVICE void store(T* to, Pack<T, N> pack) {
  arch::store(to, pack.image);
}

// For output too large to stay in the caches.
template <class T, int N>
AL_DEVICE void store_once(T* to, Pack<T, N> pack) {
  arch::store_once(to, pack.image);
}

template <class T, int N>
struct Elements {
  T at[N];
};

// The first min(count, N) elements, at least one, at any alignment, `step` elements apart; the rest of the pack is
// zero.
template <int N, class T>
AL_DEVICE Pack<T, N> gather(const T* from, i64 step, int count) {
#ifdef AL_CPU
  return {arch::gather<arch::Image<T, N>>(from, step, count)};
#else
  Elements<T, N> elements = {};
  AL_UNROLL
  for (int i = 0; i < N; ++i) {  // with no branch, so that the loads overlap
    const T element = *from;
    elements.at[i] = i < count ? element : T{};
    from += i + 1 < count ? step : 0;
  }
  return bit_cast<Pack<T, N>>(elements);
#endif
}

template <class T, int N>
AL_DEVICE void scatter(T* to, i64 step, int count, Pack<T, N> pack) {
#ifdef AL_CPU
  arch::scatter(to, step, count, pack.image);
#else
  const auto elements = bit_cast<Elements<T, N>>(pack);
  for (int i = 0; i < N; ++i, to += step) {
    if (i < count) *to = elements.at[i];
  }
#endif
}

// Whether load and store would do what gather and scatter do.
template <int N, class T>
AL_DEVICE bool is_whole_pack(const T* at, i64 step, int count) {
  return step == 1 && count >= N && (!kGpu || reinterpret_cast<u64>(at) % min<u64>(sizeof(T) * N, 16) == 0);
}

// As gather and scatter, but in one access where that is possible.
template <int N, class T>
AL_DEVICE Pack<T, N> load_any(const T* from, i64 step, int count) {
  if constexpr (N == 1) return bit_cast<Pack<T, N>>(*from);
  return is_whole_pack<N>(from, step, count) ? load<N>(from) : gather<N>(from, step, count);
}

template <class T, int N>
AL_DEVICE void store_any(T* to, i64 step, int count, Pack<T, N> pack) {
  if constexpr (N == 1) {
    *to = bit_cast<T>(pack);
  } else {
    is_whole_pack<N>(to, step, count) ? store(to, pack) : scatter(to, step, count, pack);
  }
}

}  // namespace al
