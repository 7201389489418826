"""`linear` and `moe` for a few tokens. `products` explains the modes and shapes."""

from ..arrays.dtypes import HALVES
from .products import MODES, workload
from .workload import Family

FAMILY = Family(
    workload,
    modes=MODES,
    usual_modes=["dense", "fp8", "int4", "moe-dense", "moe-int4"],
    usual_shapes=[
        *[(1, 4096, 2048), (1, 4096, 4096), (4, 4096, 4096), (1, 28672, 4096), (4, 4096, 14336), (16, 4096, 14336)],
        *[(tokens, 2048, 768, 32, 4) for tokens in (1, 16)],
    ],
    sweep_shapes=[
        (tokens, *layer) for layer in [(4096, 4096), (28672, 4096), (4096, 14336)] for tokens in (1, 2, 4, 8, 16, 32)
    ],
    awkward_shapes=[
        *[
            (1, 37, 2880),
            (1, 4097, 768),
            (2, 300, 1001),
            (5, 1030, 4224),
            (8, 9000, 1024),
            (16, 515, 1000),
            (13, 5000, 2176),
        ],
        *[(1, 256, 128, 4, 2), (9, 272, 176, 5, 3), (3, 99, 35, 3, 2)],
    ],
    dtypes=HALVES,
)
