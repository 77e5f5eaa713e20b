/* dlbridge for Python extensions. Nothing is linked: this header defines every call of dlbridge.h,
 * and those below, to go through a table in the dlbridge package. It needs only the folder that
 * dlbridge.get_include() names, and can be included in any number of files.
 *
 * The calls below fail with DLB_ERROR_PYTHON or NULL, and then set a Python exception. They attach
 * to the interpreter if the thread has let go of it. Those of dlbridge.h need no interpreter, and
 * on a thread that Python did not start, dlb_release never waits for it. */
#ifndef DLBRIDGE_PYTHON_H
#define DLBRIDGE_PYTHON_H

#include <Python.h>

#include <stdlib.h>
#include <string.h>

#include "dlbridge.h"

/* DLB_ONCE is one definition for the whole extension, which no other library sees. DLB_LOAD reads a
 * pointer that another thread may be setting, and DLB_SET_ONCE sets it if it is still NULL. */
#ifdef _MSC_VER
#include <intrin.h>
#define DLB_ONCE __inline
#define DLB_ONCE_DATA __declspec(selectany)
#define DLB_LOAD(place) _InterlockedCompareExchangePointer(place, NULL, NULL)
#define DLB_SET_ONCE(place, value) (_InterlockedCompareExchangePointer(place, value, NULL) == NULL)
#else
#define DLB_ONCE __attribute__((weak, visibility("hidden")))
#define DLB_ONCE_DATA DLB_ONCE
#define DLB_LOAD(place) __atomic_load_n(place, __ATOMIC_ACQUIRE)
#define DLB_SET_ONCE(place, value) __sync_bool_compare_and_swap(place, NULL, value)
#endif

