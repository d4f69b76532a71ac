"""A row's softmax statistics, and the logits' gradient from them."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from policysample._core.arrays import is_half
from policysample._core.types import Array
from policysample._kernels.dispatch import Implementation, Operation, lazily
from policysample._kernels.score import blocks, cpu, reference, stats
from policysample._kernels.score.stats import SoftmaxStats
from policysample._kernels.xla.backend import CPU_KEEPS_BARRIERS, materialize, rows_may_be_split
from policysample._kernels.xla.rows import as_columns

# The fewest classes that repay a block's own reduction.
BLOCK_WIDTH = 1024


def block_width(classes: int) -> int:
    """Up to 262144 classes make at most 64 blocks, which a sampler searches in one launch."""
    if classes <= BLOCK_WIDTH:
        return classes + -classes % 32
    return min(max(1 << ((classes - 1) // 64).bit_length(), BLOCK_WIDTH), 4096)


def _whole_rows(logits: Array, *_: Any, **__: Any) -> bool:
    return not rows_may_be_split(logits)


def _sliced(*arrays: Any, with_entropy: bool, **options: Any) -> blocks.Blocks:
    slices = 8 if with_entropy else 16
    return blocks.by_slices(*arrays, with_entropy=with_entropy, slices=slices, **options)


def _slices_pay(logits: Array, *_: Any, with_entropy: bool, **__: Any) -> bool:
    """Slices halve the arithmetic, which is what limits 16-bit logits.

    In the other cases XLA often splits them into two reads, after a mask.
    """
    return is_half(logits.dtype) and not with_entropy and logits.shape[-1] >= 2048


def _kernel_fits(logits: Array, *_: Any, width: int, **__: Any) -> bool:
    return width % 128 == 0 and width <= min(logits.shape[-1], 8192) and logits.size < 2**31


# `block_stats(logits, mask, scale, width=, with_entropy=)` gives `Blocks`, `[..., blocks]`.
# The mask `[..., K]` and the finite inverse temperature `[...]` may be None.
block_stats = Operation(
    "block_stats",
    reference.block_stats,
    Implementation("sliced", "gpu", _sliced, default=_slices_pay),
    Implementation("online", "any", functools.partial(blocks.by_slices, slices=1)),
    Implementation(
        "mosaic",
        "mosaic",
        lazily(f"{__name__}.mosaic", "block_stats", blocks_per_program=4),
        fits=_kernel_fits,
    ),
    core_ndim=1,
)


def on_blocks(row: Implementation, **fields: Any) -> Implementation:
    """Another table's row that is built on this row of `block_stats`, and runs where it does."""
    platform: Any = "mosaic" if row.platform == "mosaic" else "gpu"
    name = f"blocks_by_{row.name}"
    return dataclasses.replace(row, name=name, platform=platform, portable=False, **fields)


def _from_blocks(row: Implementation) -> Implementation:
    def fits(logits: Array, **_: Any) -> bool:
        return _whole_rows(logits) and row.fits(logits, width=block_width(logits.shape[-1]))

    return on_blocks(
        row, run=functools.partial(blocks.from_blocks, row.run, block_width), fits=fits
    )


_row_stats = Operation(
    "row_stats",
    reference.row_stats,
    Implementation(
        "columns",
        "gpu",
        blocks.by_columns,
        fits=lambda x, **_: x.shape[-1] <= 64 and _whole_rows(x),
    ),
    *map(_from_blocks, block_stats.table),
    Implementation("two_reads", "any", stats.in_two_reads),
    core_ndim=1,
)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def softmax_stats(logits: Array, with_entropy: bool) -> SoftmaxStats:
    """Reduce each row. The entropy is zero unless it is asked for."""
    return _row_stats(logits, with_entropy=with_entropy)


@softmax_stats.defjvp
def _softmax_stats_jvp(
    with_entropy: bool, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[SoftmaxStats, SoftmaxStats]:
    # Second derivatives come through here, and so never meet the NaNs of an invalid row.
    (logits,), (tangent,) = primals, tangents
    row = softmax_stats(logits, with_entropy)
    probs, logs = row.probs_and_logs(logits)
    weighted = probs * jnp.where(probs > 0, tangent.astype(probs.dtype), 0)
    constant = jnp.zeros_like(row.max)
    entropy = -(weighted * (logs + row.entropy[..., None])).sum(-1)
    return row, SoftmaxStats(constant, weighted.sum(-1), entropy if with_entropy else constant)


# `logits_gradient(logits, largest, actions, amounts, base, tilt)` is `amounts` `[..., S]` added at
# `actions`, less `exp(x) * (base + tilt * x)` at `x = logits - largest`. `tilt` may be None.
logits_gradient = Operation(
    "logits_gradient",
    reference.logits_gradient,
    Implementation("one_loop", "any", stats.gradient_in_one_loop),
    core_ndim=1,
)


def _has_library_kernel(x: Array) -> bool:
    return not is_half(x.dtype)


def _repays_library_kernel(x: Array, longest: float = jnp.inf) -> bool:
    return 12 < x.shape[-1] <= longest


def _softmax_from_stats(x: Array) -> Array:
    row = softmax_stats(x, False)
    (mark,) = as_columns(jnp.where(row.invalid, jnp.nan, jnp.zeros_like(row.max)))
    return row.probs_and_logs(x)[0] + mark


# `SoftmaxStats.log_softmax`, for a caller that does not need the statistics.
log_softmax = Operation(
    "log_softmax",
    reference.log_softmax,
    Implementation(
        "library",
        "cpu",
        cpu.log_softmax,
        _has_library_kernel,
        lambda x: _repays_library_kernel(x, 512 if CPU_KEEPS_BARRIERS else 8192),
    ),
    Implementation("from_stats", "any", lambda x: softmax_stats(x, False).log_softmax(x)),
    core_ndim=1,
)

_softmax = Operation(
    "softmax",
    reference.softmax,
    Implementation("library", "cpu", cpu.softmax, _has_library_kernel, _repays_library_kernel),
    Implementation("from_stats", "any", _softmax_from_stats),
    core_ndim=1,
)


@jax.custom_jvp
def softmax(x: Array) -> Array:
    """Upcast probabilities, which are 0 in an empty row and NaN in an invalid one."""
    return materialize(_softmax(x))


@softmax.defjvp
def _softmax_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # As in `_softmax_stats_jvp`.
    marked = softmax(*primals)
    probs = jnp.where(marked > 0, marked, 0)
    weighted = probs * jnp.where(marked > 0, tangents[0].astype(marked.dtype), 0)
    return marked, weighted - probs * weighted.sum(-1, keepdims=True)
