"""docs/examples/llm.py beside transformers, llama.cpp and torch.compile.

python scripts/compare_llm.py accuracy start cpu    # `cpu` adds llama-bench if it is there, and then needs gguf
python scripts/compare_llm.py gpu
"""

import argparse
import functools
import itertools
import json
import os
import runpy
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np

import aiter_lite as al
from aiter_lite.bench.harness import ceiling_module

EXAMPLE = Path(__file__).parents[1] / "docs/examples/llm.py"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, NEW_TOKENS = 40, 128
llm = argparse.Namespace(**runpy.run_path(str(EXAMPLE)))
Figures = dict[str, float]


def text_tokens(folder: Path, count: int) -> list[int]:
    """Of Python's language reference, which every Python has."""
    ids: list[int] = llm.open_tokenizer(folder)[0].encode(topics["types"][:20000]).ids
    return ids[:count]


def scored(chunks: Any, tokens: Sequence[int]) -> tuple[Any, float]:
    """From chunks of fp32 logits: each position's top token, and the perplexity."""
    tops, losses, wanted = [], [], np.array([*tokens[1:], 0])
    for logits in chunks:
        own, wanted = np.split(wanted, [len(logits)])
        peak = logits.max(axis=1)
        tops.append(logits.argmax(axis=1))
        losses.append(np.log(np.exp(logits - peak[:, None]).sum(axis=1)) + peak - logits[np.arange(len(own)), own])
    return np.concatenate(tops), float(np.exp(np.concatenate(losses)[:-1].mean()))


def our_scores(folder: Path, tokens: Sequence[int], weights: str, kv: str) -> tuple[Any, float]:
    model = llm.load(folder, len(tokens), weights, kv)
    return scored(map(model.logits, model.prefill(tokens)), tokens)


def their_model(folder: Path, dtype: str) -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).requires_grad_(False)


def their_scores(folder: Path, tokens: Sequence[int], dtype: str) -> tuple[Any, float]:
    import torch

    logits = their_model(folder, dtype)(torch.tensor([tokens])).logits[0]
    return scored((part.float().numpy() for part in logits.split(llm.CHUNK)), tokens)


def accuracy() -> Figures:
    tokens = text_tokens(folder := llm.find(MODEL), 2000)
    results = {f"transformers {dtype}": their_scores(folder, tokens, dtype) for dtype in ("float32", "bfloat16")}
    for weights, kv in [*(("bf16", kv) for kv in llm.KV_FORMATS if "fnuz" not in kv), ("int4", "bfloat16")]:
        results[f"{weights} weights, {kv} cache"] = our_scores(folder, tokens, weights, kv)
    figures = {}
    for name, (tops, perplexity) in results.items():
        figures[f"{name}: agreement, %"] = 100 * np.mean(tops == results["transformers float32"][0])
        figures[f"{name}: perplexity"] = perplexity
    return figures


def start() -> Figures:
    """The whole process, up to its first token. The model is on disk already."""
    command, figures = [sys.executable, str(EXAMPLE), "Hello", "--model", str(llm.find(MODEL)), "--max-tokens", "1"], {}
    with tempfile.TemporaryDirectory() as cache:
        for name in "an empty cache, s", "a warm cache, s":
            begun = time.perf_counter()
            subprocess.run(command, env={**os.environ, "AITER_LITE_CACHE": cache}, check=True, capture_output=True)
            figures[name] = time.perf_counter() - begun
    return figures


def rate(tokens: Any) -> float:
    """Tokens a second, after the first."""
    times = [time.perf_counter() for _ in itertools.islice(tokens, NEW_TOKENS + 1)]
    return NEW_TOKENS / (times[-1] - times[0])


def their_tokens(model: Any, prompt: Sequence[int]) -> Any:
    """A bare loop, which is quicker than `generate`."""
    import torch

    with torch.inference_mode():
        result = model(torch.tensor([prompt]))
        while True:
            yield (token := result.logits[:, -1:].argmax(-1))
            result = model(token, past_key_values=result.past_key_values)


