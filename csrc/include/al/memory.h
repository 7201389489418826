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

// An object of whole words that a kernel with an early start reads before wait_for_inputs(). It comes from L2, since
// the nearest cache may still hold what an earlier call read there.
template <class T>
AL_DEVICE T load_early(const T* from) {
  u32 words[sizeof(T) / 4];
  AL_EACH (i, int(sizeof(T)) / 4) {
    const u32* word = reinterpret_cast<const u32*>(from) + i;
#if AL_SM >= 90
    asm volatile("ld.global.cg.u32 %0, [%1];" : "=r"(words[i]) : "l"(word));
#else
    words[i] = arch::load<u32>(word);
#endif
  }
  return bit_cast<T>(words);
}

// start + count * bytes. Left to nvcc, that may take four instructions.
AL_DEVICE const u8* step_on(const u8* start, u32 count, u32 bytes) {
#ifdef AL_SM
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(start) : "r"(count), "r"(bytes));
  return start;
#else
  return start + u64(count) * bytes;
#endif
}

// Whether 4, 8 or 16 bytes can go from device memory to shared memory in the background, with no register between.
#ifdef AL_SM
constexpr bool kCopiesToShared = true;

// If `wanted` is 0, it reads nothing and writes zeros. Fewer than 16 bytes always go through L1.
template <int Bytes = 16, bool ThroughL1 = false>
AL_DEVICE void copy_to_shared(void* to, const void* from, u32 wanted) {
#define AL_COPY(level)                                                                     \
  asm volatile("{.reg .pred skip; setp.eq.b32 skip, %2, 0; cp.async." level                \
               ".shared.global.L2::128B [%0], [%1], %3, skip;}" ::"r"(shared_address(to)), \
               "l"(from), "r"(wanted), "n"(Bytes)                                          \
               : "memory")
  if constexpr (Bytes == 16 && !ThroughL1) {
    AL_COPY("cg");
  } else {
    AL_COPY("ca");
  }
#undef AL_COPY
}

// Closes a batch of this thread's copies.
AL_DEVICE void end_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but its last `Pending` batches.
template <int Pending>
AL_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// A barrier among the lanes of a wave.
AL_DEVICE void wave_barrier() { asm volatile("bar.warp.sync -1;" ::: "memory"); }
#else
constexpr bool kCopiesToShared = false;
template <int Bytes = 16, bool ThroughL1 = false, class T>
void copy_to_shared(T* to, const void* from, u32 wanted);
AL_DEVICE void end_copies() {}
template <int Pending>
AL_DEVICE void await_copies() {}
void wave_barrier();
#endif

template <int Pending>
AL_DEVICE void wait_for_copies() {
  end_copies(), await_copies<Pending>();
}

// Keeps the compiler from putting off the loads above to save registers. Every lane of the wave must call it.
AL_DEVICE void issue_loads() {
#if defined(AL_SM)
  wave_barrier();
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
