"""What every head must do. Each function raises an `AssertionError` that says what is wrong."""

import functools
from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from policysample._core.types import Array, PyTree, Shape
from policysample.random import Key, as_stream
from policysample.testing import _trial
from policysample.testing._statistics import Proposal, as_table, bias, from_table
from policysample.testing._trial import BATCH, SAMPLES, Trial, declares, is_float, quick_jit

_ACTIONS = ("sample", "sampled action", "mode")
_PER_SAMPLE = ("sample", "sampled action", "sampled log_prob", "log_prob")


def _require(holds: Any, problem: str) -> None:
    if not np.all(holds):
        raise AssertionError(problem)


def _require_close(actual: PyTree, expected: PyTree, tolerance: float, problem: str) -> None:
    wide = jax.tree.map(lambda x: np.asarray(x).astype(np.float64), (actual, expected))
    try:
        chex.assert_trees_all_equal_shapes(*wide)
        chex.assert_trees_all_close(*wide, rtol=tolerance, atol=tolerance)
    except AssertionError as error:
        raise AssertionError(f"{problem}\n{error}") from None


def _require_unbiased(terms: np.ndarray, problem: str) -> None:
    mean = bias(terms)
    _require(mean == 0, problem.format(f"{mean:.3g}"))


def _shapes(trial: Trial) -> None:
    def shapes(batch: Shape, samples: Shape) -> tuple[PyTree, dict[str, Any]]:
        flat = jax.ShapeDtypeStruct((*batch, trial.flat.shape[-1]), np.float32)
        p = jax.eval_shape(trial.params, flat)
        return p, jax.eval_shape(
            functools.partial(trial.everything, shape=samples), trial.key, p, p
        )

    traced = {call: shapes(*call) for call in [((), ()), (BATCH, SAMPLES), ((0,), (2,))]}
    event = jax.tree.map(lambda x: x.shape, traced[(), ()][1]["sample"])
    for (batch, samples), (params, results) in traced.items():
        for x in jax.tree.leaves(params):
            problem = f"from_output gives an array {x.shape}, without the batch axes {batch}"
            _require(x.shape[: len(batch)] == batch, problem)
        for name, result in results.items():
            leading = samples + batch if name in _PER_SAMPLE else batch
            expected = leading
            if name in _ACTIONS:
                expected = jax.tree.map(lambda _, own, x=leading: x + own, result, event)
            actual = jax.tree.map(lambda x: x.shape, result)
            _require(actual == expected, f"{name} must have shape {expected}, got {actual}")


def _require_within(name: str, action: PyTree, bound: PyTree) -> None:
    """`bound` is nested as the action is. None, or one number, may stand for a whole branch."""
    if bound is None:
        return
    if not isinstance(action, np.ndarray) and not hasattr(bound, "__float__"):
        each = functools.partial(_require_within, name)
        jax.tree.map(each, action, bound, is_leaf=lambda x: x is not action)
        return
    for x in filter(is_float, jax.tree.leaves(action)):
        limit = np.asarray(bound).astype(x.dtype)
        beyond = x[x < limit if name == "low" else x > limit]
        _require(not beyond.size, f"the action {beyond[:1]} lies beyond {name}={limit}")


def _bounds(trial: Trial) -> None:
    # A plain object cannot say whether it keeps to its bounds, so it is expected to.
    if not trial.bounds or (declares(trial.head) and not trial.traits.keeps_to_bounds):
        return
    results = trial.results, trial.results_at(trial.large_outputs)
    for action in [trial.draws.action, *(x[name] for x in results for name in _ACTIONS)]:
        for name in ("low", "high"):
            _require_within(name, action, trial.bounds.get(name))


def _offset(trial: Trial) -> None:
    @quick_jit
    def draw(key: Key, flat: Array, offset: Array) -> tuple[PyTree, PyTree]:
        head, params = trial.head, trial.from_output(flat)
        action = head.sample_and_log_prob(key, params, shape=SAMPLES, offset=offset)[0]
        return head.sample(key, params, shape=SAMPLES, offset=offset), action

    whole = trial.results["sample"], trial.results["sampled action"]
    for group, first in [(0, 0), (0, 1), (3, 2)]:
        rows, offset = np.s_[group, first : first + 14], group * BATCH[1] + first
        _require_close(
            draw(trial.key, trial.flat[rows], offset),
            jax.tree.map(lambda x, rows=rows: x[:, :, *rows], whole),
            1e-5,
            f"rows drawn with offset={offset} differ from those rows of the whole batch's draw",
        )


