// The two ways in which a block goes through its share of a copy.
//
// `Items` says how a thread takes a batch from the source and puts it in the destination. The first
// three loops count blocks along x, y and z, and there are fewer than 2^31 blocks.

#pragma once

#include "batch.h"

// Hides where values came from, since the compiler would otherwise work them out again in each round.
template <typename... Values> INLINE void keep(Values &...values) {
    ([](auto &value) { asm volatile("" : "+r"(value)); }(values), ...);
}

// A stack of `depth` rectangles, of which the last is no larger than the ragged sides.
struct Share {
    u64 src, dst;
    int width, height, depth, ragged_x, ragged_y;
};

INLINE Share share_of(const Arguments &a, u32 block) {
    Share share;
    share.src = __cvta_generic_to_global(a.src) + a.src_offset;
    share.dst = __cvta_generic_to_global(a.dst) + a.dst_offset;
    // Moves along a loop, and says whether this is its last block.
    auto enter = [&](const Loop &loop) {
        const u32 index = next_index(loop, block);
        share.src += index * loop.src;
        share.dst += index * loop.dst;
        return index + 1 == (u32)loop.extent;
    };
    const Walk &walk = a.walk;
    const Span x = walk.x, y = walk.y, z = walk.z;
    share.width = enter(a.loops[0]) ? x.last : x.full;
    share.height = enter(a.loops[1]) ? y.last : y.full;
    const bool is_last = enter(a.loops[2]);
    share.depth = is_last ? z.last : z.full;
    share.ragged_x = min(share.width, is_last ? walk.ragged_x : x.full);
    share.ragged_y = min(share.height, is_last ? walk.ragged_y : y.full);
#pragma unroll 1
    for (const Loop *outer = a.loops + 3; block; outer++) enter(*outer);
    return share;
}

INLINE i64 offset_of(const Steps &steps, int x, int y) { return (i64)x * steps.x + (i64)y * steps.y; }

// Each thread has one item or vector of the rectangle, and follows it through the stack.
template <typename Items> INLINE void sweep(const Arguments &a) {
    const Walk &walk = a.walk;
    const int lanes = walk.lanes;
    const int y = threadIdx.x * walk.row_reciprocal >> 16, x = (threadIdx.x - y * walk.row_threads) * lanes;
    for (u32 block = blockIdx.x; block < (u32)a.count; block += gridDim.x) {
        const Share share = share_of(a, block);
        if (x >= share.width || y >= share.height) continue;
        const int ragged = y < share.ragged_y ? min(max(share.ragged_x - x, 0), lanes) : 0;
        u64 src = share.src + offset_of(walk.src, x, y), dst = share.dst + offset_of(walk.dst, x, y);
        const int positions = (share.depth - 1) * lanes + ragged;
#pragma unroll 1
        for (int left = positions * walk.weight; left > 0; left -= Batch<Items::SLOT>::ITEMS) {
            Items::put(a, Items::take(a, src, left, walk.src.has_vectors), dst, left, walk.dst.has_vectors);
            src += walk.src.batch;
            dst += walk.dst.batch;
        }
    }
}

struct Point {
    u32 x, y;
};

// Each rectangle is a tile that goes through shared memory, so that neighbouring threads read along
// y and write along x.
template <typename Items> INLINE void transpose(const Arguments &a) {
    typedef Batch<Items::SLOT> B;
    typedef Vector<u32, B::WORDS> Slot;
    typedef Vector<u32, 4> Slots;
    constexpr int HEIGHT = THREADS * B::ITEMS / TILE_WIDTH;
    // One vector of padding spreads the rows over the banks.
    __shared__ Slots tile[HEIGHT][TILE_WIDTH / B::LANES + 1];

    const Walk &walk = a.walk;
    // A thread fills part of a row of the tile, and empties part of a column.
    const Point row = {threadIdx.x / HEIGHT * B::ITEMS, threadIdx.x % HEIGHT};
    const Point column = {threadIdx.x % TILE_WIDTH, threadIdx.x / TILE_WIDTH * B::ITEMS};
    u32 filled = __cvta_generic_to_shared(&tile[row.y][row.x / B::LANES]);
    u32 emptied = __cvta_generic_to_shared((Slot *)tile[column.y] + column.x);
    keep(filled, emptied);
    // Past the fold, the tile's columns hold more of a narrow rectangle, or its rows more of a low one.
    auto unfold = [&](Point in_tile) {
        const u32 down = in_tile.x >> walk.fold_x, right = in_tile.y >> walk.fold_y;
        return Point{in_tile.x - (down << walk.fold_x) + right * TILE_WIDTH,
                     in_tile.y - (right << walk.fold_y) + down * HEIGHT};
    };
    const Point from = unfold(row), to = unfold(column);
    auto to_read = [&](u32 width, u32 height) -> int { return from.y < height ? width - from.x : 0; };
    auto to_write = [&](u32 width, u32 height) -> int { return to.x < width ? height - to.y : 0; };
    for (u32 block = blockIdx.x; block < (u32)a.count; block += gridDim.x) {
        const Share share = share_of(a, block);
        u64 src = share.src + offset_of(walk.src, from.x, from.y);
        u64 dst = share.dst + offset_of(walk.dst, to.x, to.y);
        int reads = to_read(share.width, share.height), last_reads = to_read(share.ragged_x, share.ragged_y);
        int writes = to_write(share.width, share.height), last_writes = to_write(share.ragged_x, share.ragged_y);
        keep(reads, last_reads, writes, last_writes);
#pragma unroll 1
        for (int left = share.depth; left > 0; left--) {
            B batch = Items::take(a, src, left == 1 ? last_reads : reads, false);
            // The previous tile has been read once all threads are here.
            __syncthreads();
            unroll<BATCH_VECTORS>([&](auto vector) {
                const u32 *w = batch.words + VALUE(vector) * 4;
                ((Slots *)__cvta_shared_to_generic(filled))[VALUE(vector)] = {w[0], w[1], w[2], w[3]};
            });
            __syncthreads();
            unroll<B::ITEMS>([&](auto k) {
                const u8 *top = (const u8 *)__cvta_shared_to_generic(emptied);
                const Slot slot = *(const Slot *)(top + VALUE(k) * sizeof tile[0]);
#pragma unroll
                for (int word = 0; word < B::WORDS; word++) batch.words[VALUE(k) * B::WORDS + word] = slot.items[word];
            });
            Items::put(a, batch, dst, left == 1 ? last_writes : writes, false);
            src += walk.src.batch;
            dst += walk.dst.batch;
        }
    }
}