def write_gguf(model: Any, path: str) -> None:
    """For timing only: it has no vocabulary, and its heads' channels are not in llama.cpp's order."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    sizes = {
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "vocab_size": config.vocab_size,
    }
    for key, value in sizes.items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        writer.add_tensor(
            names.get_name(name, [".weight"]), (tensor.half() if tensor.ndim > 1 else tensor.float()).numpy()
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(model: Any) -> Figures:
    """Its 4-bit model has a 16-bit head, as ours has."""
    figures, run = {}, functools.partial(subprocess.run, check=True, capture_output=True)
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(model, f"{folder}/F16")
        for kind in "F16", "BF16", "Q4_0":
            if kind != "F16":
                run(["llama-quantize", "--token-embedding-type", "bf16", f"{folder}/F16", f"{folder}/{kind}", kind])
            sizes = [
                "-p",
                "0",
                "-n",
                str(NEW_TOKENS),
                "-d",
                str(PROMPT_TOKENS),
                "-t",
                str(len(os.sched_getaffinity(0))),
            ]
            (result,) = json.loads(
                run(["llama-bench", "-m", f"{folder}/{kind}", *sizes, "-r", "3", "-o", "json"]).stdout
            )
            figures[f"llama.cpp {kind}, tokens/s"] = statistics.median(result["samples_ts"])
    return figures


def weights_read(model: Any) -> tuple[Callable[[], Any], int]:
    """A read of as many bytes as its bf16 matrices have, and that count."""
    size = model.head.nbytes + sum(
        part.weight.nbytes for layer in model.layers for part in layer if hasattr(part, "weight")
    )
    sink, source = (model.put(np.ones(length, np.uint8)) for length in (64, size))
    return functools.partial(ceiling_module(al.Stream(model.device).device).al_read, sink, source), size


def cpu() -> Figures:
    """The models take turns for seven rounds, and the median counts. The limit is a read of the bf16 weights' size."""
    prompt, runs = text_tokens(folder := llm.find(MODEL), PROMPT_TOKENS), {}
    for weights in "bf16", "int4":
        ours = llm.load(folder, PROMPT_TOKENS + NEW_TOKENS + 1, weights)
        runs[f"aiter_lite {weights}"] = functools.partial(ours.generate, prompt)
        if weights == "bf16":
            runs["the limit"] = functools.partial(iter, weights_read(ours)[0], object())
    for dtype in "bfloat16", "float32":
        runs[f"transformers {dtype}"] = functools.partial(their_tokens, model := their_model(folder, dtype), prompt)
    rounds = [{name: rate(run()) for name, run in runs.items()} for _ in range(7)]
    figures = {f"{name}, tokens/s": statistics.median(each[name] for each in rounds) for name in runs}
    leads = [each["aiter_lite bf16"] / each["transformers bfloat16"] for each in rounds]
    figures |= {"bf16's least lead in a round": min(leads), "bf16's most lead in a round": max(leads)}
    return figures | (llama_cpp(model) if shutil.which("llama-bench") else {})


LLAMA_3_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5e5,
}
SHAPES = {
    "q_proj": (4096, 4096),
    "k_proj": (1024, 4096),
    "v_proj": (1024, 4096),
    "o_proj": (4096, 4096),
    "gate_proj": (14336, 4096),
    "up_proj": (14336, 4096),
    "down_proj": (4096, 14336),
    "embed_tokens": (128256, 4096),
    "lm_head": (128256, 4096),
}
CONTEXT = 512


def random_tensor(name: str) -> Any:
    """Every layer has the same values, in memory of its own."""
    part, kind = name.split(".")[-2:]
    return (
        None
        if kind == "bias"
        else _noise(SHAPES[part], len(part) + ord(part[0]))
        if part in SHAPES
        else np.ones(4096, llm.BF16)
    )


@functools.cache
def _noise(shape: tuple[int, int], seed: int) -> Any:
    values = np.random.default_rng(seed).standard_normal(1000003, np.float32) * 0.5 / shape[1] ** 0.5
    return np.resize(values.astype(llm.BF16), shape)


