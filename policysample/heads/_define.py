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
from policysample.heads._kit import DrawRequest, Kit
from policysample.heads._protocol import Head, Traits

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
        output_size=_user_formula("output_size", output_size),
        from_output=_user_formula("from_output", from_output),
        from_noise=_user_formula("from_noise", from_noise),
        log_prob=_user_formula("log_prob", log_prob),
        noise=noise,
        noise_size=_longest_axis if noise_size is None else _user_formula("noise_size", noise_size),
        mode=None if mode is None else _user_formula("mode", mode),
        entropy=no_closed_form("entropy") if entropy is None else _user_formula("entropy", entropy),
        kl=no_closed_form("kl") if kl is None else _user_formula("kl", kl),
    )

    def with_formulas(f: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arguments: f(formulas, *arguments)

    kit = Kit(
        f"{__package__}.{name}",
        None,
        _validate,
        "the parameters, whose arrays have batch axes `[...]`",
        draw_shape=lambda valid: (),  # Only the formulas know it, so they check it.
        as_action=as_array,
        action_doc="actions, with leading axes `[{}]`",
    )
    with_output = kit.from_output_and_bounds if traits.takes_bounds else kit.from_output
    head: Any = _Defined(
        name,
        dataclasses.replace(traits, has_entropy=entropy is not None, has_kl=kl is not None),
        kit.sample(with_formulas(_sample)),
        kit.sample_and_log_prob(with_formulas(_sample_and_log_prob)),
        kit.log_prob(with_formulas(_log_prob)),
        kit.entropy(with_formulas(_entropy)),
        kit.kl(with_formulas(_kl)),
        kit.mode(with_formulas(_mode)),
        kit.output_size(lambda size: as_count("the output size", formulas.output_size(size))),
        with_output(with_formulas(_from_output)),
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


def _user_formula(name: str, f: Any) -> Callable[..., Any]:
    if not callable(f):
        raise type_error(f"{name} must be a function, got {f!r}")

    def call(*arguments: Any, **keywords: Any) -> Any:
        with user_code():
            return f(*arguments, **keywords)

    return call


def _longest_axis(params: PyTree) -> int:
    return max(x.shape[-1] if x.ndim else 1 for x in jax.tree.leaves(params))


class _Valid(NamedTuple):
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


def _validate(params: PyTree, name: str) -> _Valid:
    def leaf(path: Any, x: ArrayLike) -> Array:
        array = as_float(label := name + jax.tree_util.keystr(path), x)
        check_no_nan(**{label: array})
        return array

    valid = _Valid(jax.tree.map_with_path(leaf, params, is_leaf=lambda x: isinstance(x, list)))
    shapes = [x.shape for x in jax.tree.leaves(valid)]
    try:
        batch = valid.batch if any(shapes) else None
    except ValueError:
        batch = None
    if batch is None:
        raise value_error(
            f"{name} must hold arrays [..., n] whose batch axes broadcast, got shapes {shapes}"
        )
    for path, x in jax.tree.leaves_with_path(valid.params):
        check_per_row(name + jax.tree_util.keystr(path), x.shape, batch, x.shape[-1:])
    return valid


def _as_draws(name: str, action: Any, valid: _Valid, leading: Shape) -> Array:
    """A formula's actions, in the parameters' dtype or as int32 with -1 in a row with NaN."""
    if not isinstance(action, jax.Array) or action.shape[: len(leading)] != leading:
        shapes = jax.tree.map(jnp.shape, action)
        raise value_error(f"{name} must return one array with leading axes {leading}, got {shapes}")
    if jnp.issubdtype(action.dtype, jnp.floating):
        return action.astype(jnp.result_type(*jax.tree.leaves(valid)))
    nans = (jnp.isnan(x).any(-1) for x in jax.tree.leaves(valid.computed(leading)))
    return where_rows(functools.reduce(jnp.logical_or, nans), -1, action.astype(jnp.int32))


def _per_row(
    name: str, formula: Callable[..., Array], valid: _Valid, leading: Shape, *others: Array
) -> Array:
    def checked(*arguments: PyTree) -> Array:
        if jnp.shape(result := formula(*arguments)) != leading:
            raise value_error(
                f"{name} must return one number for each row, {leading}, got shape "
                f"{jnp.shape(result)}; sum it over the action's dimensions"
            )
        return result

    return nan_safe(checked, *valid.computed(leading, *others), axes=1)


def _noise_shape(formulas: _Formulas, valid: _Valid) -> Shape:
    size = formulas.noise_size(valid.computed(valid.batch)[0])
    return (*valid.batch, as_count("the noise size", size, least=1))


def _at_noise(formulas: _Formulas, valid: _Valid, noise: Array) -> Array:
    def draw(params: PyTree, noise: Array) -> Array:
        return _as_draws("from_noise", formulas.from_noise(params, noise), valid, noise.shape[:-1])

    return nan_safe(draw, *valid.computed(noise.shape[:-1], noise), axes=1)


def _at_median(formulas: _Formulas, valid: _Valid) -> Array:
    median = jnp.full(_noise_shape(formulas, valid), _NOISES[formulas.noise][1], jnp.float32)
    return _at_noise(formulas, valid, median)


@jax.jit(static_argnums=0)
def _sample(formulas: _Formulas, request: DrawRequest, valid: _Valid) -> Array:
    shape = _noise_shape(formulas, valid)
    check_draw_size(request.shape + shape)
    return _at_noise(formulas, valid, _NOISES[formulas.noise][0](request, shape))


@jax.jit(static_argnums=0)
def _sample_and_log_prob(
    formulas: _Formulas, request: DrawRequest, valid: _Valid
) -> tuple[Array, Array]:
    action = _sample(formulas, request, valid)
    return action, _log_prob(formulas, valid, action)


@jax.jit(static_argnums=0)
def _log_prob(formulas: _Formulas, valid: _Valid, action: Array) -> Array:
    draw = jax.eval_shape(functools.partial(_at_median, formulas), valid)
    check_ends_with("action", action, draw.shape)
    leading = action.shape[: action.ndim - draw.ndim] + valid.batch
    if jnp.issubdtype(draw.dtype, jnp.floating):
        action = upcast(as_float("action", action))
        check_no_nan(action=action)
        entries = action.reshape(*leading, math.prod(action.shape[len(leading) :]))

        def log_prob(params: PyTree, entries: Array) -> Array:
            return formulas.log_prob(params, entries.reshape(action.shape))

        return _per_row("log_prob", log_prob, valid, leading, entries)
    if jnp.issubdtype(action.dtype, jnp.inexact):
        raise type_error(f"action must hold integers, got dtype {action.dtype}")
    return _per_row("log_prob", lambda params: formulas.log_prob(params, action), valid, leading)


@jax.jit(static_argnums=0)
def _entropy(formulas: _Formulas, valid: _Valid) -> Array:
    return _per_row("entropy", formulas.entropy, valid, valid.batch)


@jax.jit(static_argnums=0)
def _kl(formulas: _Formulas, p: _Valid, q: _Valid) -> Array:
    both = _Valid((p.params, q.params))
    return non_negative(_per_row("kl", lambda pair: formulas.kl(*pair), both, both.batch))


@jax.jit(static_argnums=0)
def _mode(formulas: _Formulas, valid: _Valid) -> Array:
    if formulas.mode is None:
        return _at_median(formulas, valid)
    return _as_draws("mode", formulas.mode(*valid.computed(valid.batch)), valid, valid.batch)


def _from_output(formulas: _Formulas, flat: Array, size: int, *bounds: Any) -> PyTree:
    shape = (*flat.shape[:-1], size)
    named = representable_bounds(shape, flat.dtype, *bounds)._asdict() if bounds else {}
    return _params(formulas, flat, size, named)


@jax.jit(static_argnums=(0, 2))
def _params(formulas: _Formulas, flat: Array, size: int, bounds: dict[str, Array]) -> PyTree:
    def params(wide: Array) -> PyTree:
        batch = flat.shape[:-1]
        valid = _validate(formulas.from_output(wide, size, **bounds), "params")
        if valid.batch != batch[len(batch) - len(valid.batch) :]:
            raise value_error(
                f"from_output must return arrays [..., n] with the batch axes {batch} and one more "
                f"axis, got shapes {jax.tree.map(jnp.shape, valid.params)}"
            )
        return jax.tree.map(lambda x: x.astype(flat.dtype), valid.computed(batch)[0])

    return nan_safe(params, upcast(flat), axes=1)
