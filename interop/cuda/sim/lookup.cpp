// Finding entry points by name and version, as NVIDIA's Python libraries do.

#include <dlfcn.h>

#include <map>

#include "sim.h"

using namespace sim;

namespace {

// The version that gave a function the `_v2` form which is the only one here.
int revised_in(const std::string &name) {
    static const auto &later = *new std::map<std::string, int>{
        {"cuCtxPopCurrent", 4000},         {"cuCtxPushCurrent", 4000},
        {"cuEventDestroy", 4000},          {"cuStreamDestroy", 4000},
        {"cuStreamBeginCapture", 10010},   {"cuDevicePrimaryCtxRelease", 11000},
        {"cuStreamGetCaptureInfo", 11030}, {"cuDeviceGetUuid", 11040},
        {"cuGetProcAddress", 12000},
    };
    const auto found = later.find(name);
    return found == later.end() ? 3020 : found->second;
}

CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

// cuda-core will not start unless it finds every function of CUDA 12.0, so those that are not
// simulated are found, and fail when called.
void *entry_point(const std::string &name, int version) {
    static void *const self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    void *revised = version >= revised_in(name) ? dlsym(self, (name + "_v2").c_str()) : nullptr;
    void *function = revised ? revised : dlsym(self, name.c_str());
    return function ? function : reinterpret_cast<void *>(unsupported);
}

}  // namespace

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    ENTER(NOTHING);
    if (flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) return CUDA_ERROR_NOT_SUPPORTED;
    // A later version may have changed the parameters.
    const bool is_known = version <= CUDA_VERSION && std::string(name).starts_with("cu");
    *function = is_known ? entry_point(name, version) : nullptr;
    if (status) *status = is_known ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}
