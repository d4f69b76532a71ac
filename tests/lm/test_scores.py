import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import policysample as ps
from policysample import lm
from tests.lm.reference import Head, as_bitmask, flags_of, masking_bias, model, times
from tests.support import (
    as_float64,
    assert_close,
    assert_derivatives,
    assert_equal,
    assert_trees_close,
    inf,
    nan,
    normals,
    quick_jit,
    raises,
)

HIDDEN, WEIGHTS, TOKENS = model()
TOKENS = np.maximum(TOKENS, 130)
BIAS, COTANGENTS = masking_bias(TOKENS), tuple(normals(2, 3, 7, seed=9))
OPTIONS = {"soft_cap": 4.0, "temperature": np.linspace(0.5, 2, 21, dtype="f4").reshape(3, 7)}
EVERY = np.ones((3, 7), bool)


@functools.partial(jax.jit, static_argnames=("vocab_axis", "block_size"))
def scores(hidden, weights, bias, tokens, cotangents, **options):
    def f(hidden, weights, bias):
        return lm.log_prob_and_entropy(hidden, weights, tokens, bias=bias, **options)

    values, vjp = jax.vjp(f, hidden, weights, bias)
    return values, vjp(cotangents)


def everything(hidden=HIDDEN, tokens=TOKENS, cotangents=COTANGENTS, where=EVERY, **more):
    """One compiled program serves most tests."""
    options = OPTIONS | {"where": where, "block_size": 64} | more
    return scores(hidden, WEIGHTS, BIAS, tokens, cotangents, **options)


def expected(head, tokens=TOKENS, cotangents=COTANGENTS, where=EVERY):
    values = [np.where(where, x, 0) for x in (head.log_prob(tokens), head.entropy)]
    return values, head.gradients(tokens, *(x * where for x in cotangents))


HEAD = Head(HIDDEN, WEIGHTS, BIAS, **OPTIONS)


# With no block size, inputs this small are one stored tile.
both_paths = pytest.mark.parametrize("block_size", [64, None], ids=["tiles", "stored"])


@both_paths
def test_scores_and_gradients_with_every_option(block_size):
    assert_trees_close(everything(block_size=block_size), expected(HEAD), 1e-5)


@both_paths
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_left_out_token_gives_nothing_whatever_it_holds(share, block_size):
    where = np.random.default_rng(0).random((3, 7)) < share
    hidden, tokens = np.where(where[..., None], HIDDEN, nan), np.where(where, TOKENS, -100)
    temperature = np.where(where, OPTIONS["temperature"], nan)
    cotangents = tuple(np.where(where, x, nan) for x in COTANGENTS)
    results = everything(
        hidden, tokens, cotangents, where, temperature=temperature, block_size=block_size
    )
    assert_trees_close(results, expected(HEAD, where=where), 1e-5)


@both_paths
def test_a_wrong_value_marks_its_own_token(block_size):
    hidden, tokens, temperature = HIDDEN.copy(), TOKENS.copy(), OPTIONS["temperature"].copy()
    tokens[0, :4], hidden[1, 0, 3], temperature[1, 1] = [-100, -1, 301, 0], nan, -1
    valid = EVERY.copy()
    valid[1, :2] = False
    cotangents = COTANGENTS[0] * valid, COTANGENTS[1] * valid
    run = functools.partial(everything, hidden, temperature=temperature, block_size=block_size)
    (log_prob, entropy), gradients = run(tokens, cotangents)
    right = HEAD.log_prob(TOKENS)
    right[0, :4] = nan, nan, nan, -inf
    assert_close([log_prob, entropy], np.where(valid, [right, HEAD.entropy], nan), 1e-5)
    counted = cotangents[0] * np.isfinite(right), cotangents[1]
    assert_trees_close(gradients, HEAD.gradients(TOKENS, *counted), 1e-5)
    used = run()[1][0]
    assert_equal(np.isnan(used).any(-1), ~valid)


def test_a_large_common_offset():
    # Eighths keep every logit exact in float32.
    hidden, weights = (np.round(8 * x) / 8 for x in (HIDDEN, WEIGHTS))
    bias, options = np.full(301, 2.0**17, "f4"), {"temperature": 0.7}
    results = scores(hidden, weights, bias, TOKENS, COTANGENTS, **options)
    assert_trees_close(results, expected(Head(hidden, weights, **options)), 2e-5)


