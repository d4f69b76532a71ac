"""Count the launches, memory, host waits and passes of an H100's programs, with no GPU."""

import argparse
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import policysample as ps
from benchmarks import agents, data, filtering, h100, language_models, matrices, scoring
from benchmarks.case import named_sizes, over_rows
from policysample.agents import dqn, ppo, sac

_Function = Callable[..., Any]
_Type = jax.ShapeDtypeStruct
_KEY = _Type((2,), jnp.uint32)
_solve = functools.partial(jax.scipy.linalg.solve_triangular, lower=True)


class Row(NamedTuple):
    """A call, the same in plain JAX, and the budget that the tests hold ours to."""

    name: str
    ours: _Function
    plain: _Function | None
    arguments: Sequence[Any]
    launches: int
    megabytes: float
    passes: float | None = None
    sorts: int | None = None
    moved_gigabytes: float | None = None


def _by_release(newest: float, on_0_11: float) -> Any:
    """A budget where the two compilers differ in what they fuse, copy or overwrite."""
    return on_0_11 if jax.__version_info__ < (0, 12) else newest


def _logits(shape: tuple[int, int], dtype: str = "float32") -> str:
    return named_sizes(dtype, rows=shape[0], classes=shape[1])


def _sample(shape: tuple[int, int], dtype: str, *budget: Any) -> Row:
    def plain(key: jax.Array, logits: jax.Array) -> jax.Array:
        return jax.random.categorical(key, logits.astype(jnp.float32))

    name = f"categorical sample, {_logits(shape, dtype)}"
    return Row(name, ps.categorical.sample, plain, [_KEY, _Type(shape, dtype)], *budget)


def _with_gradient(f: _Function) -> _Function:
    def both(x: Any, *others: Any) -> Any:
        *arguments, cotangent = others
        values, vjp = jax.vjp(lambda x: f(x, *arguments), x)
        return values, vjp(jax.tree.map(lambda _: cotangent, values))

    return both


def _log_prob_and_entropy(rows: int, classes: int, dtype: str, *budget: Any) -> Row:
    name = f"log-probability, entropy and gradient, {_logits((rows, classes), dtype)}"
    ours, plain = map(_with_gradient, (ps.categorical.log_prob_and_entropy, scoring.by_log_softmax))
    types = [_Type((rows, classes), dtype), _Type((rows,), "int32"), _Type((rows,), "float32")]
    return Row(name, ours, plain, types, *budget)


def _log_softmax(shape: tuple[int, int], *budget: Any) -> Row:
    name = f"log_softmax, {_logits(shape)}"
    return Row(name, ps.log_softmax, jax.nn.log_softmax, [_Type(shape, "f4")], *budget)


def _cholesky(n: int, *budget: Any) -> Row:
    types = [_Type((65536, n, n), "f4")]
    name = f"cholesky, {named_sizes(matrices=65536, dimensions=n)}"
    return Row(name, ps.linalg.cholesky, jnp.linalg.cholesky, types, *budget)


def _top_p(shape: tuple[int, int], *budget: Any) -> Row:
    name, ours = f"top_p, {_logits(shape)}", functools.partial(ps.logits.top_p, p=filtering.P)
    return Row(name, ours, filtering.by_sorting, [_Type(shape, "f4")], *budget)


def _decoding(rows: int, classes: int, *budget: Any) -> Row:
    name, types = (
        f"decoding, top_k, {_logits((rows, classes))}",
        [_KEY, _Type((rows, classes), "f4")],
    )
    return Row(name, language_models.decode, language_models.decode_by_top_k, types, *budget)


def _decoding_whole_rows(
    rows: int, classes: int, setting: str, *budget: Any, dtype: str = "float32"
) -> Row:
    def ours(key: jax.Array, x: jax.Array) -> ps.lm.Draw:
        options: Any = {setting: {"top_p": 0.9, "min_p": 0.1, "top_k": x.argmax(-1)}[setting]}
        return ps.lm.sample(key, x, temperature=language_models.TEMPERATURE, **options)

    name = {"top_k": "any top_k for each row"}.get(setting, f"{setting} alone")
    plain = language_models.decode_by_sorting if setting == "top_p" else None
    types = [_KEY, _Type((rows, classes), dtype)]
    return Row(f"decoding, {name}, {_logits((rows, classes), dtype)}", ours, plain, types, *budget)


