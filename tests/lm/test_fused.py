import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import policysample as ps
from policysample import lm
from tests.lm.reference import Head, as_bitmask, flags_of, masking_bias, model
from tests.support import (
    as_float64,
    assert_close,
    assert_derivatives,
    assert_trees_close,
    nan,
    normals,
    quick_jit,
    raises,
)

# Three chunks of tokens and five blocks of classes, and the last of each overlaps.
BATCH = (3, 91)
HIDDEN, WEIGHTS, TOKENS = model(BATCH)
TOKENS = np.maximum(TOKENS, 130)
BIAS, SCALES = masking_bias(TOKENS), 1 + normals(*BATCH, seed=2) ** 2
OPTIONS = {"soft_cap": 4.0, "temperature": np.float32([[0.6], [1], [2]])}
LEGAL = (normals(*BATCH, 301, seed=3) > 0) | flags_of(TOKENS[..., None], 301)
EVERY = np.ones(BATCH, bool)


def term(gain, log_prob, entropy, scale):
    return gain * jnp.sin(log_prob) / scale + entropy**2 / 8


@functools.partial(jax.jit, static_argnames="block_size")
def fused(hidden, scales, tokens, where, support, d_total, block_size=64):
    def loss(hidden, weights, bias, scales, gain):
        options = OPTIONS | {
            "where": where,
            "support": support,
            "bias": bias,
            "block_size": block_size,
        }
        return lm.fused_loss(
            functools.partial(term, gain), hidden, weights, tokens, scales, **options
        )

    total, vjp, scores = jax.vjp(loss, hidden, WEIGHTS, BIAS, scales, 1.5, has_aux=True)
    return total, scores, vjp(d_total)


def expected(where, support, d_total):
    head = Head(HIDDEN, WEIGHTS, BIAS, **OPTIONS, support=support)
    log_prob, entropy = head.log_prob(TOKENS) * where, head.entropy * where
    wave = np.sin(log_prob) / SCALES
    cotangents = 1.5 * np.cos(log_prob) / SCALES * where, entropy / 4
    gradients = *head.gradients(TOKENS, *cotangents), -1.5 * wave / SCALES, wave.sum()
    return (
        (1.5 * wave + entropy**2 / 8).sum(),
        (log_prob, entropy),
        [d_total * x for x in gradients],
    )


@pytest.mark.parametrize("share", [1, 0.6, 0.2, 0])
@pytest.mark.parametrize("kind", ["bitmask", "stored", pytest.param("ids", marks=pytest.mark.slow)])
def test_the_total_and_every_gradient_whatever_left_out_tokens_hold(kind, share):
    run = functools.partial(fused, block_size=None) if kind == "stored" else fused
    support = (
        as_bitmask(LEGAL) if kind != "ids" else (TOKENS[..., None] + np.int32([9, 0, 50])) % 301
    )
    where = np.random.default_rng(0).random(BATCH) < share
    hidden, scales = np.where(where[..., None], HIDDEN, nan), SCALES * where
    results = run(hidden, scales, np.where(where, TOKENS, -100), where, support, -0.5)
    assert_trees_close(results, expected(where, support, -0.5), 2e-5)


@pytest.mark.parametrize("options", [{}, {"block_size": None}], ids=["tiles", "stored"])
@pytest.mark.parametrize("fault", ["hidden", "token"])
def test_a_wrong_token_makes_the_gradient_nan_only_if_the_total_is_used(fault, options):
    hidden, tokens = HIDDEN.copy(), TOKENS.copy()
    {"hidden": hidden, "token": tokens}[fault][1, 5] = {"hidden": nan, "token": 301}[fault]
    total, (log_prob, _), gradients = fused(
        hidden, SCALES, tokens, EVERY, as_bitmask(LEGAL), 1.0, **options
    )
    assert np.isnan(total)
    assert np.isnan(gradients[1]).any()
    for marks in (np.isnan(log_prob), np.isnan(gradients[0]).any(-1)):
        assert np.argwhere(marks).tolist() == [[1, 5]]
    assert not any(
        map(np.any, fused(hidden, SCALES, tokens, EVERY, as_bitmask(LEGAL), 0.0, **options)[2][:3])
    )


@pytest.mark.parametrize("kind", ["bitmask", pytest.param("ids", marks=pytest.mark.slow)])
def test_a_kept_token_outside_its_support_is_nan(kind):
    ids, where = (TOKENS[..., None] + np.int32([9, 0, 50])) % 301, EVERY.copy()
    ids[1, 5:7, 1], where[1, 6] = -1, False
    support = as_bitmask(flags_of(ids, 301)) if kind == "bitmask" else ids
    total, (log_prob, _), gradients = fused(HIDDEN, SCALES, TOKENS, where, support, 1.0)
    assert np.isnan(total)
    assert np.isnan(gradients[1]).any()
    for marks in (np.isnan(log_prob), np.isnan(gradients[0]).any(-1)):
        assert np.argwhere(marks).tolist() == [[1, 5]]
    assert not any(map(np.any, fused(HIDDEN, SCALES, TOKENS, where, support, 0.0)[2][:3]))


