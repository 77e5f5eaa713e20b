// The fast kernels that leave bytes as they are. Each is named for the size of its items.

#include "walks.h"

template <int SIZE> struct Move {
    static constexpr int SLOT = SIZE < 4 ? 4 : SIZE;

    INLINE Batch<SLOT> take(const Arguments &a, u64 first, int count, bool has_vectors) {
        return load<SIZE, SLOT>(first, a.walk.src, count, has_vectors);
    }

    INLINE void put(const Arguments &a, const Batch<SLOT> &batch, u64 first, int count, bool has_vectors) {
        store<SIZE>(batch, first, a.walk.dst, count, has_vectors);
    }
};

// Goes through shared memory, so that both sides are read and written along their own axis, in
// vectors of N elements. The source is contiguous down `rows` and the destination along `columns`,
// whose extents count vectors. The first two loops count tiles across and down.
template <typename T, int N> INLINE void transpose_vectors(const Arguments &a) {
    typedef Vector<T, N> V;
    // One vector of padding puts each of a row's entries in a bank of its own.
    __shared__ V tile[N][VECTOR_TILE][VECTOR_TILE + 1];
    const u32 lane = threadIdx.x % VECTOR_TILE, warp = threadIdx.x / VECTOR_TILE;
    for (u64 number = blockIdx.x; number < a.count; number += gridDim.x) {
        u64 position = number;
        const u64 left = next_index(a.loops[0], position, a.count >> 31) * VECTOR_TILE;
        const u64 top = next_index(a.loops[1], position, a.count >> 31) * VECTOR_TILE;
        const Offsets at = locate(a, position, 2);
#pragma unroll
        for (u32 step = 0; step < VECTOR_TILE; step += THREADS / VECTOR_TILE) {
            const u32 column = step + warp;
            if (left + column < a.columns.extent && top + lane < a.rows.extent) {
                const u8 *src = a.src + at.src + (top + lane) * sizeof(V);
#pragma unroll
                for (int k = 0; k < N; k++)
                    tile[k][column][lane] = *(const V *)(src + (i64)((left + column) * N + k) * a.columns.src);
            }
        }
        __syncthreads();
#pragma unroll
        for (u32 step = 0; step < VECTOR_TILE; step += THREADS / VECTOR_TILE) {
            const u32 row = step + warp;
            if (left + lane < a.columns.extent && top + row < a.rows.extent) {
                u8 *dst = a.dst + at.dst + (left + lane) * sizeof(V);
                V square[N];
#pragma unroll
                for (int k = 0; k < N; k++) square[k] = tile[k][lane][row];
#pragma unroll
                for (int item = 0; item < N; item++) {
                    V turned;
#pragma unroll
                    for (int k = 0; k < N; k++) turned.items[k] = square[k].items[item];
                    *(V *)(dst + (i64)((top + row) * N + item) * a.rows.dst) = turned;
                }
            }
        }
        __syncthreads();
    }
}

KERNEL(sweep_1, sweep<Move<1>>(a))
KERNEL(sweep_2, sweep<Move<2>>(a))
KERNEL(sweep_4, sweep<Move<4>>(a))
KERNEL(sweep_8, sweep<Move<8>>(a))
KERNEL(sweep_16, sweep<Move<16>>(a))

KERNEL(transpose_1, transpose<Move<1>>(a))
KERNEL(transpose_2, transpose<Move<2>>(a))
KERNEL(transpose_4, transpose<Move<4>>(a))
KERNEL(transpose_8, transpose<Move<8>>(a))
KERNEL(transpose_16, transpose<Move<16>>(a))

KERNEL(transpose_1x4, transpose_vectors<u8, 4>(a))
KERNEL(transpose_2x2, transpose_vectors<u16, 2>(a))
