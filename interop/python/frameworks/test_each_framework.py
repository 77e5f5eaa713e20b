"""The quirks of each framework that the matrix does not reach."""

import importlib
import operator
import sys
import time
import weakref

import numpy as np
import pytest
from descriptor import elements_in
from onnx_model import FLOAT, cast_session
from support import assert_same, eventually, jax_x64, placed

import dlbridge
from dlbridge import convert


def assert_refused(source, cause):
    with pytest.raises(BufferError, match=cause):
        convert(source, "numpy")


class TestJax:
    def test_64_bits_need_the_switch(self, jax):
        data = placed(np.array([2**40 + 1]))
        with pytest.raises(BufferError, match="jax_enable_x64"):
            convert(data, "jax")
        with jax_x64(jax):
            result = convert(data, "jax", copy=False)
            assert (result + 1).tolist() == [2**40 + 2]
            assert dlbridge.asarray(result).data_ptr == data.ctypes.data

    def test_arrays_arrive_read_only(self, jax):
        assert not convert(jax.numpy.ones(3), "numpy").flags.writeable

    def test_pending_work_is_waited_for(self, jax):
        ones = jax.numpy.ones((1000, 1000))
        assert convert(ones @ ones, "numpy")[-1, -1] == 1000

    def test_transposed_array_comes_back(self, jax):
        data = placed(np.arange(6, dtype=np.float32).reshape(2, 3)).T
        assert_same(convert(convert(data, "jax"), "numpy"), data)

    @pytest.mark.parametrize("axes", [("x",), ()], ids=["split", "replicated"])
    def test_sharded_array_is_gathered(self, jax, axes):
        mesh = jax.sharding.Mesh(jax.devices()[:2], ("x",))
        sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes))
        data = np.arange(8, dtype=np.float32)
        sharded = jax.device_put(data, sharding)
        assert_same(convert(sharded, "numpy"), data)
        with pytest.raises(dlbridge.CopyRequiredError, match="several devices"):
            convert(sharded, "numpy", copy=False)

    def test_array_on_a_second_cpu_device(self, jax):
        data = np.arange(8, dtype=np.float32)
        source = jax.device_put(data, jax.devices()[1])
        for target in "numpy", "torch", "jax":
            assert_same(convert(source, target), data)

    @pytest.mark.parametrize("dtype", ["float8_e3m4", "float8_e8m0fnu"])
    def test_narrow_floats_both_ways(self, jax, dtype):
        values = [0.5, 1, 2, 4, 1]
        source = jax.numpy.array(values, dtype)
        assert dlbridge.asarray(source).tolist() == values
        for form in source, np.asarray(source), dlbridge.asarray(values, dtype=dtype):
            result = convert(form, "jax")
            assert (result.dtype, result.astype("float32").tolist()) == (source.dtype, values)

    def test_fp4_only_comes_out(self, jax):
        values = [[0.5, 1, 2], [4, 1, 6], [-1, 0, 3]]
        source = jax.numpy.array(values, "float4_e2m1fn")
        assert convert(source, "numpy").tolist() == values
        with pytest.raises(BufferError, match="dtype="):
            convert(source, "jax", copy=True)

    def test_narrow_integers_come_out_by_a_copy(self, jax):
        assert dlbridge.asarray(jax.numpy.array([1, -2, 7], "int4")).tolist() == [1, -2, 7]

    def test_refusals(self, jax):
        sparse = importlib.import_module("jax.experimental.sparse")
        assert_refused(sparse.BCOO.fromdense(jax.numpy.eye(2)), "sparse")
        assert_refused(jax.random.key(0), "key")
        jax.jit(lambda traced: assert_refused(traced, "traced"))(1.0)
        deleted = jax.numpy.ones(3)
        deleted.delete()
        assert_refused(deleted, "deleted")


