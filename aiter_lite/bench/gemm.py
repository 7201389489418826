"""`linear` and `moe` for many tokens. `products` explains the modes and shapes."""

from ..arrays.dtypes import HALVES
from .products import MODES, OVERRIDES, workload
from .workload import Family

FAMILY = Family(
    workload,
    modes=[*MODES, *(f"dense-{suffix}" for suffix in ("wt", "xt", "tt")), "float32-tt", "w8a8-st"],
    optional_modes=[f"{form}-{name}" for form in ("dense", "fp8", "w8a8", "w8a8t", "int4") for name in OVERRIDES],
    usual_modes=["dense", "w8a8", "int4", "moe-dense"],
    usual_shapes=[(32, 4096, 4096), (128, 4096, 7168), (512, 6144, 4096), (2048, 4096, 4096), (256, 2048, 768, 32, 4)],
    sweep_shapes=[
        (1 << power, *layer) for layer in [(4096, 4096), (28672, 4096), (4096, 14336)] for power in range(4, 13)
    ],
    awkward_shapes=[
        (17, 37, 2880),
        (40, 300, 1001),
        (96, 1032, 1024),
        (168, 520, 1280),
        (600, 3000, 384),
        (90, 272, 176, 5, 3),
        (300, 99, 35, 3, 2),
    ],
    dtypes=HALVES,
)
