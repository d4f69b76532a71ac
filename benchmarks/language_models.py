"""Rows for a language model's head: a loss and scores from hidden states, and a decoding step."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from scipy import special

import policysample as ps
from benchmarks import filtering, scoring
from benchmarks.case import (
    KEY_IMPLS,
    NEVER_SLOWER,
    Case,
    Contender,
    Race,
    checked_rows,
    keys,
    named_sizes,
    over_rows,
    read_floor,
    relative_error,
    standard_normal,
)

_Scores = tuple[jax.Array, jax.Array]
TEMPERATURE, TOP_K, TOP_P, MIN_P = 0.7, 50, 0.9, 0.05
_ENTROPY_WEIGHT = 0.01
_CHUNK, _RANK = 256, 8


def scores(
    tokens: int, width: int, classes: int, dtype: str = "float32", *, kept: float = 1
) -> Case:
    """Log-probability, entropy and both gradients. Each sequence keeps its last `kept` share."""
    shape = named_sizes(dtype, tokens=tokens, width=width, classes=classes)
    shape += "" if kept == 1 else f", {kept:.0%} kept"
    build = functools.partial(_scores_race, tokens, width, classes, dtype, kept)
    return Case("scores from hidden states", shape, build, maps=False)


def by_whole_logits(
    hidden: jax.Array, weights: jax.Array, tokens: jax.Array, score: Any = scoring.by_log_softmax
) -> _Scores:
    return score(jnp.matmul(hidden, weights.T, preferred_element_type=jnp.float32), tokens)


def _by_checkpointed_chunks(hidden: jax.Array, weights: jax.Array, tokens: jax.Array) -> _Scores:
    score = jax.checkpoint(lambda x: by_whole_logits(x[0], weights, x[1]))
    chunk = math.gcd(len(tokens), _CHUNK)
    chunks = hidden.reshape(-1, chunk, hidden.shape[1]), tokens.reshape(-1, chunk)
    log_prob, entropy = lax.map(score, chunks)
    return log_prob.ravel(), entropy.ravel()


def with_both_gradients(f: Callable[..., _Scores]) -> Callable[..., Any]:
    """`f`'s scores, and the gradients of a loss in which a token with no advantage is left out."""

    def run(hidden: Any, weights: Any, tokens: Any, advantages: Any, **options: Any) -> Any:
        values, vjp = jax.vjp(lambda *x: f(*x, tokens, **options), hidden, weights)
        return *values, *vjp((advantages, jnp.where(advantages != 0, _ENTROPY_WEIGHT, 0)))

    return run


def _model(tokens: int, width: int, classes: int, dtype: str) -> tuple[jax.Array, ...]:
    weights = (2 / width**0.5 * standard_normal((classes, width), seed=1)).astype(dtype)
    ids = jax.random.randint(jax.random.key(2), (tokens,), 0, classes)
    return standard_normal((tokens, width), dtype), weights, ids


def _products(count: int, hidden: jax.Array, weights: jax.Array) -> tuple[float, str]:
    """The logits take one product, and each of their two gradients another."""
    return count * 2 * len(hidden) * weights.size / 1e12, "TFLOP"


def _scores_race(tokens: int, width: int, classes: int, dtype: str, kept: float, _: bool) -> Race:
    hidden, weights, ids = _model(tokens, width, classes, dtype)
    where = np.arange(tokens) % 64 >= 64 * (1 - kept)
    arguments = [hidden, weights, ids, where * standard_normal((tokens,), seed=3)]

    @functools.cache
    def expected() -> list[np.ndarray]:
        table, counted = np.asarray(weights, np.float64), checked_rows(where)
        *values, gradient = scoring.reference(
            checked_rows(hidden) @ table.T, *map(checked_rows, arguments[2:])
        )
        return [x * counted for x in values] + [gradient @ table * counted[:, None]]

    def error(results: Any) -> float:
        return relative_error([x * where for x in results[:2]] + [results[2]], expected())

    def masked(*arguments: Any) -> Any:
        return with_both_gradients(ps.lm.log_prob_and_entropy)(*arguments, where=arguments[3] != 0)

    ways = {
        "log_softmax": by_whole_logits,
        "logsumexp": functools.partial(by_whole_logits, score=scoring.by_logsumexp),
        "checkpoint": _by_checkpointed_chunks,
    }
    peers = {name: Contender(with_both_gradients(f), arguments, error) for name, f in ways.items()}  # type: ignore[arg-type]
    ours = with_both_gradients(ps.lm.log_prob_and_entropy) if kept == 1 else masked
    return Race(Contender(ours, arguments, error), peers, amount=_products(3, hidden, weights))


