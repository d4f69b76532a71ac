"""The functions that every head has."""

from typing import Any, Protocol, runtime_checkable

from policysample._core.types import Array, ArrayLike, PyTree, ShapeLike
from policysample.random import Key


@runtime_checkable
class Head(Protocol):
    """A distribution over actions, as a namespace of pure functions.

    Each head module, such as `ps.categorical` or `ps.normal`, is a `Head`, and so is any object
    with these methods. The parameters are one pytree, whose leading axes `...` are the batch. A row
    is one distribution of that batch, and `event` is the shape of one action.

    A head may also have `traits`, the `ps.heads.Traits` that agents read. `ps.heads.define` makes a
    head from a few formulas.
    """

    def sample(
        self, key: Key, params: PyTree, /, *, shape: ShapeLike = (), offset: int | Array = 0
    ) -> PyTree:
        """Draw actions.

        Entry `d` of an action with `D` entries uses random number
        `(row * samples + sample) * D + d` of the key's stream, where `samples` is the product of
        `shape`. `row` runs over the flattened batch and starts at `offset`, so a shard that passes
        its first row's global index draws what the whole batch would.

        Args:
            key: a JAX key or a `ps.random.Stream`.
            params: the distributions' parameters, with batch axes `[...]`.
            shape: the sample axes, which go before the batch axes. `()` is one draw for each row.
            offset: the global index of the first row, if this batch is a shard of a larger one.

        Returns:
            The actions, `[*shape, ..., *event]`.
        """

    def sample_and_log_prob(
        self, key: Key, params: PyTree, /, *, shape: ShapeLike = (), offset: int | Array = 0
    ) -> tuple[PyTree, Array]:
        """Draw the same actions as `sample`, and compute their log-probabilities.

        Args:
            key: a JAX key or a `ps.random.Stream`.
            params: the distributions' parameters, with batch axes `[...]`.
            shape: the sample axes, which go before the batch axes. `()` is one draw for each row.
            offset: the global index of the first row, if this batch is a shard of a larger one.

        Returns:
            The actions, `[*shape, ..., *event]`, and their log-probabilities, `[*shape, ...]`.
        """

    def log_prob(self, params: PyTree, action: PyTree, /) -> Array:
        """The log-probability of each action, or its log-density if it is continuous.

        Args:
            params: the distributions' parameters, with batch axes `[...]`.
            action: the actions, `[*samples, ..., *event]`, with optional leading sample axes.

        Returns:
            The log-probabilities, `[*samples, ...]`, in float32 or wider.
        """

    def entropy(self, params: PyTree, /) -> Array:
        """The entropy of each distribution, in nats.

        Args:
            params: the distributions' parameters, with batch axes `[...]`.

        Returns:
            The entropies, `[...]`, in float32 or wider.
        """

    def kl(self, p: PyTree, q: PyTree, /) -> Array:
        """The KL divergence KL(p || q), in nats.

        Args:
            p: the first distributions' parameters.
            q: the second distributions' parameters. Each has no batch axes or all of them.

        Returns:
            The divergences, `[...]`, in float32 or wider. They are never negative.
        """

    def mode(self, params: PyTree, /) -> PyTree:
        """The greedy action of each distribution.

        Args:
            params: the distributions' parameters, with batch axes `[...]`.

        Returns:
            The actions, `[..., *event]`.
        """

    def output_size(self, size: Any, /) -> int:
        """The number of network outputs that `from_output` takes.

        Args:
            size: the size of the action space, such as its number of classes or dimensions.

        Returns:
            The length of the network's last axis.
        """

    def from_output(self, flat: ArrayLike, size: Any, /) -> PyTree:
        """Turn any finite network output into valid parameters.

        Args:
            flat: the network's output, `[..., output_size(size)]`.
            size: the size of the action space, such as its number of classes or dimensions.

        Returns:
            The parameters. Every leaf has all the batch axes `[...]`.
        """
