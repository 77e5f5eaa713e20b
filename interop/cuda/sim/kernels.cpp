// The product's kernels, compiled for the host. The compiler instruments this file alone, so that
// launch.cpp hears of each access to memory and of each misaligned pointer.

#include "grid.h"

#define __device__
#define __global__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(threads)
#define __shared__ static

static unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
static int __clzll(unsigned long long x) { return x ? __builtin_clzll(x) : 64; }

// Threads take turns, so these are atomic. Nobody can observe an atomic operation on the bytes that
// it leaves as they are, so those do not count as accessed.
static void atomicOr(unsigned *word, unsigned bits) {
    for (auto *byte = reinterpret_cast<unsigned char *>(word); bits; bits >>= 8, byte++)
        if (bits & 255) *byte |= bits;
}
static void atomicAnd(unsigned *word, unsigned kept) {
    unsigned bits = ~kept;
    for (auto *byte = reinterpret_cast<unsigned char *>(word); bits; bits >>= 8, byte++)
        if (bits & 255) *byte &= ~bits;
}

#include "../../../src/cuda/kernels.cu"

const sim::Parameter sim::PARAMETER = {sizeof(Arguments), offsetof(Arguments, src), offsetof(Arguments, dst)};
const unsigned sim::LAUNCH_BOUND = THREADS;

extern "C" void simCallKernel(void *kernel, const void *parameter) {
    reinterpret_cast<void (*)(Arguments)>(kernel)(*static_cast<const Arguments *>(parameter));
}