@pytest.mark.parametrize(
    "dtypes",
    [
        ("bfloat16", "bfloat16"),
        pytest.param(("float32", "bfloat16"), marks=pytest.mark.slow),
        pytest.param(("float16", "float16"), marks=pytest.mark.slow),
    ],
)
def test_16_bit_gradients_are_summed_in_float32(dtypes):
    """There are many chunks of tokens and many blocks of classes, and the last of each overlaps."""
    hidden, weights, tokens = model((1101,), classes=1201)
    hidden, weights = (
        jnp.asarray(x, dtype) for x, dtype in zip((hidden, weights), dtypes, strict=True)
    )
    cotangents, where = (np.ones(1101, "f4"),) * 2, np.arange(1101) != 5
    values, gradients = scores(
        hidden, weights.T, None, tokens, cotangents, where=where, vocab_axis=1, block_size=256
    )
    head = Head(hidden, weights)
    right_values, right_gradients = expected(head, tokens, cotangents, where)
    assert_trees_close(values, right_values, 1e-5)
    assert_close(lm.logits(hidden, weights.T, vocab_axis=1), head.logits, 1e-5)
    for x, y, dtype in zip((gradients[0], gradients[1].T), right_gradients, dtypes, strict=False):
        assert x.dtype == dtype
        np.testing.assert_allclose(as_float64(x), y, float(jnp.finfo(dtype).eps) / 2 + 1e-5, 1e-5)


def test_a_nan_row_that_the_loss_leaves_out_spares_the_gradient_of_logits():
    hidden, where = HIDDEN.copy(), EVERY.copy()
    hidden[1, 2, 3], hidden[2, 0], where[1, 2], where[2, 0] = nan, inf, False, False
    a, b = normals(8, 2, seed=3), normals(2, 301, seed=4)

    def loss(weights, b):
        logits = lm.logits(hidden, weights, adapter=(a, b), temperature=2.0)
        return jnp.where(where, (logits**2).sum(-1), 0).sum() / 2, logits

    (d_weights, d_b), logits = quick_jit(jax.grad(loss, (0, 1), has_aux=True))(WEIGHTS, b)
    head = Head(HIDDEN, WEIGHTS + (a @ b).T, temperature=2.0)
    assert_close(logits, np.where(where[..., None], head.logits, nan), 1e-5)
    right = head.vjp(head.logits * where[..., None])[1]
    assert_trees_close((d_weights, d_b), (right, (right @ a).T), 1e-4)

    @quick_jit
    def used(hidden, weights):
        tangent = jax.jvp(lambda x: lm.logits(hidden, x), (weights,), (weights,))[1]
        return tangent, *jax.grad(lambda *x: lm.logits(*x).sum(), (0, 1))(hidden, weights)

    tangent, d_hidden, d_weights = used(hidden, WEIGHTS)
    assert_close(tangent[where], Head(HIDDEN, WEIGHTS).logits[where], 1e-5)
    assert_equal(np.isnan(d_hidden).any(-1), ~where)
    assert np.isnan(d_weights).all()


def test_a_temperature_of_zero_is_greedy():
    # Every logit is tied with one in another block.
    weights = np.tile(WEIGHTS[:150], (2, 1))
    head, temperature = Head(HIDDEN, weights), np.float32([[0], [1], [0]])
    best, is_warm = head.logits[..., :150].argmax(-1), EVERY & (temperature > 0)
    tokens = best + np.int32([[0], [0], [150]])

    @quick_jit
    def f(hidden):
        options = {"temperature": temperature, "block_size": 100}
        results = [
            lm.log_prob_and_entropy(hidden, weights, tokens, support=x, **options)
            for x in (None, np.stack([best + 150, best], -1))
        ]
        kl = lm.kl(hidden, weights, hidden, weights, temperature_q=1.0, **options)
        return results, kl, lm.logits(hidden, weights, temperature=temperature)

    ((log_prob, entropy), (among_two, _)), kl, logits = f(HIDDEN)
    assert_close(log_prob, np.where(is_warm, head.log_prob(tokens), [[0], [0], [-inf]]), 1e-5)
    assert_close(among_two, np.log([[1], [0.5], [1]]) + np.where(tokens >= 150, -inf, 0))
    assert_close(entropy, head.entropy * is_warm, 1e-5)
    assert_close(kl, -head.log_prob(best) * ~is_warm, 1e-5)
    assert_equal(logits[::2] > -inf, (np.arange(300) == best[..., None])[::2])


