"""A weighted mixture of several distributions of one head."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.arguments import as_count, as_logits, check_same_shape, per_row
from policysample._core.arrays import broadcast_like, upcast
from policysample._core.autodiff import in_either_mode, nan_safe
from policysample._core.errors import public, type_error, user_code, value_error
from policysample._core.types import Array, ArrayLike, PyTree, ShapeLike
from policysample._kernels.xla.elementwise import for_each_entry
from policysample.heads import categorical
from policysample.heads._composite import check_depth
from policysample.heads._estimators import batch_shape, log_prob_of_draws, no_closed_form
from policysample.heads._kit import as_output
from policysample.heads._protocol import (
    Head,
    RawActions,
    Traits,
    initial_output,
    raw_actions,
    traits_of,
)
from policysample.ops import log_softmax
from policysample.random import Key, as_stream, fold_in


class MixtureParams(NamedTuple):
    """The parameters of a mixture of `K` components, which `ps.Mixture.Params` names.

    Attributes:
        logits: the components' unnormalized log-weights, `[..., K]`, or `[K]` shared by all rows.
        components: a tuple of `K` of the head's parameters, each with the batch axes `[...]`.
    """

    logits: ArrayLike
    components: Sequence[PyTree]


@dataclasses.dataclass(frozen=True, repr=False)
class Mixture(Head):
    """A `Head` that picks one of several distributions of another head, and draws from it.

    The parameters are `Mixture.Params(logits, components)`: log-weights `[..., K]`, and a tuple of
    `K` of the head's parameters. Actions, sizes, bounds and masks are the head's own. The choice is
    `ps.categorical`'s draw with `fold_in(as_stream(key), 0)`, and the chosen component draws with
    `fold_in(as_stream(key), 1)`.

    A draw is not differentiable in the weights, so no gradient flows through it, and SAC refuses a
    mixture. The entropy and the KL divergence have no closed form: use `ps.heads.estimate_entropy`
    and `ps.heads.estimate_kl`. The work and the time to compile grow with `K`. A `Mixture` is
    hashable, so it can be a static argument of `jax.jit`.

    Args:
        head: any head, such as `ps.normal` or a `ps.Composite`.
        components: the number of components, `K`.

    Raises:
        TypeError: if `head` is not a `Head`.

    Examples:
        >>> left, right = ps.normal.Params([-3.0], 0.0), ps.normal.Params([3.0], 0.0)
        >>> params = ps.Mixture.Params([0.0, 1.0], (left, right))
        >>> print(ps.Mixture(ps.normal, 2).mode(params))
        [3.]
    """

    Params: ClassVar = MixtureParams

    head: Head
    components: int

    @public
    def __init__(self, head: Head, components: int) -> None:
        check_depth([head])
        traits_of(head)
        object.__setattr__(self, "head", head)
        object.__setattr__(self, "components", as_count("components", components, least=1))

    def __repr__(self) -> str:
        name = getattr(self.head, "__name__", "").rpartition(".")[2] or self.head
        return f"Mixture({name}, {self.components})"

    @functools.cached_property
    def traits(self) -> Traits:
        """The head's bounds and masks, with no closed forms and no gradient through a draw."""
        own = traits_of(self.head)
        return dataclasses.replace(
            own,
            reparameterized=False,
            has_entropy=False,
            has_kl=False,
            mask=own.mask and functools.partial(_mask, own.mask),
            raw=own.raw and RawActions(self._sample_raw, self._to_action, self._log_prob_raw),
            initial_output=self._initial_output,
        )

    @public
    def sample(
        self, key: Key, params: MixtureParams, *, shape: ShapeLike = (), offset: int | Array = 0
    ) -> PyTree:
        """Return a draw from a component that is picked by its weight.

        A row with no component to pick gives NaN or -1.
        """
        return self._draw(self.head.sample, key, params, shape=shape, offset=offset)[1]

    @public
    def sample_and_log_prob(
        self, key: Key, params: MixtureParams, *, shape: ShapeLike = (), offset: int | Array = 0
    ) -> tuple[PyTree, Array]:
        """Return the same actions as `sample`, and their log-probabilities.

        Those of `ps.tanh_normal` components are exact even where tanh saturates.
        """
        action = self.sample(key, params, shape=shape, offset=offset)
        if (raw := self.traits.raw) is None:
            return action, self.log_prob(params, action)
        return action, raw.log_prob(params, raw.sample(key, params, shape=shape, offset=offset))

    @public
    def log_prob(self, params: MixtureParams, action: PyTree) -> Array:
        """Return the log of the weighted sum of the components' probabilities of each action.

        An action that no component allows gives `-inf`, with a zero gradient.
        """
        return _mix(self._logits(params), _each(params, self.head.log_prob, action))

    @public
    def entropy(self, params: MixtureParams) -> Array:
        """As `Head.entropy`, but it raises `NotImplementedError`: there is no closed form."""
        return no_closed_form("entropy")()

    @public
    def kl(self, p: MixtureParams, q: MixtureParams) -> Array:
        """As `Head.kl`, but it raises `NotImplementedError` for any `p` and `q`."""
        return no_closed_form("kl")()

    @public
    def mode(self, params: MixtureParams) -> PyTree:
        """Return the greedy action of the component with the largest weight."""
        return _select(categorical.mode(self._logits(params)), _each(params, self.head.mode))

    @public
    def output_size(self, size: Any) -> int:
        """Return `K * (1 + head.output_size(size))`."""
        with user_code():
            return self.components * (1 + self.head.output_size(size))

    @public
    def from_output(
        self, flat: ArrayLike, size: Any, *, low: PyTree = None, high: PyTree = None
    ) -> MixtureParams:
        """Return the parameters: `flat` holds `K` log-weights, then each component's outputs.

        `low` and `high` bound every component, and None keeps the head's default. A bound for a
        head that takes none raises `TypeError`.
        """
        bounds = {name: x for name, x in (("low", low), ("high", high)) if x is not None}
        if bounds and not self.traits.takes_bounds:
            raise type_error(f"{' and '.join(bounds)} must be None, since the head takes no bounds")
        width, count = self.output_size(size), self.components
        starts = count + (width // count - 1) * np.arange(count)
        logits, *slices = jnp.split(as_output(flat, width), starts, -1)
        with user_code():
            return self.Params(
                logits, tuple(self.head.from_output(x, size, **bounds) for x in slices)
            )

    def _logits(self, params: MixtureParams) -> Array:
        """Validate the parameters, and return the logits of each row."""
        count = self.components
        if not isinstance(params, MixtureParams):
            raise type_error(f"params must be a ps.Mixture.Params, got {type(params).__name__}")
        # A head's own `Params` is a tuple too.
        if type(params.components) not in (tuple, list) or len(params.components) != count:
            raise type_error(f"components must be a tuple of {count} of the head's parameters")
        logits = as_logits("logits", params.logits)
        if logits.shape[-1] != count:
            raise value_error(f"logits must have a last axis of {count}, got shape {logits.shape}")
        batches = _each(params, functools.partial(batch_shape, self.head))
        if len(set(batches)) > 1:
            raise value_error(f"components must all have the same batch shape, got {batches}")
        return per_row("logits", upcast(logits), batches[0], (count,))

    def _draw(
        self, sample: Callable[..., PyTree], key: Key, params: MixtureParams, **options: Any
    ) -> tuple[Array, PyTree]:
        """The chosen components and their draws. Only one is kept, so all may share their noise."""
        first, second = (fold_in(as_stream(key), i) for i in range(2))
        choice = categorical.sample(first, self._logits(params), **options)
        draws = _each(params, functools.partial(sample, second, **options))
        return choice, lax.stop_gradient(_select(choice, draws))

    def _sample_raw(self, key: Key, params: MixtureParams, **options: Any) -> tuple[Array, PyTree]:
        return self._draw(raw_actions(self.head).sample, key, params, **options)

    def _to_action(self, params: MixtureParams, raw: tuple[Array, PyTree]) -> PyTree:
        return _select(raw[0], _each(params, raw_actions(self.head).to_action, raw[1]))

    def _log_prob_raw(self, params: MixtureParams, raw: tuple[Array, PyTree]) -> Array:
        action = lax.stop_gradient(self._to_action(params, raw))
        log_prob = functools.partial(log_prob_of_draws, self.head, params.components)
        return _mix(self._logits(params), _each(params, log_prob, raw[1], action))

    def _initial_output(self, size: Any, **bounds: Any) -> np.ndarray:
        """The components' greedy actions start apart, or they would learn as one.

        Their scales start equal, since the better scale would take all the weight.
        """
        origin = initial_output(self.head, size, **bounds)

        def greedy(flat: Array) -> Array:
            mode = jax.tree.leaves(self.head.mode(self.head.from_output(flat, size, **bounds)))
            # Uneven weights, since an action's entries may have a constant sum.
            sums = (jnp.cumsum(x).sum() for x in mode if jnp.issubdtype(x.dtype, jnp.floating))
            return sum(sums, jnp.float32(0))

        with jax.ensure_compile_time_eval():
            moves = np.asarray(jax.jit(jax.grad(greedy))(np.float32(origin))) != 0
        # Each output has its own order, so that the components do not lie on one line.
        ranks = np.random.RandomState(0).rand(self.components, len(origin)).argsort(0)
        spread = (2 * ranks - (self.components - 1)) / max(self.components - 1, 1)
        spread *= moves if moves.any() else 1
        return np.concatenate([np.zeros(self.components), *(origin + spread)], dtype=np.float32)


def _each(params: MixtureParams, f: Callable[..., Any], *arguments: Any) -> list[Any]:
    with user_code():
        return [f(component, *arguments) for component in params.components]


def _mask(mask: Callable[..., PyTree], params: MixtureParams, legal: PyTree) -> MixtureParams:
    return params._replace(components=tuple(_each(params, mask, legal)))


@jax.jit
def _select(choice: Array, actions: list[PyTree]) -> PyTree:
    """The action of each chosen component, or NaN or -1 where the choice is -1."""

    def select(*each: Array) -> Array:
        check_same_shape(**{f"the action of component {k}": x for k, x in enumerate(each)})
        is_float = jnp.issubdtype(each[0].dtype, jnp.floating)
        chosen = jnp.full_like(each[0], jnp.nan if is_float else -1)
        choices = for_each_entry(choice, each[0])
        for k, x in enumerate(each):
            chosen = jnp.where(choices == k, x, chosen)
        return chosen

    return jax.tree.map(select, *actions)


@in_either_mode
@jax.jit
def _mix(logits: Array, log_probs: list[Array]) -> Array:
    """The logsumexp of log-weights plus log-probabilities, with no gradient at `-inf`."""
    log_weights = jnp.unstack(log_softmax(logits), axis=-1)
    terms = [broadcast_like(w, x) + x for w, x in zip(log_weights, log_probs, strict=True)]
    return nan_safe(_log_sum_exp, terms)


def _log_sum_exp(terms: list[Array]) -> Array:
    largest = lax.stop_gradient(functools.reduce(jnp.maximum, terms))
    impossible = largest == -jnp.inf
    shift = jnp.where(jnp.isinf(largest), 0, largest)
    total = functools.reduce(jnp.add, (jnp.exp(x - shift) for x in terms))
    return jnp.where(impossible, -jnp.inf, shift + jnp.log(jnp.where(impossible, 1, total)))
