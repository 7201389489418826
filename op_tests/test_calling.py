"""What every op does with its arguments: refusals, on first and later calls; plans; leaks; threads."""

import enum
import fractions
import gc
import re
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import support
import user_modules
from host_gpu import CONFIG, make_shift
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.lib.stride_tricks import as_strided

import aiter_lite as al
from aiter_lite.jit.config import module_spec
from aiter_lite.ops import op as op_module
from aiter_lite.ops.arguments import FLAG, FLOAT, IN, OPTION, OUT
from aiter_lite.ops.op import Op


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def read_only(array):
    array.flags.writeable = False
    return array


def checker(**parameters):
    """An op that makes the checks which all ops share, and launches over no elements."""

    def plan(call, **arguments):
        zero = call.trace.to_real(call.trace.sym(0))
        call.launch(module_spec("shift", CONFIG), {}, "shift", out=None, n=0, amount=zero, **{"in": None})

    return Op("check", plan, **parameters)


BUFFER = ones(80)
REFUSED = [
    ("input", [[1.0] * 8] * 4, TypeError, "be a numpy or DLPack array, got list"),
    ("input", None, TypeError, "be a numpy or DLPack array, got None"),
    ("input", np.float32(1), TypeError, "be a numpy or DLPack array, got float32"),
    ("input", np.ma.ones((4, 8), np.float32), TypeError, "be a numpy or DLPack array, got MaskedArray"),
    ("input", ones(4, 8, dtype=np.float64), TypeError, "have dtype float16 or bfloat16 or float32, got float64"),
    ("input", ones(4, 8, dtype=">f4"), TypeError, "be in native byte order, got >f4"),
    ("input", ones(4, 8, dtype=object), TypeError, "have a numeric dtype that DLPack knows, got object"),
    ("input", ones(), ValueError, "have at least one axis, got a 0-d array"),
    ("input", np.ndarray((4, 8), np.float32, bytearray(200), 1), ValueError, "be aligned to its 4-byte elements, got"),
    ("input", as_strided(BUFFER, (4, 8), (34, 4)), ValueError, "be aligned to its 4-byte elements, got"),
    ("weight", ones(7), ValueError, "have shape (8,), got (7,)"),
    ("weight", ones(1, 8), ValueError, "have shape (8,), got (1, 8)"),
    ("weight", (1, 2), TypeError, "be a numpy or DLPack array, got tuple"),
    ("out", ones(3, 8), ValueError, "have shape (4, 8), got (3, 8)"),
    ("out", ones(4, 8, dtype=np.int32), TypeError, "have dtype float32, got int32"),
    ("out", read_only(ones(4, 8)), ValueError, "be writable, got a read-only or immutable array"),
    ("out", as_strided(ones(32), (4, 8), (16, 4)), ValueError, "not overlap itself, got shape (4, 8) with strides"),
    ("out", BUFFER[1:33].reshape(4, 8), ValueError, "be the same view as input or apart from it, got a partial"),
    ("out", BUFFER[:32].reshape(4, 8)[::-1], ValueError, "be the same view as input or apart from it, got a partial"),
    ("epsilon", -1e-6, ValueError, "be finite and not negative, got -1e-06"),
    ("epsilon", float("nan"), ValueError, "be finite and not negative, got nan"),
    ("epsilon", -1, ValueError, "be finite and not negative, got -1.0"),
    ("epsilon", 1 << 70, ValueError, f"fit in 64 bits, got {1 << 70}"),
    ("epsilon", "1e-6", TypeError, "be a number, got str"),
    ("epsilon", True, TypeError, "be a number, got bool"),
    ("epsilon", ones(), TypeError, "be a number, got ndarray"),
    ("gemma_norm", 1.0, TypeError, "be a bool or an integer, got float"),
    ("gemma_norm", None, TypeError, "be a bool or an integer, got None"),
    ("stream", 64, ValueError, "be None for arrays on the CPU, got 0x40"),
    ("stream", -1, ValueError, "be a stream or its handle, got -1"),
    ("stream", 1 << 64, ValueError, f"be a stream or its handle, got {1 << 64}"),
    ("stream", 0.0, TypeError, "be a stream or its handle, got float"),
    ("stream", False, TypeError, "be a stream or its handle, got bool"),
]


class ExportingFloat(float):
    def __dlpack__(self, **named):
        return ones().__dlpack__(**named)

    def __dlpack_device__(self):
        return 1, 0


