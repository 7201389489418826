// What lets a host compiler build amd.h for the simulator: the macros, and AMD's builtins with clang's signatures.
// Each is declared only for the GPUs that have it. csrc/sim defines them.
#pragma once

#include <al/target.h>

// An optimiser lifts loads of LDS out of their conditions, which would look like races. g++ does not at -Og.
#if defined(__clang__) && defined(AL_KERNEL_PASS)
#pragma clang optimize off
#define AL_DEVICE inline
#else
#define AL_DEVICE __attribute__((always_inline)) inline
#endif
// The simulator takes the module's thread-local storage for LDS. Without `used`, LDS never written would read as zero.
#define AL_SHARED __attribute__((used)) thread_local
#define AL_UNROLL
#define AL_NO_UNROLL
#define AL_KERNEL(name, p)                                                                  \
  static void al_body_##name(const al_params_##name& p);                                    \
  extern "C" void al_kernel_##name(const void* params, const al::Grid&, al::i64, al::i64) { \
    al::sim::allow_arguments(sizeof(al_params_##name));                                     \
    al_body_##name(*static_cast<const al_params_##name*>(params));                          \
  }                                                                                         \
  static void al_body_##name([[maybe_unused]] const al_params_##name& p)

#define AL_CALLER al::sim::Caller = al::sim::Caller(__builtin_FILE(), __builtin_LINE())
#define AL_ACCESS(address, bytes, store) \
  if constexpr (bytes > 16) al::sim::access(address, bytes, store)  // clang instruments nothing so wide

namespace al::sim {

// Notes where a lane calls from. A return address would not do: a host compiler both merges and duplicates calls.
struct Caller {
  Caller(const char* file, int line);
};

void allow_arguments(u64 bytes);  // lets lanes read so much of the launch's parameters
void access(const void* address, u64 bytes, bool store);
void* copy(void* to, const void* from, u64 bytes);
void* fill(void* to, int byte, u64 bytes);
[[noreturn]] void trap();

#define AL_SIM_VECTOR(name, T, n) typedef T name##n __attribute__((vector_size(sizeof(T) * n)))
#define AL_SIM_VECTORS(name, T) \
  AL_SIM_VECTOR(name, T, 2);    \
  AL_SIM_VECTOR(name, T, 4);    \
  AL_SIM_VECTOR(name, T, 8);    \
  AL_SIM_VECTOR(name, T, 16)
AL_SIM_VECTORS(Floats, float);
AL_SIM_VECTORS(Halves, _Float16);
AL_SIM_VECTORS(Shorts, short);  // bf16, also where clang takes __bf16
AL_SIM_VECTOR(Codes, int, 2);   // eight of fp8, as is the next
using Codes = long;
using Single = float;

}  // namespace al::sim

#ifdef AL_KERNEL_PASS  // g++ would expand these where no check sees them
#define __builtin_memcpy al::sim::copy
#define __builtin_memmove al::sim::copy
#define __builtin_memset al::sim::fill
#define __builtin_trap al::sim::trap
#endif

unsigned __builtin_amdgcn_workitem_id_x();
unsigned __builtin_amdgcn_workitem_id_y();
unsigned short __builtin_amdgcn_workgroup_size_x();
unsigned short __builtin_amdgcn_workgroup_size_y();
unsigned __builtin_amdgcn_workgroup_id_x();
unsigned __builtin_amdgcn_workgroup_id_y();

inline void __builtin_amdgcn_fence(int, const char*) {}
void __builtin_amdgcn_s_barrier();

int __builtin_amdgcn_update_dpp(int old, int value, int control, int row_mask, int bank_mask, bool bound_ctrl);
int __builtin_amdgcn_ds_bpermute(int byte, int value);
int __builtin_amdgcn_ds_swizzle(int value, int pattern);
int __builtin_amdgcn_readlane(int value, int lane);
unsigned __builtin_amdgcn_mbcnt_lo(unsigned mask, unsigned add);
unsigned __builtin_amdgcn_mbcnt_hi(unsigned mask, unsigned add);
#if AL_GFX >= 10
unsigned __builtin_amdgcn_permlanex16(unsigned old, unsigned value, unsigned select_low, unsigned select_high,
                                      bool fetch_inactive, bool bound_ctrl);
#endif

float __builtin_amdgcn_rsqf(float x);
float __builtin_amdgcn_rcpf(float x);
float __builtin_amdgcn_exp2f(float x);
float __builtin_amdgcn_fmed3f(float a, float b, float c);
unsigned __builtin_amdgcn_sad_u8(unsigned a, unsigned b, unsigned sum);
unsigned __builtin_amdgcn_perm(unsigned high, unsigned low, unsigned selectors);
#if (AL_GFX == 9 && AL_GFX_ID >= 0x940) || AL_GFX >= 12
int __builtin_amdgcn_cvt_pk_fp8_f32(float first, float second, int old, bool high_half);
al::sim::Floats2 __builtin_amdgcn_cvt_pk_f32_fp8(int word, bool high_half);
#endif
#if AL_GFX_ID == 0x950
unsigned __builtin_amdgcn_cvt_scalef32_pk_fp4_f32(unsigned old, float first, float second, float scale, int byte);
#endif
#if AL_GFX_ID >= 0x1250
unsigned __builtin_amdgcn_cvt_scalef32_pk8_fp4_f32(const al::sim::Floats8& values, float scale);
#endif

#if AL_GFX_ID < 0x1250
float __builtin_amdgcn_fdot2(al::sim::Halves2 a, al::sim::Halves2 b, float c, bool clamp);
#endif
#if AL_GFX_ID == 0x950 || (AL_GFX >= 11 && AL_GFX_ID < 0x1250)
float __builtin_amdgcn_fdot2_f32_bf16(al::sim::Shorts2 a, al::sim::Shorts2 b, float c, bool clamp);
#endif

// The signatures of the matrix instructions. Wide vectors go by reference, whatever the host's ISA.
#define AL_SIM_MFMA(name, Operand)                                                                              \
  al::sim::Floats4 __builtin_amdgcn_mfma_f32_##name(al::sim::Operand a, al::sim::Operand b, al::sim::Floats4 c, \
                                                    int cbsz, int abid, int blgp)
