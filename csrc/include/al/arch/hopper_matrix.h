// Hopper's wgmma. Four waves add A, of 64 rows, times B transposed, of Width rows, to their sums. Both are 32 bytes
// deep.
//
// In wave w, with g = lane / 4 and q = lane % 4, sums[4j + 2i + e] is the element [16w + 8i + g, 8j + 2q + e]. An A in
// registers is laid out as for mma: word 2h + i has the columns 8h + 2q and the next, of row 16w + 8i + g.
#pragma once

#include <al/convert.h>

namespace al::hopper {

// Describes an operand in shared memory: swizzled rows of 128 bytes, from a multiple of 1024. Adding n moves it on by
// 16n bytes. A transposed one lies in boxes of 64 x 64.
AL_DEVICE u32 operand_at(u32 address) {
  constexpr u32 kNextBox = 8192 >> 4;
  return (address >> 4 & 0x3fff) | kNextBox << 16;
}

// The upper half of each descriptor: 1024 bytes to the next 8 rows, and the swizzle.
#define AL_DESCRIBE(name, number) ".reg .b64 " name "; mov.b64 " name ", {%" #number ", 0x40000040}; "

// Multiplies run in the background, in groups. Registers that they use must be touched only outside these calls.
AL_DEVICE void begin_multiplies() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
AL_DEVICE void end_multiplies() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int Pending>
AL_DEVICE void wait_for_multiplies() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving a use of the sums past those calls.
template <int N>
AL_DEVICE void hold(float (&sums)[N]) {
  AL_EACH (i, N) asm volatile("" : "+f"(sums[i])::"memory");
}
template <int N>
AL_DEVICE void hold(u32 (&words)[N]) {
  AL_EACH (i, N) asm volatile("" : "+r"(words[i])::"memory");
}

// multiply<T, TransposedA, TransposedB>(sums, a, b, add), where u8 stands for e4m3fn. Without `add` it overwrites.
template <int Width>
struct Wide;

#define AL_NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define AL_NAMES_16 AL_NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define AL_NAMES_24 AL_NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define AL_NAMES_32 AL_NAMES_24 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define AL_NAMES_40 AL_NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define AL_NAMES_48 AL_NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define AL_NAMES_56 AL_NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define AL_NAMES_64 AL_NAMES_56 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define AL_NAMES_72 AL_NAMES_64 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define AL_NAMES_80 AL_NAMES_72 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define AL_NAMES_88 AL_NAMES_80 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define AL_NAMES_96 AL_NAMES_88 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define AL_NAMES_104 AL_NAMES_96 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define AL_NAMES_112 AL_NAMES_104 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define AL_NAMES_120 AL_NAMES_112 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define AL_NAMES_128 AL_NAMES_120 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define AL_SUMS_2(i) "+f"(sums[i]), "+f"(sums[i + 1])
#define AL_SUMS_8(i) AL_SUMS_2(i), AL_SUMS_2(i + 2), AL_SUMS_2(i + 4), AL_SUMS_2(i + 6)
#define AL_SUMS_16(i) AL_SUMS_8(i), AL_SUMS_8(i + 8)
#define AL_SUMS_32(i) AL_SUMS_16(i), AL_SUMS_16(i + 16)
#define AL_SUMS_64(i) AL_SUMS_32(i), AL_SUMS_32(i + 32)

#define AL_WGMMA(width, count, types, n0, n1, a_described, a, tail)                  \
  "{.reg .pred add; setp.ne.b32 add, %" #n0 ", 0; " AL_DESCRIBE("b", n1) a_described \
      "wgmma.mma_async.sync.aligned.m64n" #width types " {" AL_NAMES_##count "}, " a ", b, add, 1, 1" tail ";}"
#define AL_FROM_SHARED(width, count, types, n0, n1, n2, tail, ...)                    \
  asm volatile(AL_WGMMA(width, count, types, n0, n1, AL_DESCRIBE("a", n2), "a", tail) \
               : __VA_ARGS__                                                          \
               : "r"(int(add)), "r"(b), "r"(a), "n"(int(TransposedA)), "n"(int(TransposedB)))
#define AL_FROM_REGISTERS(width, count, types, n0, n1, words, tail, ...)      \
  asm volatile(AL_WGMMA(width, count, types, n0, n1, "", "{" words "}", tail) \
               : __VA_ARGS__                                                  \
               : "r"(int(add)), "r"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "n"(int(TransposedB)))

// n0 to n6 number the operands after the sums.
#define AL_WIDTH(width, count, n0, n1, n2, n3, n4, n5, n6, ...)                                                        \
  template <>                                                                                                          \
  struct Wide<width> {                                                                                                 \
    template <class T, bool TransposedA = false, bool TransposedB = false>                                             \
    static AL_DEVICE void multiply(float (&sums)[count], u32 a, u32 b, bool add) {                                     \
      if constexpr (kSame<T, u8>) {                                                                                    \
        AL_FROM_SHARED(width, count, "k32.f32.e4m3.e4m3", n0, n1, n2, "", __VA_ARGS__);                                \
      } else if constexpr (kSame<T, f16>) {                                                                            \
        AL_FROM_SHARED(width, count, "k16.f32.f16.f16", n0, n1, n2, ", %" #n3 ", %" #n4, __VA_ARGS__);                 \
      } else {                                                                                                         \
        AL_FROM_SHARED(width, count, "k16.f32.bf16.bf16", n0, n1, n2, ", %" #n3 ", %" #n4, __VA_ARGS__);               \
      }                                                                                                                \
    }                                                                                                                  \
    template <class T, bool TransposedB = false>                                                                       \
    static AL_DEVICE void multiply(float (&sums)[count], Vec<u32, 4> a, u32 b, bool add) {                             \
      if constexpr (kSame<T, f16>) {                                                                                   \
        AL_FROM_REGISTERS(width, count, "k16.f32.f16.f16", n0, n1, "%" #n2 ", %" #n3 ", %" #n4 ", %" #n5, ", %" #n6,   \
                          __VA_ARGS__);                                                                                \
      } else {                                                                                                         \
        AL_FROM_REGISTERS(width, count, "k16.f32.bf16.bf16", n0, n1, "%" #n2 ", %" #n3 ", %" #n4 ", %" #n5, ", %" #n6, \
                          __VA_ARGS__);                                                                                \
      }                                                                                                                \
    }                                                                                                                  \
  };

AL_WIDTH(16, 8, 8, 9, 10, 11, 12, 13, 14, AL_SUMS_8(0))
AL_WIDTH(32, 16, 16, 17, 18, 19, 20, 21, 22, AL_SUMS_16(0))
AL_WIDTH(64, 32, 32, 33, 34, 35, 36, 37, 38, AL_SUMS_32(0))
AL_WIDTH(96, 48, 48, 49, 50, 51, 52, 53, 54, AL_SUMS_32(0), AL_SUMS_16(32))
AL_WIDTH(128, 64, 64, 65, 66, 67, 68, 69, 70, AL_SUMS_64(0))
AL_WIDTH(160, 80, 80, 81, 82, 83, 84, 85, 86, AL_SUMS_64(0), AL_SUMS_16(64))
AL_WIDTH(192, 96, 96, 97, 98, 99, 100, 101, 102, AL_SUMS_64(0), AL_SUMS_32(64))
AL_WIDTH(256, 128, 128, 129, 130, 131, 132, 133, 134, AL_SUMS_64(0), AL_SUMS_64(64))

}  // namespace al::hopper
