"""Ops inside torch.compile and torch.export. Each case also runs on a GPU, where there is one."""

import functools
import inspect

import numpy as np
import pytest
import support
import trellises
import user_modules

import aiter_lite as al
from aiter_lite.arrays.device import Device
from aiter_lite.ops import quantize
from aiter_lite.ops.arguments import IN, OUT
from aiter_lite.ops.op import Op

torch = pytest.importorskip("torch", reason="needs the Python package torch: pip install torch")

N, EPS = 128, 1e-6
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU build of torch")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.compiler.config.patch(force_disable_caches=True):
        yield


def randn(*shape, device="cpu", dtype=torch.bfloat16):
    return torch.randn(shape, device=device).to(dtype)


def zeros(shape, dtype, device="cpu"):
    return torch.zeros(*shape[:-1], shape[-1] * dtype.itemsize, dtype=torch.uint8, device=device).view(dtype)


def assert_same(got, expected):
    got, expected = (torch.utils._pytree.tree_leaves(tree) for tree in (got, expected))
    for mine, theirs in zip(got, expected, strict=True):
        if isinstance(theirs, torch.Tensor):
            assert (mine.dtype, mine.shape) == (theirs.dtype, theirs.shape)
            assert torch.equal(mine.contiguous().view(torch.uint8), theirs.contiguous().view(torch.uint8))
        else:
            assert mine == theirs


def check(function, *arguments, compiled=None, **options):
    """Results and arguments end the same, bit for bit, as in an eager call."""
    if compiled is None:
        compiled = torch.compile(function, **{"fullgraph": True} | options)
    mine, theirs = (
        [a.view(torch.uint8).clone().view(a.dtype) if isinstance(a, torch.Tensor) else a for a in arguments]
        for _ in range(2)
    )
    assert_same((compiled(*mine), mine), (function(*theirs), theirs))


def public_calls(device):
    """Each public function of the family, with arguments chosen by their names."""
    for name in al.__all__:
        function = vars(al).get(name)
        if inspect.isfunction(function) and function.__module__.startswith("aiter_lite.ops.rmsnorm"):
            known = {
                **{rows: randn(3, N, device=device) for rows in ("input", "residual_in", "residual_out")},
                **{scale: zeros((3, 1), torch.float32, device) for scale in ("scale", "yscale")},
                "out": zeros((3, N), torch.int8 if "quant" in name else torch.bfloat16, device),
                "weight": randn(N, device=device),
                "xscale": randn(N, device=device, dtype=torch.float32),
                "epsilon": EPS,
            }
            parameters = inspect.signature(function).parameters.values()
            yield function, [known[p.name] for p in parameters if p.default is p.empty]


def test_every_function_of_the_family():
    calls = list(public_calls("cpu"))
    assert len(calls) == 13

    def everything(*flat):
        rest = iter(flat)
        return [function(*[next(rest) for _ in range(count)]) for function, count in counts]

    counts = [(function, len(arguments)) for function, arguments in calls]
    check(everything, *(argument for _, arguments in calls for argument in arguments))


