// The items that a thread holds at once, and their way from and to global memory.
//
// Accesses are written in PTX so that each costs one instruction, and its address one more.

#pragma once

#include "arguments.h"

template <int K> struct Index {
    static constexpr int value = K;
};
#define VALUE(index) decltype(index)::value

// Calls `body` with each index below N as a constant, which PTX needs for an immediate operand.
template <int N, typename Body> INLINE void unroll(Body body) {
    if constexpr (N > 0) {
        unroll<N - 1>(body);
        body(Index<N - 1>());
    }
}

// Four vectors of 16 bytes. Each item has a slot of SLOT bytes, and lies at its low end.
template <int SLOT> struct Batch {
    static constexpr int WORDS = SLOT / 4, LANES = 16 / SLOT, ITEMS = BATCH_VECTORS * LANES;
    u32 words[BATCH_VECTORS * 4];
};

template <int TIMES> INLINE u64 advance(u64 address, int step) {
    if constexpr (TIMES > 0) asm("mad.wide.s32 %0, %1, %2, %3;" : "=l"(address) : "r"(step), "n"(TIMES), "l"(address));
    return address;
}

// Calls `body` with the number and the address of each of a thread's first COUNT items.
template <int COUNT, int LANES, typename Body> INLINE void for_each_item(u64 first, const Steps &steps, Body body) {
    u64 vector;
    unroll<COUNT>([&](auto k) {
        if constexpr (VALUE(k) % LANES == 0) vector = advance<VALUE(k) / LANES>(first, steps.vector);
        body(k, advance<VALUE(k) % LANES>(vector, steps.item));
    });
}

#define ONE_WORD(use) use(w[0])
#define TWO_WORDS(use) use(w[0]), use(w[1])
#define FOUR_WORDS(use) use(w[0]), use(w[1]), use(w[2]), use(w[3])
// `operands` are the numbers of `count` and K, which follow those of the access itself.
#define IF_WANTED(operands, access) "{\n.reg .pred wanted;\nsetp.gt.s32 wanted, " operands ";\n@wanted " access "\n}"

#define READ(WORDS, operands, access)                                                             \
    if constexpr (K == ALWAYS) asm volatile(access : WORDS("=r") : "l"(address));                 \
    else asm volatile(IF_WANTED(operands, access) : WORDS("+r") : "l"(address), "r"(count), "n"(K))
#define WRITE(WORDS, operands, access)                                                            \
    if constexpr (K == ALWAYS) asm volatile(access : : WORDS("r"), "l"(address));                 \
    else asm volatile(IF_WANTED(operands, access) : : WORDS("r"), "l"(address), "r"(count), "n"(K))

constexpr int ALWAYS = -1;

// Reads BYTES bytes into whole words, if K is below `count`.
template <int BYTES, int K = ALWAYS> INLINE void read(u32 *w, u64 address, int count = 0) {
    if constexpr (BYTES == 1) { READ(ONE_WORD, "%2, %3", "ld.global.nc.u8 %0, [%1];"); }
    if constexpr (BYTES == 2) { READ(ONE_WORD, "%2, %3", "ld.global.nc.u16 %0, [%1];"); }
    if constexpr (BYTES == 4) { READ(ONE_WORD, "%2, %3", "ld.global.nc.u32 %0, [%1];"); }
    if constexpr (BYTES == 8) { READ(TWO_WORDS, "%3, %4", "ld.global.nc.v2.u32 {%0, %1}, [%2];"); }
    if constexpr (BYTES == 16) { READ(FOUR_WORDS, "%5, %6", "ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"); }
}

template <int BYTES, int K = ALWAYS> INLINE void write(const u32 *w, u64 address, int count = 0) {
    if constexpr (BYTES == 1) { WRITE(ONE_WORD, "%2, %3", "st.global.u8 [%1], %0;"); }
    if constexpr (BYTES == 2) { WRITE(ONE_WORD, "%2, %3", "st.global.u16 [%1], %0;"); }
    if constexpr (BYTES == 4) { WRITE(ONE_WORD, "%2, %3", "st.global.u32 [%1], %0;"); }
    if constexpr (BYTES == 8) { WRITE(TWO_WORDS, "%3, %4", "st.global.v2.u32 [%2], {%0, %1};"); }
    if constexpr (BYTES == 16) { WRITE(FOUR_WORDS, "%5, %6", "st.global.v4.u32 [%4], {%0, %1, %2, %3};"); }
}

