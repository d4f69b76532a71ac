"""The functions that every head has, and what it declares so that agents need not guess."""

import dataclasses
import inspect
import sys
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import jax
import numpy as np

from policysample import logits
from policysample._core.errors import names_errors, type_error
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


FUNCTIONS = tuple(name for name in vars(Head) if not name.startswith("_"))


@dataclasses.dataclass(frozen=True)
class RawActions:
    """What to store in place of an action whose log-probability would be lost to rounding.

    For `ps.tanh_normal` the raw action is the value before tanh.

    Attributes:
        sample: as `Head.sample`, but it returns the raw form of the same draws.
        to_action: `(params, raw) -> action`. Of the parameters, only the bounds may affect it.
        log_prob: `(params, raw) -> log_prob` of that action.
        sample_and_log_prob: as `Head.sample_and_log_prob`, with the raw draws and their exact
            log-probabilities. None means `sample` and then `log_prob`.
    """

    sample: Callable[..., PyTree]
    to_action: Callable[[PyTree, PyTree], PyTree]
    log_prob: Callable[[PyTree, PyTree], Array]
    sample_and_log_prob: Callable[..., tuple[PyTree, Array]] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Traits:
    """What agents need to know about a head. A head holds them as its attribute `traits`.

    Attributes:
        takes_bounds: whether `from_output` takes `low=` and `high=`.
        keeps_to_bounds: whether no action ever lies beyond them.
        needs_finite_bounds: whether both must be finite.
        scales_with_bounds: whether the distribution moves and stretches with two finite bounds.
            Agents then train it on [-1, 1].
        reparameterized: whether the gradient through a continuous draw is unbiased, as SAC needs.
        has_entropy: whether `entropy` has a closed form. If not, use `estimate_entropy`.
        has_kl: whether `kl` has a closed form. If not, use `estimate_kl`.
        mask: `(params, legal) -> params` with the illegal actions ruled out, or None if the head
            cannot be masked.
        raw: the `RawActions` to store so that an action can be scored later, or None if the action
            itself will do.
        initial_output: `(size, **bounds) -> [output_size(size)]`, the NumPy array that a new
            network's output should start near, or None for zeros.

    Raises:
        ValueError: if a head that takes no bounds makes a claim about them.

    Examples:
        >>> ps.heads.traits_of(ps.beta).needs_finite_bounds
        True
    """

    takes_bounds: bool = False
    keeps_to_bounds: bool = False
    needs_finite_bounds: bool = False
    scales_with_bounds: bool = False
    reparameterized: bool = True
    has_entropy: bool = True
    has_kl: bool = True
    mask: Callable[[PyTree, PyTree], PyTree] | None = None
    raw: RawActions | None = None
    initial_output: Callable[..., np.ndarray] | None = None

    def __post_init__(self) -> None:
        for name in ("keeps_to_bounds", "needs_finite_bounds", "scales_with_bounds"):
            if getattr(self, name) and not self.takes_bounds:
                raise ValueError(f"Traits: {name} needs takes_bounds=True")


@names_errors
def traits_of(head: Head) -> Traits:
    """Return the `Traits` that `head` declares, or those assumed of a plain object.

    An object that just has the eight functions has closed forms, its continuous draws are
    reparameterized, and its parameters are masked as logits. It takes bounds if the signature of
    its `from_output` allows them. If its `sample` and `log_prob` are those of a built-in head, it
    has that head's raw actions.

    Raises:
        TypeError: if `head` is not a `Head`.

    Examples:
        >>> traits = ps.heads.traits_of(ps.categorical)
        >>> print(traits.mask(jnp.zeros(2), [True, False]), traits.reparameterized)
        [  0. -inf] False
    """
    # A wrapper that forwards attributes to a head has not declared that head's traits.
    if inspect.getattr_static(head, "traits", None) is not None:
        declared = head.traits  # type: ignore[attr-defined]
        if isinstance(declared, Traits):
            return declared
    if missing := [name for name in FUNCTIONS if getattr(head, name, None) is None]:
        if len(missing) == len(FUNCTIONS):
            raise type_error(f"head must be one such as ps.normal, got {head!r}")
        raise type_error(f"head lacks {' and '.join(missing)}, which every head has; got {head!r}")
    arguments = inspect.signature(head.from_output).parameters.values()
    takes_bounds = any(x.name in ("low", "high") or x.kind is x.VAR_KEYWORD for x in arguments)
    return Traits(takes_bounds=takes_bounds, mask=_mask_as_logits, raw=_borrowed_raw(head))


def raw_actions(head: Head) -> RawActions:
    """The head's raw actions, which are its actions unless it declares others."""
    return traits_of(head).raw or RawActions(head.sample, lambda _, raw: raw, head.log_prob)


def sample_raw_and_log_prob(
    head: Head, key: Key, params: PyTree, **options: Any
) -> tuple[PyTree, Array]:
    """The head's raw draws, and log-probabilities that no floor or bound has reached."""
    if (raw := traits_of(head).raw) is None:
        return head.sample_and_log_prob(key, params, **options)
    if raw.sample_and_log_prob is not None:
        return raw.sample_and_log_prob(key, params, **options)
    draws = raw.sample(key, params, **options)
    return draws, raw.log_prob(params, draws)


def initial_output(head: Head, size: Any, **bounds: Any) -> np.ndarray:
    """The head's initial output, which is zeros unless it declares another."""
    declared = traits_of(head).initial_output
    return declared(size, **bounds) if declared else np.zeros(head.output_size(size), np.float32)


def _borrowed_raw(head: Head) -> RawActions | None:
    """The raw actions of the built-in head whose `sample` and `log_prob` this one reuses."""
    owner = getattr(sys.modules.get(getattr(head.sample, "__module__", "")), "__dict__", {})
    is_reused = owner.get("sample") is head.sample and owner.get("log_prob") is head.log_prob
    return getattr(owner.get("traits"), "raw", None) if is_reused else None


def _mask_as_logits(params: PyTree, legal: PyTree) -> PyTree:
    if legal is None:
        return params
    if isinstance(legal, jax.Array | np.ndarray):
        return logits.mask(params, legal)
    if isinstance(getattr(params, "logits", None), tuple | list):
        return params._replace(logits=_mask_as_logits(tuple(params.logits), tuple(legal)))
    return jax.tree.map(
        lambda legal, params: _mask_as_logits(params, legal),
        legal,
        params,
        is_leaf=lambda x: x is not legal,
    )