def test_with_no_kept_token_the_closure_gets_no_gradient():
    def loss(k, where):
        def unlikelihood(log_prob, _):
            return -k * jnp.log1p(-jnp.exp(log_prob))

        return lm.fused_loss(unlikelihood, HIDDEN[0, :2], WEIGHTS, TOKENS[0, :2], where=where)[0]

    gradients = quick_jit(jax.vmap(jax.grad(loss), (None, 0)))(2.0, np.eye(2, k=1, dtype=bool))
    log_prob = Head(HIDDEN[0, 1], WEIGHTS).logs[TOKENS[0, 1]]
    assert_close(gradients, [-np.log1p(-np.exp(log_prob)), 0])


@pytest.mark.slow
def test_a_left_out_token_adds_nothing_to_a_gradient_of_the_gradient():
    hidden, tokens, where = HIDDEN[0, :3], TOKENS[0, :3], np.array([True, False, True])

    def loss(hidden, k):
        def root(log_prob, _):
            return k * jnp.sqrt(-log_prob)

        return lm.fused_loss(root, hidden, WEIGHTS, tokens, where=where, block_size=301)[0]

    head = Head(hidden, WEIGHTS)
    right = head.gradients(tokens, -0.5 * where / np.sqrt(-head.log_prob(tokens)), 0 * where)[0]
    assert_close(
        quick_jit(jax.grad(lambda k: jax.grad(loss)(hidden, k).sum()))(2.0), right.sum(), 1e-5
    )


def test_data_may_be_keys_and_pytrees():
    hidden, tokens, where = HIDDEN[0, :4], TOKENS[0, :4], np.arange(4) != 1
    keys = jax.random.split(jax.random.key(3), 4)

    def noisy(log_prob, _, key, more):
        return jax.random.uniform(key) * more["scale"] * more["pair"][1] * log_prob

    def loss(hidden, scale):
        more = {"scale": scale, "pair": [[0, 2]], "unused": None}
        return lm.fused_loss(noisy, hidden, WEIGHTS, tokens, keys, more, where=where)[0]

    head, factors = (
        Head(hidden, WEIGHTS),
        2 * as_float64(jax.vmap(jax.random.uniform)(keys)) * where,
    )
    d_hidden = head.gradients(tokens, factors * SCALES[0, :4], 0 * factors)[0]
    gradients = quick_jit(jax.grad(loss, (0, 1)))(hidden, SCALES[0, :4])
    assert_trees_close(gradients, (d_hidden, factors * head.log_prob(tokens)), 1e-5)


@pytest.mark.slow
def test_16_bit_gradients_are_summed_in_float32():
    hidden, weights = (x.astype(jnp.bfloat16) for x in (HIDDEN, WEIGHTS))
    f = functools.partial(lm.fused_loss, jnp.add, tokens=TOKENS, vocab_axis=1, block_size=64)
    results, _ = jax.jit(jax.grad(f, (0, 1), has_aux=True))(hidden, weights.T)
    for x, y in zip(
        (results[0], results[1].T),
        Head(hidden, weights).gradients(TOKENS, EVERY, EVERY),
        strict=False,
    ):
        assert x.dtype == jnp.bfloat16
        np.testing.assert_allclose(as_float64(x), y, 2.0**-8 + 1e-5, 1e-5)


@pytest.mark.slow
def test_two_derivatives_of_every_argument_and_through_the_scores():
    hidden, weights, tokens = model((3,), 2, 7)

    def f(x):
        names = "bias", "soft_cap", "temperature", "adapter"
        options = dict(zip(names, x[4:], strict=True), where=[True, False, True], block_size=7)
        return lm.fused_loss(functools.partial(term, x[2]), *x[:2], tokens, x[3], **options)

    layer = normals(7), np.array(3.0), np.array([0.6, 1, 2]), (normals(2, 1), normals(1, 7))
    assert_derivatives(f, (hidden, weights, np.array(1.5), SCALES[0, :3], *layer))


@pytest.mark.slow
def test_under_vmap_and_scan_with_traced_integers_in_the_closure():
    def loss(hidden, tokens, step):
        def term(log_prob, entropy, pair):
            return jnp.where(step > 0, pair[0] * log_prob, pair[1] * entropy)

        return lm.fused_loss(term, hidden, WEIGHTS, tokens, np.float32([[2, 3]]), block_size=301)[0]

    def mapped(hidden):
        def body(total, step):
            return total + jax.vmap(jax.checkpoint(loss))(
                hidden, TOKENS, step + jnp.arange(3)
            ).sum(), None

        return jax.lax.scan(body, 0.0, jnp.array([-1, 0]))[0]

    cotangents = EVERY * np.c_[[0, 2, 4]], EVERY * np.c_[[6, 3, 0]]
    right = Head(HIDDEN, WEIGHTS).gradients(TOKENS, *cotangents)[0]
    assert_close(quick_jit(jax.grad(mapped))(HIDDEN), right, 5e-5)


