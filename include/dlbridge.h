/* dlbridge: a reference-counted tensor that is a DLPack managed tensor.
 *
 * Ownership. A call borrows its arguments unless it says that it takes one. A handle stored in
 * `out` is the caller's, to be given to dlb_release once. Handles can be released in any order: the
 * data lasts until its last handle, view and export is gone.
 *
 * Errors. A call that returns int gives DLB_OK, or a DLB_ERROR_ code and a message for
 * dlb_last_error. It then stores NULL or 0 in `out`, and has written no elements unless a GPU
 * failed midway. NULL and invalid values are errors. Any other pointer must lead where it claims.
 *
 * Threads. Any call can be made on any thread, and threads can share a handle. The caller keeps a
 * write to elements from running beside another use of them.
 *
 * Streams. A `stream` is a CUstream or cudaStream_t of a primary context, and is ignored unless a
 * GPU is involved. With NULL, work goes to the legacy default stream and a copy to or from the host
 * is over on return. With a stream, a copy to or from pinned memory may still be running.
 *
 * Axes may be negative, and then count from the end. Strides count elements. */
#ifndef DLBRIDGE_H
#define DLBRIDGE_H

#include <stddef.h>
#include <stdint.h>

#if !defined(DLPACK_DLPACK_H_) && defined(__has_include)
#if __has_include(<dlpack/dlpack.h>)
#include <dlpack/dlpack.h>
#elif __has_include(<dlpack.h>)
#include <dlpack.h>
#endif
#endif
#include "dlbridge_abi.h" /* Empty once dlpack.h has been included. */