def test_greedy_tokens_and_tokens_outside_a_bitmask_pass_no_gradient():
    legal, temperature = normals(3, 7, 301, seed=2) > 0, OPTIONS["temperature"].copy()
    legal[2, 6], temperature[0] = False, 0
    values, gradients = everything(support=as_bitmask(legal), temperature=temperature)
    legal[2, 6, 300], counts = True, temperature > 0
    head = Head(HIDDEN, WEIGHTS, BIAS, **OPTIONS, support=as_bitmask(legal))
    counts[2, 6], right = False, np.stack([head.log_prob(TOKENS), head.entropy])
    right[:, 2, 6] = -inf, 0
    assert 4 < np.isinf(right[0, 1:]).sum() < 10
    is_legal = np.take_along_axis(legal, TOKENS[..., None], -1)[..., 0]
    right[0, ~is_legal] = right[0, 2, 6] = nan
    assert_close(np.stack(values)[:, 1:], right[:, 1:], 1e-5)
    cotangents = COTANGENTS[0] * counts * np.isfinite(right[0]), COTANGENTS[1] * counts
    assert_trees_close(gradients, head.gradients(TOKENS, *cotangents), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "support", [None, (TOKENS[..., None] + np.int32([0, 40, 99])) % 301], ids=["all", "ids"]
)
def test_an_adapter_is_the_sum_of_the_weights(support):
    a, b, where = normals(8, 3, seed=3) / 2, normals(3, 301, seed=4), normals(3, 7) > -1

    @jax.jit
    def run(*arrays):
        def f(hidden, *adapter):
            options = OPTIONS | {"where": where, "support": support, "block_size": 64}
            return lm.log_prob_and_entropy(hidden, WEIGHTS, TOKENS, adapter=adapter, **options)

        values, vjp = jax.vjp(f, *arrays)
        return values, vjp(COTANGENTS)

    head = Head(HIDDEN, WEIGHTS + (as_float64(a) @ b).T, **OPTIONS, support=support)
    values, (d_hidden, d_weights, _) = expected(head, where=where)
    right = values, (d_hidden, (b @ d_weights).T, (d_weights @ a).T)
    assert_trees_close(run(np.where(where[..., None], HIDDEN, nan), a, b), right, 2e-5)


@pytest.mark.parametrize(
    "dtypes", [("float32", jnp.float8_e4m3fn), ("bfloat16", jnp.float8_e5m2)], ids=str
)
@pytest.mark.slow
def test_8_bit_weights(dtypes):
    hidden, weights = HIDDEN.astype(dtypes[0]), WEIGHTS.astype(dtypes[1])

    @quick_jit
    def f(hidden):
        def total(hidden):
            return lm.fused_loss(lambda x, _: x, hidden, weights, TOKENS, block_size=64)[0]

        results = [
            lm.log_prob(hidden, weights, TOKENS, support=x) for x in (None, TOKENS[..., None])
        ]
        return results, lm.logits(hidden, weights), jax.grad(total)(hidden)

    head, (*values, gradient) = Head(hidden, weights), f(hidden)
    assert_trees_close(values, [head.log_prob(TOKENS), 0 * TOKENS, head.logits], 1e-5)
    assert_close(
        gradient,
        head.gradients(TOKENS, EVERY, 0 * EVERY)[0],
        float(jnp.finfo(dtypes[0]).eps) + 1e-5,
    )


