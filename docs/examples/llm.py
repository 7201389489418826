"""Answers a prompt with a Llama-family model, on aiter_lite alone.

pip install huggingface_hub jinja2 tokenizers
python llm.py "Why is the sky blue?" --weights int4 --kv int8_per_token_head --device hip:0
"""

import argparse
import datetime
import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2.sandbox
import ml_dtypes
import numpy as np
import safetensors
import tokenizers

import aiter_lite as al

BF16, BLOCK, CHUNK, GROUP = ml_dtypes.bfloat16, 16, 512, 32  # slots in a block; tokens in a prefill step; an int4 group
KV_FORMATS = ["bfloat16", "fp8_e4m3fn", "fp8_e4m3fnuz", "int8_per_token_head", "int8_fp16_block", "int4_fp16_block"]
HERE = Path(__file__).parent


class Linear(NamedTuple):
    weight: Any
    bias: Any


class Layer(NamedTuple):
    attention_norm: Any
    qkv: Linear
    output: Linear
    mlp_norm: Any
    gate_up: Linear
    down: Linear
    cache: al.PagedKVCache


def rope_table(config: Mapping[str, Any], head_size: int, positions: int) -> np.ndarray:
    rope = {
        "rope_theta": config.get("rope_theta", 1e4),
        **(config.get("rope_parameters") or config.get("rope_scaling") or {}),
    }
    rates = float(rope["rope_theta"]) ** -(np.arange(0, head_size, 2) / head_size)
    if (kind := rope.get("rope_type", rope.get("type", "default"))) == "llama3":  # only the slow waves are stretched
        turns = rates * rope["original_max_position_embeddings"] / (2 * np.pi)
        rates *= np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])
    elif kind == "linear":
        rates /= rope["factor"]
    elif kind != "default":
        raise ValueError(f"RoPE of the type {kind} is not supported")
    angles = np.outer(np.arange(positions), rates)
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)


