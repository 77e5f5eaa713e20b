// What a kernel sees of the GPU.

#pragma once

struct Dimension {
    unsigned x;
};
extern Dimension threadIdx, blockIdx, gridDim;

namespace sim {

constexpr unsigned MOST_THREADS = 1024;

// Returns once every thread of the block has called it.
void barrier();
// Calls `thread` for each thread of the block in `blockIdx`. Returns NULL, or the reason for a fault.
const char *run_block(unsigned threads, void (*thread)());
// Abandons the running block.
[[noreturn]] void fault(const char *reason);

}  // namespace sim
