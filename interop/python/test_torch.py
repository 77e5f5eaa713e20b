"""What torch's own export gets wrong or leaves out."""

import gc

import numpy as np
import pytest
from support import assert_same

import dlbridge

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ROUTES = {
    "from_dlpack": dlbridge.from_dlpack,
    "asarray": dlbridge.asarray,
    "to numpy": lambda x, **copy: dlbridge.convert(x, "numpy", **copy),
    "to torch": lambda x, **copy: dlbridge.convert(x, "torch", **copy),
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


@every_class
def test_subclasses_are_shared(kind):
    source = torch.ones(3).as_subclass(kind)
    assert dlbridge.from_dlpack(source).data_ptr == source.data_ptr()


def test_frozen_parameter_is_shared():
    source = torch.nn.Parameter(torch.ones(3), requires_grad=False)
    assert dlbridge.from_dlpack(source).data_ptr == source.data_ptr()


@pytest.mark.parametrize("kind", [torch.Tensor, Subclass])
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


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.functionalize])
def test_tensors_without_memory_are_refused(transform):
    with pytest.raises((BufferError, RuntimeError)):
        transform(lambda x: dlbridge.from_dlpack(x).tolist())(torch.ones(2, 2))


@every_route
@pytest.mark.parametrize(("start", "nbytes"), [(0, 0), (1000, 0), (0, 4), (3000, 8000)])
def test_a_tensor_whose_storage_has_shrunk_is_refused(route, start, nbytes):
    view = torch.ones(4000)[start:]
    view.untyped_storage().resize_(nbytes)
    with pytest.raises(BufferError):
        route(view)


def test_views_of_tensors_without_memory_are_refused():
    with pytest.raises((BufferError, RuntimeError)):
        dlbridge.from_dlpack(torch._efficientzerotensor(8)[5:])
    with pytest.raises((BufferError, RuntimeError)):
        torch.func.functionalize(lambda x: dlbridge.from_dlpack(x[1:]).shape)(torch.ones(2, 2))


def test_torch_consumes_a_tensor_and_names_dtypes():
    tensor = dlbridge.zeros((2, 3), torch.bfloat16, device=torch.device("cpu")).fill(1.5)
    result = torch.from_dlpack(tensor.T)
    assert (result.dtype, result.data_ptr()) == (torch.bfloat16, tensor.data_ptr)
    assert result.sum() == 9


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
    for view in tensor, tensor.T[0], dlbridge.asarray(tensor).reshape(4).contiguous():
        version = source._version
        view.fill(1).copy_from(2)
        assert source._version == version + 2
    for copy in tensor.copy(), tensor.T.reshape(4), dlbridge.asarray(source, dtype="int8"):
        copy.fill(3)
    assert source._version == version + 2