def test_precision_reaches_every_product():
    def text(**options):
        def loss(hidden, weights, *adapter):
            results = lm.fused_loss(
                lambda x, _: x, hidden, weights, TOKENS, adapter=adapter, **options
            )
            return results[0] + results[1][1].sum()

        arguments = HIDDEN, WEIGHTS, normals(8, 2), normals(2, 301)
        return jax.jit(jax.grad(loss, (0, 1, 2, 3))).lower(*arguments).as_text()

    for results, name in [
        (text(), "HIGHEST"),
        *((text(precision="high", block_size=x), "HIGH") for x in (None, 64)),
    ]:
        assert results.count(f"precision = [{name}, {name}]") == results.count(
            "stablehlo.dot_general"
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "block_size"), [("bitmask", 64), ("bitmask", None), ("ids", None)]
)
def test_top_log_probs(kind, block_size):
    ids = (TOKENS[..., None] + 50 * np.arange(6)) % 301
    ids[0, 0, 2:] = -1
    legal = flags_of(ids, 301) | (kind == "bitmask") & (normals(3, 7, 1) > 0)
    legal[0, 0], weights = flags_of(ids[0, 0], 301), np.tile(WEIGHTS[:100], (4, 1))[:301]
    support, cotangent = as_bitmask(legal) if kind == "bitmask" else ids, normals(3, 7, 4, seed=8)

    @quick_jit
    def run(*arrays):
        def f(hidden, weights):
            options = OPTIONS | {"support": support, "block_size": block_size}
            return lm.top_log_probs(hidden, weights, 4, **options)[::-1]

        results, vjp, classes = jax.vjp(f, *arrays, has_aux=True)
        return classes, results, vjp(cotangent)

    # Halves keep the products exact, and so the ties.
    hidden, weights = (np.round(2 * x) / 2 for x in (HIDDEN / 3, weights))
    head, (classes, results, gradients) = (
        Head(hidden, weights, **OPTIONS, support=support),
        run(hidden, weights),
    )
    order = np.argsort(-head.logs, -1, stable=True)[..., :4]
    right = np.take_along_axis(head.logs, order, -1)
    assert_equal(classes, np.where(right > -inf, order, -1))
    assert_close(results, right, 1e-5)
    hits = ((order[..., None] == head.classes) * (cotangent * (right > -inf))[..., None]).sum(-2)
    assert_trees_close(
        gradients, head.vjp(hits - hits.sum(-1, keepdims=True) * head.probs)[:2], 1e-5
    )


@pytest.mark.slow
@both_paths
def test_each_model_has_its_own_options_and_padding(block_size):
    other, other_weights, _ = model(width=5, classes=320, seed=3)
    weights, other_weights[290:] = np.where(np.c_[:301] < 290, WEIGHTS, nan), nan
    beta, weight = np.float32([[0.1], [0.5], [0.8]]), COTANGENTS[0]

    @jax.jit
    def run(*arrays):
        options = {"bias": BIAS, "bias_q": None, "soft_cap_q": None, "temperature_q": 1.5}
        options |= OPTIONS | {"vocab_axis_q": 1, "vocab_size": 290, "block_size": block_size}
        value, vjp = jax.vjp(lambda *x: lm.jsd(*x[:4], beta=x[4], **options), *arrays)
        return lm.kl(*arrays[:4], **options), value, vjp(weight)

    p = Head(HIDDEN, WEIGHTS[:290], BIAS[:290], **OPTIONS)
    q = Head(other, other_weights[:290], temperature=1.5)
    shares = beta[..., None], 1 - beta[..., None]
    log_m = np.log(shares[0] * p.probs + shares[1] * q.probs)
    kls = [times(x.probs, x.logs - log_m).sum(-1) for x in (p, q)]
    gradients = []
    for x, kl, share, padding in zip((p, q), kls, shares, (11, 30), strict=True):
        results = x.vjp(weight[..., None] * share * times(x.probs, x.logs - log_m - kl[..., None]))
        gradients += [results[0], np.pad(results[1], [(0, padding), (0, 0)])]
    gradients[3:] = gradients[3].T, (weight * (kls[0] - kls[1])).sum(1, keepdims=True)
    right = times(p.probs, p.logs - q.logs).sum(-1), beta * kls[0] + (1 - beta) * kls[1], gradients
    assert_trees_close(run(HIDDEN, weights, other, other_weights.T, beta), right, 1e-5)

    _, value, gradients = run(
        HIDDEN, weights, other, other_weights.T, beta + np.c_[[0, 1, 0]].astype("f4")
    )
    assert_equal(np.isnan([value, gradients[0][..., 0]]), [EVERY & (beta == 0.5)] * 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "must have the same vocabulary, got 301 and 300 classes; if they differ by padding"),
        ({"vocab_size": 301}, "vocab_size must be at most 300, got 301"),
        ({"vocab_size": 9, "beta": 1}, "beta must lie strictly between 0 and 1, got 1"),
        ({"vocab_size": 9, "temperature_q": np.ones(7)}, "temperature_q must have no batch axes"),
    ],
)
def test_bad_arguments_of_two_models(options, message):
    with raises(ValueError, "lm.jsd: ", message):
        lm.jsd(HIDDEN, WEIGHTS, HIDDEN, WEIGHTS[:300], **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["all", "ids", "fused"])