@pytest.mark.parametrize("number", [np.float32(1), np.int32(1), ExportingFloat(1)], ids=lambda n: type(n).__name__)
def test_a_type_that_served_as_a_number_is_never_read_as_an_array(number):
    al.rms_norm(ones(4, 8), ones(8), number)
    with pytest.raises(TypeError, match="linear: out_gate must be a numpy or DLPack array"):
        al.linear(ones(4, 8), ones(4, 8), out_gate=number)


@pytest.mark.parametrize(("name", "value", "error", "text"), REFUSED, ids=[f"{row[0]}-{row[3]}" for row in REFUSED])
def test_a_bad_argument_is_named_before_and_after_a_good_call(name, value, error, text):
    good = {"input": BUFFER[:32].reshape(4, 8), "weight": ones(8), "epsilon": 1e-6, "out": np.zeros((4, 8), np.float32)}
    sys.modules["aiter_lite.ops.rmsnorm"]._rms_norm.plans.clear()
    for _ in range(2):
        for given_out in [{}] if name == "out" or "same view" in text else [{}, {"out": None}]:
            with pytest.raises(error, match=re.escape(f"rms_norm: {name} must {text}")):
                al.rms_norm(**good | {name: value} | given_out)
        assert (BUFFER == 1).all()
        np.testing.assert_allclose(al.rms_norm(**good), 1, rtol=1e-5)


def test_an_array_that_changes_between_calls_is_checked_again():
    shift, x, out = make_shift(), ones(4), ones(4)
    for _ in range(2):
        shift(x, 1, out)
        out.flags.writeable = False
        with pytest.raises(ValueError, match="out must be writable"):
            shift(x, 5, out)
        out.flags.writeable = True
        out.resize(3, refcheck=False)
        with pytest.raises(ValueError, match="out must have shape"):
            shift(x, 5, out)
        assert out.tolist() == [2] * 3
        out.resize(4, refcheck=False)


@st.composite
def views(draw, buffer):
    """Slices and transposes of a common block, or any strides at all."""
    if draw(st.booleans()):
        block = buffer[draw(st.sampled_from([0, 0, 1, 96])) :][:96].reshape(4, 4, 6)
        return block[tuple(draw(st.slices(length)) for length in block.shape)].transpose(
            draw(st.permutations(range(3)))
        )
    shape = draw(st.tuples(*[st.integers(1, 3)] * 3))
    strides = draw(st.tuples(*[st.integers(-12, 12).map(lambda step: step * 4)] * 3))
    return as_strided(buffer[draw(st.integers(90, 110)) :], shape, strides)


def offsets(array):
    index = np.indices(array.shape)
    return array.ctypes.data + sum(steps * stride for steps, stride in zip(index, array.strides, strict=True))


def is_accepted(op, *arrays):
    try:
        op.call(None, *arrays)
    except ValueError as error:
        return "itself" if "overlap itself" in str(error) else False
    return True


