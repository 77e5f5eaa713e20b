/* A C library for Python: it clamps a float32 tensor at 0 in place, and returns its transpose as a
 * new float64 tensor. Both travel as DLPack capsules. */
#include <Python.h>

#include <dlbridge.h>

static PyObject *raise_last_error(void) {
    PyErr_SetString(PyExc_BufferError, dlb_last_error());
    return NULL;
}

/* A consumer renames the capsule when it takes the tensor. */
static void delete_unless_taken(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, "dltensor_versioned"))
        dlb_delete_dlpack_versioned(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
}

static int clamp_and_transpose(dlb_tensor *t, DLManagedTensorVersioned **out) {
    const dlb_needs needs = {.dtype = {kDLFloat, 32, 1},
                             .device = {kDLCPU, 0},
                             .ndim = 2,
                             .alignment = sizeof(float),
                             .flags = DLB_NEED_WRITABLE};
    dlb_tensor *view = NULL, *copy = NULL;
    if (dlb_check(t, &needs)) return -1;
    for (int64_t row = 0; row < t->dl.shape[0]; row++) {
        for (int64_t column = 0; column < t->dl.shape[1]; column++) {
            float *value = (float *)t->dl.data + row * t->dl.strides[0] + column * t->dl.strides[1];
            if (*value < 0) *value = 0;
        }
    }
    int failed = dlb_transpose(t, &view) ||
                 dlb_cast(view, (DLDataType){kDLFloat, 64, 1}, 0, NULL, &copy) ||
                 dlb_to_dlpack_versioned(copy, out);
    dlb_release(view);
    dlb_release(copy);
    return failed;
}

PyObject *relu_transposed(PyObject *capsule) {
    DLManagedTensorVersioned *managed = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    dlb_tensor *t;
    if (!managed || PyCapsule_SetName(capsule, "used_dltensor_versioned")) return NULL;
    if (dlb_from_dlpack_versioned(managed, &t)) return raise_last_error();
    int failed = clamp_and_transpose(t, &managed);
    dlb_release(t);
    if (failed) return raise_last_error();
    PyObject *result = PyCapsule_New(managed, "dltensor_versioned", delete_unless_taken);
    if (!result) dlb_delete_dlpack_versioned(managed);
    return result;
}
