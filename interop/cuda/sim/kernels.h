// What the PTX that translate.py turns into C++ gives to the simulator, and needs from it.

#pragma once

#include <cstddef>
#include <cstdint>

#include "grid.h"

namespace sim {

struct Kernel {
    const char *name;
    void (*thread)();
    size_t parameter_size, shared_size;
    unsigned most_threads;
};

struct Image {
    uint64_t digest;
    // Ends with one that has no name.
    const Kernel *kernels;
};

bool add_image(const Image &image);

// Addresses of the parameter and of shared memory count from zero.
enum class Space { Parameter, Shared, Global };

// The bytes that the instruction on a line of the PTX accesses. Faults if it may not.
char *reach(Space space, uint64_t address, size_t size, bool is_write, int line);

// The instructions that each thread of the running block has been through.
extern uint64_t instructions_run[MOST_THREADS];

}  // namespace sim
