"""The EXL3 format in numpy against known answers, `Exl3Weight`, and checkpoints."""

import hashlib
import os

import numpy as np
import pytest
import safetensors.numpy
from products import run
from test_linear import rng  # noqa: F401  (fixture)
from trellises import FORMATS, layer

import aiter_lite as al
from aiter_lite.ops import trellis
from aiter_lite.reference import exl3 as reference

# ruff: noqa: F811

CODEBOOKS = trellis.CODEBOOKS
VALUES = {  # of a state, in each codebook
    0x0000: (0x3A25, 0x3F60, 0xC2E8),
    0x0001: (0xBB5B, 0x304E, 0x3921),
    0x1234: (0xC066, 0x3E0F, 0xB89E),
    0x8000: (0xB7F8, 0xB915, 0xBAF2),
    0xFFFF: (0xB110, 0x3ACD, 0xB936),
}
WORKED = {  # a step's row and column, its state, and its values
    0: ((0, 0), 0x3CD8, 0x380C, 0x3C7E, 0xBC6B),
    1: ((1, 0), 0xE6C5, 0x38E8, 0x3CA2, 0x3D2A),
    2: ((8, 0), 0x362F, 0x392E, 0xB9AE, 0x3C37),
    4: ((0, 8), 0x8BF8, 0xAD64, 0xC0B9, 0xB58D),
    8: ((2, 0), 0x83CD, 0x3B33, 0xBA2C, 0x28F7),
    255: ((15, 15), 0xE79B, 0xBD70, 0xB6AD, 0xBEA4),
}


@pytest.mark.parametrize(
    ("codebook", "rms", "ends"),
    [
        ("3inst", 1.24371, (-3.95703125, 3.97265625)),
        ("mcg", 1.24411, (-3.94921875, 3.94921875)),
        ("mul1", 1.00031, (-3.453125, 3.34765625)),
    ],
)
def test_worked_values(codebook, rms, ends):
    values, index = trellis.codebook_values(codebook), CODEBOOKS.index(codebook)
    assert [values.view(np.uint16)[state] for state in VALUES] == [row[index] for row in VALUES.values()]
    assert (values.min(), values.max()) == ends and abs(np.mean(values.astype(float) ** 2) ** 0.5 - rms) < 6e-6
    tile = (np.arange(48) * 0x9E37 + 0x79B9).astype(np.uint16).view(np.int16)
    assert trellis.states(tile, np.array([*WORKED])).tolist() == [row[1] for row in WORKED.values()]
    decoded = trellis.decode(tile[None, None], codebook).view(np.uint16)
    assert [decoded[row[0]] for row in WORKED.values()] == [row[2 + index] for row in WORKED.values()]


@pytest.fixture(scope="module")
def vectors():
    """Results of exllamav3 1.7.4, which are not part of this project."""
    here = os.path.dirname(__file__)
    path = os.environ.get("AITER_LITE_EXL3_VECTORS", f"{here}/../../shared/specs/exl3_vectors.npz")
    if not os.path.exists(path):
        pytest.skip("set AITER_LITE_EXL3_VECTORS to exl3_vectors.npz")
    return dict(np.load(path))


def relative_rms(got, wanted):
    return np.linalg.norm(got.astype(float) - wanted) / np.linalg.norm(wanted.astype(float))


def test_upstreams_tiles_and_codebooks(vectors):
    for bits, codebook in FORMATS:
        name = f"tile_{codebook}_k2_{2 * bits:g}"
        assert trellis.decode(vectors[f"{name}_trellis"], codebook).tobytes() == vectors[f"{name}_q"].tobytes(), name
        digest = hashlib.sha256(trellis.codebook_values(codebook).tobytes()).digest()
        assert digest == vectors[f"codebook_{codebook}_sha256"].tobytes()


