// The fast casts between bool, the integers, and the floats of 16 bits or more.
//
// Sizes and formats are chosen at run time, once for a whole batch, so two kernels of each walk
// serve every pair. They are named for the wider of the two items, up to 4 or 8 bytes.

#include "floats.h"
#include "walks.h"

// Numbered as in arguments.rs. Integers fill their slots. A NUMBER is a float32 that is no NaN, and
// an EXACT one needs no rounding.
enum Stage {
    NONZERO = 1, EXTEND_SIGN,
    SIGNED_TO_F32, UNSIGNED_TO_F32, SIGNED_TO_ODD_F32, UNSIGNED_TO_ODD_F32,
    F16_TO_F32, F16_TO_F32_ANY_NAN, F16_TO_BF16, BF16_TO_F32,
    F32_TO_F16, NUMBER_TO_F16, F32_TO_BF16, NUMBER_TO_BF16, EXACT_TO_BF16, F32_TO_SIGNED, F32_TO_UNSIGNED,
    SIGNED_TO_F64, UNSIGNED_TO_F64, F32_TO_F64, F64_TO_F32, F64_TO_ODD_F32, F64_TO_SIGNED, F64_TO_UNSIGNED,
};

INLINE void get(u32 &x, const u32 *slot) { x = slot[0]; }
INLINE void get(u64 &x, const u32 *slot) { asm("mov.b64 %0, {%1, %2};" : "=l"(x) : "r"(slot[0]), "r"(slot[1])); }
INLINE void set(u32 *slot, u32 x) { slot[0] = x; }
INLINE void set(u32 *slot, u64 x) { asm("mov.b64 {%0, %1}, %2;" : "=r"(slot[0]), "=r"(slot[1]) : "l"(x)); }

// One instruction, where the compiler would use two.
INLINE u32 is_nonzero(u32 x) {
    asm("min.u32 %0, %0, 1;" : "+r"(x));
    return x;
}
INLINE u64 is_nonzero(u64 x) { return x != 0; }

// `mask` has the bits of the narrower integer.
INLINE u32 extend_sign(u32 x, u32 mask) { return pick_bytes(x, mask == 0xff ? 0x8880 : 0x9910); }
INLINE u64 extend_sign(u64 x, u64 mask) { return (x ^ (mask / 2 + 1)) - (mask / 2 + 1); }

// A case of the switch on the stage, which replaces each item `x` of the batch.
#define STAGE(stage, From, To, result)                                                            \
    case stage:                                                                                   \
        _Pragma("unroll") for (int k = 0; k < Batch<SLOT>::ITEMS; k++) {                          \
            From x;                                                                               \
            get(x, batch.words + k * SLOT / 4);                                                   \
            set(batch.words + k * SLOT / 4, (To)(result));                                        \
        }                                                                                         \
        return

