"""What torch's own export gets wrong or leaves out."""

import gc
import io
import os
import platform
import weakref
import zlib

import numpy as np
import pytest
from support import assert_same, run_python

import dlbridge

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROUTES = {
    "from_dlpack": dlbridge.from_dlpack,
    "asarray": dlbridge.asarray,
    "to numpy": lambda x, **copy: dlbridge.convert(x, "numpy", **copy),
    "to dlbridge": lambda x, **copy: dlbridge.convert(x, "dlbridge", **copy),
}
every_route = pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)


class Subclass(torch.Tensor):
    pass


class OwnExport(torch.Tensor):
    def __dlpack__(self, **keywords):
        return self.as_subclass(torch.Tensor).__dlpack__(**keywords)


every_class = pytest.mark.parametrize("kind", [torch.Tensor, Subclass, OwnExport])
lazy_views = pytest.mark.parametrize(
    ("bit", "view"),
    [
        ("conj", lambda z: z.conj().T),
        ("neg", lambda z: z.conj().imag),
        ("conj", lambda z: torch._neg_view(z.conj())),
        ("neg", lambda z: torch._neg_view(z.real.to(torch.int32))),
    ],
)


def complex_values():
    return torch.tensor([[1 + 2j, 3 - 4j], [5j, 6]])


@every_route
@every_class
@lazy_views
def test_conj_and_neg_bits_are_resolved(route, kind, bit, view):
    source = view(complex_values().as_subclass(kind))
    assert route(source).tolist() == view(complex_values()).resolve_conj().resolve_neg().tolist()
    with pytest.raises(dlbridge.CopyRequiredError, match=f"{bit} bit"):
        route(source, copy=False)


@lazy_views
def test_bits_are_resolved_in_operands(bit, view):
    source = view(complex_values())
    expected = source.resolve_conj().resolve_neg().numpy()
    assert bit in dlbridge.explain(source, "numpy").reason
    assert_same(dlbridge.asarray(source, dtype="complex128"), expected.astype(complex))
    assert_same(dlbridge.concat([source]), expected)
    assert_same(dlbridge.asarray([source]), expected[None])
    assert_same(dlbridge.empty(expected.shape, expected.dtype).copy_from(source), expected)
    assert dlbridge.array_equal(source, expected)


@every_route
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2, requires_grad=True),
        lambda: torch.ones(2, requires_grad=True) * 2,
        lambda: torch.nn.Parameter(torch.ones(2)),
        lambda: torch.ones(2).as_subclass(OwnExport).requires_grad_(),
        lambda: complex_values().requires_grad_().conj(),
    ],
)
def test_requires_grad_is_refused(route, make):
    with pytest.raises(BufferError, match=r"\.detach\(\)"):
        route(make())
    assert route(make().detach()).tolist() == make().tolist()


@every_route
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_tangent_is_refused(route, mode):
    forward_ad, x = torch.autograd.forward_ad, torch.ones(2)
    with forward_ad.dual_level(), mode():
        dual = forward_ad.make_dual(x.clone(), x)
        for carrier in dual, dual[1:], dual * 2:
            with pytest.raises(BufferError, match=r"tangent.*\.detach\(\)"):
                route(carrier)
        assert route(dual.detach()).tolist() == route(x).tolist() == [1, 1]
        assert dlbridge.allclose(dual, 1)