class TestTensorFlow:
    def test_arrays_arrive_read_only(self, tensorflow):
        assert not convert(tensorflow.ones(3), "numpy").flags.writeable

    def test_variable_gives_its_current_value(self, tensorflow):
        variable = tensorflow.Variable([1.0, 2.0])
        result = convert(variable, "numpy")
        variable.assign_add([1.0, 1.0])
        assert result.tolist() == [1, 2]

    def test_operators_leave_shared_memory_alone(self, tensorflow):
        data = placed(np.ones(64, np.float32))
        variable = tensorflow.Variable(convert(data, "tensorflow", copy=False))
        variable.assign_add(data)
        assert tensorflow.negative(convert(data, "tensorflow")).numpy()[0] == -1
        assert (data == 1).all()

    def test_refusals(self, tensorflow):
        tf = tensorflow
        assert_refused(tf.sparse.eye(2), "sparse")
        assert_refused(tf.ragged.constant([[1], [2, 3]]), "ragged")
        assert_refused(tf.constant(["text"]), "string")
        assert_refused(tf.quantization.quantize([1.0], 0, 2, tf.qint8).output, "quantized")
        tf.function(lambda x: assert_refused(x, "symbolic"), autograph=False)(tf.ones(2))


class TestMxNet:
    def test_pending_writes_are_waited_for(self, mxnet):
        total = mxnet.nd.zeros((1000, 1000))
        for _ in range(20):
            total += 1
        assert convert(total, "numpy")[-1, -1] == 20

    def test_pending_reads_are_waited_for(self, mxnet):
        ones = mxnet.nd.ones((700, 700))
        product = mxnet.nd.dot(mxnet.nd.dot(ones, ones), ones)
        dlbridge.asarray(ones).fill(0)
        assert (product.asnumpy() == 700 * 700).all()

    def test_numpy_style_arrays_are_shared(self, mxnet):
        with mxnet.np_shape(True):
            source = mxnet.np.arange(6).reshape(2, 3)
            convert(source, "numpy", copy=False)[0, 0] = 9
            assert source.asnumpy().tolist() == [[9, 1, 2], [3, 4, 5]]
            assert convert(source.sum(), "numpy").tolist() == 24
            assert convert(source > 3, "numpy").tolist() == [
                [True, False, False],
                [False, True, True],
            ]

    def test_numpy_mode_gets_numpy_style_arrays(self, mxnet):
        mxnet.npx.set_np()
        try:
            result = convert(np.float32(2), "mxnet")
            assert isinstance(result, mxnet.np.ndarray)
            assert mxnet.np.square(result).item() == 4
        finally:
            mxnet.npx.reset_np()

    def test_deleter_of_an_old_numpy_capsule_gets_the_interpreter(self, mxnet):
        data = np.ones(3, np.float32)
        reference = weakref.ref(data)
        result = convert(data.__dlpack__(), "mxnet")
        del data, result
        assert eventually(lambda: reference() is None)

    def test_array_that_is_not_writable_arrives_read_only(self, mxnet):
        source = mxnet.nd.ones(3)
        source.writable = False
        assert not convert(source, "numpy", copy=False).flags.writeable

    def test_a_convolution_leaves_the_source_of_its_weights_alone(self, mxnet):
        weight = placed(np.random.default_rng(0).random((32, 32, 3, 3), np.float32))
        before, x = weight.copy(), mxnet.nd.ones((1, 32, 16, 16))
        options = {"kernel": (3, 3), "num_filter": 32, "no_bias": True}
        mxnet.nd.Convolution(x, convert(weight, "mxnet"), **options).wait_to_read()
        assert_same(weight, before)

    @pytest.mark.parametrize("kind", ["csr", "row_sparse"])
    def test_sparse_arrays_are_refused(self, mxnet, kind):
        assert_refused(mxnet.nd.eye(3).tostype(kind), "sparse")

    def test_more_elements_than_it_can_count_are_refused(self, mxnet):
        with pytest.raises(BufferError, match="elements"):
            dlbridge.explain(dlbridge.zeros(1, "uint8").broadcast_to(2**31), "mxnet")


