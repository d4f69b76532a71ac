"""Prioritized replay against a plain array of priorities, in float64."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import stats

import policysample as ps
from policysample import replay
from policysample.replay._buffer import period
from tests.support import SIGNIFICANCE, assert_close, assert_equal, quick_jit, raises
from tests.test_replay import ENVS, GAMMA, KEY, empty, experience, plain_transition

# 300 priorities make a tree of three levels.
LENGTH, STEPS, BETA, N_STEP, FRAMES = 100, 260, 0.4, 3, 4
PERIOD = period(jax.eval_shape(lambda: empty(LENGTH)))


@quick_jit
def draw_after_each_step(data, indices, priorities, added):
    def step(buffer, inputs):
        fields, index, priorities = inputs
        buffer = replay.set_priorities(replay.add(buffer, **fields), index, priorities)
        window = {"n_step": N_STEP, "frames": FRAMES}
        key = ps.random.fold_in(KEY, fields["action"][0])
        drawn = replay.sample_prioritized(key, buffer, 200, gamma=GAMMA, beta=BETA, **window)
        return buffer, (drawn, replay.size(buffer, **window))

    buffer = empty(LENGTH, prioritized=True)._replace(added=added)
    return lax.scan(step, buffer, (data, indices, priorities))[1]


def updates(seed):
    """Steps of all ages, some overwritten, repeated or not yet added, with any kind of priority."""
    rng = np.random.default_rng(seed)
    numbers = np.arange(STEPS)[:, None] * ENVS + rng.integers(-ENVS * LENGTH - 30, 9, (STEPS, 12))
    numbers[:, :3] = numbers[:, 3:4]
    priorities = np.exp(rng.normal(np.linspace(0, 3, STEPS)[:, None], 2, numbers.shape))
    odd = rng.choice([0, 0, 0, -1, np.nan, np.inf], numbers.shape)
    return numbers, np.where(rng.random(numbers.shape) < 0.3, odd, priorities).astype(np.float32)


def assert_drawn_at(chances, drawn):
    """Each draw, spread evenly over its share of the unit interval, is uniform."""
    rng, places = np.random.default_rng(0), []
    for p, i in zip(chances, drawn, strict=True):
        assert (p[i] > 0).all()
        places.append((p.cumsum()[i] - rng.random(len(i)) * p[i]) / p.sum())
    counts = np.histogram(np.concatenate(places), 200, (0, 1))[0]
    assert stats.chisquare(counts).pvalue > SIGNIFICANCE


@pytest.mark.parametrize(("ends", "cuts"), [(0, 0), (0.1, 0.05), (0.1, 0.6)])
def test_agrees_with_an_array_of_priorities(ends, cuts):
    data, (numbers, given) = experience(0, STEPS, ends, cuts), updates(1)
    (batches, indices, weights), sizes = jax.device_get(
        draw_after_each_step(data, numbers, given, np.int32(0))
    )
    priorities, largest, chances, drawn = np.zeros(STEPS * ENVS), 1.0, [], []
    for t, size in enumerate(sizes):
        priorities[t * ENVS : (t + 1) * ENVS], new = largest, {}
        for i, p in zip(numbers[t], given[t], strict=True):
            if max(t + 1 - LENGTH, 0) <= i // ENVS <= t and 0 <= p < np.inf:
                new[i], largest = max(new.get(i, 0), p), max(largest, p)
        priorities[list(new)] = list(new.values())
        if size == 0:
            assert np.isnan([weights[t], batches.reward[t], batches.discount[t]]).all()
            assert (indices[t] == -1).all()
            continue
        stop, p = (t + 1 - N_STEP) * ENVS, np.zeros_like(priorities)
        p[stop - size : stop] = priorities[stop - size : stop]
        assert_equal(indices[t], batches.action[t])
        assert_close(weights[t], (p[indices[t]] / p[p > 0].min()) ** -BETA)
        chances.append(p), drawn.append(indices[t])
    assert len(drawn) == STEPS - N_STEP
    assert_drawn_at(chances, drawn)
    for row, i in enumerate(indices[-1]):
        expected = plain_transition(data, *divmod(i, ENVS), N_STEP, FRAMES)
        for found, value in zip(batches, expected, strict=True):
            assert_close(found[-1, row], value)


@pytest.mark.parametrize("boundary", [PERIOD, 2**31 - PERIOD, 2**31])
def test_priorities_are_right_after_any_number_of_steps(boundary):
    data, (numbers, given) = experience(0, STEPS, 0.1, 0.2), updates(2)
    given[numbers < 0], first = np.nan, (boundary - 110) // LENGTH * LENGTH

    def as_index(numbers):
        return (first * ENVS + numbers.astype(np.int64)) % (PERIOD * ENVS)

    def run(*args):
        return jax.tree.map(lambda x: np.asarray(x)[LENGTH:], draw_after_each_step(data, *args)[0])

    batch, index, weight = run(numbers, given, np.int32(0))
    late = run(as_index(numbers), given, np.int32(first))
    jax.tree.map(assert_equal, late, (batch, as_index(index), weight))


def step_of(envs):
    no = jnp.zeros(envs, bool)
    return dict.fromkeys(("obs", "final_obs", "action", "terminated", "truncated"), no) | {
        "reward": no * 1.0
    }


def two_steps(envs):
    """A buffer from which indices 0 to `envs - 1` can be drawn."""
    step = step_of(envs)
    buffer = replay.init(
        obs=step["obs"], action=step["action"], capacity=2 * envs, prioritized=True
    )
    return replay.add(replay.add(buffer, **step), **step)


@pytest.mark.slow
def test_frequencies_are_right_after_a_million_updates():
    rng, envs = np.random.default_rng(0), 3000
    indices = np.stack([rng.permutation(envs)[:250] for _ in range(4000)])
    given = 10 ** rng.uniform(-6, 6, indices.shape).astype(np.float32)
    # What is left of the large priorities in any sum would swamp the small ones that end the run.
    small = rng.integers(0, 5, envs) * np.float32(1e-6)

    @jax.jit
    def run(indices, given, small):
        def update(buffer, inputs):
            return replay.set_priorities(buffer, *inputs), None

        def draw(buffer, inputs):
            buffer = lax.scan(update, buffer, inputs)[0]
            return buffer, replay.sample_prioritized(KEY, buffer, 200_000, gamma=GAMMA)[1:]

        last = [jnp.resize(x, indices.shape) for x in (jnp.arange(envs), small)]
        rounds = jax.tree.map(lambda *x: jnp.stack(x), [indices, given], last)
        return lax.scan(draw, two_steps(envs), rounds)[1]

    wide = np.ones(envs)
    for i, p in zip(indices, given, strict=True):
        wide[i] = p
    for p, index, weight in zip(
        (wide, small), *jax.device_get(run(indices, given, small)), strict=True
    ):
        assert_drawn_at([np.float64(p)], [index])
        np.testing.assert_allclose(weight, p[p > 0].min() / p[index], rtol=1e-5)


@quick_jit
def set_and_draw(index, priorities):
    buffer = replay.set_priorities(two_steps(2), index, priorities)
    return replay.sample_prioritized(KEY, buffer, 50, gamma=GAMMA, beta=0.25)


@pytest.mark.parametrize(
    ("index", "priorities", "message"),
    [
        ([0, 1], [1, -2], "set_priorities: a priority is negative, in row 1"),
        ([0, 1], [np.nan, 1], "set_priorities: a priority is NaN, in row 0"),
        ([0, 1], [1, np.inf], "set_priorities: a priority is above 1e+29, in row 1"),
        ([0, -1], [1, 1], "set_priorities: index -1 is not one that sample_prioritized gives"),
        ([0, 1], [0, 0], "sample_prioritized: every step that can be sampled has priority 0"),
    ],
)
def test_wrong_values_are_named_under_checked(index, priorities, message):
    with raises(ps.CheckError, message):
        ps.checked(set_and_draw)(np.int32(index), np.float32(priorities))


def test_the_extremes_of_priority():
    batch, index, weight = set_and_draw(np.int32([0, 1]), np.float32([0, 0]))
    assert np.isnan([batch.reward, batch.discount, weight]).all()
    assert_equal(index, np.full(50, -1))
    _, index, weight = set_and_draw(np.int32([0, 1]), np.float32([1e-31, 1e29]))
    assert_equal(index, np.ones(50))
    np.testing.assert_allclose(weight, 1e-15, rtol=1e-5)


@pytest.mark.parametrize(("x64", "rows"), [(False, 0), (True, 3)])
def test_dtypes_with_any_batch_and_inside_shard_map(x64, rows):
    def run(x):
        buffer = replay.set_priorities(two_steps(2), jnp.arange(rows), x[0].astype(jnp.bfloat16))
        _, index, weight = replay.sample_prioritized(KEY, buffer, rows, gamma=x[0], beta=x[0])
        return index, weight, replay.sample_sequences(KEY, buffer, rows, 1).reward[0]

    mesh = jax.make_mesh((1,), ("x",), (jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(run, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    with jax.enable_x64(x64):
        found = jax.eval_shape(mapped, np.ones(1))
    assert [(x.shape, x.dtype.name) for x in found] == [
        ((rows,), name) for name in ("int32", "float32", "float32")
    ]


def test_arguments_must_fit():
    plain, buffer = (jax.eval_shape(functools.partial(empty, prioritized=x)) for x in (False, True))
    with raises(ValueError, "replay.set_priorities: the buffer keeps no priorities"):
        replay.set_priorities(plain, [0], [1.0])
    with raises(ValueError, "replay.sample_prioritized: the buffer keeps no priorities"):
        replay.sample_prioritized(KEY, plain, 4, gamma=GAMMA)
    with raises(ValueError, "beta must be a scalar"):
        replay.sample_prioritized(KEY, buffer, 4, gamma=GAMMA, beta=np.ones(4))
    with raises(ValueError, "priorities must broadcast to shape (4,), got (4, 1)"):
        replay.set_priorities(buffer, np.arange(4), np.ones((4, 1)))
    with raises(TypeError, "index must hold integers"):
        replay.set_priorities(buffer, [0.5], [1.0])
    with raises(ValueError, "at most 2**28"):
        empty(2**27, prioritized=True)


def learning(buffer, seed):
    def step(buffer, key):
        buffer = replay.add(buffer, **step_of(5))
        batch, index, weight = replay.sample_prioritized(key, buffer, 4, gamma=GAMMA)
        return replay.set_priorities(buffer, index, batch.reward + index), (index, weight)

    return lax.scan(step, buffer, ps.random.split(ps.random.stream(seed), 9))


def fresh(_):
    no = np.zeros(5, bool)
    return replay.init(obs=no, action=no, capacity=4000, prioritized=True)


def largest_copy(program):
    shapes = re.findall(r"\[([\d,]+)\]\S* copy\(", program)
    return max(np.prod(np.int64(shape.split(","))) for shape in ["0", *shapes])


def test_a_learning_loop_stays_in_place_and_maps():
    results, seeds = [], np.arange(2)
    for over, seed in ((lambda f: f, seeds[1]), (jax.vmap, seeds)):
        buffer = quick_jit(over(fresh))(seed)
        compiled = quick_jit(over(learning), donate_argnums=0).lower(buffer, seed).compile()
        assert largest_copy(compiled.as_text()) < 250
        results.append(compiled(buffer, seed)[1])
    for alone, mapped in zip(*results, strict=True):
        assert_close(np.asarray(mapped)[1, 1:], np.asarray(alone)[1:])
