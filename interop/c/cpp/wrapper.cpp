// The C++ wrapper releases what it holds, throws what fails, and can be shared by threads.
#undef NDEBUG
#include <cassert>
#include <memory>
#include <string>
#include <thread>

#include <dlbridge.hpp>

using dlb::Tensor;
using Shape = Tensor::Shape;
using Values = std::vector<float>;

static Tensor over(std::shared_ptr<Values> values, Shape shape) {
    DLTensor raw{values->data(), dlb::cpu, int32_t(shape.size()), dlb::dtype_of<float>(),
                 shape.data(),   nullptr,  0};
    return Tensor::wrap(raw, std::move(values));
}

static Values values_of(const Tensor &tensor) {
    Tensor compact = tensor.cast(dlb::dtype_of<float>()).contiguous();
    const float *first = compact.data<const float>();
    return Values(first, first + compact.nbytes() / sizeof(float));
}

template <class Work> static bool throws(int status, const std::string &words, Work work) {
    try {
        work();
    } catch (const dlb::Error &error) {
        return error.status() == status && std::string(error.what()).find(words) != words.npos;
    }
    return false;
}

static void operations(const Tensor &grid) {
    assert(values_of(grid.permute({1, 0})) == (Values{0, 3, 1, 4, 2, 5}));
    assert(values_of(grid.slice({{DLB_INDEX_AT, 1, 0, 0}})) == (Values{3, 4, 5}));
    assert(grid.reshape({-1}).unsqueeze(0).squeeze(0).broadcast_to({2, 6}).shape() == (Shape{2, 6}));
    assert(grid.flatten().view(dlb::dtype_of<uint8_t>()).shape() == Shape{24});
    assert(Tensor::concat({grid, grid.duplicate()}, 0).to(dlb::cpu).shape() == (Shape{4, 3}));
    assert(Tensor::make(dlb_collapse, grid.get()).shape() == Shape{6});
    assert(Tensor::from_dlpack(grid.to_dlpack()).get() == grid.get());
    assert(Tensor::from_dlpack(grid.to_dlpack_legacy()).get() == grid.get());

    Tensor target = Tensor::empty({2, 3}, dlb::dtype_of<int16_t>());
    target.fill(-1);
    assert(target.data<int16_t>()[5] == -1);
    target.fill(2.5);
    assert(target.data<int16_t>()[5] == 2);
    target.copy_from(grid);
    target.record_stream(nullptr);
    target.order_before(nullptr);
    target.synchronize();
    assert(values_of(target) == values_of(grid));
    assert(!*Tensor::zeros({}, dlb::dtype_of<bool>()).data<bool>());
}

static void errors(const Tensor &grid) {
    assert(throws(DLB_ERROR_ARGUMENT, "axis 7", [&] { grid.squeeze(7); }));
    assert(throws(DLB_ERROR_ARGUMENT, "number of axes", [&] { grid.permute({0}); }));
    assert(throws(DLB_ERROR_NEEDS, "float64", [&] { grid.data<double>(); }));
    assert(throws(DLB_ERROR_NEEDS, "contiguous", [&] { grid.transposed().data<float>(); }));
    assert(throws(DLB_ERROR_NEEDS, "read-only", [&] { grid.to_readonly().data<float>(); }));
    assert(throws(DLB_ERROR_NOT_WRITABLE, "read-only", [&] { grid.to_readonly().fill(1u); }));
    assert(throws(DLB_ERROR_ARGUMENT, "holds nothing", [] { Tensor().shape(); }));
    assert(throws(DLB_ERROR_ARGUMENT, "NULL", [] { Tensor().transposed(); }));
}

int main() {
    auto values = std::make_shared<Values>(Values{0, 1, 2, 3, 4, 5});
    assert(throws(DLB_ERROR_DESCRIPTOR, "negative", [&] { over(values, {-6}); }));
    assert(values.use_count() == 1);

    Tensor grid = over(values, {2, 3});
    assert(grid.data<float>() == values->data() && !grid.is_readonly());
    Tensor moved = std::move(grid);
    assert(!grid && moved);
    grid = Tensor::adopt(moved.release());

    std::vector<std::thread> threads;
    for (int i = 0; i < 4; i++) {
        threads.emplace_back([grid] {
            operations(grid);
            errors(grid);
        });
    }
    grid = Tensor();
    for (std::thread &thread : threads) thread.join();
    assert(values.use_count() == 1);
}
