"""RMSNorm against transformers' own, on the weights and hidden states of every norm layer of a real model.

Where the hub cannot be reached, AITER_LITE_TEST_NORMS names a file that `python test_real_weights.py FILE` wrote.
"""

import os
import sys

import ml_dtypes
import numpy as np
import pytest
import support

import aiter_lite as al
from aiter_lite.reference.compare import ulps

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why is the sky blue by day, red at sunset and black at night? Answer in 2 short sentences."


def record():
    """Each layer's weight, input and output, stacked, as the bits of bf16."""
    torch, transformers = support.need_module("torch"), support.need_module("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModel.from_pretrained(MODEL, dtype=torch.bfloat16)
    except OSError as error:
        pytest.skip(f"needs {MODEL} from the hub or its cache, or AITER_LITE_TEST_NORMS: {error}")
    seen = []
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.register_forward_hook(lambda norm, inputs, out: seen.append((norm.weight, inputs[0][0], out[0])))
    with torch.no_grad():
        model(**tokenizer(QUESTION, return_tensors="pt"))
        weights, inputs, outputs = (torch.stack(each).view(torch.uint16).numpy() for each in zip(*seen, strict=True))
    assert len(seen) == 2 * model.config.num_hidden_layers + 1
    return {"weights": weights, "inputs": inputs, "outputs": outputs, "epsilon": model.config.rms_norm_eps}


@pytest.fixture(scope="module")
def norms():
    path = os.environ.get("AITER_LITE_TEST_NORMS")
    return dict(np.load(path)) if path else record()


@pytest.mark.slow
def test_t5_mode_matches_transformers(backend, norms):
    weights, inputs, expected = (norms[name].view(ml_dtypes.bfloat16) for name in ("weights", "inputs", "outputs"))
    epsilon = float(norms["epsilon"])
    got = np.stack([backend(al.rms_norm, x, weight, epsilon, 1) for x, weight in zip(inputs, weights, strict=True)])
    differing = np.count_nonzero(got.view(np.uint16) != norms["outputs"])
    worst = ulps(got, expected.astype(np.float64))
    print(f"{backend.name}: {differing} of {got.size} elements in {len(got)} layers differ, by at most {worst} ulp")
    assert differing <= got.size / 1000
    assert worst <= 2


if __name__ == "__main__":
    np.savez_compressed(sys.argv[1], **record())
