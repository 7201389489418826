// The builtins that tell lanes apart or join them, after AMD's ISA manuals (CDNA 2 to 4, RDNA 3).
#pragma once

#include "machine.h"

namespace al::sim {

inline int lane_id() { return session.lane->index % kWaveLanes; }

// The lane that lane `n` reads under a DPP control, or -1 if that is out of range.
inline int dpp_source(int control, int n) {
  const int row = n & ~15, column = n & 15, count = control & 15, group = control & ~15;
  if (control >= 0 && control <= 0xff) return (n & ~3) + (control >> n % 4 * 2 & 3);     // quad_perm
  if (group == 0x100 && count) return column + count < 16 ? n + count : -1;              // row_shl
  if (group == 0x110 && count) return column >= count ? n - count : -1;                  // row_shr
  if (group == 0x120 && count) return row + ((column - count) & 15);                     // row_ror
  if (control == 0x140) return n ^ 15;                                                   // row_mirror
  if (control == 0x141) return n ^ 7;                                                    // row_half_mirror
  if (group == 0x150 && (AL_GFX_ID == 0x90a || AL_GFX_ID >= 0x940)) return row + count;  // row_newbcast, row_share
  if (AL_GFX >= 10) {
    if (group == 0x160) return n ^ count;  // row_xmask
  } else {
    if (control == 0x130) return n < 63 ? n + 1 : -1;  // wave_shl
    if (control == 0x134) return (n + 1) & 63;         // wave_rol
    if (control == 0x138) return n - 1;                // wave_shr
    if (control == 0x13c) return (n - 1) & 63;         // wave_ror
    if (control == 0x142) return row - 1;              // row_bcast:15
    if (control == 0x143) return n > 31 ? 31 : -1;     // row_bcast:31
  }
  fail("gfx%x has no DPP control %#x", AL_GFX_ID, control);
}

Caller::Caller(const char* file, int line) { session.lane->file = file, session.lane->line = line; }

}  // namespace al::sim

using namespace al::sim;

unsigned __builtin_amdgcn_workitem_id_x() { return session.lane->index % session.machine->grid->threads_x; }
unsigned __builtin_amdgcn_workitem_id_y() { return session.lane->index / session.machine->grid->threads_x; }
unsigned short __builtin_amdgcn_workgroup_size_x() { return session.machine->grid->threads_x; }
unsigned short __builtin_amdgcn_workgroup_size_y() { return session.machine->grid->threads_y; }
unsigned __builtin_amdgcn_workgroup_id_x() { return session.machine->block % session.machine->grid->blocks_x; }
unsigned __builtin_amdgcn_workgroup_id_y() { return session.machine->block / session.machine->grid->blocks_x; }

void __builtin_amdgcn_s_barrier() { suspend(*session.lane, Lane::kAtBarrier); }

// The masks choose the lanes that write: by rows of 16, and by banks of 4 within each row.
int __builtin_amdgcn_update_dpp(int old, int value, int control, int row_mask, int bank_mask, bool bound_ctrl) {
  const int n = lane_id();
  al::u32 fetched;
  const bool valid = exchange("DPP", control, value, dpp_source(control, n), fetched);
  if (!(row_mask >> n / 16 & bank_mask >> n / 4 % 4 & 1)) return old;
  return valid ? fetched : bound_ctrl ? 0 : old;
}

// Within each 32 lanes, the pattern has five bits each for an and, an or and an exclusive or with the lane's number.
int __builtin_amdgcn_ds_swizzle(int value, int pattern) {
  if (pattern >> 15) fail("only the bit masks of ds_swizzle are simulated, not the pattern %#x", pattern);
  const int source = ((lane_id() & (pattern | 32)) | (pattern >> 5 & 31)) ^ pattern >> 10;
  al::u32 fetched;
  return exchange("ds_swizzle", pattern, value, source, fetched) ? fetched : 0;
}

// An inactive lane gives zero.
int __builtin_amdgcn_ds_bpermute(int byte, int value) {
  al::u32 fetched;
  return exchange("ds_bpermute", 0, value, byte / 4 & (kWaveLanes - 1), fetched) ? fetched : 0;
}

// The instruction ignores EXEC, but an inactive lane's register holds nothing that the source code defines.
int __builtin_amdgcn_readlane(int value, int lane) {
  al::u32 fetched;
  if (!exchange("readlane", lane, value, lane & (kWaveLanes - 1), fetched)) fail("readlane of inactive lane %d", lane);
  return fetched;
}

#if AL_GFX >= 10
unsigned __builtin_amdgcn_permlanex16(unsigned old, unsigned value, unsigned select_low, unsigned select_high,
                                      bool fetch_inactive, bool bound_ctrl) {
  const al::u64 selects = al::u64(select_high) << 32 | select_low;
  const int n = lane_id(), source = (~n & 16) + (selects >> n % 16 * 4 & 15);
  al::u32 fetched;
  if (exchange("permlanex16", selects, value, source, fetched)) return fetched;
  if (fetch_inactive) fail("permlanex16 of inactive lane %d", source);
  return bound_ctrl ? 0 : old;
}
#endif

unsigned __builtin_amdgcn_mbcnt_lo(unsigned mask, unsigned add) {
  return __builtin_popcount(mask & ((al::u64(1) << lane_id()) - 1)) + add;
}

unsigned __builtin_amdgcn_mbcnt_hi(unsigned mask, unsigned add) {
  return __builtin_popcount(mask & ((al::u64(1) << lane_id()) - 1) >> 32) + add;
}