@pytest.mark.parametrize("path", [None, "portable"])
def test_upstreams_layers_and_experts(vectors, backend, path):
    def weight(name, codebook):
        return al.Exl3Weight(*(vectors[f"{name}_{part}"] for part in ("trellis", "suh", "svh")), codebook)

    for codebook in CODEBOOKS:
        x, xh, suh, bias, y = (vectors[f"linear_{codebook}_{part}"] for part in ("x", "xh", "suh", "bias", "y"))
        assert relative_rms(trellis.hadamard(x.astype(float) * suh), xh) < 1e-3
        assert (
            relative_rms(run(backend, al.linear, x, weight(f"linear_{codebook}", codebook), bias, path=path), y) < 3e-3
        )
    experts = al.Experts(*([weight(f"moe_e{e}_{role}", "mul1") for e in range(3)] for role in ("gate", "up", "down")))
    x, ids, weights = (vectors[f"moe_{part}"] for part in ("x", "ids", "weights"))
    for name, activation, limit in (
        ("silu", "silu", None),
        ("silu_limit2", "silu_then_clamp", 2),
        ("oai_limit2", "gpt_oss", 2),
    ):
        got = run(backend, al.moe, x, experts, ids, weights, activation=activation, limit=limit, path=path)
        assert relative_rms(got, vectors[f"moe_out_{name}"]) < 4e-3, name


def test_dequantize_is_the_layer_without_its_bias(rng):
    weight = layer(rng, 200, 300, 2.5, "mul1", bias=True)
    matrix = weight.dequantize()
    assert matrix.dtype == np.float32 and weight.bits == 2.5
    np.testing.assert_allclose(matrix.T, reference.layer(np.eye(300), weight) - weight.bias[:200], atol=1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"codebook": "lut"}, "codebook must be one of 3inst, mcg, mul1"),
        (
            {"trellis": np.zeros((8, 8, 40), np.int16)},
            "trellis must have 1, 2, 3, 4, 5, 6, 7, 8 bits a weight for 3inst, got 2.5",
        ),
        ({"trellis": np.zeros((8, 8, 72), np.int16), "codebook": "mul1"}, "got 4.5"),
        ({"trellis": np.zeros((8, 4, 64), np.int16)}, r"trellis must be \[K / 16"),
        ({"trellis": np.zeros((8, 8, 64), np.uint8)}, "trellis must have dtype int16"),
        ({"suh": np.ones(128)}, "suh must have dtype float16"),
        ({"svh": np.ones(100, np.float16)}, r"svh must have shape \(128,\)"),
        ({"svh": None}, "svh must be an array"),
        ({"shape": (128, 129)}, r"shape must be \(128, 128\), or up to 127 less"),
    ],
)
def test_a_bad_weight_is_named(change, message):
    good = {"trellis": np.zeros((8, 8, 64), np.int16), "suh": np.ones(128, np.float16), "svh": np.ones(128, np.float16)}
    with pytest.raises((TypeError, ValueError), match=f"^Exl3Weight: .*{message}"):
        al.Exl3Weight(**good | change)


def tensors_of(prefix, weight):
    tensors = {"trellis": weight.trellis, "suh": weight.suh, "svh": weight.svh}
    if weight.codebook != "3inst":
        tensors[weight.codebook] = np.array(trellis.MULTIPLIERS[weight.codebook], np.uint32).view(np.int32)
    return {f"{prefix}.{name}": array for name, array in tensors.items()}


