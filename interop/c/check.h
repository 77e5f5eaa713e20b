/* What the C tests share. A failed check says where it is, and ends the program. */
#ifndef CHECK_H
#define CHECK_H

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <dlbridge.h>

#define CHECK(condition)                                                                      \
    do {                                                                                      \
        if (!(condition)) {                                                                   \
            fprintf(stderr, "%s:%d: %s\nlast error: %s\n", __FILE__, __LINE__, #condition,    \
                    dlb_last_error());                                                        \
            exit(1);                                                                          \
        }                                                                                     \
    } while (0)
#define OK(call) CHECK((call) == DLB_OK)

#define SHAPE(...) (const int64_t[]){__VA_ARGS__}, sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)
#define CHECK_SHAPE(t, ...) CHECK(has_shape(t, SHAPE(__VA_ARGS__)))
#define CHECK_VALUES(t, ...) \
    CHECK(has_bytes(t, (const int32_t[]){__VA_ARGS__}, sizeof((int32_t[]){__VA_ARGS__})))

#define CPU ((DLDevice){kDLCPU, 0})
#define I32 ((DLDataType){kDLInt, 32, 1})
#define U8 ((DLDataType){kDLUInt, 8, 1})
#define F32 ((DLDataType){kDLFloat, 32, 1})
#define FP4 ((DLDataType){kDLFloat4_e2m1fn, 4, 1})

static inline int has_shape(const dlb_tensor *t, const int64_t *shape, int32_t ndim) {
    return t->dl.ndim == ndim && memcmp(t->dl.shape, shape, ndim * sizeof *shape) == 0;
}

static inline int has_bytes(const dlb_tensor *t, const void *expected, size_t nbytes) {
    char found[256];
    return dlb_copy_to_bytes(t, found, nbytes) == DLB_OK && memcmp(found, expected, nbytes) == 0;
}

/* The int32 tensor [[0, 1, 2], [3, 4, 5]]. */
static inline dlb_tensor *grid(void) {
    const int32_t values[] = {0, 1, 2, 3, 4, 5};
    dlb_tensor *t;
    OK(dlb_empty(SHAPE(2, 3), I32, 0, CPU, &t));
    OK(dlb_copy_from_bytes(t, values, sizeof values));
    return t;
}

/* Release callbacks and deleters that count their calls in the int of their context. */
static inline void count(void *calls) { ++*(int *)calls; }
static inline void count_legacy(DLManagedTensor *managed) { count(managed->manager_ctx); }
static inline void count_versioned(DLManagedTensorVersioned *managed) { count(managed->manager_ctx); }

#endif