def _model_rows(tokens: int, width: int, classes: int, budgets: dict[str, Any]) -> list[Row]:
    hidden, weights = _Type((tokens, width), "bfloat16"), _Type((classes, width), "bfloat16")
    ids, floats, words = (
        _Type((tokens,), "i4"),
        _Type((tokens,), "f4"),
        _Type((tokens, classes // 32), "i4"),
    )
    adapter = _Type((width, 8), "bfloat16"), _Type((8, classes), "bfloat16")

    def under_a_bitmask(*arguments: Any) -> jax.Array:
        return language_models.fused(*arguments[:-1], support=ps.logits.Bitmask(arguments[-1]))

    def jsd(*arguments: Any) -> jax.Array:
        return ps.lm.jsd(*arguments).sum()

    both = functools.partial(jax.value_and_grad, argnums=(0, 1))
    trained, adapted = ([hidden, weights, x, ids, floats, floats] for x in (None, adapter))
    calls: dict[str, Any] = {
        "fused_loss": (
            both(language_models.fused),
            both(language_models.loss_by_whole_logits),
            trained,
        ),
        "fused_loss, bitmask": (both(under_a_bitmask), None, [*trained, words]),
        "fused_loss, adapter": (both(language_models.fused, argnums=(0, 2)), None, adapted),
        "jsd and gradients": (both(jsd), None, [hidden, weights] * 2),
        "top_log_probs": (functools.partial(ps.lm.top_log_probs, n=16), None, [hidden, weights]),
    }
    shape = named_sizes("bfloat16", tokens=tokens, width=width, classes=classes)
    return [Row(f"{name}, {shape}", *calls[name], *budget) for name, budget in budgets.items()]


def _fused_loss(tokens: int, width: int, classes: int, **budget: Any) -> Row:
    (row,) = _model_rows(tokens, width, classes, {"fused_loss": (0, 0)})
    return row._replace(**budget)


def _from_hidden_states(tokens: int, width: int, classes: int, *budget: Any) -> Row:
    shape = named_sizes("bfloat16", tokens=tokens, width=width, classes=classes)
    ways: tuple[_Function, ...] = ps.lm.log_prob_and_entropy, language_models.by_whole_logits
    ours, plain = map(language_models.with_both_gradients, ways)
    types = [_Type((tokens, width), "bfloat16"), _Type((classes, width), "bfloat16")]
    types += [_Type((tokens,), "int32"), _Type((tokens,), "float32")]
    return Row(f"scores and gradients from hidden states, {shape}", ours, plain, types, *budget)


def _cho_solve(lower: jax.Array, b: jax.Array) -> jax.Array:
    return jax.scipy.linalg.cho_solve((lower, True), b[..., None])[..., 0]


def _normal_log_density(noise: jax.Array, lower: jax.Array) -> jax.Array:
    return (jax.scipy.stats.norm.logpdf(noise) - jnp.log(jnp.linalg.diagonal(lower))).sum(-1)


def _normal_log_prob(params: Any, action: jax.Array) -> jax.Array:
    mean, lower = params
    return _normal_log_density(_solve(lower, (action - mean)[..., None])[..., 0], lower)


def _normal_sample(key: jax.Array, params: Any) -> Any:
    mean, lower = params
    noise = jax.random.normal(key, mean.shape)
    action = mean + jnp.einsum("...ij,...j", lower, noise, precision="highest")
    return action, _normal_log_density(noise, lower)


def small_matrices(batch: int, n: int, mapped: bool) -> list[Row]:
    """One row for each function of small matrices, batched or under `vmap`."""
    a, b, scalars = (_Type(shape, "f4") for shape in [(batch, n, n), (batch, n), (batch,)])
    key = _Type((batch, 2), jnp.uint32) if mapped else _KEY
    linalg, normal = ps.linalg, ps.multivariate_normal
    logdet, params = matrices.WORKS["logdet and gradient"], normal.Params._make([b, a])
    log_prob, plain_log_prob = map(_with_gradient, (normal.log_prob, _normal_log_prob))
    # No call may hold more than two copies of the matrices.
    shape = named_sizes(matrices=batch, dimensions=n) + ", vmap" * mapped
    megabytes = 2 * 4 * a.size / 1e6

    def row(name: str, ours: _Function, plain: _Function, types: list[Any], launches: int) -> Row:
        ours, plain = over_rows(ours, mapped), over_rows(plain, mapped)
        return Row(f"{name}, {shape}", ours, plain, types, launches, megabytes)

    return [
        row("cholesky", linalg.cholesky, jnp.linalg.cholesky, [a], 2),
        row("try_cholesky", linalg.try_cholesky, jnp.linalg.cholesky, [a], 2),
        row("logdet and gradient", logdet.ours, logdet.peers["cholesky"], [a], 2),
        row("solve_triangular, matrices", linalg.solve_triangular, _solve, [a, a], 4),
        row("cho_solve, vectors", linalg.cho_solve, _cho_solve, [a, b], 5),
        row("multivariate sample", normal.sample_and_log_prob, _normal_sample, [key, params], 6),
        row(
            "multivariate log_prob and gradient", log_prob, plain_log_prob, [params, b, scalars], 7
        ),
    ]


def _update(agent: Any, name: str, config: Any, *budget: Any) -> Row:
    task = {"env": ps.envs.make(name), "config": config}
    state = jax.eval_shape(functools.partial(agent.init, **task), _KEY)
    size = named_sizes(environments=config.num_envs)
    title = f"one {agent.__name__[-3:].upper()} update, {name}, {size}"
    return Row(title, functools.partial(agent.step, **task), None, [_KEY, state], *budget)


def _replay(capacity: int, *budget: Any) -> Row:
    def call(key: jax.Array, buffer: ps.replay.Buffer, step: Any) -> Any:
        buffer = ps.replay.add(buffer, **step, final_obs=step["obs"])
        batch, index, weight = ps.replay.sample_prioritized(key, buffer, 256, gamma=0.99)
        return batch, ps.replay.set_priorities(buffer, index, weight * abs(batch.reward))

    step = jax.eval_shape(lambda: data.one_step((17,), "float32"))
    init = functools.partial(ps.replay.init, capacity=capacity, prioritized=True)
    buffer = jax.eval_shape(init, obs=step["obs"], action=step["action"])
    name = f"replay: add, draw 256 by priority and set them, {capacity} steps x 17 features"
    return Row(name, call, None, [_KEY, buffer, step], *budget)


ROWS = [
    _sample((4096, 18), "float32", 1, 0.1),
    _sample((2**20, 48), "float32", 1, 0.1, 1.05),
    _sample((1024, 131072), "bfloat16", 8, 10, 1.15),
    _sample((4096, 8193), "bfloat16", 8, 10, 1.15),
    _sample((256, 50257), "float32", 8, 10, 1.15),
    _log_prob_and_entropy(8192, 131072, "bfloat16", 10, _by_release(17, 9), 3.15),
    _log_prob_and_entropy(256, 50257, "float32", 10, 1, 3.15),
    _log_prob_and_entropy(2**20, 18, "float32", 3, 40, 4.3),
    _log_softmax((1024, 131072), 7, 10, 3.15),
    _top_p((256, 131072), 32, 10, 11.6, 0),
    _decoding(64, 151936, 20, 2, 1.15, 0),
    _decoding_whole_rows(64, 151936, "top_p", 45, 5, 11.8, 0),
    _decoding_whole_rows(64, 151936, "min_p", 17, 5, 3.15, 0),
    _decoding_whole_rows(64, 50257, "min_p", 17, 5, 3.2, 0, dtype="bfloat16"),
    _decoding_whole_rows(64, 151936, "top_k", 70, 65),
    _fused_loss(4096, 896, 131072, launches=60, megabytes=1400, moved_gigabytes=16.8),
    _fused_loss(4096, 4096, 131072, launches=60, megabytes=3100, moved_gigabytes=42),
    _from_hidden_states(16384, 896, 151936, 800, 600),
    *_model_rows(
        16384,
        896,
        151936,
        {
            "fused_loss": (250, 1600),
            "fused_loss, bitmask": (290, 1600),
            "fused_loss, adapter": (_by_release(350, 360), _by_release(1100, 1350)),
            "jsd and gradients": (_by_release(1250, 1450), 800),
            "top_log_probs": (850, 350),
        },
    ),
    small_matrices(256, 6, False)[0],
    _cholesky(8, 2, 34, 3.35),
    _cholesky(16, 5, 135, 7.05),
    *small_matrices(65536, 8, False)[1:],
    *small_matrices(65536, 8, True),
    _replay(10**6, 80, 5),
    _update(ppo, "CartPole-v1", ppo.Config(num_envs=1024), 5000, 40),
    _update(sac, "Pendulum-v1", sac.Config(rollout_length=1, capacity=4096), 200, 10),
    _update(dqn, "CartPole-v1", dqn.Config(rollout_length=1, capacity=4096), 100, 1),
]


def _figures(f: _Function, arguments: Sequence[Any], row: Row | None = None) -> dict[str, float]:
    cost = h100.cost(f, *arguments)
    passes = {"passes": round(cost.passes(arguments), 2)} if row and row.passes else {}
    moved = {"GB moved": round(cost.moved_bytes / 1e9, 1)} if row and row.moved_gigabytes else {}
    megabytes = round(cost.temporary_bytes / 1e6, 1)
    return {"launches": cost.launches, "MB": megabytes, "waits": cost.host_waits, **passes, **moved}


def _counted(only: str) -> Iterator[dict[str, Any]]:
    for row in (row for row in ROWS if only in row.name):
        ours, plain = (f and _figures(f, row.arguments, row) for f in (row.ours, row.plain))
        yield {"work": row.name, "ours": ours, "plain": plain}
    if only in (name := "PPO's start and one update on gymnax's CartPole, against rejax"):
        race: Any = agents.ppo_race("CartPole-v1", 1024, 2**17)
        ours, plain = (_figures(x.function, x.arguments) for x in (race.ours, race.peers["rejax"]))
        yield {"work": name, "ours": ours, "plain": plain}


def main() -> None:
    """Print a JSON list, a row at a time."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.launches", description=__doc__)
    parser.add_argument("--only", default="", help="count the rows whose name holds this")
    print("[", end="")
    for i, row in enumerate(_counted(parser.parse_args().only)):
        print("," * bool(i), json.dumps(row), sep="\n", end="", flush=True)
    print("\n]")


if __name__ == "__main__":
    main()
