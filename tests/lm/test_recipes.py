"""The manual's examples and the notebook's loss, held to plain float64 loops."""

import json
import math
import re
import statistics
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special

import policysample as ps
from tests.lm.reference import as_bitmask, flags_of, model
from tests.lm.test_decode import by_a_loop
from tests.support import (
    as_float64,
    assert_close,
    assert_equal,
    assert_trees_close,
    inf,
    normals,
    quick_jit,
)

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def manual():
    names, text = {}, (ROOT / "docs" / "language-models.md").read_text(encoding="utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), names)
    return names


def advantages_by_a_loop(groups):
    return [
        (reward - statistics.fmean(group)) / (statistics.pstdev(group) + 1e-6)
        for group in as_float64(groups).tolist()
        for reward in group
    ]


def logs_at(model, place, legal=True, temperature=1.0):
    hidden, weights = map(as_float64, model)
    return special.log_softmax(np.where(legal, weights @ hidden[place] / temperature, -inf))


def grpo_by_a_loop(models, draw, advantages, where, temperature):
    """The loss and its gradients, for the policy, the old policy and the reference model."""
    hidden, weights = map(as_float64, models[0])
    loss, d_hidden, d_weights = 0, 0 * hidden, 0 * weights
    tokens, sampled = np.asarray(draw.token), as_float64(draw.log_prob)
    is_filtered = draw.support is not None
    legal = flags_of(draw.support, len(weights)) if is_filtered else np.ones_like(where)
    for place in map(tuple, np.argwhere(where)):
        token, advantage = tokens[place], advantages[place[0]]
        logs, old, reference = (logs_at(x, place, legal[place], temperature) for x in models)
        ratio, inverse = (
            math.exp(logs[token] - old[token]),
            math.exp(reference[token] - logs[token]),
        )
        gain = min(ratio * advantage, min(max(ratio, 0.8), 1.2) * advantage)
        weight = math.exp(old[token] - sampled[place]) / np.sum(where)
        score = (np.arange(len(logs)) == token) - np.exp(logs)
        if is_filtered:
            p, q = (logs_at(x, place, True, temperature) for x in models[::2])
            kl = np.exp(p) @ (p - q)
            penalty, of_penalty = kl / np.sum(where), np.exp(p) * (p - q - kl) / np.sum(where)
        else:
            penalty = weight * (inverse - 1 - math.log(inverse))
            of_penalty = weight * (1 - inverse) * score
        loss += 0.04 * penalty - weight * gain
        unclipped = weight * gain if gain == ratio * advantage else 0
        d_logits = (0.04 * of_penalty - unclipped * score) / temperature
        d_hidden[place] = d_logits @ weights
        d_weights += np.outer(d_logits, hidden[place])
    return loss, (d_hidden, d_weights)


def test_the_manuals_grpo_step(manual):
    advantages = advantages_by_a_loop(manual["rewards"])
    assert_close(manual["advantages"], advantages, 1e-5)
    models = manual["model"], manual["model"], manual["reference_model"]
    draw, where = manual["draw"], np.asarray(manual["where"])
    assert_trees_close(manual["gradients"], grpo_by_a_loop(models, draw, advantages, where, 0.7)[1])
    assert_close(manual["log_prob"], draw.log_prob * where, 1e-5)


def test_the_penalty_sees_a_collapsed_policy(manual):
    hidden, weights = manual["model"]
    collapsed = np.broadcast_to(40 * weights[(weights**2).sum(-1).argmax()], hidden.shape), weights
    draw = our_sampler(collapsed[0] @ weights.T, np.zeros(1000), np.ones(1000, bool))
    assert (flags_of(draw.support, 1000).sum(-1) == 1).all()
    models, where = (collapsed, collapsed, manual["model"]), np.asarray(manual["where"])
    loss, _ = quick_jit(manual["grpo_loss"])(*models, draw, np.zeros(8), where)
    assert_close(loss, grpo_by_a_loop(models, draw, np.zeros(8), where, 0.7)[0], 1e-5)
    assert loss > 0.04 * math.log(1000)


@pytest.mark.parametrize(("name", "top_p"), [("grpo_loss", 0.8), ("unfiltered_loss", None)])
def test_greedy_rows_leave_each_recipe_finite(manual, name, top_p):
    old, where, advantages = manual["model"], np.asarray(manual["where"]), manual["advantages"]
    # All three models, and the sampler, differ in their likeliest tokens.
    moved = [(old[0] + 0.3 * normals(8, 5, 16, seed=seed), old[1]) for seed in range(3)]
    models, temperature = (moved[0], old, moved[1]), np.float32(0.7) * (np.c_[:8] % 3 > 0)

    @quick_jit
    def run(temperature):
        logits = ps.lm.logits(*moved[2])
        draw = ps.lm.sample(jax.random.key(1), logits, temperature=temperature, top_p=top_p)
        f = jax.value_and_grad(manual[name], has_aux=True)
        (loss, _), gradients = f(*models, draw, advantages, where, temperature)
        return draw, (loss, gradients)

    draw, results = run(temperature)
    warm = where & (temperature > 0)
    assert_trees_close(
        results, grpo_by_a_loop(models, draw, as_float64(advantages), warm, 0.7), 2e-5
    )
    assert not any(map(np.any, jax.tree.leaves(run(0 * temperature)[1])))


@quick_jit
def our_sampler(logits, counts, legal):
    x = ps.logits.penalize(logits, counts, repetition=1.5, frequency=0.3)
    return ps.lm.sample(jax.random.key(1), x, legal=legal, temperature=0.7, top_p=0.8)


def another_engine(logits):
    """It has stale weights, applies min-p, and draws with NumPy."""
    x, rng = as_float64(logits + 0.3 * normals(*logits.shape)) / 0.7, np.random.default_rng(0)
    legal = x > x.max(-1, keepdims=True) + math.log(0.1)
    logs = special.log_softmax(np.where(legal, x, -inf), -1)
    token = (logs + rng.gumbel(size=x.shape)).argmax(-1).astype("i4")
    log_prob = np.take_along_axis(logs, token[..., None], -1)[..., 0].astype("f4")
    return ps.lm.Draw(token, log_prob, ps.logits.Bitmask(as_bitmask(legal).words.view("i4")))


@pytest.mark.parametrize("sampler", ["penalties", "grammar", "bfloat16", "another engine"])
def test_the_recipe_under_a_sampler_that_differs(manual, sampler):
    old, where, advantages = manual["model"], np.asarray(manual["where"]), manual["advantages"]
    logits, marks = np.asarray(old[0]) @ np.asarray(old[1]).T, normals(8, 5, 1000, seed=2) > 0
    if sampler == "bfloat16":
        logits = (logits + 20).astype(jnp.bfloat16).astype("f4")
    counts, legal = marks * (sampler == "penalties"), as_bitmask(marks | (sampler != "grammar"))
    draw = (
        another_engine(logits)
        if sampler == "another engine"
        else our_sampler(logits, counts, legal)
    )
    # The policy has moved, so that some ratios are clipped.
    models = (old[0] + 0.1 * normals(8, 5, 16), old[1]), old, manual["reference_model"]
    found, (log_prob, _) = manual["step"](*models, draw, advantages, where)
    assert_trees_close(found, grpo_by_a_loop(models, draw, as_float64(advantages), where, 0.7)[1])
    assert np.isfinite(log_prob).all()
    if sampler == "grammar":
        assert not (flags_of(draw.support, 1000) & ~marks).any()


def test_the_recipes_expected_gradient_is_the_policy_gradient(manual):
    """Each class of one state is drawn once, weighed by its chance under a penalized sampler."""
    (state, weights, _), pay = model((), 16, 40), normals(40, seed=3)
    legal, policy = np.arange(40) % 3 > 0, (np.tile(state / 3, (40, 1, 1)), weights)
    logs = logs_at(policy, (0, 0), legal, 0.7)
    sampled = special.log_softmax(logs - 2.0 * (np.arange(40) % 2))
    draw = ps.lm.Draw(np.arange(40)[:, None], sampled[:, None], as_bitmask(legal))
    found = manual["step"](policy, policy, policy, draw, pay, legal[:, None])[0][0][:, 0]
    d_logits = np.exp(logs) * (pay - np.exp(logs) @ pay) / 0.7
    assert_close(legal.sum() * np.exp(sampled) @ as_float64(found), -d_logits @ weights, 1e-5)


def test_the_notebooks_loss():
    names = {}
    for cell in json.loads((ROOT / "notebooks" / "7-grpo.ipynb").read_text("utf-8"))["cells"]:
        if cell["cell_type"] == "code" and "loss" not in names:
            source = cell["metadata"].get("small", "".join(cell["source"]))
            exec(source.replace("show(pretrained)", ""), names)
    pretrained, prompts = jax.device_put(names["pretrained"]), names["PROMPTS"][:2].repeat(3, 0)
    trained = {name: 1.02 * x for name, x in pretrained.items() if name.startswith("h.")}
    rewards, names["GROUP"] = np.float32([[1, 1, 0.3], [0, 0.7, 0]]), 3
    where = np.arange(12) < np.c_[[12, 3, 7, 1, 9, 5]]

    def states(trained, tokens):
        inputs = jnp.concatenate([prompts, tokens[:, :-1]], 1)
        return names["hidden_states"](pretrained | trained, inputs)[0][:, 3:]

    @quick_jit
    def run(trained):
        draws = names["complete"](jax.random.key(0), pretrained, prompts)  # A stale sampler.
        f = jax.value_and_grad(names["loss"], has_aux=True)
        (loss, _), gradients = f(trained, pretrained, prompts, draws, rewards.ravel(), where)
        hidden, vjp = jax.vjp(lambda x: states(x, draws.token), trained)
        return draws, loss, gradients, hidden, vjp, states({}, draws.token)

    with jax.numpy_rank_promotion("allow"):
        draws, loss, gradients, hidden, vjp, frozen = run(trained)
        models = [(x, pretrained["wte.weight"]) for x in (hidden, hidden, frozen)]
        right, (d_hidden, _) = grpo_by_a_loop(
            models, draws, advantages_by_a_loop(rewards), where, 0.9
        )
        assert_close(loss, right, 1e-5)
        assert_trees_close(gradients, quick_jit(lambda f, x: f(x))(vjp, np.float32(d_hidden)), 1e-4)


def assert_matches(loss, by_a_loop, policy, *arguments, **options):
    """The value, and the slope along one direction."""
    value, slopes = quick_jit(jax.value_and_grad(lambda x: loss(x, *arguments, **options)))(policy)
    moves = [normals(*x.shape, seed=7, dtype=float) for x in policy]
    ahead, behind = (
        by_a_loop([x + h * v for x, v in zip(policy, moves, strict=True)]) for h in (1e-7, -1e-7)
    )
    assert_close(value, by_a_loop(policy), 1e-5)
    assert_close(sum(map(np.vdot, slopes, moves)), (ahead - behind) / 2e-7, 1e-4)


def test_packed_gspo(manual):
    *policy, tokens = model((2, 9), 5, 31)
    ids, advantages = (
        np.int32([[0] * 6 + [1] * 3, [0, 0, 1, 1, 1, 2, 2, 2, 2]]),
        normals(2, 3, seed=4),
    )
    where = np.arange(9) < np.c_[[8, 9]]
    logs = np.reshape([logs_at(policy, i)[tokens[i]] for i in np.ndindex(2, 9)], (2, 9))
    old = np.float32(logs + np.float32([[0, 0.3, 0], [-0.2, 0, 0.1]])[np.c_[:2], ids])

    def by_a_loop(policy):
        terms = []
        for row, sequence in [(0, 0), (0, 1), (1, 0), (1, 1), (1, 2)]:
            places = [(row, t) for t in np.flatnonzero(where[row] & (ids[row] == sequence))]
            ratio = math.exp(
                statistics.fmean(logs_at(policy, i)[tokens[i]] - float(old[i]) for i in places)
            )
            advantage = float(advantages[row, sequence])
            terms.append(-min(ratio * advantage, min(max(ratio, 1 - 3e-4), 1 + 4e-4) * advantage))
        return statistics.fmean(terms)

    assert_matches(manual["gspo_loss"], by_a_loop, policy, tokens, old, advantages, where, ids)


def test_dpo(manual):
    (*policy, tokens), reference = model((3, 2, 4), 5, 31), model((3, 2, 4), 6, 31, seed=5)[:2]
    where = normals(3, 2, 4, seed=8) > -0.5

    def by_a_loop(policy):
        margins = np.zeros(3)
        for i in map(tuple, np.argwhere(where)):
            margins[i[0]] += (-1) ** i[1] * (logs_at(policy, i) - logs_at(reference, i))[tokens[i]]
        return statistics.fmean(math.log1p(math.exp(-0.1 * x)) for x in margins)

    assert_matches(manual["dpo_loss"], by_a_loop, policy, reference, tokens, where)


def test_distillation(manual):
    student, teacher = model((3, 4), 5, 32)[:2], model((3, 4), 6, 40, seed=5)[:2]
    where = normals(3, 4, seed=8) > -0.5

    def by_a_loop(student):
        terms = []
        for i in map(tuple, np.argwhere(where)):
            p, q = (np.exp(logs_at((x, w[:29]), i)) for x, w in (teacher, student))
            m = 0.3 * p + 0.7 * q
            terms.append(0.3 * special.rel_entr(p, m).sum() + 0.7 * special.rel_entr(q, m).sum())
        return statistics.fmean(terms)

    assert_matches(manual["distillation_loss"], by_a_loop, student, teacher, where, 29)


def test_the_decoding_loop(manual):
    table, seeds, starts = normals(50, 50), np.int32([11, 5, 8]), np.int32([0, 1, 2])
    temperatures, top_ks = np.float32([0.8, 1.3, 0]), np.int32([5, 0, -1])
    draws = quick_jit(lambda *x: manual["generate"](lambda t: jnp.asarray(table)[t], *x, 4))(
        seeds, starts, temperatures, top_ks
    )
    for row, token in enumerate(starts):
        for position in range(4):
            logs = by_a_loop(as_float64(table[token]), temperatures[row], top_ks[row], 0.95, 1e-30)
            key = jax.random.fold_in(jax.random.key(seeds[row]), position)
            token = (np.exp(logs).cumsum() <= float(ps.random.uniform(key, ())) + 2.0**-24).sum()
            assert_equal(draws.token[row, position], token)
            assert_close(draws.log_prob[row, position], logs[token], 1e-5)