@pytest.mark.slow
def test_vmap_over_the_data_alone():
    def loss(hidden, scale):
        total, (_, entropy) = lm.fused_loss(lambda x, _, y: x * y, hidden, WEIGHTS, TOKENS, scale)
        return total + entropy.sum()

    def mapped(hidden):
        return jax.vmap(loss, (None, 0))(hidden, np.float32([1, 3])) @ np.float32([2, -0.25])

    right = Head(HIDDEN, WEIGHTS).gradients(TOKENS, 1.25 * EVERY, 1.75 * EVERY)[0]
    assert_close(quick_jit(jax.grad(mapped))(HIDDEN), right, 5e-5)


def lowered(argnums, tokens, width, classes, rank=0):
    def loss(hidden, weights, adapter, ids):
        return lm.fused_loss(jnp.add, hidden, weights, ids, adapter=adapter if rank else None)[0]

    hidden, weights, *adapter = (
        jax.ShapeDtypeStruct(shape, "f4")
        for shape in [(tokens, width), (classes, width), (width, rank), (rank, classes)]
    )
    ids = jax.ShapeDtypeStruct((tokens,), "i4")
    return quick_jit(jax.grad(loss, argnums)).lower(hidden, weights, adapter, ids)


def test_three_products_or_two():
    texts = (lowered(argnums, 1024, 64, 9000).as_text() for argnums in [(0, 1), 0])
    assert [text.count("stablehlo.dot_general") for text in texts] == [3, 2]


@pytest.mark.slow
def test_memory_is_one_chunk_of_logits():
    def megabytes(*arguments):
        return lowered(*arguments).compile().memory_analysis().temp_size_in_bytes / 1e6

    assert megabytes((0, 1), 1024, 576, 49152) < 60
    assert megabytes((0, 1), 10240, 576, 49152) < 60 + 24  # One array the size of `hidden`.
    assert megabytes((0, 2), 512, 512, 32000, 8) < 30


def test_an_empty_batch_and_x64():
    hidden, weights, tokens = model((0, 3))

    def f(hidden, weights, tokens):
        return lm.fused_loss(
            functools.partial(term, 2.0), hidden, weights, tokens, 3.0, where=tokens > 0
        )

    (total, scores), gradient = quick_jit(jax.value_and_grad(f, 1, has_aux=True))(
        hidden, weights, tokens
    )
    assert (total, scores[0].shape, gradient.any()) == (0, (0, 3), False)
    with jax.enable_x64():
        results = jax.eval_shape(
            jax.value_and_grad(f, (0, 1), has_aux=True), HIDDEN, WEIGHTS, TOKENS
        )
    assert {x.dtype for x in jax.tree.leaves(results)} == {np.dtype("f4")}


@pytest.mark.slow
def test_checked_names_a_fault_inside_the_term():
    def loss(hidden):
        def term(log_prob, _, clip):
            return ps.losses.ppo_policy(log_prob, 0.0, 1.0, clip=clip)

        return lm.fused_loss(term, hidden, WEIGHTS, TOKENS[0, :3], [0.2, 0.2, -1])[0]

    with raises(ps.CheckError, "losses.ppo_policy: a clip is negative or NaN, in mapped call 2"):
        ps.checked(quick_jit(jax.grad(loss)))(HIDDEN[0, :3])


@pytest.mark.parametrize(
    ("term", "data", "error", "message"),
    [
        (HIDDEN, (), TypeError, "term must be a function"),
        (
            lambda *x: jnp.stack(x),
            (),
            ValueError,
            "term must return one scalar for one token, got shape (2,)",
        ),
        (lambda *x: x, (), ValueError, "term must return one scalar for one token, got tuple"),
        (
            lambda *x: x[0],
            (np.ones(91),),
            ValueError,
            "data[0] must have no batch axes, or one for",
        ),
        (lambda *x: x[0], ({"a": "text"},), TypeError, "data[0]['a'] must be a rectangular array"),
        (
            lambda *x: x[0],
            (1, np.ones((3, 2))),
            ValueError,
            "data[1] must broadcast to shape (3, 91)",
        ),
    ],
)
def test_bad_arguments(term, data, error, message):
    with raises(error, f"lm.fused_loss: {message}"):
        lm.fused_loss(term, HIDDEN, WEIGHTS, TOKENS, *data)