def test_forward_mode_with_left_out_tokens(name):
    hidden, weights, tokens = model((600,), 2, 7)
    where, move = np.arange(600) % 3 == 0, normals(600, 2, seed=2)
    support = (tokens[:, None] + np.arange(7)) % 7 if name == "ids" else None

    def f(hidden):
        options = {"where": where, "support": support, "block_size": 7}
        if name == "fused":
            return lm.fused_loss(lambda x, _: x, hidden, weights, tokens, **options)[0]
        return lm.log_prob(hidden, weights, tokens, **options).sum()

    results = quick_jit(lambda x: jax.jvp(ps.forward_mode(f), (x,), (move,))[1])(hidden)
    assert_close(
        results, np.vdot(Head(hidden, weights).gradients(tokens, where, 0 * where)[0], move), 2e-5
    )


def test_logits_with_every_option_and_one_invalid_temperature():
    temperature = OPTIONS["temperature"].copy()
    temperature[1, 2] = -1
    logits = lm.logits(HIDDEN, WEIGHTS, bias=BIAS, **OPTIONS | {"temperature": temperature})
    assert_close(logits, np.where(temperature[..., None] > 0, HEAD.logits, nan))


@pytest.mark.parametrize("vocab_axis", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_a_support_reads_only_its_own_rows(vocab_axis):
    """Its ids are in no order, and name each token twice."""
    support = np.stack(
        [TOKENS - 3, np.full_like(TOKENS, -1), TOKENS, TOKENS - 2, 0 * TOKENS, TOKENS], -1
    )
    where = np.arange(21).reshape(3, 7) % 4 > 0
    weights = np.where(np.isin(np.arange(301), support[where])[:, None], WEIGHTS, nan)
    hidden = np.where(where[..., None], HIDDEN, nan)
    options = OPTIONS | {"where": where, "vocab_axis": vocab_axis, "block_size": 64}
    turn = np.transpose if vocab_axis else np.asarray
    run = functools.partial(scores, hidden, turn(weights), BIAS, cotangents=COTANGENTS, **options)
    values, (d_hidden, d_weights, d_bias) = run(TOKENS, support=support)
    right = expected(Head(HIDDEN, WEIGHTS, BIAS, **OPTIONS, support=support), where=where)
    assert_trees_close((values, (d_hidden, turn(d_weights), d_bias)), right, 1e-5)

    tokens = TOKENS.copy()
    tokens[0, 1:3], support[0, 3, 0] = [1, -1], 301
    assert_equal(run(tokens, support=support)[0][0][0, :4], [0, nan, nan, nan])


@pytest.mark.slow
def test_kl_and_its_gradients():
    other, other_weights, _ = model(width=5, seed=3)
    where, weight = np.arange(21).reshape(3, 7) % 4 > 0, COTANGENTS[0]
    bias_q = np.where(-inf < BIAS, normals(301, seed=6), np.float32([-inf, 0] * 151)[:301])

    @jax.jit
    def kl(*arrays):
        def f(p, w, bias, q, v, bias_q):
            return lm.kl(
                p, w, q, v, bias=bias, bias_q=bias_q, where=where, block_size=64, **OPTIONS
            )

        value, vjp = jax.vjp(f, *arrays)
        return value, vjp(weight)

    q = Head(other, other_weights, bias_q, **OPTIONS)
    with np.errstate(invalid="ignore"):
        log_ratio = HEAD.logs - q.logs
    right, weight_kept = times(HEAD.probs, log_ratio).sum(-1), (weight * where)[..., None]
    to_p = HEAD.vjp(weight_kept * times(HEAD.probs, log_ratio - right[..., None]))
    to_q = q.vjp(weight_kept * (q.probs - HEAD.probs))
    results = kl(HIDDEN, WEIGHTS, BIAS, other, other_weights, bias_q)
    assert_trees_close(results, (right * where, to_p, to_q), 1e-5)

    # The lowest float32 is a common mask, and nothing may overflow on it.
    finite = (np.maximum(x, np.finfo("f4").min) for x in (BIAS, bias_q))
    uncapped = jax.jit(
        jax.value_and_grad(
            lambda p, b, c: (
                9 * lm.kl(p, WEIGHTS, other, other_weights, bias=b, bias_q=c, block_size=64).sum()
            )
        )
    )
    assert_trees_close(uncapped(HIDDEN, *finite), uncapped(HIDDEN, BIAS, bias_q), 1e-5)

    bias_q[TOKENS[0, 0]] = -inf
    value, gradients = kl(HIDDEN, WEIGHTS, BIAS, other, other_weights, bias_q)
    assert_equal(value, np.where(where, inf, 0))
    assert not any(x.any() for x in gradients)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["all", "support", "kl", "jsd"])
