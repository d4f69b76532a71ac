"""Time the first eager call of each function, as in a notebook, beside plain JAX's."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve

import policysample as ps
from benchmarks import filtering, heads, language_models, normalising, scoring
from benchmarks.case import standard_normal

_ROWS = 64
# A first call passes if it is within this factor of the peer's, or within this many seconds.
_FACTOR, _SECONDS = 3, 0.3

_Pair = tuple[Callable[..., Any], Callable[..., Any], list[Any]]


def _of_spectrum(f: Callable[[jax.Array], jax.Array], a: jax.Array) -> jax.Array:
    values, vectors = jnp.linalg.eigh(a)
    return vectors * f(values)[..., None, :] @ vectors.mT


def _matrices(n: int) -> dict[str, _Pair]:
    x = standard_normal((_ROWS, n, n))
    a = x @ x.mT + n * jnp.eye(n)[None]
    pairs: dict[str, _Pair] = {
        "cholesky": (ps.linalg.cholesky, jnp.linalg.cholesky, [a]),
        "logdet": (ps.linalg.logdet, jnp.linalg.slogdet, [a]),
        "cho_solve": (ps.linalg.cho_solve, lambda a, b: cho_solve((a, True), b), [a, x[..., :1]]),
        "eigh": (ps.linalg.eigh, jnp.linalg.eigh, [a]),
        "sqrtm": (ps.linalg.sqrtm, functools.partial(_of_spectrum, jnp.sqrt), [a]),
        "funm": (lambda a: ps.linalg.funm(a, jnp.log), lambda a: _of_spectrum(jnp.log, a), [a]),
    }
    return {f"{name}, {n} x {n}": pair for name, pair in pairs.items()}


def _logits(classes: int) -> dict[str, _Pair]:
    key, x = jax.random.key(0), standard_normal((_ROWS, classes))
    pairs: dict[str, _Pair] = {
        "sample": (ps.categorical.sample, jax.random.categorical, [key, x]),
        "score": (ps.categorical.log_prob_and_entropy, scoring.by_log_softmax, [x, x.argmax(-1)]),
        "top_p": (lambda x: ps.logits.top_p(x, filtering.P), filtering.by_sorting, [x]),
        **{name: (work[0], work[1], [x] * work[-1]) for name, work in normalising.WORKS.items()},
    }
    return {f"{name}, {classes} classes": pair for name, pair in pairs.items()}


def _pairs() -> dict[str, _Pair]:
    key, hidden, weights = jax.random.key(0), *(standard_normal((n, 32)) for n in (_ROWS, 5000))
    logits = hidden @ weights.T
    pairs: dict[str, _Pair] = {
        "random.split": (ps.random.split, jax.random.split, [key]),
        "random.fold_in": (ps.random.fold_in, jax.random.fold_in, [key, 1]),
        "random.normal": (ps.random.normal, jax.random.normal, [key, (_ROWS,)]),
        "lm.sample": (language_models.decode, language_models.decode_by_top_k, [key, logits]),
        "lm.log_prob_and_entropy": (
            ps.lm.log_prob_and_entropy,
            language_models.by_whole_logits,
            [hidden, weights, logits.argmax(-1)],
        ),
    }
    for name, work in heads.WORKS.items():
        head = heads.named(name)
        flat = standard_normal((_ROWS, head.output_size(work.size(6))))
        params = head.from_output(flat, work.size(6))
        pairs[name] = (head.sample_and_log_prob, work.plain, [key, params])
    return pairs | _logits(6) | _logits(1000) | _matrices(8) | _matrices(24)


def _seconds(f: Callable[..., Any], arguments: list[Any]) -> float:
    jax.clear_caches()
    start = time.perf_counter()
    jax.block_until_ready(f(*arguments))
    return time.perf_counter() - start


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_call", description=__doc__)
    parser.add_argument("--only", default="", help="run the rows whose name holds this")
    parser.add_argument("--rounds", type=int, default=3, help="measurements for each median")
    options = parser.parse_args()
    jax.config.update("jax_enable_compilation_cache", False)
    print("| first call | ours, s | plain JAX, s | |\n|---|---|---|---|")
    for name, (*functions, arguments) in _pairs().items():
        if options.only in name:
            rounds = [[_seconds(f, arguments) for f in functions] for _ in range(options.rounds)]
            ours, peer = map(statistics.median, zip(*rounds, strict=True))
            verdict = "" if ours <= max(_FACTOR * peer, _SECONDS) else "MISSED"
            print(f"| {name} | {ours:.2f} | {peer:.2f} | {verdict} |", flush=True)


if __name__ == "__main__":
    main()