def test_opcheck(monkeypatch):
    import aiter_lite.integrations.torch  # noqa: F401

    seen = {}
    with monkeypatch.context() as patch:
        patch.setattr(Op, "call", lambda op, stream, *values: seen.update({op: values}))
        patch.setattr(Op, "call_into_new", lambda op, like, name, stream, *rest: op.call(None, like.clone(), *rest))
        for function, arguments in public_calls("cpu"):
            function(*arguments)
        al.quantize(zeros((3, N // 2), torch.int8), randn(3, N), torch.zeros(3), activation="silu")
    assert len(seen) == 14
    for op, values in seen.items():
        assert op.custom_op is getattr(torch.ops.aiter_lite, op.name).default
        torch.library.opcheck(op.custom_op, values)


def aliased(x, residual, qkv, weight):
    al.rms_norm(x, weight, EPS, out=x)
    before = residual * 2
    al.add_rmsnorm(x, x, residual, residual, weight, EPS)
    al.fused_add_rms_norm_cu(x, residual, weight, EPS, gemma_norm=True)
    q, k, v = (part.unflatten(-1, (-1, N)) for part in qkv.split(2 * N, dim=-1))
    al.rmsnorm(q, q, weight, EPS)
    al.fused_add_rms_norm_cu(k, v, weight, EPS)
    inner = torch.cat([x, before], dim=-1)
    al.rmsnorm(inner[:, N:], inner[:, :N], weight, EPS)
    return before, inner, al.rms_norm(k, weight, EPS, 1), al.rms_norm(x.T.contiguous().T, weight, EPS)


@pytest.mark.parametrize(
    ("device", "backend"),
    [("cpu", "inductor"), ("cpu", "aot_eager"), pytest.param("cuda", "inductor", marks=needs_gpu)],
)
def test_aliases_and_views_at_any_row_count(device, backend):
    compiled = torch.compile(aliased, fullgraph=True, dynamic=True, backend=backend)
    for rows in (3, 5, 64):
        arguments = [randn(*shape, device=device) for shape in [(rows, N), (rows, N), (rows, 6 * N), (N,)]]
        with torch.compiler.set_stance("default" if rows == 3 else "fail_on_recompile"):
            check(aliased, *arguments, compiled=compiled)


@pytest.mark.parametrize(
    ("device", "mode"),
    [("cpu", torch.no_grad), ("cpu", torch.inference_mode), pytest.param("cuda", torch.no_grad, marks=needs_gpu)],
)
def test_narrow_formats(device, mode):
    def quantise(x, weight, given, given_scale, wide, wide_scale):
        results, rows = [], x.shape[0]
        for dtype, columns, scale_dtype in [
            (al.fp8_dtype(x.device), N, torch.float32),
            (torch.float8_e4m3fnuz, N, torch.float8_e8m0fnu),
            (torch.float4_e2m1fn_x2, N // 2, torch.float8_e8m0fnu),
        ]:
            out, scale = x.new_empty(rows, columns, dtype=dtype), x.new_empty(rows, N // 32, dtype=scale_dtype)
            al.rmsnorm_quant(out, x, scale, weight, EPS, 32)
            results += [out, scale]
        al.quantize(given, x, given_scale, group_size=32, shuffle_scale=True, activation="silu")
        al.quantize(wide[:, N // 2 :], x, wide_scale[:, 4:], group_size=32)
        return results

    fp4, e8m0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
    outputs = [zeros(*each, device) for each in [((5, N // 4), fp4), ((32, 8), e8m0), ((5, N), fp4), ((5, 8), e8m0)]]
    with mode():
        check(quantise, randn(5, N, device=device), randn(N, device=device), *outputs)


def test_arguments_of_the_graph_that_alias():
    def run(function):
        x, qkv = (torch.arange(3.0 * n).reshape(3, n).cos() for n in (N, 3 * N))
        function(x, x, qkv[:, :N], qkv[:, N : 2 * N], x[0].clone())
        return x, qkv

    def add(out, x, q, k, weight):
        al.add_rmsnorm(out, x, q, k, weight, EPS)

    assert_same(run(torch.compile(add, fullgraph=True)), run(add))


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(randn(N))

    def forward(self, x, residual):
        residual = residual.clone()
        al.add_rmsnorm(out := torch.empty_like(x), x, residual, residual, self.weight, EPS)
        return al.rms_norm(out, self.weight, EPS), residual


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_without_gradients(mode):
    with mode():
        check(Layer(), randn(3, N), randn(3, N))


def test_a_gradient_is_never_cut_silently():
    layer, x = Layer(), randn(3, N)
    with torch.no_grad():
        (compiled := torch.compile(layer, fullgraph=True, backend="aot_eager"))(x, x.clone())
    with pytest.raises(Exception, match="add_rmsnorm: weight requires a gradient"):
        compiled(x, x.clone())
    with pytest.raises(ValueError, match="add_rmsnorm: weight requires a gradient"):
        torch.compile(layer, backend="aot_eager")(x, x.clone())
    with pytest.raises(ValueError, match="rms_norm: weight requires a gradient"):
        torch.ops.aiter_lite.rms_norm(x.clone(), x, layer.weight, EPS, 0, False)
    torch.compiler.reset()
    detached = torch.compile(lambda x: al.rms_norm(x, layer.weight.detach(), EPS), fullgraph=True)
    assert_same(detached(x), al.rms_norm(x, layer.weight.detach(), EPS))


def test_bad_arguments_raise_as_in_eager_calls():
    with pytest.raises(ValueError, match=r"rms_norm: weight must have shape \(128,\), got \(127,\)"):
        torch.compile(al.rms_norm, fullgraph=True, backend="aot_eager")(randn(3, N), randn(N - 1), EPS)


def test_a_stream_or_a_numpy_array():
    def norm(x, weight, stream=None):
        return al.rms_norm(x + 1, weight, EPS, stream=stream)

    x, weight = randn(3, N, dtype=torch.float32), randn(N, dtype=torch.float32)
    with pytest.raises(Exception, match="stream must be None in a compiled graph"):
        check(norm, x, weight, 0, backend="aot_eager")
    check(norm, x, weight, 0, backend="aot_eager", fullgraph=False)
    torch.compiler.reset()
    result = torch.compile(norm, fullgraph=True, backend="aot_eager")(x.numpy(), weight.numpy())
    assert type(result) is np.ndarray
    np.testing.assert_array_equal(result, norm(x, weight))


class Products(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.down = randn(N, N), randn(N, N // 2)
        self.experts = al.Experts([self.weight] * 2, [self.weight] * 2, [self.weight] * 2)
        self.coded = trellises.layer(np.random.default_rng(0), N, N, bias=True).map(torch.from_numpy)
        self.coded_experts = al.Experts([self.coded] * 2, [self.coded] * 2, [self.coded] * 2)

    def forward(self, x):
        x = al.wvSplitK(self.weight, al.linear(x, self.weight), 8)
        x = al.linear(x, self.down, input_activation="silu")
        ids, weights = (x[:, :2] > 0).int(), x[:, :2].float()
        coded = al.moe(al.linear(x / 256, self.coded), self.coded_experts, ids, weights)
        return al.moe(x, self.experts, ids, weights), coded


@pytest.mark.parametrize("way", ["compile", "export", "strict export"])
def test_one_graph_serves_few_tokens_and_many(way):
    layer, x = Products(), randn(4, N)
    if way == "compile":
        torch._dynamo.mark_dynamic(x, 0)
        traced = torch.compile(layer, fullgraph=True, backend="aot_eager")
        traced(x)
    else:
        rows = {0: torch.export.Dim("rows", min=2, max=8192)}
        traced = torch.export.export(layer, (x,), dynamic_shapes=(rows,), strict="strict" in way).module()
    with torch.compiler.set_stance("fail_on_recompile"):
        for tokens in 2, 16, 17, 300:
            x = randn(tokens, N)
            assert_same(traced(x), layer(x))


@pytest.mark.parametrize("name", ["bfloat16", "int8_per_token_head"])
def test_a_cache_is_written_and_read_in_one_graph(name):
    def attend(cache, new, query, slots):
        cache.write(new, -new, slots)
        return al.paged_attention(query, cache, slots[:, None] // 16, slots % 16 + 1, return_lse=True)

    def new_cache():
        sides = [torch.zeros(4, 16, 2, N, dtype=torch.int8 if "int8" in name else torch.bfloat16) for _ in range(2)]
        scales = {scale: torch.ones(4, 16, 2) for scale in ("k_scale", "v_scale") if "int8" in name}
        return al.PagedKVCache.wrap(*sides, format=name, **scales)

    mine, theirs, compiled = new_cache(), new_cache(), torch.compile(attend, fullgraph=True, backend="aot_eager")
    for tokens in 3, 2, 4:
        arguments = randn(tokens, 2, N), randn(tokens, 6, N), torch.arange(tokens) * 16 + tokens
        assert_same((compiled(mine, *arguments), mine.parts()), (attend(theirs, *arguments), theirs.parts()))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    layer, rows = Layer(), {0: torch.export.Dim("rows", min=2)}
    with torch.no_grad():
        program = torch.export.export(layer, (randn(3, N), randn(3, N)), dynamic_shapes=(rows, rows), strict=strict)
        assert "aiter_lite.add_rmsnorm" in str(program)
        for each in (program, program.run_decompositions()):
            check(layer, randn(7, N), randn(7, N), compiled=each.module())


@needs_gpu
def test_reduce_overhead():
    layer = Layer().cuda()
    compiled, skips = torch.compile(layer, fullgraph=True, mode="reduce-overhead"), torch._dynamo.utils.counters
    skips.clear()
    with torch.no_grad():
        for _ in range(4):  # a warm-up, a recording, and replays
            check(layer, randn(3, N, device="cuda"), randn(3, N, device="cuda"), compiled=compiled)
    assert not skips["inductor"]["cudagraph_skips"]


HEADER = """#include <aiter_lite/abi.h>
void gather(float* out, al_size out_size, const float* in, const int64_t* order, const float* bias, double lambda);
int64_t total(const float* x, al_size x_size, int64_t start);
int64_t doubled(int64_t n);
void tick(void);
int64_t ticks(void);
"""
SOURCE = """#include "m.h"
void gather(float* out, al_size n, const float* in, const int64_t* order, const float* bias, double lambda) {
  for (int i = 0; i < n; ++i) out[i] = in[order[i]] * lambda + (bias ? *bias : 0);
}
int64_t total(const float* x, al_size n, int64_t start) { while (n--) start += x[n]; return start; }
int64_t doubled(int64_t n) { return 2 * n; }
static int64_t count;
void tick() { ++count; }
int64_t ticks() { return count; }
"""


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return user_modules.write(tmp_path_factory.mktemp("m"), {"m.h": HEADER, "m.cpp": SOURCE})


def test_a_users_module(config):
    def use(module, x, order):
        first, second = x.new_empty(3), x.new_empty(2)
        module.gather(first, x, order, None, 2)
        module.gather(second, x, (x.shape[0] - 1, 0), first, 0.5)
        return first, second, module.total(x, module.doubled(x.shape[0]))

    for module in (al.load_module("m", config), al.load_module("m", config)):
        check(functools.partial(use, module), torch.arange(5.0), torch.tensor([4, 0, 2]), dynamic=True)
    custom_op = module.gather.__globals__["_op"].custom_op
    torch.library.opcheck(custom_op, (torch.zeros(2), torch.arange(5.0), None, None, 2.0, [3, 1]))


def test_an_edited_module_is_not_taken_for_the_old_one(config, tmp_path):
    edited = user_modules.write(tmp_path, {"m.h": HEADER, "m.cpp": SOURCE.replace("* lambda", "- lambda")})

    @torch.compile(fullgraph=True, backend="aot_eager")
    def use(module, x):
        module.gather(out := x.new_empty(1), x, [0], None, 3.0)
        return out

    assert [use(al.load_module("m", each), torch.ones(1)).item() for each in (config, edited)] == [3, -2]


def test_a_call_with_only_a_side_effect_is_not_dropped(config):
    module = al.load_module("m", config)

    def use(x):
        module.tick()
        return x + 1

    compiled, before = torch.compile(use, backend="aot_eager"), module.ticks()
    compiled(torch.ones(1)), compiled(torch.ones(1))
    assert module.ticks() == before + 2


def test_a_result_of_another_shape_and_dtype():
    def plan(call, *, out, x, scale):
        quantize._plan(call, out=out, x=x, scale=scale, group_size=0, shuffle_scale=False, activation="silu")

    op = Op("gated", plan, out=OUT, x=IN, scale=OUT)

    def gated(x):
        out = op.empty(x, "x", None, (*x.shape[:-1], x.shape[-1] // 2), "int8")
        op.call(None, out, x, scale := op.empty(x, "x", None, x.shape[:-1], "float32"))
        return out, scale

    check(gated, randn(3, N), dynamic=True)


def test_a_torch_device_on_rocm_is_a_hip_device(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    devices = [torch.device("cuda"), torch.device("cuda:1"), torch.device("cpu"), "cuda:1"]
    assert [str(Device.parse(device)) for device in devices] == ["hip:0", "hip:1", "cpu", "cuda:1"]


@pytest.mark.parametrize("imports", ["aiter_lite as al, torch", "torch._dynamo, aiter_lite as al"])
@pytest.mark.slow
def test_a_new_process_needs_no_set_up(imports):
    support.python(f"""
import {imports}
x, weight = torch.randn(3, 64).bfloat16(), torch.randn(64).bfloat16()
compiled = torch.compile(lambda x: al.rms_norm(x, weight, 1e-6), fullgraph=True, backend="aot_eager")
first = compiled(x)
with torch.compiler.set_stance("fail_on_recompile"):
    assert torch.equal(first, al.rms_norm(x, weight, 1e-6)) and torch.equal(first, compiled(x))
""")
