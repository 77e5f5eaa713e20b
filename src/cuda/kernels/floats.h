// Conversions of floats, held as their bits, with the host's results.
//
// The hardware rounds. PTX does not say which NaN it gives, so NaNs are made by hand: quiet, with
// the source's sign and the top of its payload.

#pragma once

#include "arguments.h"

#define REGISTER_u32 "r"
#define REGISTER_u64 "l"
#define CONVERSION(name, From, To, instruction)                                                   \
    INLINE To name(From x) {                                                                      \
        To y;                                                                                     \
        asm("cvt." instruction " %0, %1;" : "=" REGISTER_##To(y) : REGISTER_##From(x));           \
        return y;                                                                                 \
    }

// These give any NaN for a NaN. A float16 lies in the low half of its register.
CONVERSION(widen_f16, u32, u32, "f32.f16")
CONVERSION(widen_f32, u32, u64, "f64.f32")
CONVERSION(round_to_f16, u32, u32, "rn.f16.f32")
CONVERSION(round_to_f32, u64, u32, "rn.f32.f64")
CONVERSION(truncate_to_f32, u64, u32, "rz.f32.f64")

// Conversions to and from the integers of one width. Those from floats saturate.
template <typename Bits> struct Integers;

#define INTEGERS(Bits, SignedType, width)                                                         \
    template <> struct Integers<Bits> {                                                           \
        typedef SignedType Signed;                                                                \
        CONVERSION(signed_to_f32, Bits, u32, "rn.f32.s" width)                                    \
        CONVERSION(unsigned_to_f32, Bits, u32, "rn.f32.u" width)                                  \
        CONVERSION(truncate_signed_to_f32, Bits, u32, "rz.f32.s" width)                           \
        CONVERSION(truncate_unsigned_to_f32, Bits, u32, "rz.f32.u" width)                         \
        CONVERSION(signed_to_f64, Bits, u64, "rn.f64.s" width)                                    \
        CONVERSION(unsigned_to_f64, Bits, u64, "rn.f64.u" width)                                  \
        CONVERSION(f32_to_signed, u32, Bits, "rzi.s" width ".f32")                                \
        CONVERSION(f32_to_unsigned, u32, Bits, "rzi.u" width ".f32")                              \
        CONVERSION(f64_to_signed, u64, Bits, "rzi.s" width ".f64")                                \
        CONVERSION(f64_to_unsigned, u64, Bits, "rzi.u" width ".f64")                              \
    };
INTEGERS(u32, int, "32")
INTEGERS(u64, i64, "64")

INLINE bool is_nan(u32 x) { return isnan(__uint_as_float(x)); }
INLINE bool is_nan(u64 x) { return isnan(__longlong_as_double(x)); }

// One comparison and one choice, where the compiler would branch.
INLINE u32 if_nan(u32 x, u32 nan, u32 number) {
    asm("{\n.reg .pred is_nan;\nsetp.nan.f32 is_nan, %1, %1;\nselp.b32 %0, %2, %3, is_nan;\n}"
        : "=r"(number) : "r"(x), "r"(nan), "r"(number));
    return number;
}

// Each nibble of `picks` chooses a byte of `x`, or if 8 is added to it, that byte's sign.
INLINE u32 pick_bytes(u32 x, u32 picks) {
    asm("prmt.b32 %0, %0, 0, %1;" : "+r"(x) : "r"(picks));
    return x;
}

INLINE u32 widen_nan(u32 f16) { return pick_bytes(f16, 0x9910) << 13 | 0x7fc00000; }

INLINE u32 f16_to_f32(u32 x) {
    const u32 widened = widen_f16(x);
    return if_nan(widened, widen_nan(x), widened);
}

INLINE u32 f32_to_f16(u32 x) { return if_nan(x, (x >> 16 & 0x8000) | (x >> 13 & 0x3ff) | 0x7e00, round_to_f16(x)); }

// The nearest bfloat16, ties to even, in the high half. Older GPUs have no instruction for it.
INLINE u32 round_to_high_half(u32 x) { return x + 0x7fff + (x >> 16 & 1); }

INLINE u32 f32_to_bf16(u32 x) { return if_nan(x, x | 0x00400000, round_to_high_half(x)) >> 16; }

INLINE u32 f16_to_bf16(u32 x) {
    const u32 widened = widen_f16(x);
    return if_nan(widened, widen_nan(x), round_to_high_half(widened)) >> 16;
}

INLINE u64 f32_to_f64(u32 x) { return is_nan(x) ? (u64)(int)x << 29 | 0x7ff8ull << 48 : widen_f32(x); }

INLINE u32 narrow_nan(u64 x) { return (x >> 32 & 0x80000000) | (x >> 29 & 0x7fffff) | 0x7fc00000; }

INLINE u32 f64_to_f32(u64 x) { return is_nan(x) ? narrow_nan(x) : round_to_f32(x); }

// Truncates, and sets the last bit if anything was lost. Rounding that to a 16-bit float gives what
// rounding the original once would.
INLINE u32 f64_to_odd_f32(u64 x) {
    const u32 truncated = truncate_to_f32(x);
    return is_nan(x) ? narrow_nan(x) : truncated | (widen_f32(truncated) != x);
}
