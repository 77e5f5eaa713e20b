#include <dlbridge_python.h>

#include <math.h>

static int compute(const dlb_tensor *x, dlb_tensor *y) {
    const DLDataType f32 = {kDLFloat, 32, 1};
    int64_t width = x->dl.ndim ? x->dl.shape[x->dl.ndim - 1] : 1;
    dlb_tensor *wide;
    size_t nbytes = 0;
    int status = dlb_empty(x->dl.shape, x->dl.ndim, f32, 0, x->dl.device, &wide);
    if (!status) status = dlb_copy(wide, x, NULL); /* Any strides, and widened in the same pass. */
    if (!status) status = dlb_nbytes(wide, &nbytes);
    for (size_t start = 0; start < nbytes / sizeof(float); start += width) {
        float *row = (float *)wide->dl.data + start, peak = -INFINITY;
        double total = 0;
        for (int64_t i = 0; i < width; i++) peak = fmaxf(peak, row[i]);
        for (int64_t i = 0; i < width; i++) total += row[i] = expf(row[i] - peak);
        for (int64_t i = 0; i < width; i++) row[i] /= (float)total;
    }
    if (!status) status = dlb_copy(y, wide, NULL);
    dlb_release(wide);
    return status;
}

static PyObject *softmax(PyObject *Py_UNUSED(module), PyObject *args, PyObject *keywords) {
    static char *names[] = {"x", "out", NULL};
    const dlb_needs on_cpu = {.device = {kDLCPU, 0}};
    PyObject *input, *out = Py_None;
    dlb_tensor *x, *y = NULL;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O|O", names, &input, &out)) return NULL;
    if (dlb_from_argument("x", input, 0, &on_cpu, &x)) return NULL;

    const DLTensor dl = x->dl;
    const dlb_needs like_x = {dl.dtype, dl.device, dl.ndim, dl.shape, 0, 0};
    int status = DLB_ERROR_PYTHON;
    if ((dl.dtype.code != kDLFloat && dl.dtype.code != kDLBfloat) || dl.dtype.bits > 32)
        PyErr_SetString(PyExc_ValueError, "x must have dtype float32, float16 or bfloat16");
    else if (out == Py_None) status = dlb_empty_for(input, dl.shape, dl.ndim, dl.dtype, 0, dl.device, &y);
    else status = dlb_from_argument("out", out, DLB_OUT, &like_x, &y);
    if (!status) {
        Py_BEGIN_ALLOW_THREADS
        status = compute(x, y);
        Py_END_ALLOW_THREADS
    }
    PyObject *result = status           ? dlb_raise(status, NULL)
                       : out == Py_None ? dlb_to_pyobject_like(y, input)
                                        : Py_NewRef(out);
    dlb_release(x);
    dlb_release(y);
    return result;
}

static PyMethodDef methods[] = {
    {"softmax", (PyCFunction)(void (*)(void))softmax, METH_VARARGS | METH_KEYWORDS, NULL}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "softmax_c", .m_methods = methods};

PyMODINIT_FUNC PyInit_softmax_c(void) { return dlb_import_python() ? NULL : PyModuleDef_Init(&module); }
