"""Rows for categorical samples and normal draws."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import policysample as ps
from benchmarks.case import (
    KEY_IMPLS,
    Case,
    Contender,
    Race,
    checked_rows,
    copy_floor,
    keys,
    named_sizes,
    over_rows,
    read_floor,
    standard_normal,
)

_NORMALS_A_ROW = 256


def categorical(rows: int, classes: int, dtype: str = "float32", *, draws: int = 1) -> Case:
    """The error is the uniform's largest distance from its class's interval of the CDF."""
    shape = named_sizes(dtype, rows=rows, classes=classes) + f", {draws} draws" * (draws > 1)
    build = functools.partial(_categorical_race, rows, classes, dtype, draws)
    return Case("categorical sample", shape, build)


def normal(count: int) -> Case:
    """The error is the largest distance from Box-Muller in float64."""
    return Case("normal draws", named_sizes(numbers=count), functools.partial(_normal_race, count))


def _categorical_race(rows: int, classes: int, dtype: str, draws: int, mapped: bool) -> Race:
    logits = standard_normal((rows, classes), dtype)
    key = keys(KEY_IMPLS[0], rows, mapped)
    samples = (draws,) if draws > 1 else ()

    def ours(key: jax.Array, x: jax.Array) -> jax.Array:
        return ps.categorical.sample(key, x, shape=samples)

    def gumbel_max(key: jax.Array, x: jax.Array) -> jax.Array:
        # 16-bit noise would be faster, but draws from the wrong distribution.
        return jax.random.categorical(key, x.astype(jnp.float32), shape=samples + x.shape[:-1])

    def error(actions: jax.Array) -> float:
        by_row = actions if mapped else jnp.moveaxis(actions, -1, 0)
        chosen = checked_rows(by_row.reshape(rows, draws)).astype(int)
        cdf = np.pad(special.softmax(checked_rows(logits), -1).cumsum(-1), [(0, 0), (1, 0)])
        low, high = (np.take_along_axis(cdf, chosen + i, -1) for i in (0, 1))
        uniforms = _uniforms(key, rows, draws)
        return float(np.maximum(low - uniforms, uniforms - high).max(initial=0))

    def in_distrax(distrax: Any, key: jax.Array, x: jax.Array) -> jax.Array:
        def draw(key: jax.Array, x: jax.Array) -> jax.Array:
            return distrax.Categorical(x.astype(jnp.float32)).sample(seed=key, sample_shape=samples)

        return over_rows(draw, mapped)(key, x)

    def multinomial(torch: Any, x: Any) -> Any:
        return torch.multinomial(x.softmax(-1, dtype=torch.float32), draws, replacement=True)

    peers = {
        impl: Contender(over_rows(gumbel_max, mapped), [keys(impl, rows, mapped), logits])
        for impl in KEY_IMPLS
    }
    sampler = Contender(over_rows(ours, mapped), [key, logits], error)
    others = Contender(multinomial, [logits]), Contender(in_distrax, [key, logits])
    return Race(sampler, peers, read_floor(logits), *others)


def _normal_race(count: int, mapped: bool) -> Race:
    width = min(count, _NORMALS_A_ROW)
    rows = count // width
    shape = (width,) if mapped else (count,)
    key = keys(KEY_IMPLS[0], rows, mapped)

    def error(draws: jax.Array) -> float:
        pairs = _uniforms(key, rows, width).reshape(-1, 2)
        radius, angle = np.sqrt(-2 * np.log(pairs[:, :1].clip(1e-7))), 2 * np.pi * pairs[:, 1:]
        expected = radius * np.hstack([np.sin(angle), np.cos(angle)])
        return float(
            np.abs(checked_rows(draws.reshape(rows, width)).ravel() - expected.ravel()).max()
        )

    def drawing(normal: Any) -> Any:
        return over_rows(lambda key: normal(key, shape), mapped)

    peers = {
        impl: Contender(drawing(jax.random.normal), [keys(impl, rows, mapped)])
        for impl in KEY_IMPLS
    }
    like = jnp.zeros(count)
    ours = Contender(drawing(ps.random.normal), [key], error)

    def in_distrax(distrax: Any, key: jax.Array) -> jax.Array:
        return drawing(lambda key, s: distrax.Normal(0.0, 1.0).sample(seed=key, sample_shape=s))(
            key
        )

    others = Contender(lambda t, x: t.randn_like(x), [like]), Contender(in_distrax, [key])
    return Race(ours, peers, copy_floor(like), *others)


def _uniforms(key: jax.Array, rows: int, width: int) -> np.ndarray:
    if key.shape:
        return checked_rows(jax.vmap(lambda key: ps.random.uniform(key, width))(key))
    return checked_rows(ps.random.uniform(key, (rows, width)))