def tracers():
    from torch.fx.experimental.proxy_tensor import make_fx

    return {
        "make_fx": lambda f, x: make_fx(f)(x),
        "before dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    } | ({"jit.trace": torch.jit.trace} if hasattr(torch.jit, "trace") else {})


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("tracer", tracers())
@pytest.mark.parametrize(
    "use", [*ROUTES.values(), lambda x: dlbridge.stack([x]), lambda x: dlbridge.allclose(x, 1)]
)
def test_a_traced_tensor_is_refused(tracer, use):
    with pytest.raises(BufferError, match="tracing"):
        tracers()[tracer](lambda x: (use(x * 2), x)[1], torch.ones(2))


def test_a_trace_may_convert_its_constants_and_inside_an_operator():
    trace, constant = tracers()["make_fx"], torch.ones(2)

    def doubled(x):
        return dlbridge.convert(dlbridge.convert(x, "numpy") * 2, "torch")

    library = torch.library.Library("dlbridge_test", "FRAGMENT")
    library.define("doubled(Tensor x) -> Tensor")
    library.impl("doubled", doubled, "CPU")
    graph = trace(lambda x: torch.ops.dlbridge_test.doubled(x) + doubled(constant), constant * 0)
    assert graph(constant * 3).tolist() == [8, 8]


@pytest.mark.parametrize("dtype", [None, torch.int64, torch.float32])
@pytest.mark.parametrize("is_readonly", [False, True])
def test_torchs_asarray_does_not_take_a_tensor_for_raw_bytes(dtype, is_readonly):
    values = np.arange(4).reshape(2, 2)
    values.flags.writeable = not is_readonly
    with pytest.raises(RuntimeError, match="could not retrieve"):
        torch.asarray(dlbridge.asarray(values), dtype=dtype)


def test_other_users_of_the_buffer_are_served_beside_torch():
    tensor, file = dlbridge.asarray([[1, 2], [3, 4]], dtype="uint8"), io.BytesIO()
    assert memoryview(tensor).tolist() == [[1, 2], [3, 4]]
    assert file.write(tensor) == 4 and file.getvalue() == bytes(tensor) == bytes([1, 2, 3, 4])
    assert zlib.crc32(tensor) == zlib.crc32(bytes(tensor))
    assert torch.frombuffer(memoryview(tensor), dtype=torch.uint8).tolist() == [1, 2, 3, 4]
    if platform.libc_ver()[0] == "glibc":
        assert io.BytesIO(b"abcd").readinto(tensor) == 4 and bytes(tensor) == b"abcd"
        assert np.frombuffer(tensor, "uint8").flags.writeable


@every_class
def test_subclasses_are_shared(kind):
    source = torch.ones(3).as_subclass(kind)
    assert dlbridge.from_dlpack(source).data_ptr == source.data_ptr()


def test_frozen_parameter_is_shared():
    source = torch.nn.Parameter(torch.ones(3), requires_grad=False)
    assert dlbridge.from_dlpack(source).data_ptr == source.data_ptr()


@every_class
@pytest.mark.parametrize(
    "change",
    [lambda x: setattr(x, "data", torch.zeros(1)), lambda x: x.set_(), lambda x: x.t_()],
    ids=["data", "set_", "t_"],
)
def test_tensor_survives_changes_to_its_source(kind, change):
    source = torch.ones(512, 1024).as_subclass(kind)
    tensor = dlbridge.from_dlpack(source)
    change(source)
    gc.collect(0)
    reused = [torch.zeros(512, 1024) for _ in range(4)]
    assert_same(tensor, np.ones((512, 1024), np.float32))
    del reused


@every_route
@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("sparse", lambda: torch.eye(2).to_sparse()),
        ("sparse", lambda: torch.eye(2).to_sparse_csr()),
        ("quantized", lambda: torch.quantize_per_tensor(torch.ones(2), 0.5, 0, torch.qint8)),
        ("nested", lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)])),
        ("nested", lambda: torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged)),
        ("masked", lambda: torch.masked.masked_tensor(torch.ones(1), torch.tensor([False]))),
        ("meta", lambda: torch.ones(2, device="meta")),
        ("MKL-DNN", lambda: torch.ones(2).to_mkldnn()),
    ],
)
def test_refusals_by_name(route, name, make):
    with pytest.raises(BufferError, match=name):
        route(make())


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.functionalize])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[1:]])
def test_wrappers_of_transforms_are_refused_by_name(transform, view):
    with pytest.raises(BufferError, match=f"{transform.__name__}.*outside the transform"):
        transform(lambda x: dlbridge.from_dlpack(view(x)).tolist())(torch.ones(2, 2))


