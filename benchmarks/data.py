"""Rows for lazy minibatches, against indexing by hand, and for replay, against flashbax."""

import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import policysample as ps
from benchmarks.case import Case, Contender, Race, describe, standard_normal

_ENVS, _BATCH = 16, 256
_KEY = functools.partial(jax.random.key, 0)


def epoch(rows: int, width: int, size: int, *, same_shuffle: bool) -> Case:
    """A pass in minibatches. The peer shuffles with `jax.random`, or as we do."""
    work = "lazy indexing" if same_shuffle else "lazy epoch"
    build = functools.partial(_epoch, rows, width, size, same_shuffle)
    return Case(work, f"{describe((rows, width))}, by {size}", lambda _: build(), 0.95, maps=False)


def _epoch(rows: int, width: int, size: int, same_shuffle: bool) -> Race:
    def consume(total: jax.Array, batch: dict[str, jax.Array]) -> tuple[jax.Array, None]:
        return total + batch["advantage"] @ batch["obs"], None  # Just enough to read every row.

    def ours(key: jax.Array, data: Any) -> jax.Array:
        batches = ps.lazy.minibatches(key, ps.lazy.of(data), size)
        return batches.scan(lambda s, t: consume(s, ps.lazy.materialize(t)), jnp.zeros(width))[0]

    def by_hand(key: jax.Array, data: Any) -> jax.Array:
        def step(total: jax.Array, ids: jax.Array) -> tuple[jax.Array, None]:
            return consume(total, jax.tree.map(lambda x: x[ids], data))

        if same_shuffle:
            whole = ps.lazy.minibatches(key, ps.lazy.of(data), rows)
            order = whole.scan(lambda _, t: (None, t.ids), None)[1]
        else:
            order = jax.random.permutation(key, rows)
        return lax.scan(step, jnp.zeros(width), order.reshape(-1, size))[0]

    data = {"obs": standard_normal((rows, width)), "advantage": standard_normal((rows,))}
    return Race(Contender(ours, [_KEY(), data]), {"by hand": Contender(by_hand, [_KEY(), data])})


def replay(work: str, obs: tuple[int, ...], dtype: str, capacity: int, frames: int = 1) -> Case:
    """`work` is "add", for a step of 16 environments, or "sample", for 256 transitions."""
    shape = f"{describe((capacity, *obs), dtype)}" + (f", {frames} frames" if frames > 1 else "")
    build = functools.partial(_replay, work, obs, dtype, capacity, frames)
    return Case(f"replay {work}", shape, lambda _: build(), 1, maps=False)


def _replay(work: str, shape: tuple[int, ...], dtype: str, capacity: int, frames: int) -> Race:
    no = jnp.zeros(_ENVS, bool)
    obs = jnp.ones((_ENVS, *shape), dtype)
    step = {"obs": obs, "action": no * 1, "reward": no * 1.0, "terminated": no, "truncated": no}
    # Its windows hold the same frames, but it leaves episode ends to the user.
    theirs = importlib.import_module("flashbax").make_trajectory_buffer(
        add_batch_size=_ENVS,
        sample_batch_size=_BATCH,
        sample_sequence_length=frames + 1,
        period=1,
        min_length_time_axis=frames + 1,
        max_length_time_axis=capacity // _ENVS,
    )

    def our_add(buffer: Any, step: Any) -> Any:
        return ps.replay.add(buffer, **step, final_obs=step["obs"])

    def their_add(buffer: Any, step: Any) -> Any:
        return theirs.add(buffer, jax.tree.map(lambda x: x[:, None], step))

    def our_sample(key: jax.Array, buffer: Any) -> Any:
        return ps.replay.sample(key, buffer, _BATCH, gamma=0.99, frames=frames)

    def their_sample(key: jax.Array, buffer: Any) -> Any:
        window = theirs.sample(buffer, key).experience
        seen = window.pop("obs")
        return seen[:, :-1], seen[:, 1:], jax.tree.map(lambda x: x[:, -2], window)

    def contender(add: Any, sample: Any, buffer: Any) -> Contender:
        fill = jax.jit(lambda b: lax.fori_loop(0, capacity // _ENVS, lambda _, b: add(b, step), b))
        if work == "add":
            return Contender(add, [fill(buffer), step], updates=True)
        return Contender(sample, [_KEY(), fill(buffer)])

    ours = ps.replay.init(obs=obs, action=step["action"], capacity=capacity)
    peer = contender(their_add, their_sample, theirs.init(jax.tree.map(lambda x: x[0], step)))
    return Race(contender(our_add, our_sample, ours), {"flashbax": peer})