#ifdef __cplusplus
extern "C" {
#endif

struct DLManagedTensorVersioned; /* A dlpack.h from before 1.0 has none. */

/* A handle. Read its fields, but never change, copy or make one yourself. `dl.strides` is never
 * NULL, and `dl.byte_offset` is 0 on the host, CUDA and ROCm. */
typedef struct dlb_tensor { DLTensor dl; } dlb_tensor;

/* ---- Status and version ---- */

enum {
    DLB_OK = 0,
    DLB_ERROR_ARGUMENT = 1,      /* NULL, out of range, or of a shape or size that does not fit. */
    DLB_ERROR_DESCRIPTOR = 2,    /* A DLPack struct is invalid, or of another major version. */
    DLB_ERROR_UNSUPPORTED = 3,   /* There is no such cast, export or access to that device. */
    DLB_ERROR_COPY_REQUIRED = 4, /* There is no such view; call dlb_contiguous first. */
    DLB_ERROR_NOT_WRITABLE = 5,  /* The tensor is read-only, or its elements overlap. */
    DLB_ERROR_NEEDS = 6,         /* dlb_check found needs that are not met. */
    DLB_ERROR_MEMORY = 7,
    DLB_ERROR_CUDA = 8,          /* There is no driver, or it failed. */
    DLB_ERROR_SYSTEM = 9,        /* A system call failed, as when no file descriptor is left. */
    DLB_ERROR_INTERNAL = 10      /* A bug in dlbridge. */
};

/* Why this thread's last failed call failed, or "". The text is the library's, and lasts until
 * another call fails on this thread. */
const char *dlb_last_error(void);

/* The version of this header, and that of the library, whose text lasts for ever. */
#define DLB_VERSION "0.2.0"
const char *dlb_version(void);

/* ---- Making and releasing handles ---- */

/* What a DLTensor cannot say. These have the values of DLPack's flags. Beside a dtype, `flags` is 0
 * or DLB_PADDED. */
enum {
    DLB_READ_ONLY = 1,
    DLB_PADDED = 4 /* Elements narrower than a byte take a whole byte each. */
};

/* A contiguous tensor at a multiple of 256 bytes, on kDLCPU, on kDLCUDA, or pinned on kDLCUDAHost.
 * The elements of dlb_empty must be written before they are read. */
int dlb_empty(const int64_t *shape, int32_t ndim, DLDataType dtype, uint64_t flags, DLDevice device,
              dlb_tensor **out);
int dlb_zeros(const int64_t *shape, int32_t ndim, DLDataType dtype, uint64_t flags, DLDevice device,
              dlb_tensor **out);

typedef void (*dlb_release_fn)(void *context);

/* A tensor over the caller's memory, on any device. `raw` and its shape and strides are copied;
 * NULL strides mean contiguous. Takes `context`, also when it fails: `release(context)` is called
 * once, on any thread, when the memory is no longer used. It must not throw. If `release` is NULL,
 * the caller keeps the memory alive. */
int dlb_wrap(const DLTensor *raw, uint64_t flags, dlb_release_fn release, void *context,
             dlb_tensor **out);

/* Returns `t` as one more handle for the caller to release, or NULL for NULL. Never allocates. */
dlb_tensor *dlb_retain(const dlb_tensor *t);

/* Takes the handle. NULL is ignored. */
void dlb_release(dlb_tensor *t);

/* ---- DLPack ---- */

/* Validates `src` and shares its data. Takes `src`, also when it fails: its deleter is called once,
 * on any thread. */
int dlb_from_dlpack(DLManagedTensor *src, dlb_tensor **out);
int dlb_from_dlpack_versioned(struct DLManagedTensorVersioned *src, dlb_tensor **out);

/* Shares the data without allocating. `*out` is the caller's, who calls its deleter once or gives
 * it to a consumer, and nobody may change its fields. `t` stays the caller's too. */
int dlb_to_dlpack_versioned(const dlb_tensor *t, struct DLManagedTensorVersioned **out);

/* The same in the ABI before DLPack 1.0, which has no flags. A read-only tensor is copied, as by
 * dlb_duplicate with no stream. A padded one is refused. */
int dlb_to_dlpack(const dlb_tensor *t, DLManagedTensor **out);

/* Takes any producer's managed tensor and calls its deleter. NULL, and a NULL deleter, are ignored. */
void dlb_delete_dlpack(DLManagedTensor *managed);
void dlb_delete_dlpack_versioned(struct DLManagedTensorVersioned *managed);

/* ---- Questions. These borrow everything, and read no elements. ---- */

/* DLB_READ_ONLY and DLB_PADDED, as they apply. */
int dlb_flags(const dlb_tensor *t, uint64_t *out);

/* The bytes that the elements take when they are contiguous. */
int dlb_nbytes(const dlb_tensor *t, size_t *out);

/* The checks of an import: rank, extents, pointers, span, dtype and device. */
int dlb_validate(const DLTensor *raw);

/* Validates `raw`, and stores 1 if its strides are compact and row-major, or else 0. Axes of extent
 * 1 are ignored, and an empty tensor is contiguous. */
int dlb_is_contiguous(const DLTensor *raw, int *out);

enum {
    DLB_NEED_CONTIGUOUS = 8,
    DLB_NEED_WRITABLE = 16, /* Neither read-only nor overlapping itself. */
    DLB_NEED_NON_EMPTY = 32,
    DLB_NEED_SCALAR = 64    /* No axes, which `ndim` cannot ask for. */
};

/* What a kernel requires. A field that is zero requires nothing. */
typedef struct dlb_needs {
    DLDataType dtype;
    DLDevice device;      /* A device_id of -1 stands for any. */
    int32_t ndim;
    const int64_t *shape; /* `ndim` extents, of which -1 stands for any. */
    size_t alignment;     /* Of the first element, in bytes. */
    uint64_t flags;       /* DLB_NEED_ values, and DLB_PADDED for the dtype. */
} dlb_needs;

/* DLB_ERROR_NEEDS, with a message that lists every need that is not met. A bare DLTensor is
 * validated first, and has no flags. */
int dlb_check(const dlb_tensor *t, const dlb_needs *needs);
int dlb_check_dltensor(const DLTensor *raw, const dlb_needs *needs);

/* Likewise, unless `t` has one of these `len` dtypes, none of them padded. */
int dlb_check_dtypes(const dlb_tensor *t, const DLDataType *dtypes, int32_t len);

/* ---- Views. Each borrows `t`, and gives the caller a new handle to the same data. ---- */

enum {
    DLB_INDEX_AT = 1,       /* Picks position `start`, and removes the axis. */
    DLB_INDEX_SLICE = 2,    /* Python's start:stop:step. */
    DLB_INDEX_ELLIPSIS = 3, /* As many whole axes as the other entries leave. */
    DLB_INDEX_NEW_AXIS = 4
};

/* A `start` or `stop` that is left out. */
#define DLB_NO_BOUND INT64_MIN

typedef struct dlb_index {
    int32_t kind;
    int64_t start;
    int64_t stop;
    int64_t step;
} dlb_index;

/* Indexes with `len` entries, as NumPy does. */
int dlb_slice(const dlb_tensor *t, const dlb_index *index, int32_t len, dlb_tensor **out);

/* Axis i of the view is axis `axes[i]` of `t`. There are `t->dl.ndim` of them. */
int dlb_permute(const dlb_tensor *t, const int32_t *axes, dlb_tensor **out);
int dlb_swap_axes(const dlb_tensor *t, int32_t a, int32_t b, dlb_tensor **out);

/* Reverses the order of the axes. */
int dlb_transpose(const dlb_tensor *t, dlb_tensor **out);

/* Removes or adds an axis of extent 1. */
int dlb_squeeze(const dlb_tensor *t, int32_t axis, dlb_tensor **out);
int dlb_unsqueeze(const dlb_tensor *t, int32_t axis, dlb_tensor **out);

int dlb_broadcast_to(const dlb_tensor *t, const int64_t *shape, int32_t ndim, dlb_tensor **out);

/* One extent may be -1. This and the ways to flatten never copy: where no strides can show the new
 * shape, they give DLB_ERROR_COPY_REQUIRED. */
int dlb_reshape(const dlb_tensor *t, const int64_t *shape, int32_t ndim, dlb_tensor **out);

/* Merges the axes from `first` to `last`, both included. */
int dlb_flatten(const dlb_tensor *t, int32_t first, int32_t last, dlb_tensor **out);

/* Merges leading axes, or adds ones of extent 1, until there are `ndim`. */
int dlb_flatten_to(const dlb_tensor *t, int32_t ndim, dlb_tensor **out);

/* Three axes: all before `first`, all from `first` to `last`, and all after `last`. */
int dlb_flatten_around(const dlb_tensor *t, int32_t first, int32_t last, dlb_tensor **out);

/* The same elements in the same order, on as few axes as possible. */
int dlb_collapse(const dlb_tensor *t, dlb_tensor **out);

/* The same bytes as another dtype. If its size differs, the last axis changes its extent. */
int dlb_view(const dlb_tensor *t, DLDataType dtype, uint64_t flags, dlb_tensor **out);

/* The leading bytes of a contiguous tensor, as any shape and dtype that fit in them. */
int dlb_reinterpret(const dlb_tensor *t, const int64_t *shape, int32_t ndim, DLDataType dtype,
                    uint64_t flags, dlb_tensor **out);

int dlb_to_readonly(const dlb_tensor *t, dlb_tensor **out);

/* ---- Copies. Each borrows its inputs, and gives the caller a new handle. ---- */

/* Always new memory, contiguous and writable. */
int dlb_duplicate(const dlb_tensor *t, void *stream, dlb_tensor **out);

/* These share the data of `t` if it is as asked already, and otherwise make a contiguous copy. In a
 * cast, floats round to nearest even and saturate as integers, NaN gives 0, and integers wrap. */
int dlb_contiguous(const dlb_tensor *t, void *stream, dlb_tensor **out);
int dlb_aligned(const dlb_tensor *t, size_t alignment, void *stream, dlb_tensor **out);
int dlb_cast(const dlb_tensor *t, DLDataType dtype, uint64_t flags, void *stream, dlb_tensor **out);
int dlb_to_device(const dlb_tensor *t, DLDevice device, void *stream, dlb_tensor **out);

/* Joins `len` tensors along `axis`, on `device` or, if that is NULL, where they all are. */
int dlb_concat(const dlb_tensor *const *parts, int32_t len, int32_t axis, const DLDevice *device,
               void *stream, dlb_tensor **out);

/* ---- Writes. These borrow everything. Source and destination may overlap. ---- */

/* Overwrites `dst` with `src`, broadcast and cast, between any strides and devices. */
int dlb_copy(dlb_tensor *dst, const dlb_tensor *src, void *stream);

/* The same for bare DLTensors, which are validated and have no flags. The copy comes after the work
 * now on `stream`, and the caller keeps both memories alive until `stream` has finished it. */
int dlb_copy_dltensor(const DLTensor *dst, const DLTensor *src, void *stream);

/* The elements in row-major order, to or from host memory. `nbytes` must equal dlb_nbytes. The
 * buffer is free for other use on return. */
int dlb_copy_to_bytes(const dlb_tensor *t, void *dst, size_t nbytes);
int dlb_copy_from_bytes(dlb_tensor *t, const void *src, size_t nbytes);

/* Sets every element. An integer dtype refuses NaN, and any number outside its range. */
int dlb_fill(dlb_tensor *t, double value, void *stream);
int dlb_fill_int(dlb_tensor *t, int64_t value, void *stream);
int dlb_fill_uint(dlb_tensor *t, uint64_t value, void *stream);
int dlb_fill_complex(dlb_tensor *t, double re, double im, void *stream);

/* ---- Stream hand-over. These borrow everything, and do nothing for ordinary host memory. ---- */

/* Says that the work now on `stream` uses `t`: call it after an import or a kernel launch. Later
 * copies wait for that work, and the memory is not released before it is done. */
int dlb_record_stream(const dlb_tensor *t, void *stream);

/* Makes later work on `stream` wait for what `t` has pending, without blocking the host: call it
 * before an export or a kernel launch. */
int dlb_order_before(const dlb_tensor *t, void *stream);

/* Blocks until what `t` has pending is done: call it before reading pinned memory through `data`. */
int dlb_synchronize(const dlb_tensor *t);

#ifdef __linux__
/* ---- Shared memory. It has no name, and goes when its last holder in any process does. ---- */

/* Like dlb_zeros, in shared memory. */
int dlb_zeros_shared(const int64_t *shape, int32_t ndim, DLDataType dtype, uint64_t flags,
                     dlb_tensor **out);

/* Borrows `t`, and gives a new handle: to its data if that is shared, or else to a copy that is. */
int dlb_share_memory(const dlb_tensor *t, dlb_tensor **out);

/* The descriptor of the whole allocation, or -1 on failure, and the byte offset of the first element
 * in it. The descriptor is lent: do not close it, or use it after `t` is released. */
int dlb_shared_fd(const dlb_tensor *t, int *fd, size_t *offset);

/* A handle to the tensor at `offset` in the memory of `fd`, which must be a memfd that is sealed
 * against shrinking. Borrows `fd`: the caller closes it. NULL strides mean contiguous, and `flags`
 * may have DLB_READ_ONLY. A layout that reaches outside the memory is refused. */
int dlb_from_shared_fd(int fd, size_t offset, const int64_t *shape, const int64_t *strides,
                       int32_t ndim, DLDataType dtype, uint64_t flags, dlb_tensor **out);
#endif

/* ---- The process ---- */

/* The most threads that one host copy uses. With 1, dlbridge starts none. */
int dlb_set_num_threads(int32_t threads);

/* Waits for the GPU, and frees the GPU and host memory that dlbridge has kept for reuse. */
int dlb_release_cached_memory(void);

#ifdef __cplusplus
}
#endif
#endif
