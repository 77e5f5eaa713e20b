// The one parameter of every kernel, as arguments.rs lays it out, and the loops that it describes.
//
// No kernel includes a header of the toolkit, so that NVRTC alone builds them.

#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define INLINE static __forceinline__
#define KERNEL(name, ...)                                                                         \
    extern "C" __global__ void __launch_bounds__(THREADS) name(const Arguments a) { __VA_ARGS__; }

enum { THREADS = 256, POSITIONS_PER_THREAD = 4, MAX_RANK = 64 };
enum { BATCH_VECTORS = 4, TILE_WIDTH = 64, VECTOR_TILE = 32 };

struct Loop {
    u64 extent;
    i64 src, dst;
    u32 multiplier, shift;
};

struct Format {
    u32 family, bits, mantissa_bits, bias, parts, packed, aligned;
};

struct alignas(8) Span {
    u32 full, last;
};

struct alignas(8) Steps {
    int x, y, item, vector;
    i64 batch;
    u32 size, has_vectors, channels;
};

struct Walk {
    Span x, y, z;
    u32 ragged_x, ragged_y;
    u32 lanes, row_threads, row_reciprocal, weight;
    u32 fold_x, fold_y;
    Steps src, dst;
};

struct Recipe {
    u64 source_mask, greatest;
    u32 stages;
};

struct Arguments {
    const u8 *src;
    u8 *dst;
    i64 src_offset, dst_offset;
    u64 count;
    Walk walk;
    Recipe recipe;
    Loop columns, rows;
    u64 pattern[2];
    Format from, to;
    u32 swapped, negated, conjugated, rank;
    Loop loops[MAX_RANK];
};

template <typename T, int N> struct alignas(sizeof(T) * N) Vector {
    T items[N];
};

struct Offsets {
    i64 src, dst;
};

// Takes the index along `loop` off a position below 2^31. GPUs have no division.
INLINE u32 next_index(const Loop &loop, u32 &position) {
    const u32 whole = position;
    position = (__umulhi(whole, loop.multiplier) + whole) >> loop.shift;
    return whole - position * (u32)loop.extent;
}

INLINE u64 next_index(const Loop &loop, u64 &position, bool is_wide) {
    const u64 whole = position;
    if (is_wide) {
        position = whole / loop.extent;
        return whole - position * loop.extent;
    }
    u32 rest = whole;
    const u32 index = next_index(loop, rest);
    position = rest;
    return index;
}

INLINE Offsets locate(const Arguments &a, u64 position, u32 first_loop = 0) {
    Offsets at = {a.src_offset, a.dst_offset};
#pragma unroll 1
    for (u32 axis = first_loop; axis < a.rank; axis++) {
        const Loop &loop = a.loops[axis];
        i64 index = axis + 1 == a.rank ? position : next_index(loop, position, a.count >> 31);
        at.src += index * loop.src;
        at.dst += index * loop.dst;
    }
    return at;
}