class TestOnnxRuntime:
    @pytest.fixture
    def session(self):
        pytest.importorskip("onnxruntime", minversion="1.32")
        return cast_session(FLOAT)

    def test_a_session_reads_and_writes_torchs_memory(self, session, torch):
        x, y, binding = torch.zeros(2, 3), torch.zeros(2, 3), session.io_binding()
        binding.bind_ortvalue_input("x", convert(x, "onnxruntime", copy=False))
        binding.bind_ortvalue_output("y", convert(y, "onnxruntime", copy=False))
        for value in 1, 2:
            x.fill_(value)
            session.run_with_iobinding(binding)
            assert y.tolist() == [[value] * 3] * 2

    def test_a_binding_and_its_output_hold_the_memory(self, session):
        x, y = np.arange(1 << 18, dtype=np.float32), np.zeros(1 << 18, np.float32)
        references, binding = [weakref.ref(x), weakref.ref(y)], session.io_binding()
        binding.bind_ortvalue_input("x", convert(x, "onnxruntime"))
        binding.bind_ortvalue_output("y", convert(y, "onnxruntime"))
        del x, y
        assert all(reference() is not None for reference in references)
        session.run_with_iobinding(binding)
        result = convert(binding.get_outputs()[0], "numpy", copy=False)
        del binding
        assert result[-1] == (1 << 18) - 1
        del result
        assert eventually(lambda: all(reference() is None for reference in references))

    @pytest.mark.usefixtures("session")
    @pytest.mark.parametrize(
        "dtype",
        "float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu int2 uint2 int4 uint4 int4_padded".split(),  # noqa: SIM905
    )
    def test_narrow_types(self, dtype):
        tensor = dlbridge.asarray([[1, 0, 1], [1, 1, 0], [0, 0, 1]], dtype=dtype)
        value = convert(tensor, "onnxruntime")
        (result,) = cast_session(value.element_type()).run_with_ort_values(["y"], {"x": value})
        assert_same(result.numpy(), np.asarray(tensor.astype("float32")))


class TestArrow:
    @pytest.fixture
    def pa(self, pyarrow):
        return pytest.importorskip("pyarrow", minversion="27")

    def test_slice_is_shared_and_read_only(self, pa):
        source = pa.array([None, 1, 2, 3])[2:]
        result = convert(source, "numpy", copy=False)
        assert result.tolist() == [2, 3]
        assert not result.flags.writeable

    def test_booleans_are_unpacked(self, pa):
        assert convert(pa.array([True, False, True])[1:], "numpy").tolist() == [False, True]

    @pytest.mark.parametrize("chunks", [[], [[1, 2]], [[1], [], [2, 3]]])
    def test_chunks_are_joined(self, pa, chunks):
        source = pa.chunked_array(chunks, pa.int64())
        assert convert(source, "numpy").tolist() == source.to_pylist()
        assert dlbridge.explain(source, "numpy").copies == (len(chunks) != 1)

    def test_array_of_tensors(self, pa):
        data = np.arange(24).reshape(2, 3, 4)
        source = pa.FixedShapeTensorArray.from_numpy_ndarray(data)
        assert_same(convert(source[1:], "numpy", copy=False), data[1:])

    def test_immutable_tensor_stays_read_only(self, pa):
        assert dlbridge.asarray(
            convert(dlbridge.asarray(b"abcd").reshape(2, 2), "pyarrow")
        ).readonly

    def test_refusals(self, pa):
        assert_refused(pa.array([1, None]), "nulls")
        assert_refused(pa.chunked_array([[1], [None]], pa.int64()), "nulls")
        assert_refused(pa.array(["text"]), "string")
        assert_refused(pa.array([[1], [2, 3]]), "nested")
        assert_refused(pa.array([1, 1]).dictionary_encode(), "dictionary")
        assert_refused(pa.table({"x": [1]}), "table")
        assert_refused(pa.record_batch({"x": [1, None]}), "table")
        assert_refused(pa.SparseCOOTensor.from_dense_numpy(np.eye(2)), "sparse")


class TestTvm:
    def test_padded_elements_are_packed(self, tvm_ffi, ml_dtypes):
        source = np.array([0.5, 1, 1.5, 2], ml_dtypes.float4_e2m1fn)
        assert dlbridge.explain(source, "tvm_ffi").copies
        result = convert(source, "tvm_ffi")
        assert elements_in(result.__dlpack__(), "uint8")[:2].tolist() == [0x21, 0x43]
        assert dlbridge.asarray(result).tolist() == [0.5, 1, 1.5, 2]


