"""Arrays of torch, JAX and hand-made DLPack producers, on the CPU."""

import ctypes
import gc
import sys
import types
import weakref
from ctypes import PYFUNCTYPE, c_char_p, c_void_p, py_object

import numpy as np
import pytest
import support
from host_gpu import make_shift

import aiter_lite as al
from aiter_lite.arrays import dlpack, host_scratch, libraries, producers
from aiter_lite.arrays.device import CPU
from aiter_lite.arrays.dlpack import ExchangeApi, Tensor, VersionedTensor
from aiter_lite.ops import helper

new_capsule = PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
LEGACY, VERSIONED, USED, API = b"dltensor", b"dltensor_versioned", b"used_dltensor", b"dlpack_exchange_api"


def count(n=4):
    return np.arange(n, dtype=np.float32)


@pytest.fixture
def shift():
    """With a stored plan, which must not let a bad call through."""
    shift = make_shift()
    shift(count(), 1)
    return shift


@pytest.fixture(params=["exchange API", "before 2.10"])
def torch(request, monkeypatch):
    torch = support.need_module("torch")

    def forget():
        libraries.producer_of.cache_clear()
        helper._kinds.clear()

    if request.param == "before 2.10":
        monkeypatch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", None, raising=False)
    forget()
    yield torch
    forget()


def test_torch_results_match_torch(torch):
    for dtype in (torch.bfloat16, torch.float32):
        x, weight = torch.randn(64, 7, generator=torch.manual_seed(0)).to(dtype).T[1:], torch.full([1], 2.0).expand(64)
        for _ in range(2):
            y = al.rms_norm(x, weight, 1e-6)
            assert (type(y), y.is_contiguous()) == (torch.Tensor, True)
            torch.testing.assert_close(y, torch.nn.functional.rms_norm(x.float(), [64], weight, 1e-6).to(dtype))
    assert al.rms_norm(torch.ones(0, 4), np.ones(4, np.float32), 1e-6).shape == (0, 4)


def test_torch_calls_stay_in_the_helper(torch, shift, monkeypatch):
    x, out = torch.nn.Parameter(torch.ones(4)), torch.ones(4)
    with torch.no_grad():
        shift(x, 1, out)
        monkeypatch.setattr(shift.op, "convert", None)
        references = sys.getrefcount(x), x._use_count(), sys.getrefcount(out), out._use_count()
        assert shift(x, 2, out).tolist() == [3] * 4
    assert references == (sys.getrefcount(x), x._use_count(), sys.getrefcount(out), out._use_count())


def test_autograd_is_never_cut_silently(torch, shift):
    parameter = torch.nn.Parameter(torch.ones(4))
    for _ in range(2):
        for name, arguments in [("x", (parameter, 1)), ("out", (torch.ones(4), 1, parameter * 2))]:
            with pytest.raises(ValueError, match=f"shift: {name} requires a gradient"):
                shift(*arguments)
        with torch.autograd.forward_ad.dual_level():
            assert shift(torch.ones(4), 1).tolist() == [2] * 4
            with pytest.raises(ValueError, match="shift: x requires a forward-mode gradient"):
                shift(torch.autograd.forward_ad.make_dual(torch.ones(4), torch.ones(4)), 1)
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                y = shift(shift(parameter, 1), 1)
                assert (type(y), y.requires_grad, shift(y, 1, y).tolist()) == (torch.Tensor, False, [4] * 4)


def test_a_write_bumps_the_version_of_outputs_only(torch, shift):
    for _ in range(2):
        x, saved, parameter = torch.ones(2), torch.ones(4), torch.ones(4, requires_grad=True)
        loss = (parameter * saved).sum()
        with pytest.raises(ValueError, match="must have shape"):
            shift(x, 1, saved)
        shift(x, 1, saved[:2])
        assert (x._version, saved._version) == (0, 1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_tensors_with_no_plain_values_are_refused(torch, shift):
    from torch.testing._internal.two_tensor import TwoTensor

    for tensor, text in [
        (torch.ones(4, device="meta"), "must be on the CPU or a ROCm or CUDA GPU, got meta"),
        (torch.ones(4).to_sparse(), "must be a dense tensor, got torch.sparse_coo"),
        (torch.ones(2, 2).to_sparse_csr(), "must be a dense tensor, got torch.sparse_csr"),
        (torch.ones(4)._neg_view(), "must hold its values"),
        (torch.ones(4, dtype=torch.complex64).conj(), "must hold its values"),
        (TwoTensor(torch.ones(4), torch.ones(4)), "must hold data"),
        (torch._efficientzerotensor(4), "must hold data"),
    ] * 2:
        for out in (None, torch.ones(4)):
            with pytest.raises(ValueError, match=f"shift: x {text}"):
                shift(tensor, 1, out)
    with pytest.raises(ValueError, match="shift: x "):
        torch.vmap(lambda row: shift(row, 1))(torch.ones(2, 4))
    with pytest.raises(ValueError, match="out must not overlap itself"):
        al.rms_norm(torch.ones(2, 4), torch.ones(4), 0, out=torch.ones(4).expand(2, 4))
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)  # as sharded training does
    with pytest.raises(ValueError, match="shift: x must hold data"):
        shift(freed, 1)