def torch_step(model: Any, token: int, options: dict[str, Any]) -> tuple[Callable[[], None], Any]:
    """The same step on the same weights, and its logits. Each layer is compiled whole, and all are in one graph."""
    import torch
    from torch.nn import functional

    def block(
        x: Any,
        first: Any,
        qkv: Any,
        output: Any,
        second: Any,
        gate_up: Any,
        down: Any,
        cache: Any,
        angles: Any,
        position: Any,
    ) -> Any:
        heads = functional.linear(functional.rms_norm(x, first.shape, first, 1e-5), qkv).view(48, 128)
        (a, b), (cos, sin) = heads[:40].float().chunk(2, 1), angles[position].chunk(2, 1)
        turned = torch.cat([a * cos - b * sin, b * cos + a * sin], 1).to(x.dtype)
        cache[:, :, position] = torch.stack([turned[32:], heads[40:]])[:, :, None]
        mixed = functional.scaled_dot_product_attention(turned[None, :32, None], cache[:1], cache[1:], enable_gqa=True)
        x = x + functional.linear(mixed.reshape(1, -1), output)
        gate, up = functional.linear(functional.rms_norm(x, second.shape, second, 1e-5), gate_up).chunk(2, 1)
        return x + functional.linear(functional.silu(gate) * up, down)

    def end(x: Any, norm: Any, head: Any) -> Any:
        logits = functional.linear(functional.rms_norm(x, norm.shape, norm, 1e-5), head)
        return logits, logits.argmax()

    tensor, slots, layers = torch.from_dlpack, model.put(np.arange(CONTEXT + 1)), []
    for *parts, cache in model.layers:
        held = torch.stack([tensor(side).transpose(0, 1) for side in cache.read(slots)]).bfloat16()
        layers.append([*(tensor(getattr(part, "weight", part)) for part in parts), held])
    embedding, angles, norm, head = map(tensor, (model.embedding, model.angles, model.norm, model.head))
    tokens, position = (torch.tensor([value], device="cuda") for value in (token, CONTEXT))
    torch.compiler.reset()
    each_layer, last = (torch.compile(function, fullgraph=True, options=options) for function in (block, end))

    def step() -> Any:
        x = embedding[tokens]
        for layer in layers:
            x = each_layer(x, *layer, angles, position)
        return last(x, norm, head)[0]

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = step()
    graph.replay()
    return lambda: (graph.replay(), step)[0], logits.float().cpu().numpy()


def gpu() -> Figures:
    """A step of decoding after CONTEXT tokens. The limit is a read of as many bytes as its weights have."""
    device, token = "cuda:0", 7
    model = llm.Model(LLAMA_3_8B, random_tensor, 2 * CONTEXT, "bf16", "bfloat16", device)
    (state, step), given = model.decoder(), np.array([token, CONTEXT, CONTEXT + 1])
    list(model.prefill(range(CONTEXT)))
    state[:] = given
    logits = al.to_numpy(model.logits(model.hidden(state[:1], state[1:2], state[2:])))
    read, size = weights_read(model)
    steps = {"aiter_lite": step, "the limit": read}
    for name, options in {"torch.compile": {}, "torch.compile, tuned": {"coordinate_descent_tuning": True}}.items():
        steps[name], theirs = torch_step(model, token, options)
        assert np.linalg.norm(theirs - logits) < 0.05 * np.linalg.norm(logits), name

    def milliseconds(run: Callable[[], Any]) -> float:
        run()
        begun = al.Event(device).record()
        for _ in range(10):
            run()
        return begun.elapsed_ms(al.Event(device).record()) / 10

    rounds = [{name: milliseconds(run) for name, run in steps.items()} for _ in range(5)]
    figures = {f"{name}, ms": statistics.median(each[name] for each in rounds) for name in steps}
    return figures | {
        "aiter_lite with the host loop, ms": 1e3 / max(rate(model.generate(range(CONTEXT))) for _ in range(3)),
        "weights, GB": size / 1e9,
    }


SUITES = {suite.__name__: suite for suite in (accuracy, start, cpu, gpu)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--save", type=Path, help="a folder for the results")
    options = parser.parse_args()
    for suite in options.suites:
        figures = {name: round(float(figure), 3) for name, figure in SUITES[suite]().items()}
        print(*(f"{name:64}{figure:10.3f}" for name, figure in figures.items()), sep="\n", flush=True)
        if options.save:
            (options.save / f"llm-{suite}.json").write_text(json.dumps(figures, indent=2) + "\n")