@every_route
@every_class
@pytest.mark.parametrize(("start", "nbytes"), [(0, 0), (1000, 0), (0, 4), (3000, 8000), (3996, 16)])
def test_a_tensor_whose_storage_has_shrunk_is_refused(route, kind, start, nbytes):
    view = torch.ones(4000)[start:].as_subclass(kind)
    view.untyped_storage().resize_(nbytes)
    with pytest.raises(BufferError):
        route(view)


@every_route
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.complex64])
def test_lazy_zeros_are_zeros(route, dtype):
    for zeros in (lazy := torch._efficientzerotensor(8, dtype=dtype)), lazy[5:], lazy[2]:
        assert route(zeros).tolist() == torch.zeros(zeros.shape).tolist()
        with pytest.raises(dlbridge.CopyRequiredError, match="lazy zeros"):
            route(zeros, copy=False)


def test_a_wrapper_subclass_is_refused_unless_it_exports_what_it_wraps():
    class Wrapper(torch.Tensor):
        @staticmethod
        def __new__(cls, inner):
            wrapper = torch.Tensor._make_wrapper_subclass(cls, (2,), (1,), storage_offset=2)
            wrapper.inner = inner
            return wrapper

        @classmethod
        def __torch_dispatch__(cls, *_):
            raise NotImplementedError

        def __dlpack_device__(self):
            return self.inner.__dlpack_device__()

    class Passing(Wrapper):
        def __dlpack__(self, **keywords):
            return super().__dlpack__(**keywords)

    class Exporting(Wrapper):
        def __dlpack__(self, **keywords):
            return self.inner.__dlpack__(**keywords)

    for kind in Wrapper, Passing:
        with pytest.raises(BufferError, match=f"{kind.__name__}, which wraps"):
            dlbridge.asarray(kind(torch.ones(2)))
    assert dlbridge.asarray(Exporting(torch.ones(2))).tolist() == [1, 1]


def test_distributed_tensors():
    program = """
        import torch, torch.distributed as dist, dlbridge
        from torch.distributed import _functional_collectives as collectives, _tensor as dtensor
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        reduced = collectives.all_reduce(torch.ones(2), "sum", dist.group.WORLD)
        print(dlbridge.asarray(reduced).tolist())
        mesh = dtensor.DeviceMesh("cpu", [0])
        try:
            dlbridge.asarray(dtensor.distribute_tensor(torch.ones(2), mesh))
        except BufferError as error:
            print(error)
        dist.destroy_process_group()
    """
    *_, reduced, refusal = run_python(
        program, os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    ).splitlines()
    assert reduced == "[1.0, 1.0]"
    assert "DTensor; call .full_tensor()" in refusal


@every_class
def test_comparisons_accept_parameters(kind):
    weight = torch.ones(2).as_subclass(kind).requires_grad_()
    assert dlbridge.allclose(weight, [1, 1])
    assert dlbridge.array_equal([weight * 2], [[2, 2]])


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "uint16"])
def test_explain_promises_only_the_dtypes_that_convert_gives(dtype):
    tensor = dlbridge.asarray([[1, 2], [4, 8]], dtype=dtype).T
    if not hasattr(torch, dtype):
        with pytest.raises(BufferError, match="this version"):
            dlbridge.explain(tensor, "torch")
        return
    assert not dlbridge.explain(tensor, "torch").copies
    result = dlbridge.convert(tensor, "torch")
    assert (result.dtype, result.float().tolist()) == (getattr(torch, dtype), [[1, 4], [2, 8]])
    back = dlbridge.from_dlpack(result)
    assert (back.dtype, back.data_ptr) == (dtype, tensor.data_ptr)


@pytest.mark.skipif(
    not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="its export holds the tensor"
)
def test_a_tensor_that_stores_its_own_import_is_collected():
    source = torch.ones(2)
    source.imported, reference = dlbridge.from_dlpack(source)[1:], weakref.ref(source)
    del source
    gc.collect()
    assert reference() is None


