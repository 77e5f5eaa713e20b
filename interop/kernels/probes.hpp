// The functions of the Rust probes, for either binding library.
#include <complex>
#include <cstring>
#include <optional>
#include <vector>

template <class Callable, class ReleasingGuard, class Module> void define_probes(Module &module) {
    static const dlb_needs floats{dlb::dtype_of<float>(), dlb::cpu, 0, nullptr, 0, 0};
    module.def("three", [](const dlb::In &a, const dlb::In &b, const dlb::Out &out) {
        a.check(floats);
        b.check(floats);
        out.check(floats);
    });
    const auto fresh = [](const dlb::In &x) {
        x.check(floats);
        dlb::Out y = x.new_empty(x.shape(), x.dtype());
        if (const size_t nbytes = y.nbytes()) std::memset(y.dl().data, 0, nbytes);
        return y;
    };
    module.def("fresh", fresh);
    module.def("fresh_detached", fresh, ReleasingGuard());
    module.def("transposed", [](dlb::In x) { return x.deliver(x.transposed()); });
    module.def("is_readonly", [](dlb::In x) { return x.is_readonly(); });
    module.def("stream", [](dlb::In x) { return reinterpret_cast<uintptr_t>(x.stream()); });
    module.def("fill", [](dlb::Out out) { return out.fill(1), out; }, ReleasingGuard());
    module.def("during_input", [](dlb::In, Callable call) { return call(); });
    module.def("during_output", [](dlb::Out, Callable call) { return call(); });
    module.def("many", [](std::vector<dlb::In> inputs, std::vector<dlb::Out> outputs) {
        return inputs.size() + outputs.size();
    });
    module.def("plain", [](dlb::Tensor x) { return x; });
    module.def("kept_contiguous", [](dlb::In x) { // Until the next call.
        static dlb::Tensor &kept = *new dlb::Tensor();
        return kept = x.contiguous();
    });
    module.def("flat_view", [](dlb::Tensor x) { return x.reshape({-1}); });
    module.def("overloaded", [](dlb::In) { return "tensor"; });
    module.def("overloaded", [](Callable) { return "function"; });
    module.def("times_i", [](dlb::Out z) {
        *z.data<std::complex<float>>() *= std::complex<float>(0, 1);
        return z;
    });
}
