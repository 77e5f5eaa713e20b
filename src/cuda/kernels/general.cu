// The kernels that take any layout and any format, one position at a time.
//
// They cast with integer arithmetic only, so that every GPU gives the same bits as the host.

#include "arguments.h"

typedef Vector<u64, 2> u128;

// This thread's first position in each group; its others follow at steps of THREADS.
#define FOR_EACH_GROUP(first)                                                                     \
    for (u64 first = (u64)blockIdx.x * THREADS * POSITIONS_PER_THREAD + threadIdx.x;              \
         first < a.count; first += (u64)gridDim.x * THREADS * POSITIONS_PER_THREAD)

// ---- Moving bytes

template <typename T> INLINE void gather(const Arguments &a) {
    FOR_EACH_GROUP(first) {
        T values[POSITIONS_PER_THREAD];
        i64 destinations[POSITIONS_PER_THREAD];
        // All loads are in flight before the first store waits for one.
#pragma unroll
        for (int k = 0; k < POSITIONS_PER_THREAD; k++) {
            if (first + k * THREADS < a.count) {
                Offsets at = locate(a, first + k * THREADS);
                destinations[k] = at.dst;
                values[k] = *(const T *)(a.src + at.src);
            }
        }
#pragma unroll
        for (int k = 0; k < POSITIONS_PER_THREAD; k++)
            if (first + k * THREADS < a.count) *(T *)(a.dst + destinations[k]) = values[k];
    }
}

template <typename T> INLINE void fill(const Arguments &a, T value) {
    FOR_EACH_GROUP(first) {
#pragma unroll 1
        for (int k = 0; k < POSITIONS_PER_THREAD && first + k * THREADS < a.count; k++)
            *(T *)(a.dst + locate(a, first + k * THREADS).dst) = value;
    }
}

// ---- Casts

// Numbered as in arguments.rs.
enum Family {
    BOOL, SIGNED, UNSIGNED, IEEE, NAN_FOR_ALL_ONES, NAN_FOR_NEGATIVE_ZERO, FINITE_ONLY, EXPONENT_ONLY
};

enum Kind { FINITE, INFINITE, NOT_A_NUMBER };

// Exactly (-1)^negative * magnitude * 2^exponent. A NaN's magnitude is its payload, from the top.
struct Number {
    u32 kind, negative;
    int exponent;
    u64 magnitude;
};

INLINE u64 low_bits(u32 count) { return ~0ull >> (64 - count); }

INLINE bool is_float(const Format &format) { return format.family >= IEEE; }

// The greatest finite code, without its sign.
INLINE u64 greatest_code(const Format &format) {
    u64 all_ones = low_bits(format.bits - 1);
    if (format.family == IEEE) return all_ones - (1ull << format.mantissa_bits);
    return all_ones - (format.family == NAN_FOR_ALL_ONES);
}

INLINE Number decode_integer(const Format &format, u64 code, bool negated) {
    bool is_signed = format.family == SIGNED;
    u32 unused = 64 - format.bits;
    u64 value = format.family == BOOL ? code != 0 : is_signed ? (i64)(code << unused) >> unused : code;
    if (negated) {
        // Wraps in the type that the host negates in, where narrow integers are signed bytes.
        is_signed |= format.bits < 8;
        unused = format.bits < 8 ? 56 : unused;
        value = is_signed ? (i64)((0 - value) << unused) >> unused : (0 - value) << unused >> unused;
    }
    bool negative = is_signed && (i64)value < 0;
    return {FINITE, negative, 0, negative ? 0 - value : value};
}