def test_stored_plans_judge_overlap_as_numpy_does():
    buffer, one_output, two_outputs = ones(200), checker(out=OUT, x=IN), checker(out=OUT, other=OUT)
    verdicts = []

    @settings(max_examples=2000 if support.FULL else 200)
    @given(views(buffer), views(buffer), st.integers(-3, 3))
    def holds(a, first, step):
        neighbour = buffer[(first.ctypes.data - buffer.ctypes.data) // 4 + step :]
        moved = [as_strided(neighbour, first.shape, first.strides)] if first.size and neighbour.size else []
        for b in [first, *moved, a]:  # a near miss is what a stored plan might let through
            same = a.shape == b.shape and np.array_equal(offsets(a), offsets(b))
            for op, allowed in [(one_output, same), (two_outputs, False)]:
                verdicts.append(verdict := is_accepted(op, a, b))
                if np.unique(offsets(a)).size < a.size:
                    assert verdict == "itself"
                elif verdict != "itself":
                    assert verdict == (allowed or not np.shares_memory(a, b))

    holds()
    assert min(map(verdicts.count, (True, False, "itself"))) > 50


def test_new_sizes_addresses_and_scalars_need_no_new_plan():
    plans = sys.modules["aiter_lite.ops.rmsnorm"]._rms_norm.plans
    plans.clear()
    for rows, hidden in [(2, 8), (1, 4096), (3, 1), (700, 576), (65, 33)]:
        out = al.rms_norm(ones(rows * hidden + rows)[rows:].reshape(rows, hidden), ones(hidden), 1e-9 * rows)
        np.testing.assert_allclose(out, 1, rtol=1e-5)
    assert len(plans) == 1
    for tokens in range(2, 30):  # slices of a fused array
        qkv = ones(tokens, 12, 64)
        al.rms_norm(qkv[:, :4], ones(64), 1e-6, out=qkv[:, 4:8])
    assert len(plans) == 2


def test_equal_options_share_a_plan():
    class Mode(enum.StrEnum):
        FAST = "fast"

    op = checker(mode=OPTION, flag=FLAG)
    for mode in ["fast", "".join(["fa", "st"]), Mode.FAST, np.str_("fast")] * 2:
        op.call(None, mode, True)
    assert len(op.plans) == 1


def test_the_plan_table_is_bounded_and_keeps_a_plan_in_use(monkeypatch):
    monkeypatch.setattr(op_module, "MAX_PLANS", 20)
    op = checker(mode=OPTION)
    op.call(None, "hot")
    hot = op.plans[0]
    for number in range(100):
        op.call(None, str(number))
        op.call(None, "hot")
    assert len(op.plans) == 20
    assert any(plan is hot for plan in op.plans)


def test_numpy_scalars_and_subclasses(tmp_path):
    shift = make_shift()
    for amount in [2, 2.0, np.float16(2), np.float64(2), np.int8(2), np.uint64(2), fractions.Fraction(2)] * 2:
        assert shift(ones(2), amount, stream=np.int64(0)).tolist() == [3, 3]
    for flag, expected in [(np.True_, 2), (np.False_, 1), (np.int32(7), 2), (0, 1)] * 2:
        assert al.rms_norm(ones(2), ones(2), 0, gemma_norm=flag) == pytest.approx(expected)
    mapped = np.memmap(tmp_path / "array", np.float32, "w+", shape=3)
    assert shift(ones(3), 1, mapped) is mapped
    assert shift(mapped, 1).tolist() == [3] * 3
    with pytest.raises(ValueError, match="out must be writable"):
        shift(ones(3), 1, np.memmap(tmp_path / "array", np.float32, "r"))


def test_more_array_types_than_the_helper_learns(monkeypatch):
    monkeypatch.setattr(sys.modules["aiter_lite.ops.helper"], "MAX_KINDS", 0)
    assert make_shift()(ones(2).view(type("Subclass", (np.ndarray,), {})), 1).tolist() == [2, 2]


def test_complex_strides_must_be_whole_elements():
    op, records = checker(x=IN), np.zeros(4, [("z", np.complex64), ("pad", np.float32)])
    op.call(None, np.zeros(8, np.complex64)[::2])
    with pytest.raises(ValueError, match=r"check: x must have strides of whole elements, got \(12,\) bytes"):
        op.call(None, records["z"])


def test_calls_leak_nothing_and_keep_no_array():
    shift, x, out, amount, stream = make_shift(), ones(4), ones(4), 1.5, al.Stream("cpu")

    def calls():
        for _ in range(300):
            shift(x, amount, out, stream)
            shift(x, amount)
            for bad in (x[:2], "text"):
                with pytest.raises((TypeError, ValueError)):
                    shift(bad, amount, out)
        gc.collect()
        (
            getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache
        )()  # one holds the names of methods called from C
        return tracemalloc.get_traced_memory()[0], [sys.getrefcount(value) for value in (x, out, amount, stream)]

    tracemalloc.start()
    try:
        before, after = calls(), calls()
    finally:
        tracemalloc.stop()
    assert after[0] - before[0] < 4096  # under one object for each round
    assert after[1] == before[1]
    first = weakref.ref(unseen := ones(2, 2))
    shift(unseen, 1, unseen)  # makes a plan
    del unseen
    gc.collect()
    assert first() is None


def test_threads_share_an_op_while_its_plans_are_evicted(monkeypatch):
    monkeypatch.setattr(op_module, "MAX_PLANS", 4)
    shift = make_shift()

    def work(seed):
        for step in range(40):
            x = np.full((1,) * ((seed + step) % 7) + (40_000,), seed, np.float32)  # long enough to release the GIL
            assert (shift(x, step) == seed + step).all()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_a_status_is_explained_by_the_module_that_returned_it(tmp_path):
    header = "#include <aiter_lite/abi.h>\nal_status give(int64_t status);"
    source = '#include "m.h"\nal_status give(int64_t status) { return status; }'
    second = module_spec("m", user_modules.write(tmp_path, {"m.h": header, "m.cpp": source}))

    def plan(call, *, out, amount):
        call.launch(module_spec("shift", CONFIG), {}, "shift", out=out, n=out.size, amount=amount, **{"in": out})
        call.launch(second, {}, "give", status=77)

    with pytest.raises(al.LaunchError, match=r"^both: m\b.*status 77"):
        Op("both", plan, out=OUT, amount=FLOAT).call(None, np.zeros(1, np.float32), 1.0)
