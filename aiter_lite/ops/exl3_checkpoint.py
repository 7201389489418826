"""Layers from the safetensors files that exllamav3 writes."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..arrays.view import Host
from .arguments import check_array
from .exl3_weight import Exl3Weight, check_trellis
from .trellis import MULTIPLIERS, padded

_OWNER = "Exl3Checkpoint"


class Exl3Checkpoint:
    """A safetensors file, or a folder of them. `prefixes` names its quantised layers."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
        import safetensors

        path = os.fspath(path)
        names = (
            sorted(name for name in os.listdir(path) if name.endswith(".safetensors")) if os.path.isdir(path) else None
        )
        if names == []:
            raise FileNotFoundError(f"{_OWNER}: {path} has no .safetensors file")
        self._files: dict[str, Any] = {}
        for own in [os.path.join(path, name) for name in names] if names else [path]:
            try:
                file: Any = safetensors.safe_open(own, "numpy")
            except safetensors.SafetensorError as error:
                raise ValueError(f"{_OWNER}: {own} is not a safetensors file: {error}") from error
            if twice := self._files.keys() & file.keys():
                raise ValueError(f"{_OWNER}: {min(twice)} must be in one file, but {own} has it too")
            self._files |= dict.fromkeys(file.keys(), file)
        self.prefixes = [name.removesuffix(".trellis") for name in self._files if name.endswith(".trellis")]

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def tensor(self, name: str) -> Host:
        """Any tensor, such as an embedding or a norm's weight."""
        if name not in self:
            raise ValueError(f"{_OWNER}: {name} must be in the checkpoint")
        try:
            found: Host = self._files[name].get_tensor(name)
        except (AttributeError, TypeError) as error:
            raise TypeError(f"{_OWNER}: {name} must have a dtype that numpy knows: {error}") from error
        return found

    def layer(self, prefix: str, *, shape: Sequence[int] | None = None) -> Exl3Weight:
        """In numpy arrays. `shape` is the model's (outputs, K), which a checkpoint pads to multiples of 128."""
        trellis, codebook = self.tensor(f"{prefix}.trellis"), self._codebook(prefix)
        whole = outputs, k = check_trellis(_OWNER, f"{prefix}.trellis", trellis, codebook)
        if shape is not None and tuple(map(padded, shape)) != whole:
            raise ValueError(f"{_OWNER}: {prefix}.trellis must code the shape {tuple(shape)} padded, got {whole}")
        suh, svh = self._scales(f"{prefix}.su", k), self._scales(f"{prefix}.sv", outputs)
        bias = self._bias(f"{prefix}.bias", outputs, outputs if shape is None else shape[0])
        return Exl3Weight(trellis, suh, svh, codebook, bias=bias, shape=shape)

    def _codebook(self, prefix: str) -> str:
        marked = [name for name in ("mcg", "mul1") if f"{prefix}.{name}" in self]
        if len(marked) > 1:
            raise ValueError(f"{_OWNER}: {prefix}.mcg and {prefix}.mul1 must not both be there")
        for name in marked:
            marker = self.tensor(f"{prefix}.{name}")
            if (
                marker.dtype.name not in ("int32", "uint32")
                or marker.size != 1
                or marker.item() % 2**32 != MULTIPLIERS[name]
            ):
                got = f"{marker.item() % 2**32:#x}" if marker.size == 1 and marker.dtype.kind in "iu" else marker.shape
                raise ValueError(
                    f"{_OWNER}: {prefix}.{name} must be the int32 {MULTIPLIERS[name]:#x}, got {got} of {marker.dtype}"
                )
        return marked[0] if marked else "3inst"

    def _scales(self, old_name: str, length: int) -> Host:
        """Old files have only signs, as bits."""
        if f"{old_name}h" in self or old_name not in self:
            return self._finite(f"{old_name}h", self.tensor(f"{old_name}h"), length)
        signs = self.tensor(old_name)
        check_array(_OWNER, old_name, signs, ["int16"], (length // 16,))
        return 1 - 2 * np.unpackbits(signs.view(np.uint8), bitorder="little").astype(np.float16)

    def _bias(self, name: str, length: int, true_length: int) -> Host | None:
        if name not in self:
            return None
        bias = self.tensor(name)
        with np.errstate(over="ignore"):
            bias = bias.astype(np.float16) if bias.dtype.name in ("float32", "bfloat16") else bias
        return self._finite(
            name, np.pad(bias, (0, length - true_length)) if bias.shape == (true_length,) else bias, length
        )

    @staticmethod
    def _finite(name: str, values: Host, length: int) -> Host:
        check_array(_OWNER, name, values, ["float16"], (length,))
        if not np.isfinite(values).all():
            raise ValueError(f"{_OWNER}: {name} must be finite in float16")
        return values
