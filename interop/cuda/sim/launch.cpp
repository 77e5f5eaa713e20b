// Modules and kernel launches, with a check of every address that a kernel uses.

#include <dlfcn.h>

#include <algorithm>
#include <cstring>

#include "grid.h"
#include "sim.h"

using namespace sim;

extern "C" void simCallKernel(void *kernel, const void *parameter);

struct CUmod_st {
    CUcontext context;
    std::string ptx;
};

struct CUfunc_st {
    CUcontext context;
    std::string name;
    void *code;
};

namespace {

// What the running kernel has read or written of an allocation, at the place of its real bytes.
struct Footprint {
    Allocation *block = nullptr;
    uintptr_t first = 0, last = 0, begin = UINTPTR_MAX, end = 0;

    bool extend(uintptr_t address, size_t size) {
        if (address < first || address + size > last) return false;
        begin = std::min(begin, address);
        end = std::max(end, address + size);
        return true;
    }
};

Footprint reads, writes;
CUfunction running;
std::vector<char> *running_parameter;

// Points one of the parameter's addresses at the real bytes.
Footprint translate(char *field) {
    uintptr_t address;
    memcpy(&address, field, sizeof address);
    Allocation *block = find(address);
    if (!block || (block->kind == Memory::Device && block->ordinal != running->context->ordinal)) return {};
    address += block->shift() + value("kernel_skew");
    memcpy(field, &address, sizeof address);
    const uintptr_t first = block->address + block->shift();
    return {block, first, first + block->size};
}

void run_kernel(const Operation &operation, CUfunction function, unsigned blocks, unsigned threads,
                std::vector<char> parameter) {
    running = function;
    running_parameter = &parameter;
    reads = translate(&parameter[PARAMETER.src]);
    writes = translate(&parameter[PARAMETER.dst]);
    if (!reads.block || !writes.block)
        return violation(function->name + " uses memory that has been freed or is out of the device's reach");

    const unsigned most = value("most_blocks"), ends = value("only_end_blocks");
    gridDim.x = most ? std::min(blocks, most) : blocks;
    for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++) {
        if (ends && blockIdx.x == ends && gridDim.x > 2 * ends) blockIdx.x = gridDim.x - ends;
        if (auto reason = run_block(threads, [] { simCallKernel(running->code, running_parameter->data()); }))
            return violation(function->name + ": " + reason);
    }
    for (const Footprint *used : {&reads, &writes}) {
        const uintptr_t shift = used->block->shift();
        if (used->end) touch(operation, *used->block, used->begin - shift, used->end - shift, used == &writes);
    }
}

inline void on_access(void *pointer, size_t size, bool is_write) {
    const uintptr_t address = uintptr_t(pointer);
    // Anything else is a thread's own variable, shared memory or the parameter.
    if (!is_in_arena(address)) return;
    if (!(!is_write && reads.extend(address, size)) && !writes.extend(address, size))
        fault("an access is out of bounds");
}

}  // namespace

// The calls that -fsanitize=thread,alignment puts in kernels.cpp. Their libraries are not linked.
#pragma GCC visibility push(hidden)
extern "C" {
#define HOOKS(size)                                                                               \
    void __tsan_read##size(void *address) { on_access(address, size, false); }                    \
    void __tsan_write##size(void *address) { on_access(address, size, true); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16)
void __tsan_read_range(void *address, long size) { on_access(address, size, false); }
void __tsan_write_range(void *address, long size) { on_access(address, size, true); }
void __tsan_func_entry(void *) {}
void __tsan_func_exit(void *) {}
void __tsan_init() {}
void __ubsan_handle_type_mismatch_v1(void *, void *) { fault("an access is misaligned"); }
}
#pragma GCC visibility pop

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    ENTER(CONTEXT);
    TRY(check_unsafe_call());
    if (!strstr(static_cast<const char *>(image), ".version 8.0")) return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
    *module = new CUmod_st{current_context(), static_cast<const char *>(image)};
    return CUDA_SUCCESS;
}

// A kernel must be both in the PTX and in the source that was compiled into this library.
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    ENTER(CONTEXT);
    void *code = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
    if (!code || module->ptx.find(std::string(".entry ") + name + "(") == std::string::npos)
        return CUDA_ERROR_NOT_FOUND;
    *function = new CUfunc_st{module->context, name, code};
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                        unsigned threads_y, unsigned threads_z, unsigned shared_bytes, CUstream stream,
                        void **parameters, void **extra) {
    ENTER(CONTEXT);
    if (function->context != current_context()) return CUDA_ERROR_INVALID_HANDLE;
    if (!blocks || blocks > INT32_MAX || !threads || threads > LAUNCH_BOUND) return CUDA_ERROR_INVALID_VALUE;
    if (blocks_y * blocks_z * threads_y * threads_z != 1 || shared_bytes || extra) return CUDA_ERROR_NOT_SUPPORTED;
    value("kernel:" + function->name)++;
    const char *bytes = static_cast<const char *>(parameters[0]);
    const std::vector<char> parameter(bytes, bytes + PARAMETER.size);
    return enqueue(stream, {function->name, [=](const Operation &operation) {
        run_kernel(operation, function, blocks, threads, parameter);
    }});
}