def test_jax_arrays_are_inputs_and_results(shift):
    jax = support.need_module("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        x, big = jax.numpy.arange(4.0), jax.numpy.ones((1000, 1000))
        first, second = shift(x, 1), shift(x, 2)
        assert isinstance(first, jax.Array)
        assert (x.tolist(), first.tolist(), second.tolist()) == ([0, 1, 2, 3], [1, 2, 3, 4], [2, 3, 4, 5])
        assert (np.asarray(shift(big @ big, 1)) == 1001).all()  # waits for the product
        y = al.rms_norm(big[:2, :8].astype("bfloat16"), np.full(8, 2, np.float32), 0)
        assert (y.dtype.name, y.tolist()) == ("bfloat16", [[2] * 8] * 2)
        assert jax.jit(lambda v: v + shift(x, 1))(x).tolist() == [1, 3, 5, 7]
        with pytest.raises(ValueError, match="out must be writable, got a read-only or immutable array"):
            shift(count(), 1, x)
        for transform in (jax.jit, jax.vmap, jax.jacfwd):
            for out in (None, count()):
                with pytest.raises(TypeError, match="shift: x must hold data, got a JAX tracer"):
                    transform(lambda v, out=out: shift(v, 1, out))(x)
        first.delete()
        with pytest.raises(ValueError, match="shift: x must hold data, got a deleted JAX array"):
            shift(first, 1)


class ManagedTensor(ctypes.Structure):
    _fields_ = (("tensor", Tensor), ("manager", ctypes.c_void_p), ("deleter", ctypes.c_void_p))


class Exporter:
    """Exports a numpy array's memory, with any fields overridden."""

    def __init__(self, array, name=VERSIONED, major=1, minor=0, flags=0, **fields):
        self.array, self.name = array, name
        self.tensor = Tensor.of(array.ctypes.data, CPU, array.dtype.name, array.shape, [array.itemsize] * array.ndim)
        for field, value in fields.items():
            setattr(self.tensor, field, value)
        versioned = VersionedTensor(major, minor, None, None, flags, self.tensor)
        self.managed = versioned if name == VERSIONED else ManagedTensor(self.tensor)

    def __dlpack_device__(self):
        return self.tensor.device_type, self.tensor.device_id

    def __dlpack__(self, *, stream=None, max_version=None):
        assert stream is None
        return new_capsule(ctypes.addressof(self.managed), self.name, None)


class OldExporter(Exporter):
    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream=stream)


def test_capsules_of_every_legal_form(shift):
    x, matrix = count(), count(6).reshape(2, 3)
    for exporter in [
        Exporter(x),
        Exporter(x, LEGACY),
        OldExporter(x, LEGACY),
        Exporter(x, minor=99),
        Exporter(x, flags=3),
        Exporter(x, data=x.ctypes.data - 64, byte_offset=64),
        Exporter(x, device_type=3),
        Exporter(matrix, strides=None),
        Exporter(np.array(5, np.float32), shape=None, strides=None),
        Exporter(count(0), data=0),
    ] * 2:
        out = Exporter(np.zeros_like(exporter.array), strides=None)
        assert shift(exporter, 1, out) is out
        np.testing.assert_array_equal(out.array, exporter.array + 1)


