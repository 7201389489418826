"""LLM inference kernels for AMD GPUs, NVIDIA GPUs and the CPU, built on first call."""

from typing import TYPE_CHECKING

from .errors import AiterLiteError, BuildError, CacheMissError, ConfigError, LaunchError
from .ops.attention import paged_attention
from .ops.exl3 import exl3_path
from .ops.exl3_checkpoint import Exl3Checkpoint
from .ops.exl3_weight import Exl3Weight
from .ops.experts import Experts
from .ops.fp8_weight import Fp8Weight
from .ops.grouped import grouped_down, grouped_gate_up
from .ops.int4_weight import Int4Weight
from .ops.kv_cache import PagedKVCache
from .ops.linear import linear, wvSplitK
from .ops.module import load_module, preload
from .ops.moe import moe
from .ops.quantize import fp8_dtype, quantize
from .ops.rmsnorm import (
    add_rmsnorm,
    fused_add_rms_norm_cu,
    rms_norm,
    rms_norm_cu,
    rmsnorm,
    rmsnorm2d_fwd,
    rmsnorm2d_fwd_with_add,
)
from .ops.rmsnorm_quant import (
    add_rmsnorm_quant,
    rmsnorm2d_fwd_with_add_dynamicquant,
    rmsnorm2d_fwd_with_add_smoothquant,
    rmsnorm2d_fwd_with_dynamicquant,
    rmsnorm2d_fwd_with_smoothquant,
    rmsnorm_quant,
)
from .ops.simulation import simulate

__version__ = "0.1.0"
__all__ = [
    "AiterLiteError",
    "BuildError",
    "CacheMissError",
    "ConfigError",
    "DeviceArray",
    "Event",
    "Exl3Checkpoint",
    "Exl3Weight",
    "Experts",
    "Fp8Weight",
    "Graph",
    "Int4Weight",
    "LaunchError",
    "PagedKVCache",
    "Stream",
    "add_rmsnorm",
    "add_rmsnorm_quant",
    "empty",
    "exl3_path",
    "fp8_dtype",
    "fused_add_rms_norm_cu",
    "grouped_down",
    "grouped_gate_up",
    "linear",
    "load_module",
    "moe",
    "paged_attention",
    "preload",
    "prewarm",
    "quantize",
    "release_memory",
    "rms_norm",
    "rms_norm_cu",
    "rmsnorm",
    "rmsnorm2d_fwd",
    "rmsnorm2d_fwd_with_add",
    "rmsnorm2d_fwd_with_add_dynamicquant",
    "rmsnorm2d_fwd_with_add_smoothquant",
    "rmsnorm2d_fwd_with_dynamicquant",
    "rmsnorm2d_fwd_with_smoothquant",
    "rmsnorm_quant",
    "simulate",
    "to_device",
    "to_numpy",
    "wvSplitK",
]

if TYPE_CHECKING:
    from .gpu import DeviceArray, Event, Graph, Stream, empty, release_memory, to_device, to_numpy
    from .jit.prewarming import prewarm
else:

    def __getattr__(name):
        """A process that only calls ops imports neither the prewarmer nor the device arrays."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from importlib import import_module

        globals()[name] = getattr(import_module(".jit.prewarming" if name == "prewarm" else ".gpu", __name__), name)
        return globals()[name]