// Spreads adjacent items of SIZE bytes over the slots of one vector.
template <int SIZE, int SLOT> INLINE void unpack(u32 *slots, const u32 *packed) {
    unroll<16 / SLOT>([&](auto lane) {
        constexpr int K = VALUE(lane), WORD = K * SIZE / 4, BYTE = K * SIZE % 4;
        u32 *slot = slots + K * SLOT / 4;
        if constexpr (SIZE == 1) slot[0] = __byte_perm(packed[WORD], 0, 0x4440 + BYTE);
        else if constexpr (SIZE == 2) slot[0] = __byte_perm(packed[WORD], 0, 0x4410 + BYTE * 0x11);
        else unroll<SIZE / 4>([&](auto word) { slot[VALUE(word)] = packed[WORD + VALUE(word)]; });
    });
}

template <int SIZE, int SLOT> INLINE void pack(u32 *packed, const u32 *slots) {
    constexpr int WORDS = SLOT / 4, LANES = 16 / SLOT;
    if constexpr (SIZE == 1) {
        packed[0] = __byte_perm(slots[0], slots[WORDS], 0x40);
        if constexpr (LANES == 4) packed[0] = __byte_perm(packed[0], __byte_perm(slots[2], slots[3], 0x40), 0x5410);
    } else if constexpr (SIZE == 2) {
        packed[0] = __byte_perm(slots[0], slots[WORDS], 0x5410);
        if constexpr (LANES == 4) packed[1] = __byte_perm(slots[2], slots[3], 0x5410);
    } else {
        unroll<LANES * SIZE / 4>([&](auto word) {
            packed[VALUE(word)] = slots[VALUE(word) / (SIZE / 4) * WORDS + VALUE(word) % (SIZE / 4)];
        });
    }
}

// Reads four pixels of bytes in whole words, and gives each channel a vector.
template <int CHANNELS> INLINE void load_pixels(Batch<4> &batch, u64 first) {
    u32 packed[CHANNELS];
    unroll<CHANNELS>([&](auto word) { read<4>(packed + VALUE(word), first + 4 * VALUE(word)); });
    unroll<4 * CHANNELS>([&](auto byte) {
        constexpr int AT = VALUE(byte);
        batch.words[AT % CHANNELS * 4 + AT / CHANNELS] = __byte_perm(packed[AT / 4], 0, 0x4440 + AT % 4);
    });
}

// Loads the first `count` items, and makes the rest of every slot zero.
template <int SIZE, int SLOT> INLINE Batch<SLOT> load(u64 first, const Steps &steps, int count, bool has_vectors) {
    typedef Batch<SLOT> B;
    B batch = {};
    if (count >= B::ITEMS && has_vectors && B::LANES > 1) {
        if constexpr (SIZE == 1 && SLOT == 4) {
            if (steps.channels) {
                steps.channels == 3 ? load_pixels<3>(batch, first) : load_pixels<4>(batch, first);
                return batch;
            }
        }
        unroll<BATCH_VECTORS>([&](auto vector) {
            u32 packed[4];
            read<SIZE * B::LANES>(packed, advance<VALUE(vector)>(first, steps.vector));
            unpack<SIZE, SLOT>(batch.words + VALUE(vector) * 4, packed);
        });
    } else if (count >= B::ITEMS) {
        for_each_item<B::ITEMS, B::LANES>(first, steps, [&](auto k, u64 address) {
            read<SIZE>(batch.words + VALUE(k) * B::WORDS, address);
        });
    } else if (count > 0) {
        for_each_item<B::ITEMS - 1, B::LANES>(first, steps, [&](auto k, u64 address) {
            read<SIZE, VALUE(k)>(batch.words + VALUE(k) * B::WORDS, address, count);
        });
    }
    return batch;
}

template <int SIZE, int SLOT>
INLINE void store(const Batch<SLOT> &batch, u64 first, const Steps &steps, int count, bool has_vectors) {
    typedef Batch<SLOT> B;
    if (count >= B::ITEMS && has_vectors && B::LANES > 1) {
        unroll<BATCH_VECTORS>([&](auto vector) {
            if (SLOT == 4 && VALUE(vector) == 3 && steps.channels == 3) return;
            u32 packed[4];
            pack<SIZE, SLOT>(packed, batch.words + VALUE(vector) * 4);
            write<SIZE * B::LANES>(packed, advance<VALUE(vector)>(first, steps.vector));
        });
    } else if (count >= B::ITEMS) {
        for_each_item<B::ITEMS, B::LANES>(first, steps, [&](auto k, u64 address) {
            write<SIZE>(batch.words + VALUE(k) * B::WORDS, address);
        });
    } else if (count > 0) {
        for_each_item<B::ITEMS - 1, B::LANES>(first, steps, [&](auto k, u64 address) {
            write<SIZE, VALUE(k)>(batch.words + VALUE(k) * B::WORDS, address, count);
        });
    }
}