def test_a_checkpoint_in_shards(tmp_path, rng):
    made = {
        f"layers.{i}": layer(rng, 200, 300, bits, book)
        for i, (bits, book) in enumerate([(3, "3inst"), (8, "mcg"), (1.5, "mul1")])
    }
    tensors = {name: array for prefix, weight in made.items() for name, array in tensors_of(prefix, weight).items()}
    bias, signs = rng.normal(size=256).astype(np.float32), np.zeros(16, np.int16)
    signs[1] = -0x7FFE  # bits 1 and 15
    del tensors["layers.0.svh"]
    tensors |= {"layers.0.sv": signs, "layers.0.su": np.ones(24, np.int16), "layers.1.bias": bias, "norm.weight": bias}
    tensors["layers.2.bias"] = bias[:200].astype(np.float16)
    for shard in range(2):
        safetensors.numpy.save_file(dict(list(tensors.items())[shard::2]), tmp_path / f"model-{shard}.safetensors")
    checkpoint = al.Exl3Checkpoint(tmp_path)
    assert sorted(checkpoint.prefixes) == [*made] and np.array_equal(checkpoint.tensor("norm.weight"), bias)
    loaded = [checkpoint.layer(prefix, shape=(200, 300)) for prefix in made]
    for got, wanted in zip(loaded, made.values(), strict=True):
        assert (got.codebook, got.shape) == (wanted.codebook, wanted.shape)
        assert np.array_equal(got.trellis, wanted.trellis) and np.array_equal(got.suh, wanted.suh)
    assert np.flatnonzero(loaded[0].svh == -1).tolist() == [17, 31] and (loaded[0].svh == 1).sum() == 254
    assert loaded[0].bias is None and np.array_equal(loaded[1].bias, bias.astype(np.float16))
    assert np.array_equal(loaded[2].bias[:200], loaded[1].bias[:200]) and checkpoint.layer("layers.1").shape == (
        256,
        384,
    )
    x = rng.normal(size=(2, 300)).astype(np.float16)
    assert reference.fault(al.linear(x, loaded[1]), x @ loaded[1].dequantize().T + bias[:200]) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"p.trellis": None}, "p.trellis must be in the checkpoint"),
        ({"p.trellis": np.zeros((8, 8, 40), np.int16)}, "p.trellis must have 1, 2"),
        ({"p.trellis": np.zeros((8, 8, 64), np.float16)}, "p.trellis must have dtype int16"),
        ({"p.trellis": np.zeros((8, 16, 64), np.int16)}, r"p.trellis must code the shape \(100, 128\) padded"),
        ({"p.suh": None}, "p.suh must be in the checkpoint"),
        ({"p.svh": np.ones(64, np.float16)}, r"p.svh must have shape \(128,\)"),
        ({"p.svh": np.full(128, np.nan, np.float16)}, "p.svh must be finite"),
        ({"p.suh": None, "p.su": np.ones(128, np.int16)}, r"p.su must have shape \(8,\)"),
        ({"p.mcg": np.array(7, np.int32)}, "p.mcg must be the int32 0xcbac1fed, got 0x7"),
        ({"p.mcg": np.ones(2, np.float32)}, "p.mcg must be the int32"),
        ({"p.mul1": np.array(7, np.int32)}, "p.mcg and p.mul1 must not both"),
        ({"p.bias": np.ones(128, np.int32)}, "p.bias must have dtype float16"),
        ({"p.bias": np.full(128, 1e6, np.float32)}, "p.bias must be finite"),
    ],
)
def test_a_malformed_layer_names_its_tensor(tmp_path, rng, change, message):
    tensors = {
        name: array for name, array in (tensors_of("p", layer(rng, 128, 128)) | change).items() if array is not None
    }
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises((TypeError, ValueError), match=f"^Exl3Checkpoint: {message}"):
        al.Exl3Checkpoint(tmp_path / "model.safetensors").layer("p", shape=(100, 128))


def test_what_is_no_checkpoint(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"has no \.safetensors file"):
        al.Exl3Checkpoint(tmp_path)
    for name in "ab":
        safetensors.numpy.save_file({"t": np.ones(1)}, tmp_path / f"{name}.safetensors")
    with pytest.raises(ValueError, match="t must be in one file"):
        al.Exl3Checkpoint(tmp_path)
    (tmp_path / "b.safetensors").write_bytes(b"cut short")
    with pytest.raises(ValueError, match=r"b\.safetensors is not a safetensors file"):
        al.Exl3Checkpoint(tmp_path)
