"""Streams that users make side by side must not resemble each other."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import policysample as ps
from tests.random.kinds import KINDS
from tests.support import SIGNIFICANCE

COUNT, WORDS = 2**14, 4


def neighbours(make):
    return lambda i: (make(i), make(i + 1))


def relatives(make):
    def family(i):
        key = make(i)
        return key, *ps.random.split(key), ps.random.fold_in(key, 0), ps.random.fold_in(key, 1)

    return family


def jax_relatives(impl):
    def family(i):
        key = jax.random.key(i, impl=impl)
        return key, *jax.random.split(key), jax.random.fold_in(key, 7)

    return family


FAMILIES = {
    "seeds": neighbours(ps.random.stream),
    "jax seeds": neighbours(jax.random.key),
    "subsequences": neighbours(lambda i: ps.random.stream(3, i)),
    "folded counts": neighbours(lambda i: ps.random.fold_in(ps.random.stream(3), i)),
    "children of skipped streams": neighbours(
        lambda i: ps.random.split(ps.random.skip(ps.random.stream(3), i))[i % 2]
    ),
    **{f"{kind} children": relatives(KINDS[kind]) for kind in ("stream", "threefry2x32", "rbg")},
    **{f"jax's {impl} children": jax_relatives(impl) for impl in ("threefry2x32", "philox4x32")},
}


def assert_uncorrelated(columns):
    """No two columns correlate, by a bound that allows for the number of pairs."""
    pairs = np.corrcoef(columns.T)[np.triu_indices(columns.shape[1], 1)]
    limit = stats.norm.isf(SIGNIFICANCE / 2 / len(pairs)) / np.sqrt(len(columns))
    assert np.abs(pairs).max() < limit


@pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)
@pytest.mark.slow
def test_related_keys_are_uncorrelated(family):
    def draws(i):
        keys = jax.tree.map(lambda *parts: jnp.stack(parts), *family(i))
        return jax.vmap(lambda key: ps.random.bits(key, WORDS))(keys).ravel()

    words = np.asarray(jax.jit(jax.vmap(draws))(2 * np.arange(COUNT)))
    # Whole words weigh the high bits; uniforms read the low 23.
    assert_uncorrelated(np.hstack([words, words % 2**23, words % 2]))


def test_adjacent_rows_are_independent():
    key = jax.random.key(0)
    actions = np.asarray(ps.categorical.sample(key, np.zeros((COUNT, 2, 4))))
    assert stats.chisquare(np.bincount(actions @ [4, 1], minlength=16)).pvalue > SIGNIFICANCE
    noise = np.asarray(ps.normal.sample(key, ps.normal.Params(np.zeros((COUNT, 4, 3)), 0.0)))
    assert_uncorrelated(noise.reshape(COUNT, -1))
    assert_uncorrelated(stats.rankdata(np.abs(noise.reshape(COUNT, -1)), axis=0))
