// op_tests/amd_probe.py reads the names of the cases from the enum.
#include "amd_params.h"

using al::bit_cast;
using al::u32;

// clang-format off
enum Case {
  kDpp, kDppMasked, kPermlane, kReadlane, kMbcnt, kRsq, kRcp, kExp2, kMed3, kPerm, kSad, kFp8, kFp4, kFp4x8,
  kLoad, kStore, kStoreConst, kUpdateConst, kLoadWide, kLoadStruct, kLoadVector, kCopy, kTable, kLocal, kDivide,
  kReverse, kOverwrite, kSameWord, kStale, kEarlyReturn, kTwoBarriers, kTwoExchanges,
  kSpin, kTrap, kRecurse, kOrder, kNeverWritten, kGuardedLds
};
// clang-format on

// Lanes from `a` on have ended. in[0] is the control, and the lanes' values start at 100.
AL_DEVICE u32 across_lanes(const Params& p, int lane) {
  const u32 value = 100 + lane, old = 7;
  switch (p.which) {
#ifdef AL_SIM  // a GPU takes these operands as constants only
    case kDpp:
      return __builtin_amdgcn_update_dpp(old, value, p.in[0], p.in[1], p.in[2], p.in[3]);
#endif
    case kDppMasked:
      return __builtin_amdgcn_update_dpp(old, value, 0x111, 0x5, 0x9, false);
#if AL_GFX >= 10
    case kPermlane:
      return __builtin_amdgcn_permlanex16(old, value, p.in[0], p.in[1], false, false);
#endif
    case kReadlane:
      return __builtin_amdgcn_readlane(value, p.in[0]);
    default:
      return __builtin_amdgcn_mbcnt_hi(p.in[1], __builtin_amdgcn_mbcnt_lo(p.in[0], 1000));
  }
}

// Each lane has nine operands.
AL_DEVICE u32 in_lane(const Params& p, const u32* in) {
  const auto f = [&](int i) { return bit_cast<float>(in[i]); };
  switch (p.which) {
    case kRsq:
      return bit_cast<u32>(__builtin_amdgcn_rsqf(f(0)));
    case kRcp:
      return bit_cast<u32>(__builtin_amdgcn_rcpf(f(0)));
    case kExp2:
      return bit_cast<u32>(al::arch::exp2(f(0)));
    case kSad:
      return __builtin_amdgcn_sad_u8(in[0], in[1], in[2]);
    case kMed3:
      return bit_cast<u32>(__builtin_amdgcn_fmed3f(f(0), f(1), f(2)));
#if AL_GFX_ID == 0x942 || AL_GFX_ID == 0x950 || AL_GFX >= 12
    case kFp8:
      return p.a ? __builtin_amdgcn_cvt_pk_fp8_f32(f(0), f(1), 0x12345678, true)
                 : __builtin_amdgcn_cvt_pk_fp8_f32(f(0), f(1), 0x12345678, false);
#endif
#if AL_GFX_ID == 0x950
    case kFp4:
      return p.a ? __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(0x12345678, f(0), f(1), f(2), 2)
                 : __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(0x12345678, f(0), f(1), f(2), 0);
#endif
#if AL_GFX_ID == 0x1250
    case kFp4x8:
      return __builtin_amdgcn_cvt_scalef32_pk8_fp4_f32(
          al::Vec<float, 8>{f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)}, f(8));
#endif
    default:
      return __builtin_amdgcn_perm(in[0], in[1], in[2]);
  }
}