def test_every_argument_has_two_derivatives(name):
    hidden, weights, tokens = model((3,), 2, 7)

    def f(x):
        options = dict(zip(("bias", "soft_cap", "temperature"), x[2:], strict=True), block_size=4)
        if name in ("kl", "jsd"):
            return getattr(lm, name)(*x[:2], jnp.sin(x[0]), jnp.cos(x[1]), **options)
        support = (tokens[:, None] + np.arange(3)) % 7 if name == "support" else None
        return lm.log_prob_and_entropy(*x[:2], tokens, support=support, **options)

    assert_derivatives(f, (hidden, weights, normals(7), np.array(3.0), np.array([0.6, 1, 2])))


@pytest.mark.slow
def test_a_token_ignores_its_batch_and_any_vmap():
    def f(hidden, token, where):
        return lm.log_prob(hidden, WEIGHTS, token, where=where, bias=BIAS)

    where = np.arange(21).reshape(3, 7) % 3 > 0
    results = quick_jit(jax.vmap(jax.vmap(jax.value_and_grad(f))))(HIDDEN, TOKENS, where)
    (log_prob, _), gradients = expected(
        Head(HIDDEN, WEIGHTS, BIAS), cotangents=(EVERY, 0 * EVERY), where=where
    )
    assert_trees_close(results, (log_prob, gradients[0]), 1e-5)


@pytest.mark.parametrize("support", [None, TOKENS[..., None]], ids=["all", "support"])
def test_x64_widens_nothing(support):
    with jax.enable_x64():
        f = functools.partial(scores, support=support, soft_cap=3.0)
        results = jax.eval_shape(f, HIDDEN, WEIGHTS, BIAS, TOKENS, COTANGENTS)
    assert {x.dtype for x in jax.tree.leaves(results)} == {np.dtype("f4")}


def test_an_empty_batch():
    hidden, weights, tokens = model((0, 3))
    values, gradients = scores(hidden, weights, None, tokens, (np.zeros((0, 3), "f4"),) * 2)
    assert values[0].shape == values[1].shape == (0, 3)
    assert not gradients[1].any()


