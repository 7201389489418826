"""Device arrays, streams, events and graphs. test_host_gpu.py runs these where there is no GPU."""

import copy
import gc
import threading

import gpu_backend
import ml_dtypes
import numpy as np
import pytest
import support
from gpu_backend import on_a_gpu
from host_gpu import shift
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from layouts import LAYOUTS, Guarded
from numpy.testing import assert_array_equal

import aiter_lite as al
from aiter_lite.arrays import dlpack
from aiter_lite.arrays.view import view

N = 1 << 17  # enough to keep a real GPU busy in `shift` for milliseconds


def count(*shape):
    return np.arange(np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)


@on_a_gpu
@pytest.mark.parametrize("dtype", [bool, np.int8, np.int64, np.complex128, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_round_trip(device, dtype):
    for host in [count(3, 5), count(4, 6).T[::-2], count(), count(0, 3), np.broadcast_to(count(3), (2, 3))]:
        array = al.to_device(host := host.astype(dtype), device)
        assert (array.shape, array.dtype, array.nbytes, str(array.device)) == (host.shape, dtype, host.nbytes, device)
        for back in (al.to_numpy(array), al.to_device(array, "cpu"), al.to_numpy(copy.deepcopy(array))):
            assert (back.shape, back.dtype, back.tobytes()) == (host.shape, dtype, host.tobytes())


@on_a_gpu
def test_views_and_copies_agree_with_numpy(device):
    @settings(max_examples=100)
    @given(st.data(), hnp.array_shapes(max_dims=4, max_side=5))
    def holds(data, shape):
        host = count(*shape)
        array = al.to_device(host, device)
        axes = data.draw(st.permutations(range(len(shape))))
        index = data.draw(hnp.basic_indices(host.transpose(axes).shape, allow_newaxis=True, allow_ellipsis=False))
        index = (*index, ...) if isinstance(index, tuple) else (index, ...)
        part, expected = array.transpose(axes)[index], host.transpose(axes)[index]
        assert_array_equal(al.to_numpy(part), expected, strict=True)
        assert_array_equal(al.to_numpy(part.copy()), expected, strict=True)
        for lengths in [(-1,), expected.shape[::-1], (1, *expected.shape[:1], -1)] if expected.size else []:
            if np.shares_memory(reshaped := expected.reshape(lengths), host):
                assert_array_equal(al.to_numpy(part.reshape(lengths)), reshaped)
            else:
                with pytest.raises(ValueError, match="cannot view shape"):
                    part.reshape(lengths)
        expected[...] = values = -count(*expected.shape)
        part.copy_from(al.to_device(values, device) if data.draw(st.booleans()) else values)
        assert_array_equal(al.to_numpy(array), host)

    holds()


@on_a_gpu
def test_views_of_other_types_and_overlapping_copies(device):
    array = al.to_device(host := count(4, 8), device)
    assert_array_equal(al.to_numpy(array.view(np.int16)), host.view(np.int16))
    odd = array.as_strided((3, 2), (-32, 0), offset=70, dtype=np.int16)
    assert_array_equal(al.to_numpy(odd), np.ndarray((3, 2), np.int16, host, 70, (-32, 0)))
    array[:, 1:], host[:, 1:] = array[::-1, :-1], host[::-1, :-1]
    assert_array_equal(al.to_numpy(array), host)
    assert [al.to_numpy(row).tolist() for row in array] == host.tolist()


@on_a_gpu
def test_misuse_is_refused(device):
    array = al.empty((4, 8), "float32", device)
    for error, text, action in [
        (ValueError, "within bytes 0 to 128, got 4 to 132", lambda: array.as_strided([32], [4], offset=4)),
        (ValueError, "aligned to its 4-byte elements", lambda: array.as_strided([2], [6])),
        (TypeError, "integers, slices", lambda: array[[0, 1]]),
        (IndexError, "out of bounds", lambda: array[4]),
        (TypeError, "dtype float32, got float64", lambda: array.copy_from(np.zeros((4, 8)))),
        (ValueError, r"shape \(4, 8\), got \(8,\)", lambda: array.copy_from(count(8))),
        (TypeError, "to_numpy", lambda: np.asarray(array)),
        (TypeError, "numeric dtype", lambda: al.empty(3, object, device)),
        (ValueError, "negative", lambda: al.empty(-3, "int8", device)),
        (ValueError, "there is no device", lambda: al.empty(3, "int8", device[:-1] + "63")),
        (MemoryError, "cannot allocate", lambda: al.empty(1 << 45, "int8", device)),
        (ValueError, f"shift: out must be on {device}, as x is, got cpu", lambda: shift(array, 1, count(4, 8))),
        (ValueError, "recorded", lambda: al.Event(device).elapsed_ms(al.Event(device))),
        (RuntimeError, "nothing has been captured", al.Graph(device).replay),
    ]:
        with pytest.raises(error, match=text):
            action()


@on_a_gpu
def test_ops_return_device_arrays_and_reuse_memory(device):
    x = al.to_device(count(2, 8), device)
    y = shift(x[1], 0.5)
    assert (type(y), y.device) == (al.DeviceArray, x.device)
    assert_array_equal(al.to_numpy(y), count(2, 8)[1] + 0.5)
    assert len({shift(x, 1).pointer for _ in range(20)}) == 1


@on_a_gpu
def test_streams_order_work(device):
    first, second, start, end = al.Stream(device), al.Stream(device), al.Event(device), al.Event(device)
    x = shift(al.to_device(count(N), device), 1)
    with first:
        assert al.Stream.current(device) is first
        start.record()
        y = shift(x, 1)
        with second:
            second.wait(first)
            z = shift(y, 1)
            end.record()
            assert_array_equal(al.to_numpy(z), count(N) + 3)
        assert al.Stream.current(device) is first
    assert al.Stream.current(device).handle == 0
    assert start.elapsed_ms(end) > 0
    assert_array_equal(al.to_numpy(shift(z, 1, stream=first)), count(N) + 4)


@on_a_gpu
def test_memory_in_use_on_another_stream_is_not_reused(device):
    first, second = al.Stream(device), al.Stream(device)
    with first:
        x = al.to_device(count(N), device)
    with second:
        y = shift(x, 1)
    with first:
        del x
        al.to_device(-count(N), device)
    assert_array_equal(al.to_numpy(y), count(N) + 1)


@on_a_gpu
def test_each_thread_has_its_own_current_stream_and_needs_no_context(device):
    seen = []

    def work():
        seen.extend([al.Stream.current(device).handle, al.to_numpy(shift(al.to_device(count(4), device), 1)).tolist()])

    with al.Stream(device):
        (thread := threading.Thread(target=work)).start()
        thread.join()
    assert seen == [0, [1, 2, 3, 4]]


@on_a_gpu
def test_a_graph_replays_with_new_inputs_and_keeps_its_memory(device):
    x, constant, graph = al.to_device(count(64), device), al.to_device(count(64), device), al.Graph(device)
    with graph.capture():
        y = shift(shift(shift(x, 1), 2), 3)[::2].copy()
        z = shift(constant, 5)
        del constant
        al.release_memory(device)
    gc.collect()
    al.release_memory(device)
    bystanders = [al.to_device(-count(64), device) for _ in range(8)]
    for step in range(3):
        x.copy_from(count(64) * step)
        graph.replay()
        assert_array_equal(al.to_numpy(y), count(64)[::2] * step + 6)
        assert_array_equal(al.to_numpy(z), count(64) + 5)
    graph.replay()
    del graph
    al.release_memory(device)
    assert_array_equal(al.to_numpy(z), count(64) + 5)
    assert all((al.to_numpy(array) == -count(64)).all() for array in bystanders)


@on_a_gpu
def test_a_capture_can_fork(device):
    x, side, graph = al.to_device(count(64), device), al.Stream(device), al.Graph(device)
    with graph.capture() as main:
        side.wait(main)
        with side:
            y = shift(shift(x, 1), 1)
        main.wait(side)
    with side:
        bystander = al.to_device(-count(64), device)
    graph.replay()
    assert_array_equal(al.to_numpy(y), count(64) + 2)
    assert_array_equal(al.to_numpy(bystander), -count(64))


@on_a_gpu
def test_what_cannot_be_captured_is_refused_and_spares_the_graph(device):
    x, graph = al.to_device(count(4), device), al.Graph(device)
    with pytest.raises(KeyError), graph.capture():
        raise KeyError
    with graph.capture() as stream:
        for action in [lambda: al.to_numpy(x), lambda: x.copy_from(count(4)), stream.synchronize]:
            with pytest.raises(RuntimeError, match="cannot be captured"):
                action()
        shift(x, 1, x)
    graph.replay()
    graph.replay()
    assert_array_equal(al.to_numpy(x), count(4) + 2)


@on_a_gpu
@pytest.mark.parametrize("version", [None, (1, 0)][: 1 + (np.lib.NumpyVersion(np.__version__) >= "2.1.0")])
def test_dlpack_export(device, version):
    array = al.to_device(count(4, 6).astype(ml_dtypes.bfloat16), device)[::-2, 1:]
    capsule, pointer = array.__dlpack__(max_version=version), array.pointer
    assert ("versioned" in repr(capsule)) == bool(version)
    expected = (pointer, "bfloat16", 2, (2, 5), (-24, 2), array.device, True)
    del array
    assert al.empty((4, 6), "bfloat16", device)[::-2, 1:].pointer != pointer
    assert view(dlpack.from_capsule(capsule, mutable=True))[:7] == expected


@on_a_gpu
def test_dlpack_export_makes_the_consumer_wait(device):
    producer, consumer = al.Stream(device), al.Stream(device)
    with producer:
        y = shift(al.to_device(count(N), device), 1)
        y.__dlpack__(stream=consumer.handle)
    with consumer:
        assert_array_equal(al.to_numpy(y), count(N) + 1)


@on_a_gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_backend_carries_layouts_over(device, layout):
    def assign(to, source):
        assert (to.strides, to.pointer % 256) == (out.array.strides, out.array.ctypes.data % 256)
        return to.copy_from(source)

    out = Guarded(-count(2, 3, 5), layout)
    source = np.lib.stride_tricks.as_strided(count(20)[3:], (2, 3, 5), (0, 8, 4))
    assert gpu_backend.Gpu(device)(assign, out.array, source=source) is out.array
    assert_array_equal(out.array, source)
    assert out.guards_intact()


def test_the_cpu_as_a_device():
    x = al.to_device(host := count(4), "cpu")
    assert (type(x), type(al.empty((2, 3), "bfloat16", "cpu"))) == (np.ndarray, np.ndarray)
    assert not np.shares_memory(x, host)
    start, end = al.Event("cpu"), al.Event("cpu")
    with al.Stream("cpu") as stream:
        stream.wait(start.record())
        y = shift(x, 1, stream=stream)
        end.record().synchronize()
        stream.synchronize()
    assert al.to_numpy(y).tolist() == [1, 2, 3, 4]
    assert start.elapsed_ms(end) > 0
    with pytest.raises(ValueError, match="must be a GPU"):
        al.Graph("cpu")


@pytest.mark.parametrize("vendor", ["hip", "cuda"])
def test_a_missing_extra_is_named_and_nothing_is_imported_early(vendor):
    code = f"""
import sys, aiter_lite as al
assert "aiter_lite.gpu" not in sys.modules
sys.modules["rocm"] = sys.modules["cuda"] = None
al.empty(1, "int8", "{vendor}:0")"""
    assert f"pip install 'aiter-lite[{vendor}]'" in support.python(code, check=False).stderr


@on_a_gpu
def test_a_new_cache_has_zeros(device):
    al.to_device(np.ones((3, 4096), np.uint8), device)  # its memory goes back to the pool
    memory = al.PagedKVCache(3, 16, 1, 64, format="float16", device=device).memory
    assert memory.shape == (3, 4096) and not al.to_numpy(memory).any()