#ifdef __cplusplus
extern "C" {
#endif

enum { DLB_OUT = 128, DLB_ERROR_PYTHON = -1 };

/* Imports the dlbridge package and finds its functions. Call it once, when the extension loads. */
DLB_ONCE int dlb_import_python(void);

/* Takes anything that dlbridge.asarray takes, with all its checks. The handle keeps `x` alive.
 *
 * With no flags it is an input. What DLPack cannot describe, such as the other byte order or torch's
 * neg bit, arrives as a read-only copy.
 *
 * With DLB_OUT it is the caller's own memory, and never a copy. It is refused if it is read-only or
 * immutable, if only a copy could be had, or if it overlaps itself or a live input or output of any
 * extension. Otherwise torch's version counter is bumped, so that autograd notices the write.
 *
 * Either counts as live until the handle and its dlb_retain copies are released. No other call's
 * result counts, so keep a view to hold the tensor beyond the call. */
DLB_ONCE int dlb_from_pyobject(PyObject *x, uint64_t flags, dlb_tensor **out);

/* The same, with `needs` checked as by dlb_check and `name` in the message. Either may be NULL. */
DLB_ONCE int dlb_from_argument(const char *name, PyObject *x, uint64_t flags,
                               const dlb_needs *needs, dlb_tensor **out);

/* The stream on which the framework of `like` now works on `device`, or NULL if that has none. A
 * kernel launched there comes after the work that made the live arguments, whichever frameworks they
 * are of. Each of those frameworks waits for the kernel once its argument is released. */
DLB_ONCE int dlb_stream_of(PyObject *like, DLDevice device, void **out);

/* Like dlb_empty, but from the allocator of the framework of `like` if it offers one, as torch does.
 * That allocator also chooses the alignment. */
DLB_ONCE int dlb_empty_for(PyObject *like, const int64_t *shape, int32_t ndim, DLDataType dtype,
                           uint64_t flags, DLDevice device, dlb_tensor **out);

/* A new reference to `t` in the framework and on the device of `like`, as dlbridge.convert gives it.
 * If `like` has no framework, as None and lists have none, it is a dlbridge.Tensor. */
DLB_ONCE PyObject *dlb_to_pyobject_like(const dlb_tensor *t, PyObject *like);

/* Sets the exception for the status of any failed call, and returns NULL. A NULL `message` stands for
 * dlb_last_error(). DLB_ERROR_PYTHON keeps the exception that is set. */
DLB_ONCE PyObject *dlb_raise(int status, const char *message);

/* ---- The rest is how calls reach the package. ---- */

#define DLB_FUNCTIONS(X) \
    X(STATUS, dlb_from_pyobject, (PyObject *x, uint64_t flags, dlb_tensor **out), (x, flags, out)) \
    X(STATUS, dlb_from_argument, (const char *name, PyObject *x, uint64_t flags, const dlb_needs \
      *needs, dlb_tensor **out), \
      (name, x, flags, needs, out)) \
    X(STATUS, dlb_stream_of, (PyObject *like, DLDevice device, void **out), (like, device, out)) \
    X(STATUS, dlb_empty_for, (PyObject *like, const int64_t *shape, int32_t ndim, DLDataType \
      dtype, uint64_t flags, DLDevice device, dlb_tensor **out), \
      (like, shape, ndim, dtype, flags, device, out)) \
    X(OBJECT, dlb_to_pyobject_like, (const dlb_tensor *t, PyObject *like), (t, like)) \
    X(OBJECT, dlb_raise, (int status, const char *message), (status, message)) \
    X(TEXT, dlb_last_error, (void), ()) \
    X(TEXT, dlb_version, (void), ()) \
    X(STATUS, dlb_empty, (const int64_t *shape, int32_t ndim, DLDataType dtype, uint64_t flags, \
      DLDevice device, dlb_tensor **out), \
      (shape, ndim, dtype, flags, device, out)) \
    X(STATUS, dlb_zeros, (const int64_t *shape, int32_t ndim, DLDataType dtype, uint64_t flags, \
      DLDevice device, dlb_tensor **out), \
      (shape, ndim, dtype, flags, device, out)) \
    X(STATUS, dlb_wrap, (const DLTensor *raw, uint64_t flags, dlb_release_fn release, void \
      *context, dlb_tensor **out), \
      (raw, flags, release, context, out)) \
    X(HANDLE, dlb_retain, (const dlb_tensor *t), (t)) \
    X(NOTHING, dlb_release, (dlb_tensor *t), (t)) \
    X(STATUS, dlb_from_dlpack, (DLManagedTensor *src, dlb_tensor **out), (src, out)) \
    X(STATUS, dlb_from_dlpack_versioned, (struct DLManagedTensorVersioned *src, dlb_tensor **out), \
      (src, out)) \
    X(STATUS, dlb_to_dlpack_versioned, (const dlb_tensor *t, struct DLManagedTensorVersioned \
      **out), \
      (t, out)) \
    X(STATUS, dlb_to_dlpack, (const dlb_tensor *t, DLManagedTensor **out), (t, out)) \
    X(NOTHING, dlb_delete_dlpack, (DLManagedTensor *managed), (managed)) \
    X(NOTHING, dlb_delete_dlpack_versioned, (struct DLManagedTensorVersioned *managed), (managed)) \
    X(STATUS, dlb_flags, (const dlb_tensor *t, uint64_t *out), (t, out)) \
    X(STATUS, dlb_nbytes, (const dlb_tensor *t, size_t *out), (t, out)) \
    X(STATUS, dlb_validate, (const DLTensor *raw), (raw)) \
    X(STATUS, dlb_is_contiguous, (const DLTensor *raw, int *out), (raw, out)) \
    X(STATUS, dlb_check, (const dlb_tensor *t, const dlb_needs *needs), (t, needs)) \
    X(STATUS, dlb_check_dltensor, (const DLTensor *raw, const dlb_needs *needs), (raw, needs)) \
    X(STATUS, dlb_slice, (const dlb_tensor *t, const dlb_index *index, int32_t len, dlb_tensor \
      **out), \
      (t, index, len, out)) \
    X(STATUS, dlb_permute, (const dlb_tensor *t, const int32_t *axes, dlb_tensor **out), \
      (t, axes, out)) \
    X(STATUS, dlb_swap_axes, (const dlb_tensor *t, int32_t a, int32_t b, dlb_tensor **out), \
      (t, a, b, out)) \
    X(STATUS, dlb_transpose, (const dlb_tensor *t, dlb_tensor **out), (t, out)) \
    X(STATUS, dlb_squeeze, (const dlb_tensor *t, int32_t axis, dlb_tensor **out), (t, axis, out)) \
    X(STATUS, dlb_unsqueeze, (const dlb_tensor *t, int32_t axis, dlb_tensor **out), \
      (t, axis, out)) \
    X(STATUS, dlb_broadcast_to, (const dlb_tensor *t, const int64_t *shape, int32_t ndim, \
      dlb_tensor **out), \
      (t, shape, ndim, out)) \
    X(STATUS, dlb_reshape, (const dlb_tensor *t, const int64_t *shape, int32_t ndim, dlb_tensor \
      **out), \
      (t, shape, ndim, out)) \
    X(STATUS, dlb_flatten, (const dlb_tensor *t, int32_t first, int32_t last, dlb_tensor **out), \
      (t, first, last, out)) \
    X(STATUS, dlb_flatten_to, (const dlb_tensor *t, int32_t ndim, dlb_tensor **out), \
      (t, ndim, out)) \
    X(STATUS, dlb_flatten_around, (const dlb_tensor *t, int32_t first, int32_t last, dlb_tensor \
      **out), \
      (t, first, last, out)) \
    X(STATUS, dlb_collapse, (const dlb_tensor *t, dlb_tensor **out), (t, out)) \
    X(STATUS, dlb_view, (const dlb_tensor *t, DLDataType dtype, uint64_t flags, dlb_tensor **out), \
      (t, dtype, flags, out)) \
    X(STATUS, dlb_reinterpret, (const dlb_tensor *t, const int64_t *shape, int32_t ndim, \
      DLDataType dtype, uint64_t flags, dlb_tensor **out), \
      (t, shape, ndim, dtype, flags, out)) \
    X(STATUS, dlb_to_readonly, (const dlb_tensor *t, dlb_tensor **out), (t, out)) \
    X(STATUS, dlb_duplicate, (const dlb_tensor *t, void *stream, dlb_tensor **out), \
      (t, stream, out)) \
    X(STATUS, dlb_contiguous, (const dlb_tensor *t, void *stream, dlb_tensor **out), \
      (t, stream, out)) \
    X(STATUS, dlb_aligned, (const dlb_tensor *t, size_t alignment, void *stream, dlb_tensor \
      **out), \
      (t, alignment, stream, out)) \
    X(STATUS, dlb_cast, (const dlb_tensor *t, DLDataType dtype, uint64_t flags, void *stream, \
      dlb_tensor **out), \
      (t, dtype, flags, stream, out)) \
    X(STATUS, dlb_to_device, (const dlb_tensor *t, DLDevice device, void *stream, dlb_tensor \
      **out), \
      (t, device, stream, out)) \
    X(STATUS, dlb_concat, (const dlb_tensor *const *parts, int32_t len, int32_t axis, const \
      DLDevice *device, void *stream, dlb_tensor **out), \
      (parts, len, axis, device, stream, out)) \
    X(STATUS, dlb_copy, (dlb_tensor *dst, const dlb_tensor *src, void *stream), \
      (dst, src, stream)) \
    X(STATUS, dlb_copy_dltensor, (const DLTensor *dst, const DLTensor *src, void *stream), \
      (dst, src, stream)) \
    X(STATUS, dlb_copy_to_bytes, (const dlb_tensor *t, void *dst, size_t nbytes), \
      (t, dst, nbytes)) \
    X(STATUS, dlb_copy_from_bytes, (dlb_tensor *t, const void *src, size_t nbytes), \
      (t, src, nbytes)) \
    X(STATUS, dlb_fill, (dlb_tensor *t, double value, void *stream), (t, value, stream)) \
    X(STATUS, dlb_fill_int, (dlb_tensor *t, int64_t value, void *stream), (t, value, stream)) \
    X(STATUS, dlb_fill_uint, (dlb_tensor *t, uint64_t value, void *stream), (t, value, stream)) \
    X(STATUS, dlb_fill_complex, (dlb_tensor *t, double re, double im, void *stream), \
      (t, re, im, stream)) \
    X(STATUS, dlb_record_stream, (const dlb_tensor *t, void *stream), (t, stream)) \
    X(STATUS, dlb_order_before, (const dlb_tensor *t, void *stream), (t, stream)) \
    X(STATUS, dlb_synchronize, (const dlb_tensor *t), (t)) \
    X(STATUS, dlb_set_num_threads, (int32_t threads), (threads)) \
    X(STATUS, dlb_release_cached_memory, (void), ()) \
    DLB_LINUX_FUNCTIONS(X)

#ifdef __linux__
#define DLB_LINUX_FUNCTIONS(X) \
    X(STATUS, dlb_zeros_shared, (const int64_t *shape, int32_t ndim, DLDataType dtype, uint64_t \
      flags, dlb_tensor **out), \
      (shape, ndim, dtype, flags, out)) \
    X(STATUS, dlb_share_memory, (const dlb_tensor *t, dlb_tensor **out), (t, out)) \
    X(STATUS, dlb_shared_fd, (const dlb_tensor *t, int *fd, size_t *offset), (t, fd, offset)) \
    X(STATUS, dlb_from_shared_fd, (int fd, size_t offset, const int64_t *shape, const int64_t \
      *strides, int32_t ndim, DLDataType dtype, uint64_t flags, dlb_tensor **out), \
      (fd, offset, shape, strides, ndim, dtype, flags, out))
#else
#define DLB_LINUX_FUNCTIONS(X)
#endif

/* For each kind of function: its result, how to pass that on, and what it is without the package. */
#define DLB_TYPE_STATUS int
#define DLB_TYPE_NOTHING void
#define DLB_TYPE_TEXT const char *
#define DLB_TYPE_HANDLE dlb_tensor *
#define DLB_TYPE_OBJECT PyObject *
#define DLB_CALL_STATUS(call) return table ? call : DLB_ERROR_PYTHON
#define DLB_CALL_NOTHING(call) if (table) call
#define DLB_CALL_TEXT(call) return table ? call : "the dlbridge package cannot be imported"
#define DLB_CALL_HANDLE(call) return table ? call : NULL
#define DLB_CALL_OBJECT DLB_CALL_HANDLE

#define DLB_MEMBER(kind, name, parameters, arguments) DLB_TYPE_##kind (*name) parameters;
struct dlb_table { DLB_FUNCTIONS(DLB_MEMBER) };
#undef DLB_MEMBER

/* NULL until the whole struct dlb_table is ready, as threads may race for the first call. */
DLB_ONCE_DATA void *dlb_functions = NULL;

/* The package's table ends with a NULL name, and only ever gains entries. */
struct dlb_entry {
    const char *name;
    void (*function)(void);
};

static inline const struct dlb_entry *dlb_find(const struct dlb_entry *entry, const char *name) {
    for (; entry->name; entry++)
        if (strcmp(entry->name, name) == 0) return entry;
    PyErr_Format(PyExc_ImportError, "the dlbridge package has no %s; upgrade it", name);
    return NULL;
}

DLB_ONCE int dlb_import_python(void) {
    const struct dlb_entry *entries, *entry;
    struct dlb_table found;
    void *kept;
    if (DLB_LOAD(&dlb_functions)) return DLB_OK;
    entries = (const struct dlb_entry *)PyCapsule_Import("dlbridge._native._C_API", 0);
    if (!entries) return DLB_ERROR_PYTHON;
#define DLB_FILL(kind, name, parameters, arguments) \
    if (!(entry = dlb_find(entries, #name))) return DLB_ERROR_PYTHON; \
    found.name = (DLB_TYPE_##kind (*) parameters)entry->function;
    DLB_FUNCTIONS(DLB_FILL)
#undef DLB_FILL
    if (!(kept = malloc(sizeof found))) {
        PyErr_NoMemory();
        return DLB_ERROR_PYTHON;
    }
    if (!DLB_SET_ONCE(&dlb_functions, memcpy(kept, &found, sizeof found))) free(kept);
    return DLB_OK;
}

/* An extension that has forgotten dlb_import_python gets it at its first call. */
static inline const struct dlb_table *dlb_table_if_ready(void) {
    void *table = DLB_LOAD(&dlb_functions);
    if (!table) {
        PyGILState_STATE state = PyGILState_Ensure();
        if (!PyErr_Occurred()) dlb_import_python();
        PyGILState_Release(state);
        table = DLB_LOAD(&dlb_functions);
    }
    return (const struct dlb_table *)table;
}

#define DLB_FORWARD(kind, name, parameters, arguments) \
    DLB_ONCE DLB_TYPE_##kind name parameters { \
        const struct dlb_table *table = dlb_table_if_ready(); \
        DLB_CALL_##kind(table->name arguments); \
    }
DLB_FUNCTIONS(DLB_FORWARD)
#undef DLB_FORWARD

#ifdef __cplusplus
}
#endif
#endif