@pytest.mark.parametrize(("block_size", "counts"), [(64, (3, 4)), (None, (2, 3))])
def test_frozen_weights_and_stored_logits_each_spare_a_product(block_size, counts):
    def products(argnums):
        f = jax.grad(lambda *x: lm.log_prob(*x, TOKENS, block_size=block_size).sum(), argnums)
        return quick_jit(f).lower(HIDDEN, WEIGHTS).compile().as_text().count(" dot(")

    assert (products(0), products((0, 1))) == counts


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_memory_ignores_the_vocabulary_and_follows_the_tokens(dtype):
    def megabytes(tokens, classes):
        shapes = [(tokens, 576), (classes, 576)]
        hidden, weights = (jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
        ids, cotangent = (jax.ShapeDtypeStruct((tokens,), kind) for kind in ("i4", "f4"))
        lowered = scores.lower(hidden, weights, None, ids, (cotangent,) * 2)
        compiled = lowered.compile({"xla_backend_optimization_level": 0})
        return compiled.memory_analysis().temp_size_in_bytes / 1e6

    base = megabytes(1024, 49152)
    assert base < 40
    assert megabytes(1024, 491520) < 1.05 * base
    assert megabytes(10240, 49152) < 10 * base


def test_a_mapped_gradient_holds_no_copy_of_the_weights_for_each_sequence():
    def loss(weights):
        return jax.vmap(lm.log_prob, (0, None, 0))(HIDDEN, weights, TOKENS).sum()

    program = str(jax.make_jaxpr(jax.grad(loss))(WEIGHTS))
    assert "f32[301,8]" in program
    assert not re.search(r"f32\[3,(1,)*301,8\]", program)


def test_the_gradient_of_a_scan_holds_no_logits_for_each_step():
    def loss(weights):
        return jax.lax.map(lambda x: lm.log_prob(x[0], weights, x[1]), (HIDDEN, TOKENS)).sum()

    program = str(jax.make_jaxpr(jax.grad(loss))(WEIGHTS))
    assert "f32[7,301]" in program
    assert not re.search(r"f32\[3,(1,)*7,(1,)*301\]", program)


def test_checked_names_the_token():
    tokens = np.int32([-100, 3, 301])
    f = functools.partial(lm.log_prob, HIDDEN[0, :3], WEIGHTS, where=tokens != -100)
    with raises(ps.CheckError, "lm.log_prob: token 301 is out of range for 301 classes", "row 2"):
        ps.checked(quick_jit(f))(tokens)
    with raises(ps.CheckError, "lm.log_prob: support must lie in [-1, 301), in row 2"):
        ps.checked(quick_jit(f))(
            tokens % 9, support=np.int32([[-2, 1, 1], [3, -1, -1], [4, 0, 301]])
        )
    for support in (ids := np.int32([[7], [3], [3]]), as_bitmask(flags_of(ids, 301))):
        with raises(ps.CheckError, "lm.log_prob: token 4 is outside its support", "row 2"):
            ps.checked(quick_jit(f))(tokens % 9, support=support)


@pytest.mark.parametrize("split", ["vocabulary", "width"])
def test_weights_that_shard_map_splits_are_refused(split):
    specs = {"vocabulary": (jax.P(), jax.P("x")), "width": (jax.P(None, "x"),) * 2}[split]

    def traced(f):
        mesh = jax.sharding.AbstractMesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
        mapped = jax.shard_map(f, mesh=mesh, in_specs=specs, out_specs=jax.P("x"))
        return jax.eval_shape(mapped, HIDDEN[0], WEIGHTS[:300])

    with raises(ValueError, "lm.log_prob: inside shard_map, the weights vary over", "lax.pcast"):
        traced(lambda *x: lm.log_prob(*x, TOKENS[0]))
    own_tokens = lambda: jax.lax.pcast(jnp.asarray(TOKENS[0]), "x", to="varying")  # noqa: E731
    assert traced(lambda *x: lm.log_prob(*x, own_tokens())).shape == (14,)
    if split == "vocabulary":
        with raises(ValueError, "lm.kl: inside shard_map, the weights vary over"):
            traced(lambda *x: lm.kl(*x, *x))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"weights": WEIGHTS.T}, ValueError, "with vocab_axis=0, hidden must be [..., D] and"),
        ({"tokens": TOKENS[..., None]}, ValueError, "tokens must have the batch shape"),
        ({"tokens": 1.0 * TOKENS}, TypeError, "tokens must hold integers"),
        (
            {"where": EVERY[0]},
            ValueError,
            "where must have no batch axes, or one for each of (3, 7)",
        ),
        ({"support": TOKENS}, ValueError, "support must have the batch shape"),
        ({"bias": BIAS[1:]}, ValueError, "bias must have shape (301,)"),
        ({"temperature": -1}, ValueError, "temperature must be finite and not negative"),
        ({"temperature": np.ones(7)}, ValueError, "temperature must have no batch axes, or one"),
        (
            {"support": as_bitmask(np.ones(321, bool))},
            ValueError,
            "support must have 10 words for 301",
        ),
        (
            {"support": as_bitmask(np.ones((7, 301), bool))},
            ValueError,
            "support must have no batch",
        ),
        ({"support": ps.logits.Bitmask(np.ones(10, "i8"))}, TypeError, "the words of support must"),
        (
            {"adapter": (WEIGHTS.T, WEIGHTS)},
            ValueError,
            "adapter must be a of shape (8, r) and b of",
        ),
        ({"adapter": WEIGHTS}, TypeError, "adapter must be a pair (a, b)"),
        ({"soft_cap": [1, 2]}, ValueError, "soft_cap must broadcast to shape ()"),
        ({"vocab_axis": 2}, ValueError, "vocab_axis must be 0 or 1"),
        ({"block_size": 0}, ValueError, "block_size must be at least 1"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with raises(error, f"lm.log_prob: {message}"):
        lm.log_prob(**{"hidden": HIDDEN, "weights": WEIGHTS, "tokens": TOKENS} | arguments)
