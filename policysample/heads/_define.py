"""A whole head from formulas that are written for the plain case."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from policysample._core.arguments import (
    as_array,
    as_count,
    as_float,
    check_draw_size,
    check_ends_with,
    check_per_row,
)
from policysample._core.arithmetic import non_negative
from policysample._core.arrays import broadcast_like, promote, upcast, where_rows
from policysample._core.autodiff import nan_safe
from policysample._core.checks import check_no_nan
from policysample._core.errors import names_errors, type_error, user_code, value_error
from policysample._core.types import Array, ArrayLike, PyTree, Shape
from policysample.heads._bounds import representable_bounds
from policysample.heads._estimators import no_closed_form
from policysample.heads._kit import Kit
from policysample.heads._protocol import Head
from policysample.heads._request import DrawRequest
from policysample.heads._traits import Traits

# How each kind of noise is drawn, and its median.
_NOISES = {
    "normal": (DrawRequest.normals, 0.0),
    "uniform": (DrawRequest.uniforms, 0.5),
    "gumbel": (DrawRequest.gumbels, -np.log(np.log(2))),
}


@names_errors
def define(
    name: str,
    *,
    output_size: Callable[[int], int],
    from_output: Callable[..., PyTree],
    from_noise: Callable[[Any, Array], Array],
    log_prob: Callable[[Any, Array], Array],
    noise: Literal["normal", "uniform", "gumbel"] = "normal",
    noise_size: Callable[[Any], int] | None = None,
    mode: Callable[[Any], Array] | None = None,
    entropy: Callable[[Any], Array] | None = None,
    kl: Callable[[Any, Any], Array] | None = None,
    traits: Traits | None = None,
) -> Head:
    """Make a head from a few formulas.

    The parameters are a named tuple, tuple or dict of arrays, or one array, each `[..., n]` with
    one last axis. Your formulas get them in float32 (or float64), all with the same leading axes as
    the noise or the action. The head adds argument checks, `shape=`, `offset=`, 16-bit inputs,
    broadcasting and `sample_and_log_prob`. Entry `d` of the noise is random number
    `(row * samples + sample) * noise_size + d` of the key's stream.

    Args:
        name: the head's name in error messages.
        output_size: `size -> n`, the number of network outputs for `size` action dimensions.
        from_output: `(flat, size) -> params`, valid for any finite `flat`. If the head takes
            bounds it also gets `low=` and `high=`, each `[..., size]`, which default to -1 and 1.
        from_noise: `(params, noise) -> action`, one array of floats or integers.
        log_prob: `(params, action) -> [...]`, summed over the action's dimensions.
        noise: standard `"normal"`, `"uniform"` in the open interval (0, 1), or standard `"gumbel"`.
        noise_size: `params -> n`, how many random numbers one draw takes. The default is the
            length of the parameters' longest last axis.
        mode: `params -> action`, the greedy action. The default is the action at the median noise.
        entropy: `params -> [...]`. Without it, agents use `estimate_entropy`.
        kl: `(p, q) -> [...]`. Without it, use `estimate_kl`.
        traits: what else the head declares. `has_entropy` and `has_kl` are filled in.

    Returns:
        A hashable `Head`. Define it once: each call makes a new head, which compiles anew.

    Examples:
        >>> exponential = ps.heads.define(
        ...     "exponential",
        ...     output_size=lambda size: size,
        ...     from_output=lambda flat, size: jnp.exp(jnp.tanh(flat)),
        ...     noise="uniform",
        ...     from_noise=lambda rate, uniform: -jnp.log(uniform) / rate,
        ...     log_prob=lambda rate, action: (jnp.log(rate) - rate * action).sum(-1),
        ... )
        >>> exponential.sample(jax.random.key(0), jnp.ones((4, 2)), shape=3).shape
        (3, 4, 2)
    """
    if not isinstance(name, str) or not name.isidentifier():
        raise value_error(f"name must be one word, such as 'laplace', got {name!r}")
    if noise not in _NOISES:
        raise value_error(f"noise must be one of {', '.join(_NOISES)}, got {noise!r}")
    if not isinstance(traits := Traits() if traits is None else traits, Traits):
        raise type_error(f"traits must be a ps.heads.Traits, got {traits!r}")
    formulas = _Formulas(
        output_size=_users("output_size", output_size),
        from_output=_users("from_output", from_output),
        from_noise=_users("from_noise", from_noise),
        log_prob=_users("log_prob", log_prob),
        noise=noise,
        noise_size=_longest_axis if noise_size is None else _users("noise_size", noise_size),
        mode=None if mode is None else _users("mode", mode),
        entropy=no_closed_form("entropy") if entropy is None else _users("entropy", entropy),
        kl=no_closed_form("kl") if kl is None else _users("kl", kl),
    )

    def bound(f: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: f(formulas, *arguments)

    kit = Kit(
        f"{__package__}.{name}",
        None,
        _validate,
        "the parameters, whose arrays have batch axes `[...]`",
        draw_shape=lambda given: (),  # Only the formulas know it, so they check it.
        as_action=as_array,
        action_doc="actions, with leading axes `[{}]`",
    )
    with_output = kit.from_output_and_bounds if traits.takes_bounds else kit.from_output
    head: Any = _Defined(
        name,
        dataclasses.replace(traits, has_entropy=entropy is not None, has_kl=kl is not None),
        kit.sample(bound(_sample)),
        kit.sample_and_log_prob(bound(_sample_and_log_prob)),
        kit.log_prob(bound(_log_prob)),
        kit.entropy(bound(_entropy)),
        kit.kl(bound(_kl)),
        kit.mode(bound(_mode)),
        kit.output_size(lambda size: as_count("the output size", formulas.output_size(size))),
        with_output(bound(_from_output)),
    )
    return head


class _Defined:
    def __init__(self, name: str, traits: Traits, *functions: Callable[..., Any]) -> None:
        self.__name__, self.traits = name, traits
        vars(self).update({f.__name__: f for f in functions})

    def __repr__(self) -> str:
        return f"<head {self.__name__}>"


class _Formulas(NamedTuple):
    output_size: Callable[..., Any]
    from_output: Callable[..., Any]
    from_noise: Callable[..., Any]
    log_prob: Callable[..., Any]
    noise: str
    noise_size: Callable[..., Any]
    mode: Callable[..., Any] | None
    entropy: Callable[..., Any]
    kl: Callable[..., Any]


def _users(name: str, f: Any) -> Callable[..., Any]:
    if not callable(f):
        raise type_error(f"{name} must be a function, got {f!r}")

    def call(*arguments: Any, **keywords: Any) -> Any:
        with user_code():
            return f(*arguments, **keywords)

    return call


def _longest_axis(params: PyTree) -> int:
    return max(x.shape[-1] if x.ndim else 1 for x in jax.tree.leaves(params))


class _Given(NamedTuple):
    """Parameters whose leaves are floating-point arrays, with batch axes that broadcast."""

    params: PyTree

    @property
    def batch(self) -> Shape:
        return np.broadcast_shapes(*(x.shape[:-1] for x in jax.tree.leaves(self.params)))

    @property
    def shape(self) -> Shape:
        return (*self.batch, _longest_axis(self.params))

    def computed(self, leading: Shape, *others: Array) -> list[Any]:
        """The parameters and `others`, in one computing dtype, with these leading axes."""
        leaves, structure = jax.tree.flatten(self.params)
        arrays = [jnp.atleast_1d(x) for x in promote(*leaves, *others)]
        rows = (x.sum(-1, keepdims=True) for x in arrays)
        like = functools.reduce(broadcast_like, rows, jnp.zeros((*leading, 1)))
        arrays = [broadcast_like(x, like) for x in arrays]
        return [jax.tree.unflatten(structure, arrays[: len(leaves)]), *arrays[len(leaves) :]]


def _validate(params: PyTree, name: str) -> _Given:
    def leaf(path: Any, x: ArrayLike) -> Array:
        array = as_float(label := name + jax.tree_util.keystr(path), x)
        check_no_nan(**{label: array})
        return array

    given = _Given(jax.tree.map_with_path(leaf, params, is_leaf=lambda x: isinstance(x, list)))
    shapes = [x.shape for x in jax.tree.leaves(given)]
    try:
        batch = given.batch if any(shapes) else None
    except ValueError:
        batch = None
    if batch is None:
        raise value_error(
            f"{name} must hold arrays [..., n] whose batch axes broadcast, got shapes {shapes}"
        )
    for path, x in jax.tree.leaves_with_path(given.params):
        check_per_row(name + jax.tree_util.keystr(path), x.shape, batch, x.shape[-1:])
    return given


def _as_draws(name: str, action: Any, given: _Given, leading: Shape) -> Array:
    """A formula's actions, in the parameters' dtype or as int32 with -1 in a row with NaN."""
    if not isinstance(action, jax.Array) or action.shape[: len(leading)] != leading:
        found = jax.tree.map(jnp.shape, action)
        raise value_error(f"{name} must return one array with leading axes {leading}, got {found}")
    if jnp.issubdtype(action.dtype, jnp.floating):
        return action.astype(jnp.result_type(*jax.tree.leaves(given)))
    nans = (jnp.isnan(x).any(-1) for x in jax.tree.leaves(given.computed(leading)))
    return where_rows(functools.reduce(jnp.logical_or, nans), -1, action.astype(jnp.int32))


def _one_each(
    name: str, formula: Callable[..., Array], given: _Given, leading: Shape, *others: Array
) -> Array:
    def checked(*arguments: PyTree) -> Array:
        if jnp.shape(result := formula(*arguments)) != leading:
            raise value_error(
                f"{name} must return one number for each row, {leading}, got shape "
                f"{jnp.shape(result)}; sum it over the action's dimensions"
            )
        return result

    return nan_safe(checked, *given.computed(leading, *others), axes=1)


def _noise_shape(formulas: _Formulas, given: _Given) -> Shape:
    size = formulas.noise_size(given.computed(given.batch)[0])
    return (*given.batch, as_count("the noise size", size, least=1))


def _at_noise(formulas: _Formulas, given: _Given, noise: Array) -> Array:
    def draw(params: PyTree, noise: Array) -> Array:
        return _as_draws("from_noise", formulas.from_noise(params, noise), given, noise.shape[:-1])

    return nan_safe(draw, *given.computed(noise.shape[:-1], noise), axes=1)


def _at_median(formulas: _Formulas, given: _Given) -> Array:
    median = jnp.full(_noise_shape(formulas, given), _NOISES[formulas.noise][1], jnp.float32)
    return _at_noise(formulas, given, median)


@jax.jit(static_argnums=0)
def _sample(formulas: _Formulas, request: DrawRequest, given: _Given) -> Array:
    shape = _noise_shape(formulas, given)
    check_draw_size(request.shape + shape)
    return _at_noise(formulas, given, _NOISES[formulas.noise][0](request, shape))


@jax.jit(static_argnums=0)
def _sample_and_log_prob(
    formulas: _Formulas, request: DrawRequest, given: _Given
) -> tuple[Array, Array]:
    action = _sample(formulas, request, given)
    return action, _log_prob(formulas, given, action)


@jax.jit(static_argnums=0)
def _log_prob(formulas: _Formulas, given: _Given, action: Array) -> Array:
    draw = jax.eval_shape(functools.partial(_at_median, formulas), given)
    check_ends_with("action", action, draw.shape)
    leading = action.shape[: action.ndim - draw.ndim] + given.batch
    if jnp.issubdtype(draw.dtype, jnp.floating):
        action = upcast(as_float("action", action))
        check_no_nan(action=action)
        entries = action.reshape(*leading, math.prod(action.shape[len(leading) :]))

        def log_prob(params: PyTree, entries: Array) -> Array:
            return formulas.log_prob(params, entries.reshape(action.shape))

        return _one_each("log_prob", log_prob, given, leading, entries)
    if jnp.issubdtype(action.dtype, jnp.inexact):
        raise type_error(f"action must hold integers, got dtype {action.dtype}")
    return _one_each("log_prob", lambda params: formulas.log_prob(params, action), given, leading)


@jax.jit(static_argnums=0)
def _entropy(formulas: _Formulas, given: _Given) -> Array:
    return _one_each("entropy", formulas.entropy, given, given.batch)


@jax.jit(static_argnums=0)
def _kl(formulas: _Formulas, p: _Given, q: _Given) -> Array:
    both = _Given((p.params, q.params))
    return non_negative(_one_each("kl", lambda pair: formulas.kl(*pair), both, both.batch))


@jax.jit(static_argnums=0)
def _mode(formulas: _Formulas, given: _Given) -> Array:
    if formulas.mode is None:
        return _at_median(formulas, given)
    return _as_draws("mode", formulas.mode(*given.computed(given.batch)), given, given.batch)


def _from_output(formulas: _Formulas, flat: Array, size: int, *bounds: Any) -> PyTree:
    shape = (*flat.shape[:-1], size)
    named = representable_bounds(shape, flat.dtype, *bounds)._asdict() if bounds else {}
    return _params(formulas, flat, size, named)


@jax.jit(static_argnums=(0, 2))
def _params(formulas: _Formulas, flat: Array, size: int, bounds: dict[str, Array]) -> PyTree:
    def params(wide: Array) -> PyTree:
        batch = flat.shape[:-1]
        given = _validate(formulas.from_output(wide, size, **bounds), "params")
        if given.batch != batch[len(batch) - len(given.batch) :]:
            raise value_error(
                f"from_output must return arrays [..., n] with the batch axes {batch} and one more "
                f"axis, got shapes {jax.tree.map(jnp.shape, given.params)}"
            )
        return jax.tree.map(lambda x: x.astype(flat.dtype), given.computed(batch)[0])

    return nan_safe(params, upcast(flat), axes=1)
