"""Users' programs depend on the draws in frozen_draws.json, so no entry of it may ever change.

`python -m tests.random.test_frozen_draws` adds the entries of a new sampler or kind of key.
"""

import functools
import json
from pathlib import Path

import jax
import numpy as np
import pytest

import policysample as ps
from tests.heads.subjects import SUBJECTS
from tests.random.kinds import KINDS
from tests.support import assert_close, assert_equal, quick_jit

PATH = Path(__file__).with_name("frozen_draws.json")
SEED = 2026


def logits(width, tilt):
    return np.float32(
        np.cos(np.arange(2 * width)).reshape(2, -1) + tilt * np.arange(1, width + 1) / width
    )


def of_head(subject, key, tilt):
    params = subject.params(logits(subject.head.output_size(subject.size), tilt))
    return subject.head.sample(key, params, shape=2, offset=3)


def plain(draw, dtype, key, _):
    with jax.enable_x64(dtype.endswith("64")):
        return np.asarray(draw(key, 5, dtype))


def words_of(keys):
    return keys if isinstance(keys, ps.random.Stream) else jax.random.key_data(keys)


@functools.cache
def replay_buffer(tilt):
    """Each action is its step's number. The buffer has wrapped."""

    def step(buffer, numbers):
        no = numbers < 0
        fields = dict.fromkeys(("obs", "action", "reward", "final_obs"), numbers)
        return ps.replay.add(buffer, **fields, terminated=no, truncated=no), None

    @quick_jit
    def fill(numbers, priorities):
        buffer = ps.replay.init(obs=numbers[0], action=numbers[0], capacity=300, prioritized=True)
        return ps.replay.set_priorities(jax.lax.scan(step, buffer, numbers)[0], numbers, priorities)

    return fill(np.arange(400).reshape(200, 2), np.exp(logits(200, tilt)).reshape(200, 2))


def of_replay(key, tilt):
    buffer = replay_buffer(tilt)
    uniform = ps.replay.sample(key, buffer, 4, gamma=1)
    prioritized = ps.replay.sample_prioritized(key, buffer, 4, gamma=1)[0]
    return [x.action for x in (uniform, prioritized, ps.replay.sample_sequences(key, buffer, 4, 2))]


SAMPLERS = {
    **{
        f"random.{name} {kind}{width}": functools.partial(
            plain, getattr(ps.random, name), f"{kind}{width}"
        )
        for name, kind in {
            "bits": "uint",
            "uniform": "float",
            "normal": "float",
            "gumbel": "float",
        }.items()
        for width in (32, 64)
    },
    "random.split": lambda key, _: words_of(ps.random.split(key)),
    "random.fold_in": lambda key, _: words_of(ps.random.fold_in(key, 2**40 + 1)),
    **{name: functools.partial(of_head, subject) for name, subject in SUBJECTS.items()},
    "categorical of 300": lambda key, tilt: ps.categorical.sample(key, logits(300, tilt), shape=2),
    "sample_without_replacement": lambda key, tilt: ps.categorical.sample_without_replacement(
        key, logits(6, tilt), 4
    ),
    "straight_through": lambda key, tilt: ps.categorical.straight_through(key, logits(3, tilt)),
    "lm.sample": lambda key, tilt: ps.lm.sample(key, logits(6, tilt), top_k=4, offset=3).token,
    "relaxed": lambda key, tilt: ps.categorical.relaxed(key, logits(3, tilt)),
    "replay": of_replay,
}


def draws(name, kind, tilt=0.0):
    return [np.asarray(x).ravel() for x in jax.tree.leaves(SAMPLERS[name](KINDS[kind](SEED), tilt))]


@pytest.mark.parametrize("name", SAMPLERS)
def test_draws_are_frozen(name):
    frozen = json.loads(PATH.read_text())
    for kind in KINDS:
        for found, expected in zip(draws(name, kind), frozen[f"{name}, {kind}"], strict=True):
            if found.dtype.kind == "f" and "uniform" not in name:
                assert_close(found, expected, 1e-5)
            else:
                assert_equal(found, np.array(expected, found.dtype))


def test_no_frozen_draw_is_left_out():
    assert set(json.loads(PATH.read_text())) == {f"{x}, {kind}" for x in SAMPLERS for kind in KINDS}


def add_missing_entries():
    frozen = json.loads(PATH.read_text())
    for name in SAMPLERS:
        for kind in KINDS:
            found = draws(name, kind)
            # A tilt moves every boundary of a CDF. An action that it changes is too near one.
            for tilt in (-2e-4, 2e-4):
                for x, y in zip(found, draws(name, kind, tilt), strict=True):
                    assert_close(x, y, 1e-2)
                    assert x.dtype.kind == "f" or (x == y).all()
            frozen.setdefault(f"{name}, {kind}", [x.tolist() for x in found])
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(x)}" for name, x in frozen.items())
    PATH.write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    add_missing_entries()
