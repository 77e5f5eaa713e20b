// Starting up, devices, and each thread's stack of contexts.

#include <unistd.h>

#include "sim.h"

namespace sim {
namespace {

pid_t started_in = 0;
CUctx_st primary[DEVICES] = {{0, false}, {1, false}};

constexpr int DEEPEST = 16;
thread_local CUcontext stack[DEEPEST];
thread_local int depth = 0;

CUresult check_device(int ordinal) {
    return ordinal >= 0 && ordinal < DEVICES ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

}  // namespace

CUresult driver_state() {
    if (started_in && started_in != getpid()) violation("a forked child called the driver");
    if (started_in != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
    // Shutting down, or a faulted kernel, fails every later call.
    return CUresult(value("lasting_failure"));
}

CUcontext current_context() { return depth ? stack[depth - 1] : nullptr; }

}  // namespace sim

using namespace sim;

CUresult cuInit(unsigned flags) {
    ENTER(NOTHING);
    if (flags) return CUDA_ERROR_INVALID_VALUE;
    if (!started_in) started_in = getpid();
    return started_in == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDriverGetVersion(int *version) {
    ENTER(NOTHING);
    *version = value("version");
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *count) {
    ENTER(DRIVER);
    *count = DEVICES;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ENTER(DRIVER);
    TRY(check_device(ordinal));
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    ENTER(DRIVER);
    TRY(check_device(device));
    *context = &primary[device];
    primary[device].is_active = true;
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
    ENTER(DRIVER);
    TRY(check_device(device));
    *flags = 0;
    *is_active = primary[device].is_active;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    ENTER(DRIVER);
    if (!context || depth == DEEPEST) return CUDA_ERROR_INVALID_VALUE;
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    ENTER(CONTEXT);
    depth--;
    if (context) *context = stack[depth];
    return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    ENTER(DRIVER);
    *context = current_context();
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
    ENTER(CONTEXT);
    return synchronize_context();
}

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer) {
    ENTER(DRIVER);
    TRY(check_device(device));
    TRY(check_device(peer));
    *can = device != peer && value("devices_are_connected");
    return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
    ENTER(CONTEXT);
    if (flags || peer == current_context()) return CUDA_ERROR_INVALID_VALUE;
    if (!value("devices_are_connected")) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    int64_t &is_enabled = value("peer_access_from:" + std::to_string(current_context()->ordinal));
    return is_enabled++ ? CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED : CUDA_SUCCESS;
}
