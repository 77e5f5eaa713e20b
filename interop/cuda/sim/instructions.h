// The meaning of PTX instructions, after NVIDIA's manual. T is the instruction's type.
//
// Registers hold bits. Where the manual leaves a NaN unspecified, it loses its sign and payload.

#pragma once

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "kernels.h"

namespace ptx {

using sim::Space;

typedef bool pred;
typedef uint8_t u8, b8;
typedef uint16_t u16, b16;
typedef uint32_t u32, b32;
typedef uint64_t u64, b64;
typedef int8_t s8;
typedef int16_t s16;
typedef int32_t s32;
typedef int64_t s64;
typedef float f32;
typedef double f64;
enum class f16 : u16 {};

template <typename T> constexpr u32 BITS = sizeof(T) * 8;

// A register as an operand of type T, and a result as a register's bits.
template <typename T> T as(u64 bits) {
    if constexpr (std::is_same_v<T, f32>) return std::bit_cast<f32>(u32(bits));
    else if constexpr (std::is_same_v<T, f64>) return std::bit_cast<f64>(bits);
    else return T(bits);
}
template <typename T> u64 bits_of(T x) {
    if constexpr (std::is_same_v<T, f32>) return std::bit_cast<u32>(x);
    else if constexpr (std::is_same_v<T, f64>) return std::bit_cast<u64>(x);
    else return u64(x);
}

template <typename T> T any_nan() { return as<T>(~0ull >> (65 - BITS<T>)); }

// ---- Integers. Arithmetic wraps.

template <typename T> T mov(T a) { return a; }
template <typename T> T add(T a, T b) { return u64(a) + u64(b); }
template <typename T> T sub(T a, T b) { return u64(a) - u64(b); }
template <typename T> T neg(T a) { return 0 - u64(a); }
template <typename T> T mul_lo(T a, T b) { return u64(a) * u64(b); }
template <typename T> T mad_lo(T a, T b, T c) { return u64(a) * u64(b) + u64(c); }
template <typename T> u64 mul_wide(T a, T b) { return u64(a) * u64(b); }
template <typename T> u64 mad_wide(T a, T b, u64 c) { return mul_wide(a, b) + c; }
template <typename T> T mul_hi(T a, T b) { return mul_wide(a, b) >> BITS<T>; }
template <typename T> T min(T a, T b) { return a < b ? a : b; }
template <typename T> T max(T a, T b) { return a < b ? b : a; }
template <typename T> T div(T a, T b) {
    if (!b) sim::fault("a division is by zero");
    return a / b;
}

template <typename T> T and_(T a, T b) { return a & b; }
template <typename T> T or_(T a, T b) { return a | b; }
template <typename T> T xor_(T a, T b) { return a ^ b; }
template <typename T> T not_(T a) { return a ^ T(-1); }
template <typename T> u32 clz(T a) { return std::countl_zero(a); }
template <typename T> T selp(T a, T b, pred is_a) { return is_a ? a : b; }

// A shift by more than the width is one by the width.
template <typename T> T shl(T a, u32 by) { return by < BITS<T> ? u64(a) << by : 0; }
template <typename T> T shr(T a, u32 by) { return by < BITS<T> ? a >> by : a >> (BITS<T> - 1) >> 1; }

template <typename T> T bfe(T a, u32 start, u32 length) {
    return shr(a, start & 255) & T(shl<T>(1, length & 255) - 1);
}
template <typename T> T bfi(T field, T rest, u32 start, u32 length) {
    const T mask = shl<T>(shl<T>(1, length & 255) - 1, start & 255);
    return (rest & ~mask) | (shl(field, start & 255) & mask);
}

// Each nibble picks one of eight bytes, or with its top bit, that byte's sign.
template <typename T> T prmt(T low, T high, T nibbles) {
    u32 result = 0;
    for (int at = 0; at < 32; at += 8, nibbles >>= 4) {
        const s8 byte = (u64(high) << 32 | low) >> (nibbles & 7) * 8;
        result |= u32(u8(nibbles & 8 ? byte >> 7 : byte)) << at;
    }
    return result;
}

// ---- Comparisons. Those of floats are false for a NaN, unless they end in u.

template <typename T> pred setp_eq(T a, T b) { return a == b; }
template <typename T> pred setp_ne(T a, T b) { return a < b || a > b; }
template <typename T> pred setp_lt(T a, T b) { return a < b; }
template <typename T> pred setp_le(T a, T b) { return a <= b; }
template <typename T> pred setp_gt(T a, T b) { return a > b; }
template <typename T> pred setp_ge(T a, T b) { return a >= b; }
template <typename T> pred setp_gtu(T a, T b) { return !(a <= b); }
template <typename T> pred setp_nan(T a, T b) { return std::isunordered(a, b); }

// ---- Floats. Subnormals are kept, since no instruction has .ftz.

template <typename T> T abs(T a) { return std::isnan(a) ? any_nan<T>() : std::fabs(a); }

typedef long double Exact;
static_assert(std::numeric_limits<Exact>::digits >= 64, "every operand must fit");

template <typename T> Exact exactly(T a) { return a; }
inline Exact exactly(f16 a) {
    const int field = u16(a) >> 10 & 31, fraction = u16(a) & 1023;
    const float special = fraction ? NAN : INFINITY;
    const float size = field == 31 ? special : std::ldexp(float(fraction + (field ? 1024 : 0)), max(field, 1) - 25);
    return u16(a) >> 15 ? -size : size;
}

// To the nearest float, ties to even.
template <typename To, typename From> To cvt_rn(From a) {
    const Exact x = exactly(a);
    if (std::isnan(x)) return any_nan<To>();
    if constexpr (std::is_same_v<To, f16>) {
        const float size = std::fabs(a);
        const int power = size < 0x1p-14f ? -14 : min(std::ilogb(size), 16);
        const float code = std::rint(std::ldexp(size, 10 - power)) + (power + 14) * 1024;
        return f16(std::signbit(a) << 15 | int(min<float>(code, 0x7c00)));
    } else {
        return To(x);
    }
}

template <typename To, typename From> To cvt_rz(From a) {
    const To nearest = cvt_rn<To>(a);
    return std::fabs(Exact(nearest)) > std::fabs(exactly(a)) ? std::nextafter(nearest, To(0)) : nearest;
}

// To an integer, toward zero and clamped.
template <typename To, typename From> To cvt_rzi(From a) {
    typedef std::numeric_limits<To> Range;
    if (std::isnan(a)) return BITS<From> == 64 || BITS<To> == 64 ? To(1ull << (BITS<To> - 1)) : 0;
    return To(max<Exact>(min<Exact>(a, Range::max()), Range::min()));
}

// Between integers, or to a wider float.
template <typename To, typename From> To cvt(From a) {
    if constexpr (std::is_integral_v<To>) return To(a);
    else return cvt_rn<To>(a);
}

// ---- Memory

template <typename T> T *reach(Space space, u64 address, int count, bool is_write, int line) {
    return reinterpret_cast<T *>(sim::reach(space, address, count * sizeof(T), is_write, line));
}

// Threads take turns, so this is atomic. Nobody can observe an atomic operation on the bytes that it
// leaves as they are, so those do not count as accessed. It gives no result.
inline void set_bits(u64 address, u32 mask, bool value, int line) {
    if (address % 4) sim::fault("an access is misaligned");
    for (; mask; mask >>= 8, address++) {
        if (!u8(mask)) continue;
        u8 &byte = *reach<u8>(Space::Global, address, 1, true, line);
        byte = value ? byte | mask : byte & ~mask;
    }
}
inline void atom_or(u64 address, u32 bits, int line) { set_bits(address, bits, true, line); }
inline void atom_and(u64 address, u32 bits, int line) { set_bits(address, ~bits, false, line); }

}  // namespace ptx
