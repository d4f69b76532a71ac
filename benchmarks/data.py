"""Rows for lazy minibatches, against indexing by hand, and for replay, against flashbax.

Under `vmap`, each of several seeds has a key and a buffer of its own, as in a sweep.
"""

import dataclasses
import functools
import importlib
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import policysample as ps
from benchmarks.case import Case, Contender, Race, keys, named_sizes, standard_normal

WORKS = ("add", "sample", "size", "interrupt")
_ENVS, _BATCH, _SEEDS = 16, 256, 4
_KEY = functools.partial(jax.random.key, 0)


def epoch(rows: int, width: int, size: int, *, same_shuffle: bool) -> Case:
    """A pass in minibatches. The peer shuffles with `jax.random`, or as we do."""
    work = "lazy indexing" if same_shuffle else "lazy epoch"
    build = functools.partial(_epoch, rows, width, size, same_shuffle)
    shape = f"{named_sizes(rows=rows, features=width)}, by {size}"
    return Case(work, shape, build, function="lazy.minibatches")


def _epoch(rows: int, width: int, size: int, same_shuffle: bool, mapped: bool) -> Race:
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
    arguments = [keys("threefry2x32", _SEEDS, mapped), data]
    our_call, peer = (
        Contender(jax.vmap(f, (0, None)) if mapped else f, arguments) for f in (ours, by_hand)
    )
    return Race(our_call, {"by hand": peer})


def replay(work: str, obs: tuple[int, ...], dtype: str, capacity: int, frames: int = 1) -> Case:
    """One of `WORKS`: "add" stores a step of 16 environments, and "sample" draws 256 steps."""
    shape = _describe(obs, dtype, capacity) + (f", {frames} frames" if frames > 1 else "")
    build = functools.partial(_replay, work, obs, dtype, capacity, frames)
    return Case(f"replay {work}", shape, build, function=f"replay.{work}")


def _describe(obs: tuple[int, ...], dtype: str, capacity: int) -> str:
    names = ("features",) if len(obs) == 1 else ("rows", "columns")
    return named_sizes(dtype, steps=capacity, **dict(zip(names, obs, strict=True)))


def _against_flashbax(ours: Contender, theirs: Contender, mapped: bool) -> Race:
    def over_seeds(contender: Contender) -> Contender:
        stacked = jax.tree.map(lambda x: jnp.stack([x] * _SEEDS), list(contender.arguments))
        function = jax.vmap(contender.function)
        return dataclasses.replace(contender, function=function, arguments=stacked)

    ours, theirs = (over_seeds(x) if mapped else x for x in (ours, theirs))
    return Race(ours, {"flashbax": theirs})


def one_step(shape: tuple[int, ...], dtype: str) -> dict[str, jax.Array]:
    """The arguments of `add` for 16 environments, but for `final_obs`."""
    no, obs = jnp.zeros(_ENVS, bool), jnp.ones((_ENVS, *shape), dtype)
    return {"obs": obs, "action": no * 1, "reward": no * 1.0, "terminated": no, "truncated": no}


def _flashbax(maker: str, capacity: int, window: int, **options: Any) -> Any:
    """Its windows hold the same observations as ours, but it leaves episode ends to the user."""
    return getattr(importlib.import_module("flashbax"), maker)(
        add_batch_size=_ENVS,
        sample_batch_size=_BATCH,
        sample_sequence_length=window,
        period=1,
        min_length_time_axis=window,
        max_length_time_axis=capacity // _ENVS,
        **options,
    )


def _our_add(buffer: Any, step: Any) -> Any:
    return ps.replay.add(buffer, **step, final_obs=step["obs"])


def _their_add(theirs: Any, buffer: Any, step: Any) -> Any:
    return theirs.add(buffer, jax.tree.map(lambda x: x[:, None], step))


def _as_transitions(window: dict[str, jax.Array]) -> dict[str, jax.Array]:
    step = jax.tree.map(lambda x: x[:, -2], window)
    return step | {"obs": window["obs"][:, :-1], "next_obs": window["obs"][:, 1:]}