@pytest.mark.parametrize(
    ("name", "fields", "error", "text"),
    [
        ("out", {"flags": 1}, ValueError, "must be writable"),
        ("out", {"flags": 2}, ValueError, "must be writable"),
        ("out", {"name": LEGACY}, ValueError, "must be writable"),
        ("x", {"major": 2}, ValueError, "must be exported as DLPack version 1, got version 2"),
        ("x", {"name": USED}, ValueError, "must export an unused DLPack capsule"),
        ("x", {"code": 99}, TypeError, r"must have a known dtype, got DLPack \(code, bits, lanes\) \(99, 32, 1\)"),
        ("x", {"lanes": 4}, TypeError, "must have a known dtype"),
        ("x", {"device_type": 8}, ValueError, "must be on the CPU or a ROCm or CUDA GPU, got DLPack device type 8"),
        ("x", {"data": 0}, ValueError, "must hold data"),
        ("x", {"byte_offset": 2}, ValueError, "must be aligned to its 4-byte elements"),
        ("x", {"ndim": -1}, ValueError, "must have from 0 to 64 axes, got -1"),
        ("x", {"shape": (ctypes.c_int64 * 1)(-4)}, ValueError, r"must have no negative length, got shape \(-4,\)"),
    ],
)
def test_bad_capsules_are_refused(shift, name, fields, error, text):
    good = {"x": Exporter(count()), "out": Exporter(count())}
    for _ in range(2):
        with pytest.raises(error, match=f"shift: {name} {text}"):
            shift(amount=1, **good | {name: Exporter(count(), **fields)})
        shift(amount=1, **good)


def test_results_come_from_the_array_namespace(shift):
    class Standard(OldExporter):
        device = "cpu"

        def __array_namespace__(self):
            def empty(shape, dtype, device):
                return Standard(np.empty(shape, dtype), LEGACY)

            return types.SimpleNamespace(float32=np.float32, empty=empty)

    assert shift(Standard(count(), LEGACY), 1).array.tolist() == [1, 2, 3, 4]
    with pytest.raises(TypeError, match="x is a Exporter, which offers no way to allocate the result; pass out="):
        shift(Exporter(count()), 1)


def test_a_borrowed_capsule_is_freed(shift):
    class Wrapper:
        def __dlpack__(self, **options):
            return x.__dlpack__(**options)

        def __dlpack_device__(self):
            return 1, 0

    references = sys.getrefcount(x := count())
    for _ in range(3):
        shift(Wrapper(), 1, count())
    gc.collect()
    assert sys.getrefcount(x) == references


def exchanging(*slots, major=1, older=None):
    """A type whose exchange API has just these functions, and the exports that it has yet to see deleted."""
    live, kinds = [], dict(ExchangeApi._fields_)
    deleter = ctypes.CFUNCTYPE(None, c_void_p)(live.remove)

    @kinds["export"]
    def export(array, out):
        array.managed.deleter, out[0] = ctypes.cast(deleter, c_void_p), ctypes.addressof(array.managed)
        live.append(out[0])
        return 0

    functions = {"export": export, "failing": kinds["export"](lambda array, out: -1)}
    api = ExchangeApi(major, 0, older and ctypes.addressof(older.api))
    for slot in slots:
        api.export = functions[slot]
    members = {"api": api, "live": live, "__dlpack_c_exchange_api__": new_capsule(ctypes.addressof(api), API, None)}
    return type("Exchanging", (Exporter,), members | {"older": older})


def test_exchange_apis(shift):
    usable = exchanging("export")
    for kind in (usable, exchanging(), exchanging("failing", major=2), exchanging("failing", major=2, older=usable)):
        assert shift(kind(count()), 1, kind(count())).array.tolist() == [1, 2, 3, 4]
        with pytest.raises(ValueError, match="out must be writable"):
            shift(count(), 1, kind(count(), flags=dlpack._READ_ONLY))
        with pytest.raises(TypeError, match="pass out="):
            shift(kind(count()), 1)
    gc.collect()
    assert usable.live == []
    with pytest.raises(ValueError, match="x cannot be read as an array: its DLPack exchange API failed"):
        shift(exchanging("failing")(count()), 1, count())


def test_an_exchange_api_allocates_the_result(shift):
    torch = support.need_module("torch")
    producer = producers.Exchange(ExchangeApi.of(torch.Tensor))
    result = producer.empty(torch.ones(1), (2, 3), "bfloat16")
    plain = torch.ones(1)
    assert (result.shape, result.dtype, sys.getrefcount(result)) == ((2, 3), torch.bfloat16, sys.getrefcount(plain))


def test_a_large_host_workspace_is_reused_only_once_nothing_holds_it():
    size = host_scratch.LEAST_KEPT
    al.release_memory("cpu")
    view = host_scratch.take(2 * size)[:8]
    view[:] = 7
    assert not np.shares_memory(view, host_scratch.take(size))
    del view
    again = host_scratch.take(size + 1)
    assert again.shape == (size + 1,) and (again[:8] == 7).all()
    memory = weakref.ref(again.base.obj)
    del again
    assert memory() is not None
    al.release_memory("cpu")
    assert memory() is None
    assert len(host_scratch.take(size)) == size and len(host_scratch.take(3 * size)) == 3 * size
