"""The functions that every head has."""

from typing import Any, Protocol, runtime_checkable

from policysample._core.types import Array, ArrayLike, PyTree, ShapeLike
from policysample.random import Key


@runtime_checkable
class Head(Protocol):
    """A distribution over actions, as a namespace of pure functions.

    Each head module, such as `ps.categorical` or `ps.normal`, is a `Head`, and so is any object
    with these methods. A head may also have `traits`, the `ps.heads.Traits` that agents read.
    `ps.heads.define` makes a head from a few formulas.

    A row is one distribution of the batch `...`, and `event` is the shape of one action.
    Log-probabilities, entropies and divergences are in nats, in float32 or wider. The arguments:

    - `key`: a JAX key or a `ps.random.Stream`.
    - `params`: the distributions' parameters, as one pytree with the batch axes `[...]`.
    - `shape`: the sample axes, which go before the batch axes. `()` is one draw for each row.
    - `offset`: the global index of the first row, if this batch is a shard of a larger one.
    - `action`: the actions, `[*samples, ..., *event]`, with optional leading sample axes.
    - `size`: the size of the action space, such as its number of classes or dimensions.
    - `flat`: a network's output, `[..., output_size(size)]`.
    """

    def sample(
        self, key: Key, params: PyTree, /, *, shape: ShapeLike = (), offset: int | Array = 0
    ) -> PyTree:
        """Return random actions, `[*shape, ..., *event]`.

        Entry `d` of an action with `D` entries uses random number
        `(row * samples + sample) * D + d` of the key's stream, where `samples` is the product of
        `shape`. `row` runs over the flattened batch and starts at `offset`, so a shard that passes
        its first row's global index draws what the whole batch would.
        """

    def sample_and_log_prob(
        self, key: Key, params: PyTree, /, *, shape: ShapeLike = (), offset: int | Array = 0
    ) -> tuple[PyTree, Array]:
        """Return the same actions as `sample`, and their log-probabilities, `[*shape, ...]`."""

    def log_prob(self, params: PyTree, action: PyTree, /) -> Array:
        """Return each action's log-probability or log-density, `[*samples, ...]`."""

    def entropy(self, params: PyTree, /) -> Array:
        """Return the entropy of each distribution, `[...]`."""

    def kl(self, p: PyTree, q: PyTree, /) -> Array:
        """Return the KL divergence KL(p || q), `[...]`, which is never negative.

        The parameters `p` and `q` each have no batch axes or all of them.
        """

    def mode(self, params: PyTree, /) -> PyTree:
        """Return the greedy action of each distribution, `[..., *event]`."""

    def output_size(self, size: Any, /) -> int:
        """Return the number of network outputs that `from_output` takes."""

    def from_output(self, flat: ArrayLike, size: Any, /) -> PyTree:
        """Return valid parameters for any finite `flat`. Every leaf has all the batch axes."""