class Model:
    """One sequence of up to `context` tokens. `tensors` gives a checkpoint's numpy array by name, or None."""

    def __init__(
        self, config: Mapping[str, Any], tensors: Callable[[str], Any], context: int, weights: str, kv: str, device: str
    ) -> None:
        if config["model_type"] not in ("llama", "mistral", "qwen2") or config.get("hidden_act", "silu") != "silu":
            raise ValueError(f"a model of the type {config['model_type']} is not supported")
        if (
            config.get("quantization_config")
            or config.get("mlp_bias")
            or config.get("attention_bias")
            or config.get("use_sliding_window")
        ):
            raise ValueError(
                "quantised checkpoints, biases after attention, and windows in some layers are not supported"
            )
        self.device, self.on_cpu = device, device.startswith("cpu")
        self.steps, self.rope = (
            al.load_module(name, HERE / name / "modules.json", variant="bfloat16", device=device)
            for name in ("steps", "rope")
        )
        self.heads, self.epsilon = config["num_attention_heads"], config["rms_norm_eps"]
        self.kv_heads = config.get("num_key_value_heads") or self.heads
        self.head_size = config.get("head_dim") or config["hidden_size"] // self.heads
        self.window = config.get("sliding_window") if config["model_type"] == "mistral" else None
        blocks = -(-context // BLOCK)

        def joined(*names: str) -> Any:
            parts = [tensors(name) for name in names]
            if any(part is None for part in parts):
                raise ValueError(f"the model's safetensors files must have {' and '.join(names)}")
            return np.concatenate(parts, dtype=BF16, casting="unsafe")

        def plain(*names: str) -> Any:
            return self.put(joined(*names))

        def linear(*names: str) -> Linear:
            bias = None if tensors(f"{names[0]}.bias") is None else plain(*(f"{name}.bias" for name in names))
            weight = joined(*(f"{name}.weight" for name in names))
            return Linear(
                al.Int4Weight.quantize(weight, GROUP).map(self.put) if weights == "int4" else self.put(weight), bias
            )

        self.layers = [
            Layer(
                plain(f"{at}.input_layernorm.weight"),
                linear(*(f"{at}.self_attn.{part}_proj" for part in "qkv")),
                linear(f"{at}.self_attn.o_proj"),
                plain(f"{at}.post_attention_layernorm.weight"),
                linear(f"{at}.mlp.gate_proj", f"{at}.mlp.up_proj"),
                linear(f"{at}.mlp.down_proj"),
                al.PagedKVCache(blocks, BLOCK, self.kv_heads, self.head_size, format=kv, device=device),
            )
            for at in (f"model.layers.{index}" for index in range(config["num_hidden_layers"]))
        ]
        self.embedding, self.norm = plain("model.embed_tokens.weight"), plain("model.norm.weight")
        self.head = self.embedding if config.get("tie_word_embeddings") else plain("lm_head.weight")
        self.angles = self.put(rope_table(config, self.head_size, context))
        self.table = self.put(np.arange(blocks)[None])  # the blocks are in order, so a position is its own slot

    def put(self, array: np.ndarray) -> Any:
        return array if self.on_cpu else al.to_device(array, self.device)

    def hidden(self, tokens: Any, positions: Any, length: Any, query_start: Any = None) -> Any:
        """The last hidden states of the sequence's newest tokens, which join the cache. All are on the device."""
        count, keys_end = len(tokens), self.heads + self.kv_heads
        x = al.empty((count, self.embedding.shape[1]), BF16, self.device)
        self.steps.embed(x, self.embedding, tokens)
        for layer in self.layers:
            normed = al.rms_norm(x, layer.attention_norm, self.epsilon)
            qkv = al.linear(normed, *layer.qkv).reshape(count, -1, self.head_size)
            self.rope.rope(qkv[:, :keys_end], positions, self.angles)
            layer.cache.write(qkv[:, self.heads : keys_end], qkv[:, keys_end:], positions)
            mixed = al.paged_attention(
                qkv[:, : self.heads], layer.cache, self.table, length, query_start=query_start, window=self.window
            )
            al.linear(mixed.reshape(count, -1), layer.output.weight, x, out=x)  # the residual is the bias
            gate_up = al.linear(al.rms_norm(x, layer.mlp_norm, self.epsilon), *layer.gate_up)
            al.linear(gate_up, layer.down.weight, x, input_activation="silu", out=x)
        return x

    def logits(self, hidden: Any) -> Any:
        return al.linear(al.rms_norm(hidden, self.norm, self.epsilon), self.head, out_dtype=np.float32)

    def prefill(self, tokens: Sequence[int]) -> Iterator[Any]:
        """Starts the sequence anew, and gives the hidden states of a chunk of it at a time."""
        for first in range(0, len(tokens), CHUNK):
            end = min(first + CHUNK, len(tokens))
            yield self.hidden(
                *(self.put(np.array(part)) for part in (tokens[first:end], range(first, end), [end], [0, end - first]))
            )

    def decoder(self) -> tuple[Any, Callable[[], None]]:
        """An array of a token, its position and the length, and a step that puts the likeliest next token there."""
        state = self.put(np.array([0, -1, 0]))

        def step() -> None:
            self.steps.pick(state[:1], self.logits(self.hidden(state[:1], state[1:2], state[2:])))

        if self.on_cpu:
            return state, step
        step()  # builds what it needs; position -1 writes nothing to the cache
        with (graph := al.Graph(self.device)).capture():
            step()
        return state, graph.replay

    def generate(self, prompt: Sequence[int]) -> Iterator[int]:
        """Greedily, until the context is full."""
        state, step = self.decoder()
        *_, last = self.prefill(prompt)
        self.steps.pick(state[:1], self.logits(last[-1:]))
        for position in range(len(prompt), len(self.angles)):
            yield (token := int(al.to_numpy(state)[0]))
            state[:] = np.array([token, position, position + 1])
            step()


def find(model: str) -> Path:
    if Path(model).is_dir() or model.startswith(("/", ".")):
        return Path(model)
    import huggingface_hub

    return Path(huggingface_hub.snapshot_download(model, allow_patterns=["*.json", "*.jinja", "model*.safetensors"]))


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def load(folder: Path, context: int, weights: str = "bf16", kv: str = "bfloat16", device: str = "cpu") -> Model:
    files: list[Any] = [safetensors.safe_open(path, "numpy") for path in folder.glob("model*.safetensors")]
    homes = {name: file for file in files for name in file.keys()}  # noqa: SIM118  (a file is no dict)
    config = read_json(folder / "config.json")
    if context > (most := config.get("max_position_embeddings", context)):
        raise ValueError(f"the prompt and the answer may have {most} tokens in all, not {context}")
    return Model(
        config, lambda name: homes[name].get_tensor(name) if name in homes else None, context, weights, kv, device
    )


def open_tokenizer(folder: Path) -> tuple[Any, Callable[[int], str | None]]:
    """With it, what gives the text that each next token completes."""
    tokenizer = tokenizers.Tokenizer.from_str((folder / "tokenizer.json").read_text("utf-8"))
    if hasattr(tokenizer, "compile"):
        return (compiled := tokenizer.compile()), compiled.decode_stream(skip_special_tokens=True).step
    stream = tokenizers.decoders.DecodeStream(skip_special_tokens=True)  # transformers holds tokenizers below 1.0
    return tokenizer, lambda token: stream.step(tokenizer, token)


def chat(folder: Path, prompt: str) -> str:
    """The prompt as a user's first message. A model with no chat template gets it as it is."""
    settings, own_file = read_json(folder / "tokenizer_config.json"), folder / "chat_template.jinja"
    special = {
        name: value["content"] if isinstance(value, dict) else value
        for name, value in settings.items()
        if name.endswith("_token")
    }
    template = own_file.read_text("utf-8") if own_file.exists() else settings.get("chat_template")
    if not template:
        return f"{special.get('bos_token') or ''}{prompt}"
    jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    messages, now = [{"role": "user", "content": prompt}], datetime.datetime.now().strftime
    return jinja.from_string(template).render(
        messages=messages, add_generation_prompt=True, strftime_now=now, **special
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--weights", choices=["bf16", "int4"], default="bf16")
    parser.add_argument("--kv", choices=KV_FORMATS, default="bfloat16")
    parser.add_argument("--device", default="cpu", help="cpu, hip:N or cuda:N")
    parser.add_argument("--max-tokens", type=int, default=200)
    options = parser.parse_args()
    if options.max_tokens < 1:
        parser.error("--max-tokens must be positive")

    folder = find(options.model)
    tokenizer, text_of = open_tokenizer(folder)
    if not (prompt := tokenizer.encode(chat(folder, options.prompt), add_special_tokens=False).ids):
        parser.error("the prompt is empty")
    settings = read_json(path if (path := folder / "generation_config.json").exists() else folder / "config.json")
    model = load(folder, len(prompt) + options.max_tokens, options.weights, options.kv, options.device)
    times = []
    for token in model.generate(prompt):
        times.append(time.perf_counter())
        if token in np.ravel(settings.get("eos_token_id")):
            break
        print(text_of(token) or "", end="", flush=True)
    print()
    if len(times) > 1:
        print(f"{(len(times) - 1) / (times[-1] - times[0]):.0f} tokens/s", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except (al.AiterLiteError, OSError, ValueError) as error:
        sys.exit(f"llm.py: {error}")