def _standardized(action: PyTree) -> tuple[np.ndarray, np.ndarray]:
    """Each entry's distance from its median, in units of its typical distance, and that unit."""
    table = as_table(action)
    table -= np.median(table[0], 1, keepdims=True)
    unit = np.abs(table).mean((0, 2))[:, None] + 1e-30
    return table / unit, unit


def _independence(trial: Trial) -> None:
    again = trial.draw(trial.other_key, trial.repeated(trial.flat))[0]
    x, y = (np.tanh(_standardized(action)[0]) for action in (trial.draws.action, again))
    x, y = (z - z.mean((0, 2), keepdims=True) for z in (x, y))
    pairs = {"samples": (x[0], x[1]), "rows": (x[0, :, ::2], x[0, :, 1::2]), "keys": (x[0], y[0])}
    for name, (first, second) in pairs.items():
        _require_unbiased(first * second, f"the draws of different {name} are correlated")


def _support(trial: Trial) -> None:
    for logs in (trial.draws.log_prob, trial.results["log_prob"]):
        wrong = logs[~np.isfinite(logs)][:1]
        _require(not wrong.size, f"log_prob of a draw is {wrong}; does it lie beyond the bounds?")
    _require(trial.results["log_prob of the mode"] > -np.inf, "log_prob rules out the mode")


def _normalization(trial: Trial) -> None:
    """Bridge sampling between the head's `p` and a known `g`, whose terms all lie in [0, 1].

    The mean of `p / (p + g)` under `g` is the mean of `g / (p + g)` under `p`, times `p`'s mass.
    """
    action, log_p = trial.draws.action, trial.draws.log_prob[1]
    fitted, drawn = as_table(action)
    proposals = [Proposal(x) for x in fitted]
    points = np.stack([g.sample(trial.rng) for g in proposals])
    candidates = from_table(np.stack([points, points]), action)
    log_p_there = trial.score(trial.repeated(trial.flat), candidates)[0][0]
    log_g, log_g_there = (
        np.stack([g.log_prob(x) for g, x in zip(proposals, table, strict=True)])
        for table in (drawn, points)
    )
    # NaN, as from the log of a negative number, is taken to mean that a point is impossible.
    p_share = np.nan_to_num(0.5 + 0.5 * np.tanh((log_p_there - log_g_there) / 2))
    g_share = 0.5 + 0.5 * np.tanh((log_g - log_p) / 2)
    with np.errstate(divide="ignore", invalid="ignore"):
        masses = ", ".join(f"{x:.3g}" for x in p_share.mean(1) / g_share.mean(1))
    _require_unbiased(
        p_share - g_share,
        f"exp(log_prob) has a total mass of about {masses} in four rows, not 1; "
        "log_prob may lack its normalizer or a Jacobian, or describe other draws than sample's",
    )


def _score(trial: Trial) -> None:
    _require_unbiased(
        trial.draws.score / 2,
        "the gradient of log_prob has mean {} over the head's own draws, not 0; "
        "log_prob may describe other draws than sample's, or have a wrong gradient",
    )


def _sample_and_log_prob(trial: Trial) -> None:
    actual = trial.results
    _require_close(actual["sampled action"], actual["sample"], 1e-6, "its draws are not sample's")
    _require_close(actual["sampled log_prob"], actual["log_prob"], 5e-3, "it differs from log_prob")


def _entropy(trial: Trial) -> None:
    if trial.traits.has_entropy:
        errors = trial.results["entropy"][:, :1] + trial.draws.log_prob.mean(0)
        _require_unbiased(errors, "entropy differs by {} from the mean of -log_prob")