INLINE Number decode_float(const Format &format, u64 code, bool negated) {
    const u64 quiet = 1ull << 63;
    if (format.family == EXPONENT_ONLY)
        return code == 255 ? Number{NOT_A_NUMBER, negated, 0, quiet} : Number{FINITE, negated, (int)code - 127, 1};
    const u32 sign = code >> (format.bits - 1), negative = sign ^ negated;
    const u64 rest = code & low_bits(format.bits - 1), fraction = rest & low_bits(format.mantissa_bits);
    if (format.family == IEEE && rest == greatest_code(format) + 1) return {INFINITE, negative, 0, 0};
    if (rest > greatest_code(format) || (format.family == NAN_FOR_NEGATIVE_ZERO && sign && !rest))
        return {NOT_A_NUMBER, negative, 0, format.bits > 8 ? fraction << (64 - format.mantissa_bits) : quiet};
    const int field = rest >> format.mantissa_bits;
    const int exponent = (field ? field : 1) - (int)(format.bias + format.mantissa_bits);
    return {FINITE, negative, exponent, field ? fraction | 1ull << format.mantissa_bits : fraction};
}

INLINE u64 encode_integer(const Format &format, Number x, bool saturates) {
    if (format.family == BOOL) return x.kind != FINITE || x.magnitude != 0;
    u64 magnitude = x.magnitude;
    if (saturates) {
        if (x.kind == NOT_A_NUMBER) return 0;
        u64 limit = low_bits(format.bits) >> (format.family == SIGNED);
        if (x.negative) limit = format.family == SIGNED ? limit + 1 : 0;
        if (x.kind == INFINITE || (magnitude && x.exponent > __clzll(magnitude))) magnitude = limit;
        else if (x.exponent >= 0) magnitude <<= x.exponent & 63;
        else magnitude = x.exponent > -64 ? magnitude >> -x.exponent : 0;
        if (magnitude > limit) magnitude = limit;
    }
    return (x.negative ? 0 - magnitude : magnitude) & low_bits(format.bits);
}

INLINE u64 encode_float(const Format &format, Number x, bool quiets) {
    // With its leading one at the top, the value is 1.f * 2^power.
    const int zeros = x.magnitude ? __clzll(x.magnitude) : 0, power = x.exponent + 63 - zeros;
    const u64 aligned = x.magnitude << zeros;
    if (format.family == EXPONENT_ONLY) {
        if (x.kind != FINITE || x.negative || !x.magnitude) return 255;
        int code = power + 127 + (int)(aligned >> 62 & 1);
        return code < 0 ? 0 : code > 255 ? 255 : code;
    }
    const u64 sign_bit = 1ull << (format.bits - 1), sign = x.negative ? sign_bit : 0;
    const u64 greatest = greatest_code(format);
    u64 code = greatest + 1;
    if (x.kind == NOT_A_NUMBER) {
        if (format.family == FINITE_ONLY) return sign ^ sign_bit;
        u64 payload = (format.bits > 8 ? x.magnitude : 0) | (u64)quiets << 63;
        if (format.family == IEEE) return sign | code | payload >> (64 - format.mantissa_bits);
    } else if (x.kind == FINITE && power <= (int)format.bias + 4) {
        const int field = power + (int)format.bias, subnormal_by = field < 1 ? 1 - field : 0;
        const int dropped = 63 - (int)format.mantissa_bits + subnormal_by;
        code = 0;
        if (x.magnitude && dropped <= 64) {
            const u64 kept = dropped < 64 ? aligned >> dropped : 0, lost = aligned << (64 - dropped);
            // The leading one carries into the exponent field, and so does rounding up.
            code = ((u64)(field + subnormal_by - 1) << format.mantissa_bits) + kept;
            code += (lost | (kept & 1)) > 1ull << 63;
        }
    } else if (x.kind == FINITE && !x.magnitude) {
        code = 0;
    }
    const u64 ceiling = greatest + (format.family != FINITE_ONLY);
    if (code > ceiling) code = ceiling;
    return format.family == NAN_FOR_NEGATIVE_ZERO && !code ? 0 : sign | code;
}