def _full(theirs: Any, step: Any, capacity: int, **options: Any) -> tuple[Any, Any]:
    """Our buffer and flashbax's, each filled with copies of `step`."""

    def fill(add: Any, buffer: Any) -> Any:
        return lax.fori_loop(0, capacity // _ENVS, lambda _, b: add(b, step), buffer)

    ours = ps.replay.init(obs=step["obs"], action=step["action"], capacity=capacity, **options)
    peer = theirs.init(jax.tree.map(lambda x: x[0], step))
    filled = jax.jit(fill, static_argnums=0)
    return filled(_our_add, ours), filled(functools.partial(_their_add, theirs), peer)


def _with_new_keys(sample: Any, buffer: Any) -> Contender:
    """One key would find its rows in the cache."""

    def call(state: Any, buffer: Any) -> Any:
        return state[0] + 1, sample(jax.random.key(state[0]), buffer)

    batch = jax.tree.map(jnp.zeros_like, jax.eval_shape(sample, _KEY(), buffer))
    return Contender(call, [(jnp.int32(0), batch), buffer], updates=True)


def _replay(
    work: str, shape: tuple[int, ...], dtype: str, capacity: int, frames: int, mapped: bool
) -> Race:
    step, theirs = one_step(shape, dtype), _flashbax("make_trajectory_buffer", capacity, frames + 1)

    def our_sample(key: jax.Array, buffer: Any) -> Any:
        return ps.replay.sample(key, buffer, _BATCH, gamma=0.99, frames=frames)

    def their_sample(key: jax.Array, buffer: Any) -> Any:
        return _as_transitions(theirs.sample(buffer, key).experience)

    def their_interrupt(buffer: Any) -> Any:
        """It flags the last step, whose final observation is then another episode's."""
        truncated = buffer.experience["truncated"].at[:, buffer.current_index - 1].set(True)
        return buffer.replace(experience=buffer.experience | {"truncated": truncated})

    def contender(f: Any, buffer: Any) -> Contender:
        if work == "sample":
            return _with_new_keys(f, buffer)
        return Contender(f, [buffer, step] if work == "add" else [buffer], updates=work != "size")

    functions = {
        "add": (_our_add, functools.partial(_their_add, theirs)),
        "sample": (our_sample, their_sample),
        "size": (lambda buffer: ps.replay.size(buffer, frames=frames) > 0, theirs.can_sample),
        "interrupt": (ps.replay.interrupt, their_interrupt),
    }
    ours, peer = map(contender, functions[work], _full(theirs, step, capacity))
    return _against_flashbax(ours, peer, mapped)


def sequences(obs: tuple[int, ...], dtype: str, capacity: int, length: int) -> Case:
    """256 sequences, with time first and each step's next observation."""
    build = functools.partial(_sequences, obs, dtype, capacity, length)
    shape = f"{_describe(obs, dtype, capacity)}, length {length}"
    return Case("replay sequences", shape, build, function="replay.sample_sequences")


def _sequences(
    shape: tuple[int, ...], dtype: str, capacity: int, length: int, mapped: bool
) -> Race:
    theirs = _flashbax("make_trajectory_buffer", capacity, length + 1)

    def our_sample(key: jax.Array, buffer: Any) -> Any:
        return ps.replay.sample_sequences(key, buffer, _BATCH, length)

    def their_sample(key: jax.Array, buffer: Any) -> Any:
        window = jax.tree.map(lambda x: x.swapaxes(0, 1), theirs.sample(buffer, key).experience)
        return jax.tree.map(lambda x: x[:-1], window), window["obs"][1:]

    buffers = _full(theirs, one_step(shape, dtype), capacity)
    ours, peer = map(_with_new_keys, (our_sample, their_sample), buffers)
    return _against_flashbax(ours, peer, mapped)


def prioritized(width: int, capacity: int) -> Case:
    """Draw 256 transitions with their weights, and set their priorities."""
    build = functools.partial(_prioritized, width, capacity)
    names = "replay.sample_prioritized replay.set_priorities"
    shape = _describe((width,), "float32", capacity)
    return Case("replay prioritized", shape, build, function=names)


def _prioritized(width: int, capacity: int, mapped: bool) -> Race:
    options = {"priority_exponent": 1, "device": jax.default_backend()}
    theirs = _flashbax("make_prioritised_trajectory_buffer", capacity, 2, **options)

    def priorities(weight: jax.Array, reward: jax.Array) -> jax.Array:
        """They differ from call to call, and depend on the draw."""
        return 1 + jnp.sin((1 + reward) * weight + jnp.arange(_BATCH)) ** 2

    def our_update(key: jax.Array, buffer: Any) -> Any:
        batch, index, weight = ps.replay.sample_prioritized(
            key, buffer, _BATCH, gamma=0.99, beta=0.4
        )
        return ps.replay.set_priorities(buffer, index, priorities(weight, batch.reward)), batch

    def their_update(key: jax.Array, buffer: Any) -> Any:
        drawn = theirs.sample(buffer, key)
        batch = _as_transitions(drawn.experience)
        # It can draw a step of probability 0. That weight's NaN would reach its tree, after which
        # every draw is one cached step.
        probabilities = jnp.maximum(drawn.probabilities, 1e-20)
        # It keeps no least priority, so its users divide by the batch's largest weight.
        weight = (probabilities / probabilities.min()) ** -0.4
        new = priorities(weight, batch["reward"])
        return theirs.set_priorities(buffer, drawn.indices, new), batch

    def contender(update: Any, buffer: Any) -> Contender:
        def call(state: Any) -> Any:
            count, (buffer, _) = state
            return count + 1, update(jax.random.key(count), buffer)

        _, batch = jax.eval_shape(update, _KEY(), buffer)
        state = jnp.int32(0), (buffer, jax.tree.map(jnp.zeros_like, batch))
        return Contender(call, [state], updates=True)

    buffers = _full(theirs, one_step((width,), "float32"), capacity, prioritized=True)
    ours, peer = map(contender, (our_update, their_update), buffers)
    return _against_flashbax(ours, peer, mapped)
