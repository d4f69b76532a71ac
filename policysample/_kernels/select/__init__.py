"""Select a row's largest entries: a top-k, and the threshold for a mass or a count."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from policysample._core.arithmetic import at_least
from policysample._core.arrays import indices_along, upcast
from policysample._core.sharding import rows_are_split
from policysample._core.types import Array
from policysample._kernels.dispatch import Implementation, Operation, never
from policysample._kernels.select import ranking, reference, search
from policysample._kernels.xla.backend import rows_may_be_split

# Up to this many classes, comparing each column with the row is elementwise work.
_MOST_COLUMNS = 32


def _on_one_device(x: Array, *_: Any, **__: Any) -> bool:
    return jax.typeof(x).sharding.mesh.size <= 1


def _whole_rows_up_to(classes: int) -> Callable[..., bool]:
    return lambda x, *_, **__: x.shape[-1] <= classes and not rows_are_split(x)


_is_short = _whole_rows_up_to(_MOST_COLUMNS)


# `top_k(x, k=)` gives the `k` largest entries, upcast and largest first, and their classes. The
# lower class wins a tie, and NaN ranks as `+inf`.
top_k = Operation(
    "top_k",
    reference.top_k,
    Implementation("columns", "cpu", partial(ranking.on_a_cpu, ranking.by_columns), _is_short),
    Implementation("heap", "cpu", partial(ranking.on_a_cpu, ranking.by_heap), _on_one_device),
    Implementation("cpu_sort", "cpu", partial(ranking.on_a_cpu, ranking.by_sorting)),
    # Over a sharded row, XLA would send the comparisons of all pairs between devices.
    Implementation(
        "pairs",
        "gpu",
        ranking.without_sorting,
        fits=lambda x, k: k <= ranking.MOST_PAIRED // 4 and not rows_may_be_split(x),
        default=lambda x, k: k <= 64 or x.shape[-1] >= 64 * k,
    ),
    Implementation("sort", "gpu", ranking.in_two_sorts),
    core_ndim=1,
)

# `order(ranks, classes, values)` gives `(values, classes)` by falling rank, then by rising class.
order = Operation(
    "order",
    reference.order,
    Implementation("pairs", "gpu", ranking.by_pairs, _whole_rows_up_to(ranking.MOST_PAIRED // 4)),
    Implementation("columns", "cpu", ranking.by_columns, _is_short),
    Implementation("sort", "any", ranking.by_sorting),
    core_ndim=1,
)

# `mass_threshold(logits, p, scale)` gives the smallest logit that top-p keeps, and the largest,
# both `[...]` and without NaN. `scale`, the finite inverse temperature, may be None.
mass_threshold = Operation(
    "mass_threshold",
    reference.mass_threshold,
    Implementation("columns", "any", search.mass_by_columns, _is_short),
    Implementation("pairs", "gpu", search.mass_by_pairs, _whole_rows_up_to(128)),
    # More cuts to a pass mean fewer reads of the row, and more arithmetic.
    Implementation("15_cuts", "gpu", partial(search.mass_by_logits, cuts=15), portable=False),
    Implementation("7_cuts", "gpu", partial(search.mass_by_logits, cuts=7), default=never),
    Implementation("15_weights", "gpu", partial(search.mass_by_weights, cuts=15), default=never),
    # It reads peaked rows once, but its conditional may make the host wait.
    Implementation(
        "candidates",
        "gpu",
        partial(search.mass_among_candidates, cuts=15),
        fits=lambda x, *_: x.shape[-1] >= 4096 and _on_one_device(x),
        default=never,
    ),
    Implementation("2_weights", "any", partial(search.mass_by_weights, cuts=2)),
    core_ndim=1,
)

# `count_threshold(x, k)` gives the `k`-th largest entry, for any `k` `[...]` from 1 to `K`. NaN
# counts as `-inf`. Integer entries must lie in `[0, K + 1]`, and take fewer passes.
count_threshold = Operation(
    "count_threshold",
    reference.count_threshold,
    Implementation("columns", "cpu", search.count_by_columns, _is_short),
    Implementation("pairs", "gpu", search.count_by_pairs, _whole_rows_up_to(128)),
    Implementation("15_cuts", "gpu", partial(search.count_by_cuts, cuts=15), portable=False),
    Implementation("2_cuts", "any", partial(search.count_by_cuts, cuts=2)),
    core_ndim=1,
)


def kth_largest(x: Array, k: Array, max_k: int) -> Array:
    """`count_threshold`. A static bound on `k` lets a long row be read once."""
    if x.shape[-1] <= max(max_k, _MOST_COLUMNS):
        return count_threshold(x, k)
    largest = top_k(at_least(upcast(x), -jnp.inf), k=max_k)[0]
    return jnp.where(indices_along(largest, -1) < k[..., None], largest, jnp.inf).min(-1)
