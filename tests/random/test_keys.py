import jax
import jax.numpy as jnp
import numpy as np
import pytest

import policysample as ps
from tests.random import reference
from tests.random.kinds import KINDS
from tests.support import assert_equal, raises

every_kind = pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)


def test_wide_seeds_give_different_streams():
    narrow, wide = ps.random.stream(5), ps.random.stream(5 + 2**32, 7 + 2**63)
    assert_equal(narrow.key, [5, 0])
    assert_equal(wide.key, [5, 1])
    assert_equal(wide.counter, [0, 0, 7, 2**31])


@pytest.mark.parametrize("seed", [-1, np.int8(-3), np.uint32(2**32 - 1), np.int64(-(2**40))])
def test_a_traced_seed_equals_a_python_one(seed):
    with jax.enable_x64():
        traced = jax.jit(ps.random.stream)(seed)
    assert_equal(traced.key, reference.to_words(int(seed), 2))
    assert_equal(ps.random.stream(seed).key, traced.key)


def test_the_counter_carries():
    block = ps.random.bits(ps.random.skip(ps.random.stream(0), 2**32), 4)
    assert_equal(block, [0x6AD0C5EC, 0xEA236249, 0x73A459F5, 0x074944B3])


@pytest.mark.parametrize("start", [0, 2**32 - 1, 2**64 - 1, 2**96 - 1, 2**128 - 1])
def test_skip_adds_in_128_bits(start):
    stream = ps.random.Stream([1, 2], reference.to_words(start, 4))
    for blocks in (0, 1, -1, 2**32 - 1, 2**127 + 2**64 + 5):
        assert_equal(ps.random.skip(stream, blocks).counter, reference.to_words(start + blocks, 4))


@every_kind
def test_children_are_of_the_same_kind(make):
    key = make(1)
    for child in (ps.random.split(key, 3)[2], ps.random.fold_in(key, 2)):
        assert type(child) is type(key)
        assert [*map(jax.typeof, jax.tree.leaves(child))] == [
            *map(jax.typeof, jax.tree.leaves(key))
        ]


@every_kind
def test_children_follow_the_documented_rule(make):
    key = make(1)
    children = {
        (b"split...", 2): ps.random.split(key, 3)[2],
        (b"fold_in.", 2**40): ps.random.fold_in(key, 2**40),
    }
    for (tag, index), child in children.items():
        expected = reference.child_words(ps.random.as_stream(key), tag, index)
        if isinstance(child, ps.random.Stream):
            assert_equal([*child.key, *child.counter], [*expected[:2], 0, 0, *expected[2:]])
        else:
            data = jax.random.key_data(child)
            assert_equal(data, expected[: len(data)])


@pytest.mark.parametrize("kind", sorted(KINDS.keys() - {"stream"}))
def test_a_jax_key_becomes_the_documented_stream(kind):
    key = ps.random.fold_in(KINDS[kind](1), 0)
    data = [*np.asarray(jax.random.key_data(key)), 0, 0]
    stream = ps.random.as_stream(key)
    assert_equal(stream.key, data[:2])
    assert_equal(stream.counter, [0, 0, data[2] ^ 0x2078616A, data[3] ^ 0x2E79656B])


@every_kind
def test_vmap_equals_a_loop(make):
    keys = ps.random.split(make(0), 3)
    assert_equal(
        jax.vmap(lambda k: ps.random.bits(k, 5))(keys), [ps.random.bits(k, 5) for k in keys]
    )


@every_kind
def test_draws_share_no_word_with_the_keys_children(make):
    key = make(0)
    children = [ps.random.split(key, 64), ps.random.fold_in(key, 0)]
    if not isinstance(key, ps.random.Stream):
        children += [jax.random.split(key, 64), jax.random.fold_in(key, 0)]
        children = [jax.random.bits(key, 64), *map(jax.random.key_data, children)]
    their_words = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(children)])
    assert np.intersect1d(ps.random.bits(key, 256), their_words).size == 0


def test_a_batch_of_streams_indexes_like_keys():
    streams = ps.random.split(ps.random.stream(0), 3)
    assert (len(streams), streams[1:].shape, streams[0].shape) == (3, (2,), ())
    with raises(TypeError, "one Stream has no length"):
        len(streams[0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ps.random.stream(2**64), ValueError, "seed must fit in 64 bits"),
        (lambda: ps.random.stream(1.5), TypeError, "seed must be one integer"),
        (lambda: ps.random.stream(jnp.arange(2)), TypeError, "use jax.vmap"),
        (lambda: ps.random.bits(0), TypeError, "jax.random.key(seed)"),
        (lambda: ps.random.bits(jax.random.split(jax.random.key(0))), ValueError, "one key"),
        (lambda: ps.random.bits(np.zeros(3, np.uint32)), ValueError, "shape (2,), got (3,)"),
        (lambda: ps.random.split(jax.random.key(0), -1), ValueError, "n must be at least 0"),
        (lambda: ps.random.split(jax.random.key(0), 2**32 + 1), ValueError, "at most 2**32"),
    ],
)
def test_bad_arguments(call, error, message):
    with raises(error, message):
        call()