def _kl(trial: Trial) -> None:
    if not trial.traits.has_kl:
        return
    kl, to_itself = trial.results["kl"], trial.results["kl to itself"]
    _require_close(to_itself, np.zeros(BATCH), 1e-4, "kl(p, p) is not 0")
    _require((kl >= 0) & (to_itself >= 0), "kl is negative or NaN")
    log_q = trial.score(trial.repeated(trial.other), trial.draws.action)[0]
    log_ratios = (trial.draws.log_prob - log_q).mean(0)
    both_infinite = (kl[:, :1] == np.inf) & (log_ratios == np.inf).any(1, keepdims=True)
    errors = np.where(both_infinite, 0, kl[:, :1]) - np.where(both_infinite, 0, log_ratios)
    _require_unbiased(errors, "kl(p, q) differs by {} from the mean of log p - log q under p")


def _reparameterization(trial: Trial) -> None:
    """For any smooth `f`, the gradient of `f(draw)` has the mean of `f(draw) * score`."""
    action = trial.draws.action
    if not trial.traits.reparameterized or not all(map(is_float, jax.tree.leaves(action))):
        return
    z, unit = _standardized(action)
    # It is neither odd nor even, and differs between entries, so that every parameter moves it.
    phases = trial.rng.uniform(0.5, 1, z.shape[-1]) + np.pi * np.arange(z.shape[-1])
    values, cotangents = np.sin(z + phases).sum(-1), np.cos(z + phases) / unit
    flat = trial.repeated(trial.flat)
    through_draws = trial.draw(trial.key, flat, from_table(cotangents, action))[2]
    # The other sample's score has mean zero, so it only adds noise.
    by_score = (values - values.mean((0, 2), keepdims=True)).sum(0)[..., None] * trial.draws.score
    _require_unbiased(
        (through_draws - by_score) / 2,
        "the gradient through a draw has a bias of {}; if draws are not differentiable, "
        "declare Traits(reparameterized=False)",
    )


def _raw_actions(trial: Trial) -> None:
    if (raw := trial.traits.raw) is None:
        return

    @quick_jit
    def stored(key: Key, params: PyTree) -> tuple[PyTree, Array]:
        draws = raw.sample(key, params, shape=SAMPLES)
        return raw.to_action(params, draws), raw.log_prob(params, draws)

    action, log_prob = stored(trial.key, trial.params(trial.flat))
    _require_close(action, trial.results["sample"], 1e-5, "to_action does not give sample's draws")
    _require_close(log_prob, trial.results["sampled log_prob"], 5e-3, "their log_prob differs")


def _mask(trial: Trial) -> None:
    head, mask, unmasked = trial.head, trial.traits.mask, trial.results["sample"]
    legal = _trial.random_legal(head, trial.size, trial.results["mode"], trial.rng)
    if mask is None or not jax.tree.leaves(legal):
        return

    def total(flat: Array) -> tuple[Array, Any]:
        params = mask(trial.from_output(flat), legal)
        log_prob = head.log_prob(params, unmasked)
        entropy = head.entropy(params).sum() if trial.traits.has_entropy else 0
        return jnp.where(was_legal, log_prob, 0).sum() + entropy, (params, log_prob)

    was_legal = _trial.is_legal(unmasked, legal, SAMPLES + BATCH)
    (value, (params, logs)), gradient = quick_jit(jax.value_and_grad(total, has_aux=True))(
        trial.flat
    )
    actual = trial.results_of(trial.key, params, params)
    for name in _ACTIONS:
        leading = SAMPLES + BATCH if name in _PER_SAMPLE else BATCH
        _require(
            _trial.is_legal(actual[name], legal, leading), f"the {name} may be an illegal action"
        )
    is_possible = np.asarray(logs) != -np.inf
    _require(is_possible == was_legal, "log_prob must be -inf for just the illegal actions")
    _require(
        np.isfinite(value) & np.isfinite(gradient),
        "log_prob of a legal action, the entropy or a gradient is not finite",
    )