// `Bits` is the unsigned integer that fills a slot.
template <typename Bits> struct Cast {
    static constexpr int SLOT = sizeof(Bits);
    typedef Integers<Bits> I;
    typedef typename I::Signed Signed;

    INLINE Bits clamp(Signed x, Signed greatest) { return min(max(x, ~greatest), greatest); }

    // PTX turns a NaN into zero only if neither side has 64 bits.
    template <typename Float> INLINE Bits zero_for_nan(Float x, Bits integer) {
        return SLOT == 8 && is_nan(x) ? 0 : integer;
    }

    // As f64_to_odd_f32 does.
    INLINE u32 signed_to_odd_f32(Bits x) {
        const u32 truncated = I::truncate_signed_to_f32(x);
        return truncated | (I::f32_to_signed(truncated) != x);
    }

    INLINE u32 unsigned_to_odd_f32(Bits x) {
        const u32 truncated = I::truncate_unsigned_to_f32(x);
        return truncated | (I::f32_to_unsigned(truncated) != x);
    }

    INLINE void apply(Batch<SLOT> &batch, u32 stage, const Recipe &recipe) {
        const Bits mask = recipe.source_mask, greatest = recipe.greatest;
        switch (stage) {
            STAGE(NONZERO, Bits, Bits, is_nonzero(x & mask));
            STAGE(EXTEND_SIGN, Bits, Bits, extend_sign(x, mask));
            STAGE(SIGNED_TO_F32, Bits, u32, I::signed_to_f32(x));
            STAGE(UNSIGNED_TO_F32, Bits, u32, I::unsigned_to_f32(x));
            STAGE(SIGNED_TO_ODD_F32, Bits, u32, signed_to_odd_f32(x));
            STAGE(UNSIGNED_TO_ODD_F32, Bits, u32, unsigned_to_odd_f32(x));
            STAGE(F16_TO_F32, u32, u32, f16_to_f32(x));
            STAGE(F16_TO_F32_ANY_NAN, u32, u32, widen_f16(x));
            STAGE(F16_TO_BF16, u32, u32, f16_to_bf16(x));
            STAGE(BF16_TO_F32, u32, u32, x << 16);
            STAGE(F32_TO_F16, u32, u32, f32_to_f16(x));
            STAGE(NUMBER_TO_F16, u32, u32, round_to_f16(x));
            STAGE(F32_TO_BF16, u32, u32, f32_to_bf16(x));
            STAGE(NUMBER_TO_BF16, u32, u32, round_to_high_half(x) >> 16);
            STAGE(EXACT_TO_BF16, u32, u32, x >> 16);
            STAGE(F32_TO_SIGNED, u32, Bits, zero_for_nan(x, clamp(I::f32_to_signed(x), greatest)));
            STAGE(F32_TO_UNSIGNED, u32, Bits, zero_for_nan(x, min(I::f32_to_unsigned(x), greatest)));
        }
        if constexpr (SLOT == 8) {
            switch (stage) {
                STAGE(SIGNED_TO_F64, u64, u64, I::signed_to_f64(x));
                STAGE(UNSIGNED_TO_F64, u64, u64, I::unsigned_to_f64(x));
                STAGE(F32_TO_F64, u32, u64, f32_to_f64(x));
                STAGE(F64_TO_F32, u64, u32, f64_to_f32(x));
                STAGE(F64_TO_ODD_F32, u64, u32, f64_to_odd_f32(x));
                STAGE(F64_TO_SIGNED, u64, u64, zero_for_nan(x, clamp(I::f64_to_signed(x), greatest)));
                STAGE(F64_TO_UNSIGNED, u64, u64, zero_for_nan(x, min(I::f64_to_unsigned(x), greatest)));
            }
        }
    }

    template <typename Body> INLINE void with_size(u32 size, Body body) {
        if (size == 1) body(Index<1>());
        else if (size == 2) body(Index<2>());
        else if (size == 4 || SLOT == 4) body(Index<4>());
        else body(Index<SLOT>());
    }

    INLINE Batch<SLOT> take(const Arguments &a, u64 first, int count, bool has_vectors) {
        Batch<SLOT> batch;
        with_size(a.walk.src.size, [&](auto size) {
            batch = load<VALUE(size), SLOT>(first, a.walk.src, count, has_vectors);
        });
#pragma unroll 1
        for (u32 stages = a.recipe.stages; stages; stages >>= 8) apply(batch, stages & 255, a.recipe);
        return batch;
    }

    INLINE void put(const Arguments &a, const Batch<SLOT> &batch, u64 first, int count, bool has_vectors) {
        with_size(a.walk.dst.size, [&](auto size) {
            store<VALUE(size)>(batch, first, a.walk.dst, count, has_vectors);
        });
    }
};

KERNEL(cast_sweep_4, sweep<Cast<u32>>(a))
KERNEL(cast_sweep_8, sweep<Cast<u64>>(a))
KERNEL(cast_transpose_4, transpose<Cast<u32>>(a))
KERNEL(cast_transpose_8, transpose<Cast<u64>>(a))
