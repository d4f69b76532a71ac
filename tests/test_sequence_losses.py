"""The losses of language-model RL, against float64 loops over sequences and tokens."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import policysample as ps
from policysample import losses
from tests.support import (
    as_float64,
    assert_close,
    assert_equal,
    gradient,
    inf,
    nan,
    normals,
    raises,
)

# Square, so that advantages laid along the wrong axis would fit too.
OLD, MOVES, PER_TOKEN = normals(3, 8, 8) - np.float32([[[5]], [[0]], [[0]]])
NEW = OLD + 0.8 * MOVES
PER_SEQUENCE = np.float32([1, -2, 0.5, -1, 3, -0.5, 2, -1.5])
KEPT = normals(8, 8, seed=1) > -0.5
KEPT[2] = False
LOW, HIGH, DUAL = 0.1, 0.3, 2.0
CLIPS = {"clip": LOW, "clip_high": HIGH}


def padded(x):
    return np.where(KEPT, x, np.resize(np.float32([nan, inf, -inf]), KEPT.shape))


def clamp(ratio):
    return min(max(ratio, 1 - LOW), 1 + HIGH)


def surrogate(ratio, advantage):
    return min(ratio * advantage, clamp(ratio) * advantage)


# Each paper's objective for token `t`, from the sequence's kept log-probabilities. `fixed` equals
# `new`, and stands for it behind a stop-gradient.
def dual_clip_objective(new, fixed, old, advantage, t):
    clipped = surrogate(math.exp(new[t] - old[t]), advantage)
    return max(clipped, DUAL * advantage) if advantage < 0 else clipped


def gspo_objective(new, fixed, old, advantage, t):
    return surrogate(np.exp(new - old).prod() ** (1 / len(new)), advantage)


def gspo_token_objective(new, fixed, old, advantage, t):
    ratio = np.exp(fixed - old).prod() ** (1 / len(new))
    return surrogate(ratio * math.exp(new[t] - fixed[t]), advantage)


def cispo_objective(new, fixed, old, advantage, t):
    return clamp(math.exp(fixed[t] - old[t])) * advantage * new[t]


def terms_by_loops(objective, new, advantages):
    terms = np.zeros(KEPT.shape)
    for row, kept in enumerate(KEPT):
        sequence = [as_float64(x)[row, kept] for x in (new, NEW, OLD)]
        for t, column in enumerate(np.flatnonzero(kept)):
            terms[row, column] = -objective(*sequence, float(advantages[row, column]), t)
    return terms


def aggregate_by_loops(terms, mode, normalizer=None):
    rows = [list(row[kept]) for row, kept in zip(as_float64(terms), KEPT, strict=True) if any(kept)]
    parts = {
        "token_mean": [term for row in rows for term in row],
        "sequence_mean": [sum(row) / len(row) for row in rows],
        "sequence_sum": [sum(row) for row in rows],
    }[mode]
    return sum(parts) / (normalizer or len(parts))


def differences(f, x):
    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([(f(x + step) - f(x - step)) / 2e-6 for step in steps], x.shape)


def dual_clipped(*arrays, **options):
    return losses.ppo_policy(*arrays, dual_clip=DUAL, **options)


def test_the_ratios_lie_on_every_side_of_the_clips():
    token_sides = np.digitize(np.exp(NEW - OLD), [1 - LOW, 1 + HIGH, DUAL])
    means = np.ma.array(NEW - OLD, mask=~KEPT).mean(-1, keepdims=True).filled(0)
    sequence_sides = np.digitize(np.exp(means), [1 - LOW, 1 + HIGH]) + 0 * token_sides
    for sign in (KEPT & (PER_TOKEN < 0), KEPT & (PER_TOKEN > 0)):
        assert set(token_sides[sign]) == {0, 1, 2, 3}
        assert set(sequence_sides[sign]) == {0, 1, 2}


@pytest.mark.parametrize(
    ("f", "objective", "advantages"),
    [
        (dual_clipped, dual_clip_objective, PER_TOKEN),
        (losses.gspo, gspo_objective, PER_SEQUENCE),
        (losses.gspo, gspo_token_objective, PER_TOKEN),
        (losses.cispo, cispo_objective, PER_SEQUENCE[:, None]),
    ],
)
def test_values_and_gradients_are_the_papers(f, objective, advantages):
    def loss(*arrays):
        terms = f(*arrays, **CLIPS, where=KEPT)
        return losses.aggregate(terms, KEPT, mode="sequence_mean"), terms

    def expected(new):
        return terms_by_loops(objective, new, np.broadcast_to(advantages.reshape(8, -1), (8, 8)))

    inputs = padded(advantages) if advantages is PER_TOKEN else advantages
    grads, terms = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(
        padded(NEW), padded(OLD), inputs
    )
    assert_close(terms, expected(NEW))
    assert_close(
        grads[0], differences(lambda x: aggregate_by_loops(expected(x), "sequence_mean"), NEW)
    )
    assert not any(np.any(x) for x in grads[1:])


@pytest.mark.parametrize("mode", ["token_mean", "sequence_mean", "sequence_sum"])
def test_aggregate(mode):
    @jax.jit
    def both(terms, where, normalizer):
        f = jax.value_and_grad(losses.aggregate)
        return f(terms, where, mode=mode), f(terms, where, mode=mode, normalizer=normalizer)

    for (value, grads), normalizer in zip(both(padded(NEW), KEPT, 64), (None, 64), strict=True):
        assert_close(value, aggregate_by_loops(NEW, mode, normalizer))
        units = np.eye(64).reshape(64, 8, 8)
        assert_close(grads.ravel(), [aggregate_by_loops(x, mode, normalizer) for x in units])
    assert not any(np.any(x) for x in jax.tree.leaves(both(nan * NEW, KEPT & False, 0)))
    assert np.isnan(both(NEW, KEPT, 0)[1][0])
    assert_equal(both(3e38 + 0 * NEW, KEPT, 64)[0][1], both(NEW, KEPT, 64)[0][1])


def test_importance_weights():
    choices = [(level, mode) for level in ("token", "sequence") for mode in ("truncate", "mask")]

    def every_choice(*arrays):
        options = {"low": 0.5, "high": 3.0, "where": KEPT}
        actual = [
            losses.importance_weights(*arrays, level=a, mode=b, **options) for a, b in choices
        ]
        return sum(actual).sum(), actual

    grads, actual = jax.jit(jax.grad(every_choice, (0, 1), has_aux=True))(padded(NEW), padded(OLD))
    assert not np.any(grads)
    for (level, mode), weights in zip(choices, actual, strict=True):
        expected, ratios = np.zeros(KEPT.shape), np.exp(as_float64(NEW) - OLD)
        for row, t in np.argwhere(KEPT):
            ratio = ratios[row, t] if level == "token" else ratios[row, KEPT[row]].prod()
            limited = min(max(ratio, 0.5), 3.0)
            expected[row, t] = limited if mode == "truncate" or limited == ratio else 0
        assert_close(weights, expected)


def test_packed_sequences_give_what_they_do_in_rows_of_their_own():
    @jax.jit
    def everything(new, old, advantages, where, **packed):
        def loss(new):
            terms = losses.gspo(new, old, advantages, **CLIPS, where=where, **packed)
            modes = ("sequence_mean", "sequence_sum", "token_mean")
            means = [losses.aggregate(terms, where, mode=mode, **packed) for mode in modes]
            return means[0], (terms, means)

        grads, (terms, means) = jax.grad(loss, has_aux=True)(new)
        weights = losses.importance_weights(new, old, level="sequence", where=where, **packed)
        return jnp.stack([grads, terms, weights]), jnp.stack(means)

    # Two rows of four sequences, whose tokens are shuffled. Both rows use the same ids.
    order = np.random.default_rng(0).permutation(32)
    arrays, ids = (padded(NEW), padded(OLD), PER_TOKEN, KEPT), np.tile([7, 0, -3, 2**30], 2)

    def packed(x):
        return x.reshape(*x.shape[:-2], 2, 32)[..., order]

    ids = packed(ids[:, None].repeat(8, 1))
    actual, (per_token, means) = (
        everything(*map(packed, arrays), segment_ids=ids),
        everything(*arrays),
    )
    assert_close(actual[0], packed(per_token))
    assert_close(actual[1], means)
    assert_close(means[0], aggregate_by_loops(per_token[1], "sequence_mean"))

    with_nan = NEW.copy()
    with_nan[0, KEPT[0].argmax()] = nan
    terms = everything(*map(packed, (with_nan, *arrays[1:])), segment_ids=ids)[0][1]
    assert_equal(np.isnan(terms), packed(KEPT & (np.arange(8) == 0)[:, None]))


def test_the_default_clips_are_the_papers():
    @jax.jit
    def ratios(log_ratios, signs):
        def gspo(**clips):
            return -losses.gspo(log_ratios, 0 * log_ratios, signs, **clips) / signs

        cispo = losses.cispo(0 * signs - 1, -log_ratios - 1, signs, clip_high=0.05) / signs
        return jnp.hstack([gspo(), gspo(clip=0.01), gspo(clip_high=0.02), cispo])

    expected = [[1 + 4e-4, 1.01, 1.02, 1.05], [1 - 3e-4, 0.99, 1 - 3e-4, math.exp(-2)]]
    assert_close(ratios(np.float32([[2], [-2]]), np.float32([[1], [-1]])), expected)
    with raises(TypeError, "losses.cispo: the paper gives no default for clip_high"):
        losses.cispo(NEW, OLD, PER_TOKEN)


def test_a_setting_for_each_sequence_has_an_axis_for_its_tokens():
    def loss(clip, where):
        terms = losses.gspo(NEW, OLD, PER_TOKEN, clip=clip, where=where)
        return losses.aggregate(terms, where, mode="sequence_mean")

    columns = np.abs(PER_SEQUENCE)[:, None] / 9, KEPT[:, :1]
    assert_close(*jax.jit(lambda *x: (loss(*x), loss(*(y.repeat(8, 1) for y in x))))(*columns))
    with raises(ValueError, "losses.gspo: clip must have no batch axes, or one for each of (8, 8)"):
        loss(columns[0][:, 0], KEPT)


def test_a_group_axis_is_never_guessed():
    rewards, low = np.float32([[1, 1, 1, 1], [0, 0, 1, 0]]), -(3**-0.5)
    with raises(ValueError, "group_advantages: rewards of shape (2, 4) need axis=", "axis=-1"):
        ps.returns.group_advantages(rewards)
    actual = ps.returns.group_advantages(rewards, axis=-1)
    assert_close(actual, [[0, 0, 0, 0], [low, low, -3 * low, low]], 1e-5)
    with raises(ps.CheckError, "group_advantages: an entry that counts is infinite", "row 1"):
        ps.checked(ps.returns.group_advantages)([1, nan])


def test_infinite_log_probabilities_and_nan_stay_in_their_sequence():
    @jax.jit
    def everything(*arrays):
        weights = losses.importance_weights(*arrays, level="sequence", mode="mask")
        ones = jnp.ones(len(weights))
        return losses.gspo(*arrays, ones, clip=0.2), losses.cispo(*arrays, ones, clip=1), weights

    new = np.float32([[-inf, -1], [-1, -1], [-inf, -1], [nan, -1]])
    old = np.float32([[-1, -1], [-inf, -1], [-inf, -1], [-1, -1]])
    gspo, cispo, weights = everything(new, old)
    assert_close(gspo, [[0, 0], [-1.2, -1.2], [-1, -1], [nan, nan]])
    assert_close(cispo, [[0, 1], [2, 1], [inf, 1], [nan, 1]])
    assert_equal(weights, [[0, 0], [0, 0], [1, 1], [nan, nan]])


def test_log_ratios_that_overflow_both_ways_cancel_in_a_sequence():
    x = np.float32([3e38, -3e38])
    assert_equal(gradient(lambda new: losses.gspo(new, -x, 2.0), x), [-2, -2])


def test_16_bits_vmap_x64_and_empty_batches():
    def everything(new, old, advantages, where):
        fs = (dual_clipped, losses.gspo, losses.cispo)
        terms = [f(new, old, advantages, clip=0.2, where=where) for f in fs]
        return *terms, losses.importance_weights(new, old, level="sequence", where=where)

    @jax.jit
    def both(*arrays):
        wide = (x.astype(jnp.float32) for x in arrays)
        return jax.vmap(everything)(*arrays, KEPT), everything(*wide, KEPT)

    assert_close(*both(*(x.astype(jnp.bfloat16) for x in (NEW, OLD, PER_SEQUENCE))))
    for shape, dtype in [((0, 3), np.float32), ((3, 0), np.float64)]:
        x = np.zeros(shape, dtype)
        with jax.enable_x64():
            actual = jax.eval_shape(everything, x, x, x.sum(-1), x > 0)
            assert {(y.shape, y.dtype) for y in actual} == {(shape, x.dtype)}
            assert losses.aggregate(x, None, mode="sequence_mean") == 0


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: losses.ppo_policy(x, x, x, dual_clip=[3, 0.5]), "dual_clip is below 1"),
        (lambda x: losses.gspo(x, x, x, clip=[0, -1]), "gspo: a clip is negative"),
        (lambda x: losses.cispo(x, x, x, clip_high=[0, nan]), "cispo: a clip is negative"),
        (lambda x: losses.importance_weights(x, x, low=[2, 3]), "0 <= low <= high"),
    ],
)
def test_a_wrong_limit_marks_its_own_term(f, message):
    assert_equal(np.isnan(f(np.ones(2))), [False, True])
    with raises(ps.CheckError, message, "in row 1"):
        ps.checked(f)(np.ones(2))


def test_checks_pass_over_what_is_left_out():
    assert ps.checked(losses.ppo_policy)(0, 0, 1, dual_clip=nan, where=False) == 0
    with raises(ps.CheckError, "losses.aggregate: normalizer is not positive"):
        ps.checked(losses.aggregate)([1], [1], normalizer=-1)


@pytest.mark.parametrize("f", [losses.ppo_policy, losses.gspo, losses.cispo])
@pytest.mark.parametrize(
    ("shape", "inputs"), [((2,), (2, 1)), ((2, 1), (2,)), ((2, 3), (3,)), ((2, 3), (1, 3))]
)
def test_advantages_broadcast_along_the_tokens_alone(f, shape, inputs):
    with raises(ValueError, f"advantages must have the shape of log_prob, {shape}, got {inputs}"):
        f(np.zeros(shape), np.zeros(shape), np.zeros(inputs), clip=0.2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: losses.gspo(0, 0, 1), "gspo: log_prob must have shape [..., T]"),
        (lambda: losses.gspo(NEW, OLD, PER_SEQUENCE, segment_ids=1 * KEPT), "give each token its"),
        (lambda: losses.aggregate(NEW, KEPT, segment_ids=[0] * 8), "must have shape (8, 8), got"),
        (lambda: losses.aggregate(0, True), "aggregate: terms must have shape [..., T]"),
        (lambda: losses.aggregate(NEW, KEPT[0]), "where must have no batch axes, or one"),
        (lambda: losses.aggregate(NEW, KEPT, mode="mean"), "mode must be one of 'token_mean', "),
        (lambda: losses.aggregate(NEW, KEPT, normalizer=[1]), "normalizer must be a scalar"),
        (lambda: losses.importance_weights(0, 0, level="sequence"), "must have shape [..., T]"),
        (lambda: losses.importance_weights(0, 0, level="seq"), "'token', 'sequence', got 'seq'"),
        (lambda: losses.importance_weights(0, 0, mode="clip"), "'truncate', 'mask', got 'clip'"),
    ],
)
def test_bad_arguments(call, message):
    with raises(ValueError, message):
        call()