INLINE u64 load(const u8 *base, i64 offset, const Format &format, bool swapped) {
    const u32 size = (format.bits + 7) / 8;
    u64 code = 0;
    if (format.packed) {
        const u32 shift = offset & 7;
        code = base[offset >> 3] | (shift + format.bits > 8 ? base[(offset >> 3) + 1] << 8 : 0);
        code >>= shift;
    } else if (format.aligned && !swapped) {
        const u8 *at = base + offset;
        code = size == 1 ? *at : size == 2 ? *(const u16 *)at : size == 4 ? *(const u32 *)at : *(const u64 *)at;
    } else {
#pragma unroll 1
        for (u32 k = 0; k < size; k++) code |= (u64)base[offset + (swapped ? size - 1 - k : k)] << 8 * k;
    }
    return code & low_bits(format.bits);
}

INLINE void store(u8 *base, i64 offset, const Format &format, u64 code) {
    const u32 size = (format.bits + 7) / 8;
    if (format.packed) {
        // Other threads write other bits of the same bytes.
        const u64 address = (u64)(base + (offset >> 3));
        const u32 shift = address % 4 * 8 + (offset & 7);
        u32 *word = (u32 *)(address - address % 4);
        for (u64 mask = low_bits(format.bits) << shift, bits = code << shift; mask; mask >>= 32, bits >>= 32, word++) {
            atomicAnd(word, ~(u32)mask);
            atomicOr(word, (u32)bits);
        }
    } else if (format.aligned) {
        u8 *at = base + offset;
        if (size == 1) *at = code;
        else if (size == 2) *(u16 *)at = code;
        else if (size == 4) *(u32 *)at = code;
        else *(u64 *)at = code;
    } else {
#pragma unroll 1
        for (u32 k = 0; k < size; k++) base[offset + k] = code >> 8 * k;
    }
}

INLINE u64 cast(const Format &from, const Format &to, u64 code, bool negated, bool is_encoded) {
    const bool is_same = from.family == to.family && from.bits == to.bits && from.bias == to.bias;
    if (is_same && !is_encoded && from.family != BOOL) return code;
    Number x = is_float(from) ? decode_float(from, code, negated) : decode_integer(from, code, negated);
    if (!is_float(to)) return encode_integer(to, x, is_float(from));
    // On the host, a signalling NaN survives where no floating-point conversion touches it.
    const bool is_untouched = is_float(from) && from.bits >= 16 && to.bits >= 32 && from.bias == to.bias;
    return encode_float(to, x, !is_untouched);
}

INLINE void convert(const Arguments &a) {
    const Format &from = a.from, &to = a.to;
    const bool swapped = a.swapped, negated = a.negated, conjugated = a.conjugated;
    FOR_EACH_GROUP(first) {
#pragma unroll 1
        for (int k = 0; k < POSITIONS_PER_THREAD && first + k * THREADS < a.count; k++) {
            const Offsets at = locate(a, first + k * THREADS);
#pragma unroll 1
            for (u32 part = 0; part < to.parts; part++) {
                u64 code = 0;
                if (part < from.parts) {
                    code = load(a.src, at.src + part * from.bits / 8, from, swapped);
                    code = cast(from, to, code, negated != (conjugated && part), negated || conjugated);
                }
                store(a.dst, at.dst + part * to.bits / 8, to, code);
            }
        }
    }
}

// ---- Entry points

KERNEL(gather_1, gather<u8>(a))
KERNEL(gather_2, gather<u16>(a))
KERNEL(gather_4, gather<u32>(a))
KERNEL(gather_8, gather<u64>(a))
KERNEL(gather_16, gather<u128>(a))

KERNEL(fill_1, fill<u8>(a, a.pattern[0]))
KERNEL(fill_2, fill<u16>(a, a.pattern[0]))
KERNEL(fill_4, fill<u32>(a, a.pattern[0]))
KERNEL(fill_8, fill<u64>(a, a.pattern[0]))
KERNEL(fill_16, fill<u128>(a, u128{a.pattern[0], a.pattern[1]}))

KERNEL(convert_any, convert(a))