// Raw pointers, as a user's kernel might have them.
AL_DEVICE void touch_memory(const Params& p) {
  struct Six {
    u32 at[6];
  };
  static constexpr u32 kPrimes[] = {2, 3, 5, 7, 11};
  const u32* volatile table = kPrimes;
  u32 local[4] = {1, 2, 3, 4};
  u32* input = const_cast<u32*>(p.in);
  if (p.which == kLoad) p.out[0] = p.in[p.a];
  if (p.which == kStore) p.out[p.a] = 1;
  if (p.which == kStoreConst) input[p.a] = 1;
  if (p.which == kUpdateConst) input[p.a] += 1;
  if (p.which == kLoadWide) al::store(p.out, al::load<8>(p.in + p.a));
  if (p.which == kLoadStruct) *reinterpret_cast<Six*>(p.out) = *reinterpret_cast<const Six*>(p.in + p.a);
  if (p.which == kLoadVector) al::arch::store(p.out, *reinterpret_cast<const al::Vec<u32, 4>*>(p.in + p.a));
  if (p.which == kCopy) __builtin_memcpy(p.out, p.in + p.a, 24);
  if (p.which == kTable) p.out[0] = table[p.a];
  if (p.which == kLocal) p.out[0] = local[p.a];
  if (p.which == kDivide) p.out[0] = 12 / p.a;
}

__attribute__((noinline))
#ifndef AL_SIM
__attribute__((device))
#endif
static u32 recurse(al::i64 depth) {
  volatile u32 frame[64] = {1};
  return depth ? recurse(depth - 1) + frame[depth & 63] : 0;
}

// A non-zero `a` plants the fault.
AL_DEVICE void cooperate(const Params& p, int lane, int lanes) {
  AL_SHARED u32 shared[1024], word;
  switch (p.which) {
    case kReverse:
      shared[lane] = lane;
      if (!p.a) al::barrier();
      p.out[lane] = shared[lanes - 1 - lane];
      break;
    case kOverwrite:
      shared[lane] = lane;
      al::barrier();
      p.out[lane] = shared[lanes - 1 - lane];
      if (!p.a) al::barrier();
      shared[lane] = 0;
      break;
    case kSameWord:
      if (lane == 0 || p.a) word = lane + 5;
      al::barrier();
      p.out[lane] = word;
      break;
    case kStale:
      if (al::block_x() == 0 || !p.a) shared[lane] = 1;
      al::barrier();
      p.out[lane] = shared[lane];
      break;
    case kEarlyReturn:
      if (p.a && lane == 70) return;
      al::barrier();
      break;
    case kTwoBarriers:
      if (p.a && lane >= 64) {
        al::barrier();
      } else {
        al::barrier();
      }
      break;
    case kTwoExchanges:
      p.out[lane] = p.a && lane % 2 ? al::arch::read_lane(1, 0) : al::wave_reduce(al::Sum{}, 1, 2);
      break;
    case kSpin:
      for (u32 i = 0; p.a && i != 1;) i += 2;
      break;
    case kTrap:
      if (p.a) __builtin_trap();
      break;
    case kRecurse:
      p.out[lane] = recurse(p.a ? 1 << 20 : 4);
      break;
    case kOrder:  // lists the waves as they run
      if (lane % al::kWave == 0) p.out[++p.out[0]] = al::block_x() * 100 + lane / al::kWave;
      break;
  }
}

AL_KERNEL(probe, p) {
  const int lane = al::thread_x(), index = al::block_x() * al::threads_x() + lane;
  AL_SHARED u32 unwritten[4], total;  // here an optimiser sees every use of them
  if (p.which == kNeverWritten) {
    if (p.a) p.out[lane] = unwritten[lane % 4];
  } else if (p.which == kGuardedLds) {
    if (lane == 0) total = 0;
    for (int i = 0; i < al::threads_x(); ++i) {
      if (lane == 0 || p.a) total += i;
    }
    al::barrier();
    p.out[lane] = total;
  } else if (p.which <= kMbcnt) {
    if (lane < p.a) p.out[lane] = across_lanes(p, lane);
  } else if (p.which <= kFp4x8) {
    p.out[index] = in_lane(p, p.in + index * 9);
  } else if (p.which <= kDivide) {
    touch_memory(p);
  } else {
    cooperate(p, lane, al::threads_x());
  }
}
