"""Causal attention over a paged KV cache, for decoding and prefill in any mixture."""

import math
from typing import Any

from ..arrays.producers import finished
from ..jit.config import module_spec
from .arguments import FLOAT, IN, INT, OPTIONAL_IN, OPTIONAL_OUT, OUT, shape_of
from .array import Array
from .kv_cache import PagedKVCache
from .kv_operands import CACHE_PARAMETERS, checked_cache, checked_integers
from .op import Op
from .plan import Call
from .trace import Real, Sym

MOST_ROWS = 1 << 30  # tokens times heads
SPLIT_ROWS = 16384  # partial results that are worth their memory: enough to fill any GPU
NO_WINDOW = 1 << 62


def workspace_bytes(rows: int, head_size: int) -> int:
    """What `paged_attention` allocates, for so many tokens times heads."""
    return min(SPLIT_ROWS, 130 * rows) * (head_size + 4) * 4


def _plan(
    call: Call,
    *,
    out: Array,
    lse: Array | None,
    query: Array,
    block_table: Array,
    seq_lens: Array,
    query_start: Array | None,
    scale: Real,
    window: Sym,
    softcap: Real,
    workspace: Array | None,
    **_: Any,
) -> None:
    cache = checked_cache(call, query)
    if len(query.shape) != 3 or query.shape[2] != cache.head_size or query.shape[1] % cache.heads:
        raise call.error(
            "query", f"be [tokens, a multiple of {cache.heads} heads, {cache.head_size}]", f"shape {query.shape}"
        )
    tokens, heads, _size = query.shape
    if tokens * heads > MOST_ROWS:
        raise call.error("query", f"have at most {MOST_ROWS} tokens times heads", f"shape {query.shape}")
    call.check_dtype(out, query.dtype)
    call.check_shape(out, query.shape)
    if len(block_table.shape) != 2:
        raise call.error("block_table", "be [batch, blocks]", f"shape {block_table.shape}")
    batch, width = block_table.shape
    if not query_start and batch != tokens:
        raise call.error("block_table", f"have a row for each of {tokens} tokens, without query_start", f"{batch} rows")
    integers = [*checked_integers(call, block_table, batch, width), *checked_integers(call, seq_lens, batch)]
    integers += checked_integers(call, query_start, batch + 1) if query_start else [0, 0, 0]
    if window < 1:
        raise call.error("window", "be positive or None", window)
    if not (scale.bits & (0x7FF << 52)) < 0x47F << 52:
        raise call.error("scale", "be finite in float32", scale.value)
    if not softcap.is_finite_and_not_negative():
        raise call.error("softcap", "be finite and positive, or 0 or None for none", softcap.value)
    call.check_apart(out, workspace)
    if workspace:
        call.check_workspace(workspace, 0)
    call.launch(
        module_spec("attention"),
        cache.variant,
        "al_paged_attention",
        **cache.arguments,
        tokens=tokens,
        heads=heads,
        out=out,
        out_strides=out.strides,
        lse=lse,
        query=query,
        query_strides=query.strides,
        batch=batch,
        table_width=width,
        table=block_table,
        lengths=seq_lens,
        query_start=query_start,
        integers=integers,
        scale=scale,
        window=window,
        softcap=softcap,
        workspace=workspace,
        workspace_bytes=workspace.nbytes if workspace else 0,
    )


_attention = Op(
    "paged_attention",
    _plan,
    out=OUT,
    lse=OPTIONAL_OUT,
    query=IN,
    **CACHE_PARAMETERS,
    block_table=IN,
    seq_lens=IN,
    query_start=OPTIONAL_IN,
    scale=FLOAT,
    window=INT,
    softcap=FLOAT,
    workspace=OPTIONAL_OUT,
)


def paged_attention(
    query: Any,
    cache: PagedKVCache,
    block_table: Any,
    seq_lens: Any,
    *,
    query_start: Any = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    return_lse: bool = False,
    out: Any = None,
    workspace: Any = None,
    stream: Any = None,
) -> Any:
    """Each token of `query`, [tokens, heads, D], attends to its sequence up to itself. Its key must be in the cache.

    Sequence s has the tokens from query_start[s] up to query_start[s + 1], or without that token s. They are its last,
    and seq_lens[s] counts them too. Returns `out` or a new array like `query`; with `return_lse`, that and the fp32
    logarithm of each softmax's divisor, as [tokens, heads].
    """
    if not isinstance(cache, PagedKVCache):
        raise TypeError(f"paged_attention: cache must be a PagedKVCache, got {type(cache).__name__}")
    leading = shape_of("paged_attention", "query", query)[:2]
    if workspace is None:
        size = workspace_bytes(math.prod(leading), cache.head_size)
        workspace = _attention.scratch(query, "query", stream, size)
    result = _attention.empty(query, "query", stream) if out is None else out
    lse = _attention.empty(query, "query", stream, leading, "float32") if return_lse else None
    _attention.call(
        stream,
        result,
        lse,
        query,
        *cache.parts(),
        block_table,
        seq_lens,
        query_start,
        cache.head_size**-0.5 if scale is None else scale,
        NO_WINDOW if window is None else window,
        0.0 if softcap is None else softcap,
        workspace,
    )
    result = finished(result)
    return (result, finished(lse)) if return_lse else result