class TestMegEngine:
    def test_pending_work_is_waited_for(self, megengine):
        total = megengine.Tensor(np.zeros((1000, 1000), np.float32))
        for _ in range(50):
            total = total + 1
        assert convert(total, "numpy")[-1, -1] == 50

    @pytest.mark.parametrize(
        "view",
        [lambda x: x.transpose(1, 0), lambda x: x[:, ::2], lambda x: x[::-1], lambda x: x[1, 2]],
    )
    def test_views(self, megengine, view):
        data = np.arange(12, dtype=np.float32).reshape(3, 4)
        assert_same(convert(view(megengine.Parameter(data)), "numpy"), np.asarray(view(data)))

    @pytest.mark.parametrize("index", [np.s_[:, ::2], np.s_[::-1], np.s_[:, 5:]])
    def test_packing_of_a_view_is_waited_for(self, megengine, index):
        rng = np.random.default_rng(0)
        for _ in range(5):
            data = rng.random((2048, 2048), np.float32)
            # The last element is the last to be written.
            assert convert(megengine.Tensor(data)[index], "numpy")[-1, -1] == data[index][-1, -1]

    def test_freeing_shared_memory_does_not_deadlock(self, megengine):
        for value in range(300):
            assert (convert(np.full(4, value, np.float32), "megengine", copy=False) + 1).numpy()[
                0
            ] == value + 1

    def test_refusals(self, megengine):
        qint8 = megengine.core.tensor.dtype.qint8(0.5)
        assert_refused(megengine.Tensor([1.0]).astype(qint8), "quantized")
        with pytest.raises(BufferError, match="1 to 7 axes"):
            convert(np.ones((1,) * 8, np.float32), "megengine")

    def test_slice_of_a_lite_tensor_is_copied(self, megenginelite):
        data = np.arange(12, dtype=np.float32).reshape(3, 4)
        whole = convert(data, "megenginelite")
        assert_same(convert(whole.slice([0, 1], [3, 3]), "numpy"), data[:, 1:3])
        assert_same(convert(whole.slice([1], [3]), "numpy", copy=False), data[1:])

    def test_tensor_survives_new_memory_in_its_lite_source(self, megenginelite):
        source = convert(np.ones(1 << 18, np.float32), "megenginelite")
        result = convert(source, "numpy")
        source.set_data_by_share(np.zeros(1 << 18, np.float32))
        assert (result == 1).all()

    def test_lite_tensor_without_a_layout_is_refused(self, megenginelite):
        assert_refused(megenginelite.LiteTensor(), "layout")


@pytest.mark.parametrize("name", ["jax", "mxnet", "megengine", "tensorflow"])
def test_queued_work_does_not_see_a_refill(name):
    pytest.importorskip(name)
    buffer, sums = placed(np.zeros((1, 600), np.float32)), []
    zeros = convert(np.zeros((600, 600), np.float32), name)
    product = sys.modules[name].nd.dot if name == "mxnet" else operator.matmul
    for step in range(6):
        buffer[:] = step
        sums.append(product(zeros, zeros) + convert(buffer, name))
    assert [convert(each, "numpy").max() for each in sums] == list(range(6))


@pytest.mark.parametrize("copy", [None, False])
@pytest.mark.parametrize("name", ["jax", "mxnet", "megengine", "tensorflow"])
def test_memory_outlasts_the_queued_work_on_a_dropped_array(name, copy):
    pytest.importorskip(name)
    zeros, sums, others = convert(np.zeros((600, 600), np.float32), name), [], []
    product = sys.modules[name].nd.dot if name == "mxnet" else operator.matmul
    for step in range(6):
        row = placed(np.full((1, 600), step, np.float32))
        source = weakref.ref(row)
        sums.append(product(zeros, zeros) + convert(row, name, copy=copy))
        del row
        time.sleep(0.001)
        # These would get the memory if it were free.
        others += [np.full(size, 99, np.float32) for size in range(590, 700, 4)]
    assert [convert(each, "numpy").max() for each in sums] == list(range(6))
    if name == "megengine":
        assert source() is None


@pytest.mark.parametrize("dtype", ["float32", "bool", "float16", "complex64", "bfloat16"])
def test_every_import_of_a_jax_array_outlives_its_deletion(jax, dtype):
    # The first import of a type goes another way than the later ones.
    for _ in range(2):
        array = jax.numpy.ones((300, 400), dtype)
        tensor = dlbridge.from_dlpack(array)
        assert (tensor.dtype, tensor.data_ptr) == (dtype, array.unsafe_buffer_pointer())
        assert tensor.readonly
        jax.jit(lambda x: x * x.dtype.type(0), donate_argnums=0)(array).block_until_ready()
        array.delete()
        jax.numpy.zeros((300, 400), dtype).block_until_ready()
        assert dlbridge.array_equal(tensor, np.ones((300, 400)))
