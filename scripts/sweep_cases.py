"""The calls that sweep_ops.py times: every op on torch tensors, with the ways to do the same in torch or numpy."""

import inspect
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from peers import as_torch
from safetensors.numpy import load_file
from safetensors.torch import save_file
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

import aiter_lite as al
from aiter_lite.ops import trellis

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
EXAMPLES = Path(__file__).parent.parent / "docs" / "examples"

# `odd` has a real model's awkward sizes, `ragged` sizes that 8 does not divide, and `strided` slices of wider arrays.
INPUTS = ("tiny", "decode", "odd", "ragged", "strided", "large")


class Case(NamedTuple):
    name: str
    call: partial[Any]
    peers: Sequence[Callable[[], Any]]  # each returns its result. The first is the one to compile
    writing_peers: Sequence[Callable[[], Any]] = ()  # that allocate none
    result: Any = None  # where the call leaves its own, if it returns none
    comparable: bool = True  # whether the peers' results are the same thing
    compiles: bool = True
    numpy_peer: Callable[[], Any] | None = None


class Maker(NamedTuple):
    device: str
    input: str

    def pick(self, *sizes: Any) -> Any:
        """One for each of INPUTS, and last the large one of a GPU."""
        return sizes[-1] if self.input == "large" and self.device != "cpu" else sizes[INPUTS.index(self.input)]

    def dense(self, *shape: int, dtype: torch.dtype = BF16, scale: float = 1) -> torch.Tensor:
        noise = (torch.randn(min(math.prod(shape), 1_000_003), device=self.device) * scale).to(dtype)
        return noise.repeat(-(-math.prod(shape) // len(noise)))[: math.prod(shape)].view(shape).clone()

    def rows(self, *shape: int, dtype: torch.dtype = BF16) -> torch.Tensor:
        if self.input != "strided":
            return self.dense(*shape, dtype=dtype)
        return self.dense(shape[0], 3, *shape[1:], dtype=dtype)[:, 1]

    def on_host(self, function: Callable[..., Any], *tensors: torch.Tensor) -> Callable[[], Any] | None:
        return partial(function, *(tensor.numpy() for tensor in tensors)) if self.device == "cpu" else None

    def peers(
        self, build: Callable[..., Sequence[Callable[[], Any]]], *tensors: torch.Tensor
    ) -> list[Callable[[], Any]]:
        """What `build` makes of the tensors. On a CPU with no bf16 instructions torch multiplies many rows far faster
        in fp32, so there it gets copies in that."""
        native = self.device != "cpu" or torch.ops.mkldnn._is_mkldnn_bf16_supported()
        found = [*build(*tensors)] if native or self.input in ("tiny", "decode") else []
        return found if native else [*found, *build(*(tensor.float() for tensor in tensors))]

    def put(self, array: Any) -> torch.Tensor:
        return torch.as_tensor(array, device=self.device)


def _quantised(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scale = values.abs().amax(-1, keepdim=True).float() / 448
    return (values / scale).to(FP8), scale


def norms(make: Maker) -> Iterator[Case]:
    """The whole family takes its arguments from one set, by name."""
    m, n = make.pick((1, 64), (4, 4096), (333, 2880), (333, 4099), (512, 1536), (8192, 4096), (131072, 7168))
    x, residual, weight, smooth = make.rows(m, n), make.rows(m, n), make.dense(n), make.dense(n, dtype=torch.float32)
    scale = make.dense(m, 1, dtype=torch.float32)
    given = {"input": x, "x": x, "residual_in": residual, "weight": weight, "epsilon": 1e-6, "xscale": smooth}
    given |= {"residual_out": make.dense(m, n), "scale": scale, "yscale": scale}

    def peer(names: Sequence[str]) -> Any:
        total = x + residual if "residual_in" in names else x
        y = rms_norm(total, (n,), weight, 1e-6) if "weight" in names else x
        y = y * smooth if "xscale" in names else y
        return (*(_quantised(y) if {"scale", "yscale"} & {*names} else [y]), total)

    for name in (name for name in al.__all__ if "norm" in name or name == "quantize"):
        function = getattr(al, name)
        names = [p.name for p in inspect.signature(function).parameters.values() if p.default is p.empty]
        own = given | {"out": make.dense(m, n, dtype=FP8 if "quant" in name else BF16)}
        if name == "fused_add_rms_norm_cu":
            own |= {"input": x.clone(), "residual_in": residual.clone()}
        yield Case(name, partial(function, *map(own.get, names)), [partial(peer, names)], result=own[names[0]])

    half, small = x.half(), weight.half()
    yield Case("rms_norm, fp16", partial(al.rms_norm, half, small, 1e-6), [lambda: rms_norm(half, (n,), small, 1e-6)])

    def in_groups() -> Any:
        return _quantised(rms_norm(x, (n,), weight, 1e-6).view(m, -1, 32))

    if n % 32 == 0:  # torch has no fp4 convert, so fp8 is the peer of both
        for name, codes, scales in (
            ("groups", make.dense(m, n, dtype=FP8), make.dense(m, n // 32, dtype=torch.float32)),
            ("MXFP4", make.dense(m, n // 2, dtype=torch.uint8), make.dense(m, n // 32, dtype=torch.uint8)),
        ):
            call = partial(al.rmsnorm_quant, codes, x, scales, weight, 1e-6, group_size=32)
            yield Case(f"rmsnorm_quant, {name}", call, [in_groups], result=codes, comparable=name == "groups")

    wide = x.float()

    def in_numpy(x: Any, weight: Any) -> Any:
        return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-6) * weight

    call, peers = partial(al.rms_norm, wide, smooth, 1e-6), [lambda: rms_norm(wide, (n,), smooth, 1e-6)]
    yield Case("rms_norm, fp32", call, peers, numpy_peer=make.on_host(in_numpy, wide, smooth))


def _trellis(make: Maker, outputs: int, k: int) -> al.Exl3Weight:
    n, depth = trellis.padded(outputs), trellis.padded(k)
    tiles = torch.randint(-(1 << 15), 1 << 15, (depth // 16, n // 16, 64), dtype=torch.int16, device=make.device)
    suh, svh = make.dense(depth, dtype=torch.float16), make.dense(n, dtype=torch.float16, scale=k**-0.5)
    return al.Exl3Weight(tiles, suh, svh, "mul1", shape=(outputs, k))


def _packed(codes: torch.Tensor) -> torch.Tensor:
    """Into the layout of torch's own int4 kernel."""
    if codes.is_cuda:
        return torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8), 8)
    return torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)


def _int4_peer(x: torch.Tensor, weight: torch.Tensor, group: int) -> Callable[[], Any]:
    groups = weight.unflatten(1, (-1, group))
    low, high = groups.aminmax(dim=-1, keepdim=True)
    step = (high - low) / 15
    codes = _packed(((groups - low) / step).round().flatten(1).to(torch.uint8))
    scales = torch.cat([step, low + 8 * step], -1).transpose(0, 1).contiguous().to(BF16)
    multiply = torch._weight_int4pack_mm if x.is_cuda else torch._weight_int4pack_mm_for_cpu
    return partial(multiply, x.contiguous(), codes, group, scales)


def _linear_peers(*tensors: Any) -> list[Callable[[], Any]]:
    return [lambda: linear(*tensors)]


def layers(make: Maker) -> Iterator[Case]:
    """A quantised weight's peer is torch on bf16, or its own kernel for that format if that is faster."""
    m, n, k = make.pick(
        (1, 64, 128), (2, 9728, 2560), (77, 5120, 2880), (77, 1031, 2053), (12, 3584, 3584),
        (1500, 2560, 4096), (20000, 9728, 2560),
    )  # fmt: skip
    x, weight, bias, out = make.rows(m, k), make.dense(n, k, scale=k**-0.5), make.dense(n), make.dense(m, n)

    def case(name: str, call: partial[Any], x: Any, plain: Any, *more: Callable[[], Any]) -> Case:
        writing = make.peers(lambda x, plain, into: [lambda: torch.mm(x, plain.T, out=into)], x, plain, out.to(x.dtype))
        return Case(name, call, [*make.peers(_linear_peers, x, plain), *more], writing)

    yield case("linear", partial(al.linear, x, weight), x, weight)
    yield case("wvSplitK", partial(al.wvSplitK, weight, x, 0), x, weight)
    yield Case("linear, bias", partial(al.linear, x, weight, bias), make.peers(_linear_peers, x, weight, bias))
    turned = weight.T.contiguous().T
    yield case("linear, transposed", partial(al.linear, x, turned), x, turned)
    both = make.rows(m, 2 * k)
    fused = partial(al.linear, both, weight, input_activation="silu")
    yield Case("linear, silu", fused, make.peers(lambda both, w: [lambda: linear(_swiglu(both), w)], both, weight))
    wide = x.float(), weight.float()
    in_numpy = make.on_host(np.matmul, wide[0], wide[1].T)
    yield case("linear, fp32", partial(al.linear, *wide), *wide)._replace(numpy_peer=in_numpy)

    (codes, scale), (x_codes, x_scale) = _quantised(weight), _quantised(x)
    yield case("linear, fp8", partial(al.linear, x, al.Fp8Weight(codes, scale)), x, weight)
    scaled_mm = partial(torch._scaled_mm, x_codes, codes.T, x_scale, scale.T, out_dtype=BF16)
    eights = partial(al.linear, x_codes, al.Fp8Weight(codes, scale), x_scale=x_scale)
    yield case("linear, fp8 x", eights, x, weight, *[scaled_mm] * (make.device != "cpu" and n % 16 == k % 16 == 0))
    for group in 128, 32:
        packed = al.Int4Weight.quantize(weight, group)
        own = [_int4_peer(x, packed.dequantize(), group)] if n % 16 == k % group == 0 else []
        yield case(f"linear, int4 g{group}", partial(al.linear, x, packed), x, packed.dequantize().to(BF16), *own)
    coded = _trellis(make, n, k)
    yield case("linear, EXL3", partial(al.linear, x, coded), x, coded.dequantize().to(BF16))


def _swiglu(both: torch.Tensor) -> torch.Tensor:
    gate, up = both.chunk(2, dim=-1)
    return silu(gate) * up


def _moe_peers(ids: Any, x: Any, gate_up: Any, down: Any, scores: Any) -> list[Callable[[], Any]]:
    def grouped() -> Any:
        chosen, order = ids.flatten().sort()
        ends = torch.searchsorted(chosen, torch.arange(len(down), device=x.device), right=True, out_int32=True)
        rows = torch._grouped_mm(_swiglu(torch._grouped_mm(x[order // ids.shape[1]], gate_up.mT, ends)), down.mT, ends)
        return (rows[order.argsort()].view(*ids.shape, -1) * scores[..., None]).sum(1)

    def in_turn() -> Any:
        out = torch.zeros_like(x)
        for expert in ids.unique().tolist():
            token, choice = torch.where(ids == expert)
            rows = linear(_swiglu(linear(x[token], gate_up[expert])), down[expert])
            out.index_add_(0, token, rows * scores[token, choice, None])
        return out

    return [grouped, in_turn] if x.shape[1] % 8 == 0 else [in_turn]


def mixtures(make: Maker) -> Iterator[Case]:
    m, hidden, inner, count, top_k = make.pick(
        (1, 128, 128, 4, 2), (2, 2048, 1408, 16, 4), (77, 2880, 720, 12, 3), (77, 1031, 259, 7, 3),
        (12, 1536, 512, 40, 8), (1500, 2048, 512, 16, 4), (20000, 2048, 1408, 16, 4),
    )  # fmt: skip
    x, (scores, ids) = make.rows(m, hidden), torch.rand(m, count, device=make.device).to(BF16).topk(top_k)
    gate_up, down = make.dense(count, 2 * inner, hidden, scale=0.02), make.dense(count, hidden, inner, scale=0.02)
    call, peers = partial(al.moe, x, al.Experts.from_stacked(gate_up, down), ids, scores), partial(_moe_peers, ids)
    yield Case("moe", call, make.peers(peers, x, gate_up, down, scores))

    first = gate_up[0, :inner], gate_up[0, inner:], down[0]
    kinds: dict[str, list[Any]] = {
        "fp8": [al.Fp8Weight(*_quantised(weight)) for weight in first],
        "int4": [al.Int4Weight.quantize(weight, 128) for weight in first],
        "EXL3": [_trellis(make, *weight.shape) for weight in first],
    }
    for kind, own in kinds.items():  # every expert has its own copy of the same weights
        experts, plain = al.Experts(*([weight] * count for weight in own)), [w.dequantize().to(BF16) for w in own]
        gate_up, down = torch.cat(plain[:2]).repeat(count, 1, 1), plain[2].repeat(count, 1, 1)
        yield Case(
            f"moe, {kind}", partial(al.moe, x, experts, ids, scores), make.peers(peers, x, gate_up, down, scores)
        )
    if hidden % 8 == 0:
        chosen, order = ids.flatten().sort()
        bounds = torch.searchsorted(chosen, torch.arange(count + 1, device=make.device), out_int32=True)
        index, ends, middle = (order // top_k).int(), bounds[1:].clone(), make.rows(m * top_k, inner)
        call = partial(al.grouped_gate_up, x, experts, bounds, index)
        halves = make.peers(lambda x, w: [lambda: _swiglu(torch._grouped_mm(x[index], w.mT, ends))], x, gate_up)
        yield Case("grouped_gate_up", call, halves)
        call = partial(al.grouped_down, middle, experts, bounds)
        yield Case(
            "grouped_down", call, make.peers(lambda x, w: [lambda: torch._grouped_mm(x, w.mT, ends)], middle, down)
        )


def _sdpa_peers(query: Any, key: Any, value: Any, causal: bool) -> list[Callable[[], Any]]:
    """Keys and values are contiguous. In decode, a group's heads may also be the rows of one query."""
    batch, kv_heads, _, size = key.shape
    by_head = query.unflatten(0, (batch, -1)).transpose(1, 2)

    def run() -> Any:
        return scaled_dot_product_attention(by_head, key, value, is_causal=causal, enable_gqa=True).transpose(1, 2)

    def by_cudnn() -> Any:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return run()

    as_rows = partial(scaled_dot_product_attention, query.reshape(batch, kv_heads, -1, size), key, value)
    return [run, *[by_cudnn] * query.is_cuda, *[as_rows] * (not causal)]


def attention(make: Maker) -> Iterator[Case]:
    batch, heads, kv_heads, size, length, prompt = make.pick(
        (1, 2, 1, 64, 16, 16), (2, 16, 8, 128, 1500, 200), (7, 14, 2, 64, 777, 777), (3, 5, 5, 96, 333, 333),
        (12, 28, 4, 128, 600, 600), (6, 16, 4, 128, 20000, 3000), (48, 16, 4, 128, 50000, 24000),
    )  # fmt: skip
    blocks = -(-length // 16)
    table = torch.randperm(batch * blocks, device=make.device).view(batch, blocks).int()
    slots = (table[:, :, None] * 16 + make.put(range(16))).flatten(1)[:, :length].flatten()
    key, value = make.rows(batch * length, kv_heads, size), make.rows(batch * length, kv_heads, size)
    plain = [side.unflatten(0, (batch, length)).transpose(1, 2).contiguous() for side in (key, value)]
    first_prompt = [side[:1, :, :prompt] for side in plain]
    pages = [make.dense(batch * blocks * 16, kv_heads, size) for _ in range(2)]

    for name, form in ("", "bfloat16"), (", int8", "int8_per_token_head"):
        sides = [page.unflatten(0, (-1, 16)).to(torch.int8 if name else BF16, copy=True) for page in pages]
        scales = {own: sides[0][..., 0].float() for own in ("k_scale", "v_scale") if name}
        (cache := al.PagedKVCache.wrap(*sides, format=form, **scales)).write(key, value, slots)
        new = slice(batch if make.input in ("tiny", "decode") else prompt * batch)
        at, rows = slots[new], (key[new], value[new])
        written = partial(
            lambda at, rows: [page.index_copy_(0, at, r) for page, r in zip(pages, rows, strict=True)], at, rows
        )
        yield Case(f"cache.write{name}", partial(al.PagedKVCache.write, cache, *rows, at), [written], comparable=False)
        read = partial(lambda at: [page.index_select(0, at).float() for page in pages], at)
        yield Case(f"cache.read{name}", partial(al.PagedKVCache.read, cache, at), [read], comparable=False)

        query, lengths = make.rows(batch, heads, size), make.put([length] * batch)
        call = partial(al.paged_attention, query, cache, table, lengths)
        yield Case(f"decode{name}", call, _sdpa_peers(query, plain[0], plain[1], causal=False))
        query, start = make.rows(prompt, heads, size), make.put([0, prompt])
        call = partial(al.paged_attention, query, cache, table[:1], start[1:].clone(), query_start=start)
        yield Case(f"prefill{name}", call, make.peers(partial(_sdpa_peers, causal=True), query, *first_prompt))

    query = make.rows(batch, heads, size)
    for form in "fp8_e4m3fn", "int4_fp16_block":
        own = al.PagedKVCache(batch * blocks, 16, kv_heads, size, format=form, device=make.device)
        own.write(key, value, slots)
        key_scale, value_scale = map(as_torch, (own.k_scale, own.v_scale))  # torch.compile takes only tensors
        own = own.wrap(as_torch(own.key), as_torch(own.value), format=form, k_scale=key_scale, v_scale=value_scale)
        call = partial(al.paged_attention, query, own, table, lengths)
        yield Case(f"decode, {form}", call, _sdpa_peers(query, plain[0], plain[1], causal=False), comparable=False)
    seen, pair = length // 2, [page.unflatten(0, (-1, 16)) for page in pages]
    (cache := al.PagedKVCache.wrap(*pair, format="bfloat16")).write(key, value, slots)
    call = partial(al.paged_attention, query, cache, table, lengths, window=seen, softcap=50.0)  # SDPA has no cap
    yield Case("decode, window, cap", call, _sdpa_peers(query, plain[0][:, :, -seen:], plain[1][:, :, -seen:], False))

    if batch > 1:
        both, starts = make.rows(prompt + batch - 1, heads, size), make.put([0, *range(prompt, prompt + batch)])
        first = make.peers(partial(_sdpa_peers, causal=True), both[:prompt], *first_prompt)[0]
        rest = _sdpa_peers(both[prompt:], plain[0][1:], plain[1][1:], causal=False)[-1]
        lengths = make.put([prompt, *[length] * (batch - 1)])
        call = partial(al.paged_attention, both, cache, table, lengths, query_start=starts)
        yield Case("prefill and decode", call, [lambda: torch.cat([first().flatten(), rest().flatten()])])


def modules(make: Maker) -> Iterator[Case]:
    """Through load_module: the examples' functions, and a built-in one."""
    m, heads, size, words = make.pick(
        (1, 1, 64, 100), (1, 40, 128, 151936), (77, 9, 64, 50257), (77, 5, 34, 1031), (512, 12, 128, 3000),
        (8192, 32, 128, 3000), (131072, 32, 128, 3000),
    )  # fmt: skip
    steps, rope = (al.load_module(n, EXAMPLES / n / "modules.json", device=make.device) for n in ("steps", "rope"))
    tokens, table = torch.randint(100, (m,), device=make.device), make.dense(100, heads * size)
    out = make.dense(m, heads * size)
    peer = partial(torch.index_select, table, 0, tokens)
    yield Case("steps.embed", partial(steps.embed, out, table, tokens), [peer], [partial(peer, out=out.clone())], out)
    logits, picked = make.dense(m, words, dtype=torch.float32), tokens.clone()
    yield Case("steps.pick", partial(steps.pick, picked, logits), [lambda: logits.argmax(-1)], result=picked)

    x, turns = make.rows(m, heads, size), make.dense(100, size // 2, dtype=torch.float32)
    angles = torch.cat([turns.cos(), turns.sin()], dim=1)

    def rotated(x: Any = x.clone()) -> Any:  # noqa: B008  (ours works in place)
        (cos, sin), (a, b) = angles[tokens, None].chunk(2, dim=-1), x.chunk(2, dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(BF16)

    yield Case("rope.rope", partial(rope.rope, x, tokens, angles), [rotated], result=x)
    function, weight = al.load_module("rmsnorm", variant={"output": "plain"}).al_rmsnorm, make.dense(heads * size)
    rows = make.rows(*out.shape)
    arrays = out, out.stride(), rows, rows.stride(), None, None, None, None, weight
    call = partial(function, 2, tuple(out.shape), *arrays, 1, 0, 1e-6, 0, 0)
    yield Case("al_rmsnorm", call, [lambda: rms_norm(rows, weight.shape, weight, 1e-6)], result=out)


def weights(make: Maker) -> Iterator[Case]:
    """Preparing weights and caches. For a checkpoint, torch unpacks the words and packs them for its own kernel."""
    n, k = make.pick((64, 128), (4096, 2560), (5120, 2944), None, None, (14336, 4096), (28672, 8192)) or (0, 0)
    if not n:
        return
    weight, scales, shifts = make.dense(n, k), make.dense(k // 128, n), make.put(range(0, 32, 4)).int()
    gptq, awq, zeros = (
        torch.randint(-(1 << 31), 1 << 31, shape, dtype=torch.int32, device=make.device)
        for shape in [(k // 8, n), (k, n // 8), (k // 128, n // 8)]
    )

    def unpacked(words: torch.Tensor) -> torch.Tensor:
        return (words[..., None] >> shifts & 15).flatten(1)

    def rounded() -> Any:
        groups = weight.view(n, -1, 128)
        low, high = groups.aminmax(dim=-1, keepdim=True)
        return _packed(((groups - low) * (15 / (high - low))).round().to(torch.uint8).view(n, k))

    def case(name: str, call: partial[Any], peer: Callable[[], Any]) -> Case:
        return Case(name, call, [peer], comparable=False, compiles=False)

    maker, by_rows = al.Int4Weight, gptq.T.contiguous()
    yield case("Int4Weight.quantize", partial(maker.quantize, weight, 128), rounded)
    call = partial(maker.from_gptq, gptq, zeros, scales, checkpoint_format="gptq")
    yield case("from_gptq", call, lambda: _packed(unpacked(gptq.T.contiguous())))
    index = torch.randperm(k, device=make.device).int() // 128
    call = partial(maker.from_gptq, gptq, zeros, scales, index, checkpoint_format="gptq")
    yield case("from_gptq, g_idx", call, lambda: _packed(unpacked(gptq.T.contiguous())[:, index.argsort()]))
    yield case("from_awq", partial(maker.from_awq, awq, zeros, scales), lambda: _packed(unpacked(awq).T.contiguous()))
    call = partial(maker.from_compressed_tensors, by_rows, scales.T)
    yield case("from_compressed_tensors", call, lambda: _packed(unpacked(by_rows)))

    def experts(gate: Any, down: Any) -> al.Experts:
        return al.Experts([gate] * 16, [gate] * 16, [down] * 16)

    gate, down = weight[: n // 8], weight[: n // 8].T.contiguous()
    yield case("Experts", partial(experts, gate, down), lambda: (torch.stack([gate] * 32), torch.stack([down] * 16)))
    cache = partial(al.PagedKVCache, n // 8, 16, 8, 128, format="bfloat16", device=make.device)
    yield case("PagedKVCache", cache, lambda: weight.new_zeros(n // 8, 2, 8, 16, 128))
    (codes, scale), packed = _quantised(weight), maker.quantize(weight, 128)
    call = partial(al.Fp8Weight.dequantize, al.Fp8Weight(codes, scale))
    yield case("Fp8Weight.dequantize", call, lambda: codes.float() * scale)
    call = partial(maker.dequantize, packed)
    yield case("Int4Weight.dequantize", call, lambda: (unpacked(by_rows).view(n, -1, 128) - 8.0) * scales.T[..., None])
    if make.device == "cpu":
        with tempfile.NamedTemporaryFile(suffix=".safetensors") as file:
            coded = _trellis(make, n, k)
            save_file({f"layer.{name}": getattr(coded, name) for name in ("trellis", "suh", "svh")}, file.name)
            loading = partial(lambda: al.Exl3Checkpoint(file.name).layer("layer"))
            yield case("Exl3Checkpoint", loading, lambda: load_file(file.name))
    else:
        host, array = weight.float().cpu(), al.empty((n, k), np.float32, make.device)
        yield case("to_device", partial(al.to_device, host.numpy(), make.device), partial(host.to, make.device))
        yield case("to_numpy", partial(al.to_numpy, array), host.to(make.device).cpu)


FAMILIES = {family.__name__: family for family in (norms, layers, mixtures, attention, modules, weights)}
