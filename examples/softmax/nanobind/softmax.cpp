#include <dlbridge_nanobind.hpp>

#include <algorithm>
#include <cmath>

namespace nb = nanobind;

template <class T> void compute(const dlb::Tensor &x, dlb::Tensor &y) {
    const dlb::Tensor rows = x.aligned(alignof(T)).contiguous(); // Copies only if it must.
    const dlb::Tensor result = dlb::Tensor::empty(x.shape(), x.dtype());
    const size_t len = x.nbytes() / sizeof(T), width = x.dl().ndim ? x.shape().back() : 1;
    const T *from = rows.data<const T>();
    T *to = result.data<T>();
    for (size_t start = 0; start < len; start += width) {
        const float peak = *std::max_element(from + start, from + start + width);
        double total = 0;
        for (size_t i = start; i < start + width; i++) total += std::exp(from[i] - peak);
        for (size_t i = start; i < start + width; i++) to[i] = std::exp(from[i] - peak) / float(total);
    }
    y.copy_from(result);
}

dlb::Out softmax(dlb::In x, std::optional<dlb::Out> out) {
    const auto kernel = x.holds<float>()       ? compute<float>
                        : x.holds<dlb::f16>()  ? compute<dlb::f16>
                        : x.holds<dlb::bf16>() ? compute<dlb::bf16>
                                               : nullptr;
    if (!kernel) throw nb::value_error("x must have dtype float32, float16 or bfloat16");
    const dlb_needs like_x{x.dtype(), dlb::cpu, x.dl().ndim, x.dl().shape, 0, 0};
    x.check(like_x);
    dlb::Out y = out ? *out : x.new_empty(x.shape(), x.dtype());
    y.check(like_x);
    const nb::gil_scoped_release released;
    kernel(x, y);
    return y;
}

NB_MODULE(softmax_nanobind, module) {
    dlb::use_with_nanobind();
    module.def("softmax", softmax, nb::arg("x"), nb::arg("out") = nb::none());
}