#define AL_SIM_WMMA(name, Operand)                                                                        \
  al::sim::Floats8 __builtin_amdgcn_wmma_f32_##name(const al::sim::Operand& a, const al::sim::Operand& b, \
                                                    const al::sim::Floats8& c)
#define AL_SIM_WMMA32(name, Operand)                                                                         \
  al::sim::Floats8 __builtin_amdgcn_wmma_f32_##name(bool negate_a, const al::sim::Operand& a, bool negate_b, \
                                                    const al::sim::Operand& b, short c_mode,                 \
                                                    const al::sim::Floats8& c, bool, bool)
#if AL_MFMA
AL_SIM_MFMA(16x16x16f16, Halves4);
AL_SIM_MFMA(16x16x16bf16_1k, Shorts4);
AL_SIM_MFMA(16x16x4f32, Single);
#endif
#if AL_GFX == 9 && AL_GFX_ID >= 0x940
AL_SIM_MFMA(16x16x32_fp8_fp8, Codes);
#endif
#if AL_GFX_ID == 0x950
AL_SIM_MFMA(16x16x32_f16, Halves8);
AL_SIM_MFMA(16x16x32_bf16, Shorts8);
#elif AL_GFX_ID >= 0x1250
AL_SIM_WMMA32(16x16x32_f16, Halves16);
AL_SIM_WMMA32(16x16x32_bf16, Shorts16);
#elif AL_GFX == 12
AL_SIM_WMMA(16x16x16_f16_w32_gfx12, Halves8);
AL_SIM_WMMA(16x16x16_bf16_w32_gfx12, Shorts8);
AL_SIM_WMMA(16x16x16_fp8_fp8_w32_gfx12, Codes2);
#elif AL_GFX == 11
AL_SIM_WMMA(16x16x16_f16_w32, Halves16);
AL_SIM_WMMA(16x16x16_bf16_w32, Shorts16);
#endif