def loss(
    tokens: int,
    width: int,
    classes: int,
    dtype: str = "float32",
    *,
    trained: str = "weights",
    must: float = NEVER_SLOWER,
) -> Case:
    """A GRPO loss, with the gradients of the hidden states and of the weights or an adapter."""
    what = {"weights": "", "nothing": ", frozen", "adapter": f", rank-{_RANK} adapter"}[trained]
    build = functools.partial(_loss_race, tokens, width, classes, dtype, trained)
    shape = named_sizes(dtype, tokens=tokens, width=width, classes=classes)
    return Case("a GRPO loss", shape + what, build, must, maps=False)


def grpo_term(log_prob: jax.Array, entropy: jax.Array, old: jax.Array, advantage: jax.Array) -> Any:
    return ps.losses.ppo_policy(log_prob, old, advantage) - _ENTROPY_WEIGHT * entropy


def fused(hidden: Any, weights: Any, adapter: Any, *per_token: Any, **options: Any) -> jax.Array:
    return ps.lm.fused_loss(grpo_term, hidden, weights, *per_token, adapter=adapter, **options)[0]


def loss_by_whole_logits(
    hidden: Any,
    weights: Any,
    adapter: Any,
    tokens: Any,
    *data: Any,
    score: Any = scoring.by_logsumexp,
) -> jax.Array:
    x = jnp.matmul(hidden, weights.T, preferred_element_type=jnp.float32)
    x = x if adapter is None else x + hidden @ adapter[0] @ adapter[1]
    return grpo_term(*score(x, tokens), *data).sum()


def _loss_race(tokens: int, width: int, classes: int, dtype: str, trained: str, _: bool) -> Race:
    hidden, weights, ids = _model(tokens, width, classes, dtype)
    adapter = None
    if trained == "adapter":
        adapter = (
            standard_normal((width, _RANK), seed=4) / width,
            standard_normal((_RANK, classes), seed=5),
        )
    # No ratio is clipped, so that each token's gradient is that of its weighted scores.
    old, advantages = (
        ps.lm.log_prob(hidden, weights, ids, adapter=adapter),
        standard_normal((tokens,), seed=3),
    )

    @functools.cache
    def hidden_gradient() -> np.ndarray:
        table = np.asarray(weights, np.float64)
        if adapter:
            table += (np.asarray(adapter[0], np.float64) @ np.asarray(adapter[1])).T
        logits = checked_rows(hidden) @ table.T
        return -scoring.reference(logits, checked_rows(ids), checked_rows(advantages))[2] @ table

    def contender(f: Callable[..., jax.Array]) -> Contender:
        argnums = {"weights": (0, 1), "nothing": (0,), "adapter": (0, 2)}[trained]
        return Contender(
            jax.value_and_grad(f, argnums),
            [hidden, weights, adapter, ids, old, advantages],
            lambda results: relative_error([results[1][0]], [hidden_gradient()]),
        )

    ways = {"logsumexp": scoring.by_logsumexp, "log_softmax": scoring.by_log_softmax}
    peers = {name: functools.partial(loss_by_whole_logits, score=f) for name, f in ways.items()}
    amount = _products(3 if trained == "weights" else 2, hidden, weights)
    return Race(contender(fused), {name: contender(f) for name, f in peers.items()}, amount=amount)


