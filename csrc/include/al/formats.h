// The quantised number formats.
#pragma once

#include <al/target.h>

namespace al {

enum class Format { kInt8, kE4m3fn, kE4m3fnuz, kE2m1 };

// The fp8 that the target converts fastest.
#if AL_GFX == 9 && AL_GFX_ID >= 0x940 && AL_GFX_ID < 0x950
constexpr Format kNativeFp8 = Format::kE4m3fnuz;
#else
constexpr Format kNativeFp8 = Format::kE4m3fn;
#endif

// Whether the matrix tile multiplies those codes as they are.
#if (AL_GFX == 9 && AL_GFX_ID >= 0x940) || (AL_GFX == 12 && AL_GFX_ID < 0x1250)
#define AL_MATRIX_FP8 1
#else
#define AL_MATRIX_FP8 0
#endif
constexpr bool kMatrixFp8 = AL_MATRIX_FP8;

constexpr float largest_value(Format format) {
  return format == Format::kInt8 ? 127 : format == Format::kE4m3fn ? 448 : format == Format::kE4m3fnuz ? 240 : 6;
}

constexpr int codes_per_byte(Format format) { return format == Format::kE2m1 ? 2 : 1; }

}  // namespace al