def _transforms(trial: Trial) -> None:
    def as_grid(*leaves: Array) -> np.ndarray:
        return np.stack(leaves).reshape(2, 2, *leaves[0].shape)

    def run(call: PyTree) -> dict[str, Any]:
        key, action, *flats = call
        p, q = map(trial.from_output, flats)
        # The loop's own action, since near a bound its last bit moves its log-probability.
        return trial.everything(key, p, q) | {"log_prob": trial.head.log_prob(p, action)}

    keys, calls, looped = (trial.key, trial.other_key), [], []
    for key, flat in zip(keys * 2, [trial.flat] * 2 + [-trial.flat] * 2, strict=True):
        looped.append(trial.results_of(key, trial.params(flat), trial.params(trial.other)))
        calls.append((as_stream(key), looped[-1]["sampled action"], flat, trial.other))
    nested = quick_jit(lambda grid: lax.map(jax.checkpoint(jax.vmap(run)), grid))
    actual, expected = nested(jax.tree.map(as_grid, *calls)), jax.tree.map(as_grid, *looped)
    for name in expected:
        _require_close(actual[name], expected[name], 1e-4, f"{name} differs from a loop's")


def _nan(trial: Trial) -> None:
    with_nan = trial.flat.copy()
    with_nan[0, 1] = np.nan
    is_clean = ~np.isnan(with_nan).any(-1)
    for name, actual in trial.results_at(with_nan).items():
        samples = np.s_[:, :] if name in _PER_SAMPLE else ()
        x, y = jax.tree.map(lambda x, s=samples: x[*s, is_clean], (actual, trial.results[name]))
        _require_close(x, y, 0, f"a NaN in one row changes {name} in others")
        if name in ("log_prob", "entropy", "kl"):
            _require(np.isnan(actual[..., 0, 1]), f"{name} is not NaN where all the outputs are")


def _16_bit(trial: Trial) -> None:
    @quick_jit
    def narrow(key: Key, params: PyTree) -> tuple[PyTree, dict[str, Array]]:
        action = trial.head.sample(key, params, shape=SAMPLES)
        scores = {"log_prob": trial.head.log_prob(params, action)}
        if trial.traits.has_entropy:
            scores["entropy"] = trial.head.entropy(params)
        return action, scores

    for dtype in (jnp.bfloat16, jnp.float16):
        params = jax.device_get(trial.params(trial.flat.astype(dtype)))
        action, scores = narrow(trial.key, params)
        for name, x in scores.items():
            _require(x.dtype.itemsize >= 4, f"{name} has dtype {x.dtype}, not float32")
            _require(np.isfinite(x), f"{name} is not finite in {dtype.dtype}")
        params = jax.tree.map(lambda x: x.astype(np.float32) if is_float(x) else x, params)
        wide = trial.results_of(trial.key, params, params)
        problem = f"in {dtype.dtype} differs from that of the same values in float32"
        for x, y in zip(*map(jax.tree.leaves, (action, wide["sample"])), strict=True):
            _require_close(x, y, float(jnp.finfo(dtype).eps) * is_float(y), f"sample {problem}")
        _require_close(scores.get("entropy"), wide.get("entropy"), 2e-6, f"entropy {problem}")


def _large_outputs(trial: Trial) -> None:
    flat = trial.large_outputs
    action, log_prob, gradient = trial.draw(
        trial.key, flat.repeat(trial.repeats // BATCH[1], 1), weight=1
    )
    results = {"a draw": action, "its log_prob": log_prob, "the gradient of its log_prob": gradient}
    if trial.traits.has_entropy:
        entropy = jax.value_and_grad(lambda x: trial.head.entropy(trial.from_output(x)).sum())
        results["entropy or its gradient"] = quick_jit(entropy)(flat)
    for name, tree in results.items():
        _require(
            [np.isfinite(x).all() for x in jax.tree.leaves(tree)],
            f"{name} is not finite; from_output must keep the parameters in a safe range",
        )


# A fault often breaks several. Those that name its cause most directly come first.
PROPERTIES: dict[str, Callable[[Trial], None]] = {
    check.__name__[1:]: check
    for check in (
        _shapes,
        _bounds,
        _offset,
        _independence,
        _support,
        _normalization,
        _score,
        _sample_and_log_prob,
        _entropy,
        _kl,
        _reparameterization,
        _raw_actions,
        _mask,
        _transforms,
        _nan,
        _16_bit,
        _large_outputs,
    )
}
