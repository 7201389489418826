"""docs/examples/llm.py, against transformers."""

import itertools
import os
import runpy
import subprocess
import sys

import gpu_backend
import numpy as np
import pytest
import support

import aiter_lite as al

EXAMPLES = support.REPO / "docs" / "examples"
TINY = {
    "vocab_size": 300,
    "hidden_size": 128,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rms_norm_eps": 1e-5,
}
LLAMA_3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}


@pytest.fixture(scope="module")
def script():
    support.need_module("tokenizers"), support.need_module("jinja2")
    return runpy.run_path(str(support.REPO / "scripts" / "compare_llm.py"))


@pytest.fixture(scope="module")
def folder(script):
    support.need_module("huggingface_hub")
    try:
        return script["llm"].find(script["MODEL"])
    except OSError as error:
        support.missing(f"needs {script['MODEL']} from the hub or its cache: {error}")


@pytest.mark.slow
def test_a_real_model_is_as_accurate_as_transformers(script, folder):
    support.need_module("transformers")
    tokens = script["text_tokens"](folder, 2000)
    (exact, perplexity), (theirs, _) = (
        script["their_scores"](folder, tokens, dtype) for dtype in ("float32", "bfloat16")
    )
    (ours, own), (_, with_int8) = (
        script["our_scores"](folder, tokens, "bf16", kv) for kv in ("bfloat16", "int8_per_token_head")
    )
    assert len(ours) == 2000 and np.mean(ours == exact) >= np.mean(theirs == exact) - 0.01
    assert abs(own / perplexity - 1) < 0.01 and abs(with_int8 / own - 1) < 0.005


def test_the_chat_template_is_applied_as_transformers_does(script, folder):
    tokenizer = support.need_module("transformers").AutoTokenizer.from_pretrained(folder)
    wanted = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, tokenize=False
    )
    assert script["llm"].chat(folder, "Hi") == wanted


def test_after_the_prewarm_in_the_docs_it_needs_no_compiler_and_no_torch(folder, tmp_path):
    for line in (support.REPO / "docs" / "llm.md").read_text().splitlines():
        if line.strip().startswith("aiter-lite prewarm"):
            subprocess.run(
                f"{sys.executable} -m aiter_lite {line.split(maxsplit=1)[1]}",
                shell=True,
                cwd=support.REPO,
                check=True,
                env={**os.environ, "AITER_LITE_CACHE": str(tmp_path)},
            )
    program = "import runpy, sys; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__'); "
    program += "assert 'torch' not in sys.modules"
    arguments = [
        "What is the capital of France?",
        "--model",
        folder,
        "--weights",
        "int4",
        "--kv",
        "int8_per_token_head",
        "--max-tokens",
        "12",
    ]
    environment = {
        "PATH": "",
        "PYTHONPATH": str(support.REPO),
        "AITER_LITE_CACHE": str(tmp_path),
        "AITER_LITE_NO_JIT": "1",
    }
    done = subprocess.run(
        [sys.executable, "-c", program, EXAMPLES / "llm.py", *arguments],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0 and "Paris" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("left_out", "options", "complaint"),
    [
        ("", ["--model", "./nowhere"], "nowhere/tokenizer.json"),
        ("model.safetensors", [], "safetensors files must have model.layers.0"),
        ("", ["--max-tokens", "9000"], "may have 8192 tokens"),
        ("", ["--device", "gpu"], "device must be"),
    ],
)
def test_bad_input_gets_one_line(folder, tmp_path, left_out, options, complaint):
    for path in folder.iterdir():
        if path.name != left_out:
            (tmp_path / path.name).symlink_to(path)
    done = support.run(sys.executable, EXAMPLES / "llm.py", "Hi", "--model", tmp_path, *options, check=False)
    assert done.returncode == 1 and complaint in done.stderr.splitlines()[-1] and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Llama", {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA_3}, "head_dim": 128}),
        (
            "Mistral",
            {"sliding_window": 9, "rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
        ),
        ("Qwen2", {"tie_word_embeddings": True}),
    ],
)
def test_other_models_of_the_family_in_shards(script, tmp_path, kind, settings):
    torch, transformers = support.need_module("torch"), support.need_module("transformers")
    torch.manual_seed(0)
    theirs = transformers.AutoModelForCausalLM.from_config(getattr(transformers, f"{kind}Config")(**TINY, **settings))
    for parameter in theirs.requires_grad_(False).parameters():
        parameter.copy_(torch.randn_like(parameter).mul(0.1 if parameter.ndim > 1 else 1).bfloat16())
    theirs.save_pretrained(tmp_path, max_shard_size="300KB")
    model, prompt = (
        script["llm"].load(tmp_path, 600, device="cpu:0"),
        np.random.default_rng(0).integers(0, 300, 590).tolist(),
    )
    got, new = np.concatenate([*map(model.logits, model.prefill(prompt))]), list(model.generate(prompt))
    wanted = theirs(torch.tensor([prompt + new])).logits[0].numpy()
    assert len(new) == 10 and np.linalg.norm(got - wanted[:590]) < 0.02 * np.linalg.norm(wanted[:590])
    assert (wanted[589:-1].max(axis=1) - wanted[np.arange(589, 599), new] < 0.1).all()


def test_the_first_of_the_largest_logits_is_picked(backend):
    logits, tokens = np.full((3, 2500), -np.inf, np.float32), np.zeros(3, np.int64)
    logits[0, [2499, 1030, 2054]], logits[1, [3, 2499]] = -5, (1, 2)
    backend(al.load_module("steps", EXAMPLES / "steps" / "modules.json").pick, tokens, logits)
    assert tokens.tolist() == [1030, 2499, 0]


@gpu_backend.on_a_gpu
@pytest.mark.parametrize(("weights", "kv"), [("bf16", "bfloat16"), ("int4", "int8_per_token_head")])
def test_a_gpu_generates_what_the_cpu_finds_likeliest(script, device, weights, kv):
    shapes = {
        "embed_tokens": (300, 128),
        "lm_head": (300, 128),
        "k_proj": (64, 128),
        "v_proj": (64, 128),
        "down_proj": (128, 200),
    }
    shapes |= {"q_proj": (128, 128), "o_proj": (128, 128), "gate_proj": (200, 128), "up_proj": (200, 128)}

    def tensors(name):
        shape, rng = shapes.get(name.split(".")[-2], (128,)), np.random.default_rng(list(name.encode()))
        return None if name.endswith("bias") else rng.normal(size=shape) * (0.1 if len(shape) > 1 else 1)

    here, there = (
        script["llm"].Model({**TINY, "model_type": "llama"}, tensors, 80, weights, kv, where)
        for where in ("cpu", device)
    )
    prompt = list(range(40))
    new = list(itertools.islice(there.generate(prompt), 30))
    logits = here.logits(next(here.prefill(prompt + new)))[39:-1]
    assert len(set(new)) > 5 and (logits.max(axis=1) - logits[np.arange(30), new] < 0.1).all()
