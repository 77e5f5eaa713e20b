// What a kernel sees of the GPU.

#pragma once

#include <cstddef>

struct Dimension {
    unsigned x;
};
extern Dimension threadIdx, blockIdx, gridDim;

void __syncthreads();

namespace sim {

// The size of every kernel's one parameter, and where its two pointers are.
struct Parameter {
    size_t size, src, dst;
};
extern const Parameter PARAMETER;
extern const unsigned LAUNCH_BOUND;

// Calls `thread` for each thread of the block in `blockIdx`. Returns NULL, or the reason for a fault.
const char *run_block(unsigned threads, void (*thread)());
// Abandons the running block.
[[noreturn]] void fault(const char *reason);

}  // namespace sim