def test_torch_consumes_a_tensor_and_names_dtypes():
    tensor = dlbridge.zeros((2, 3), torch.bfloat16, device=torch.device("cpu")).fill(1.5)
    result = torch.from_dlpack(tensor.T)
    assert (result.dtype, result.data_ptr()) == (torch.bfloat16, tensor.data_ptr)
    assert result.sum() == 9


@pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="this torch has no fp4")
def test_fp4_goes_in_pairs():
    tensor = dlbridge.asarray([0.5, 1, 1.5, 2], dtype="float4_e2m1fn")
    with pytest.raises(BufferError, match="float4_e2m1fn_x2"):
        dlbridge.convert(tensor, "torch")
    pairs = dlbridge.convert(tensor.view("float4_e2m1fn_x2"), "torch")
    assert pairs.view(torch.uint8).tolist() == [0x21, 0x43]
    assert dlbridge.from_dlpack(pairs).view("float4_e2m1fn").tolist() == tensor.tolist()


@every_route
@every_class
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_requires_grad_is_accepted_while_grad_mode_is_off(route, kind, mode):
    source = torch.ones(2).as_subclass(kind).requires_grad_()
    with mode():
        result = route(source, copy=False)
    assert dlbridge.asarray(result).data_ptr == source.data_ptr()
    assert not getattr(result, "requires_grad", False)


def test_writes_through_a_tensor_or_its_views_bump_the_version():
    source = torch.zeros(2, 2)
    tensor = dlbridge.from_dlpack(source)
    for view in (
        tensor,
        tensor.T[0],
        dlbridge.convert(source, "dlbridge"),
        dlbridge.asarray(tensor).reshape(4).contiguous(),
    ):
        version = source._version
        view.fill(1).copy_from(2)
        assert source._version == version + 2
    for copy in tensor.copy(), tensor.T.reshape(4), dlbridge.asarray(source, dtype="int8"):
        copy.fill(3)
    assert source._version == version + 2


def test_a_tensor_without_a_version_can_be_written():
    with torch.inference_mode():
        source = torch.zeros(2)
    dlbridge.from_dlpack(source).fill(1)
    assert source.tolist() == [1, 1]


def test_a_subclass_is_asked_through_its_own_hook_but_not_the_inherited_one():
    asked = []

    class Watching(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            asked.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    values = torch.arange(4.0)
    assert dlbridge.from_dlpack(values.as_subclass(Watching)).tolist() == [0, 1, 2, 3]
    assert "is_neg" in asked
    with pytest.raises(BufferError, match="requires grad"):
        dlbridge.from_dlpack(values.clone().requires_grad_().as_subclass(Subclass))
    assert type(values.as_subclass(Subclass) + 1) is Subclass


def test_torchs_private_names_may_be_missing():
    program = """
        import numpy, torch, torch.fx.experimental.proxy_tensor
        import dlbridge

        class Sub(torch.Tensor):
            pass

        x, sub = torch.zeros(3), torch.ones(3).as_subclass(Sub)
        increment = torch._C._increment_version
        torch.autograd.graph.increment_version = lambda tensors: increment(tensors)
        names = "_increment_version _is_cow_tensor _data_address _is_tracing _get_dispatch_mode"
        for name in [*names.split(), "_TorchDispatchModeKey", "_functorch"]:
            delattr(torch._C, name)
        hooks = torch._C.DisableTorchFunctionSubclass
        del torch._C.DisableTorchFunctionSubclass
        dlbridge.asarray(x).fill(2)
        torch._C.DisableTorchFunctionSubclass = hooks
        with torch.device("cpu"):
            print(dlbridge.convert(x, "numpy"), x._version, dlbridge.convert(sub, "numpy"))
    """
    assert run_python(program) == "[2. 2. 2.] 1 [1. 1. 1.]"