def decoding(
    rows: int,
    classes: int,
    dtype: str = "float32",
    *,
    filters: str = "top-k",
    peaked: bool = False,
    must: float = NEVER_SLOWER,
) -> Case:
    """A step that filters and draws. Ours adds the log-probability and the support."""
    scale = filtering.PEAKED * TEMPERATURE if peaked else 3
    build = functools.partial(_decoding_race, rows, classes, dtype, filters, scale)
    work = f"decoding, {filters}" + ", peaked" * peaked
    return Case(work, named_sizes(dtype, rows=rows, classes=classes), build, must)


def decode(
    key: jax.Array, x: jax.Array, words: Any = None, top_k: int | None = TOP_K
) -> ps.lm.Draw:
    mask: Any = {} if words is None else {"legal": ps.logits.Bitmask(words)}
    return ps.lm.sample(key, x, temperature=TEMPERATURE, top_k=top_k, top_p=TOP_P, **mask)


def decode_by_top_k(
    key: jax.Array, x: jax.Array, words: Any = None, **options: Any
) -> tuple[jax.Array]:
    x = x if words is None else filtering.mask_by_unpacking(x, words)
    largest, classes = lax.top_k(x.astype(jnp.float32), TOP_K, **options)
    probs = jax.nn.softmax(largest / TEMPERATURE)
    kept = jnp.where(probs.cumsum(-1) - probs < TOP_P, largest / TEMPERATURE, -jnp.inf)
    place = jax.random.categorical(key, kept)
    return (jnp.take_along_axis(classes, place[..., None], -1)[..., 0],)


TOP_K_DECODERS: dict[str, Any] = {"top_k": decode_by_top_k}
if "is_stable" in inspect.signature(lax.top_k).parameters:
    TOP_K_DECODERS["unstable top_k"] = functools.partial(decode_by_top_k, is_stable=False)


def decode_by_sorting(key: jax.Array, x: jax.Array) -> tuple[jax.Array]:
    return (jax.random.categorical(key, filtering.by_sorting(x.astype(jnp.float32) / TEMPERATURE)),)


def decode_by_min_p(key: jax.Array, x: jax.Array) -> tuple[jax.Array]:
    x = x.astype(jnp.float32) / TEMPERATURE
    kept = x >= x.max(-1, keepdims=True) + math.log(MIN_P)
    return (jax.random.categorical(key, jnp.where(kept, x, -jnp.inf)),)


def _decoding_race(
    rows: int, classes: int, dtype: str, filters: str, scale: float, mapped: bool
) -> Race:
    arrays = [(scale * standard_normal((rows, classes))).astype(dtype)]
    if filters == "bitmask and top-k":
        arrays.append(jax.random.bits(jax.random.key(1), (rows, -(-classes // 32))))

    def error(results: Any) -> float:
        """The share of tokens that the first filter should have dropped."""
        x = checked_rows(arrays[0]) / TEMPERATURE
        if filters == "bitmask and top-k":
            flags = np.unpackbits(np.asarray(arrays[1]).view("u1"), -1, classes, "little")
            x = np.where(checked_rows(flags), x, -np.inf)
        drawn = np.take_along_axis(x, checked_rows(results[0]).astype(int)[:, None], -1)
        above = x > drawn
        if filters == "min-p alone":
            return float((drawn[:, 0] < x.max(-1) + math.log(MIN_P)).mean())
        if filters == "top-p alone":
            return float(((special.softmax(x, -1) * above).sum(-1) >= TOP_P).mean())
        return float((above.sum(-1) >= TOP_K).mean())

    def contender(f: Callable[..., Any], impl: str) -> Contender:
        return Contender(over_rows(f, mapped), [keys(impl, rows, mapped), *arrays], error)

    ours: Any = decode
    ways = TOP_K_DECODERS
    if filters == "top-p alone":
        ours, ways = functools.partial(decode, top_k=None), {"sort": decode_by_sorting}
    elif filters == "min-p alone":
        ours = functools.partial(ps.lm.sample, temperature=TEMPERATURE, min_p=MIN_P)
        ways = {"where": decode_by_min_p}
    peers = {
        f"{name}, {impl}": contender(f, impl) for name, f in ways.items() for impl in KEY_IMPLS
    }
    return Race(contender(ours, KEY_IMPLS[0]), peers, read_floor(arrays[0]))
