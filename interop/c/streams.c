/* Copies on streams. It needs a CUDA driver, real or simulated, and exits with 77 if there is none. */
#include <dlfcn.h>

#include "check.h"

#define GPU ((DLDevice){kDLCUDA, 0})
#define PINNED ((DLDevice){kDLCUDAHost, 0})

/* A stream that has no implicit order with any other. */
static void *new_stream(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context, *stream;
    int (*retain)(void **, int), (*push)(void *), (*create)(void **, unsigned);
    *(void **)&retain = dlsym(driver, "cuDevicePrimaryCtxRetain");
    *(void **)&push = dlsym(driver, "cuCtxPushCurrent_v2");
    *(void **)&create = dlsym(driver, "cuStreamCreate");
    CHECK(retain(&context, 0) == 0 && push(context) == 0 && create(&stream, 1) == 0);
    return stream;
}

int main(void) {
    dlb_tensor *host, *device, *transposed, *pinned, *other;
    if (dlb_zeros(SHAPE(3, 2), I32, 0, PINNED, &pinned) == DLB_ERROR_CUDA) {
        puts(dlb_last_error());
        return 77;
    }
    void *stream = new_stream();
    host = grid();
    OK(dlb_to_device(host, GPU, stream, &device));
    OK(dlb_transpose(device, &transposed));
    OK(dlb_copy(pinned, transposed, stream));
    OK(dlb_synchronize(pinned));
    CHECK(((int32_t *)pinned->dl.data)[1] == 3);

    /* A bare copy stands for a kernel of the caller's, with a hand-over on each side. */
    OK(dlb_empty(SHAPE(3, 2), I32, 0, GPU, &other));
    OK(dlb_fill_int(device, 7, NULL));
    OK(dlb_order_before(transposed, stream));
    OK(dlb_copy_dltensor(&other->dl, &transposed->dl, stream));
    OK(dlb_record_stream(transposed, stream));
    OK(dlb_record_stream(other, stream));
    CHECK_VALUES(other, 7, 7, 7, 7, 7, 7);

    dlb_release(host);
    dlb_release(device);
    dlb_release(transposed);
    dlb_release(pinned);
    dlb_release(other);
    OK(dlb_release_cached_memory());
    return 0;
}
