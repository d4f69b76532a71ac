"""Rows for `policysample train ppo CartPole-v1` as a user meets it: a whole process."""

import csv
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import policysample
from benchmarks import commits
from benchmarks.case import Case, Process, Race

_RELEASE, _RELEASE_COMMIT = "0.2.0", "165913f"
_OURS = Path(policysample.__file__).parents[1]
_SOLVED, _POLL_SECONDS = 475, 0.02
_SETTINGS = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}  # As for a user, bytecode is kept.
# The settings are those of rejax's configs/gymnax/cartpole.yaml.
_REJAX = f"""
import os, sys, jax, rejax
ppo = rejax.PPO.create(
    env="CartPole-v1", agent_kwargs=dict(activation="tanh"), num_envs=5, num_steps=100,
    num_epochs=5, num_minibatches=5, learning_rate=7.5e-4, max_grad_norm=0.5,
    total_timesteps=100_000, eval_freq=1000,
)
def evaluate(*arguments, play=ppo.eval_callback):
    jax.debug.callback(lambda x: x.mean() >= {_SOLVED} and os._exit(0), play(*arguments)[1])
key = jax.random.key(int(sys.argv[1]))
jax.block_until_ready(jax.jit(ppo.replace(eval_callback=evaluate).train)(key))
sys.exit("rejax never reached {_SOLVED}")
"""

# The seconds of a whole command, and the time and the return of each update.
_Figure = Callable[[float, list[tuple[float, float]]], float]


def outside_the_updates(*, warm: bool, must: float) -> Case:
    """Imports, compiling, the evaluation and the run's files, against the last release."""

    def figure(seconds: float, updates: list[tuple[float, float]]) -> float:
        return seconds - (updates[-1][0] - updates[0][0]) * len(updates) / (len(updates) - 1)

    def build(_: bool) -> Race:
        released = _command(commits.library_at(_RELEASE_COMMIT), figure, warm=False)
        return Race(_command(_OURS, figure, warm=warm), {_RELEASE: released})

    return Case("the time outside the updates", _which(warm), build, must, maps=False)


def until_solved(*, warm: bool, must: float) -> Case:
    """Ours counts the return of its training episodes, and rejax that of its evaluations."""

    def figure(_: float, updates: list[tuple[float, float]]) -> float:
        if times := [seconds for seconds, episode_return in updates if episode_return >= _SOLVED]:
            return times[0]
        raise RuntimeError(f"our run never reached {_SOLVED}")

    def python(*program: str) -> None:
        subprocess.run([sys.executable, "-c", *program], env=_SETTINGS, check=True)

    def build(_: bool) -> Race:
        seeds = itertools.count()

        def in_rejax() -> float:
            start = time.perf_counter()
            python(_REJAX, str(next(seeds)))
            return time.perf_counter() - start

        python("import rejax")  # This fills Python's own cache.
        return Race(_command(_OURS, figure, warm=warm), {"rejax": Process(in_rejax)})

    return Case(f"the time to a return of {_SOLVED}", _which(warm), build, must, maps=False)


def _which(warm: bool) -> str:
    return "a second run" if warm else "a first run"


def _command(library: Path, figure: _Figure, *, warm: bool) -> Process:
    """Each measurement has the next seed. Unless `warm`, it finds no compiled program."""
    seeds, kept = itertools.count(), tempfile.TemporaryDirectory()

    def run(*flags: str) -> tuple[float, list[tuple[float, float]]]:
        with tempfile.TemporaryDirectory() as folder:
            settings = _SETTINGS | {"PYTHONPATH": str(library), "MPLCONFIGDIR": kept.name}
            settings |= {"XDG_CACHE_HOME": kept.name if warm else folder}
            command = [sys.executable, "-m", "policysample", "train", "ppo", "CartPole-v1", *flags]
            return _watched([*command, "--out", "run"], Path(folder), settings)

    # This fills Python's and matplotlib's own caches, and if `warm` ours.
    run(*() if warm else ("--steps", "1"))
    return Process(lambda: figure(*run("--seed", str(next(seeds)))))


def _watched(
    command: list[str], folder: Path, settings: dict[str, str]
) -> tuple[float, list[tuple[float, float]]]:
    times: list[float] = []
    start, log = time.perf_counter(), folder / "run" / "metrics.csv"
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, cwd=folder, env=settings, stdout=quiet, stderr=quiet) as process:
        while process.poll() is None:
            time.sleep(_POLL_SECONDS)
            lines = log.read_bytes().count(b"\n") if log.exists() else 0
            times += [time.perf_counter() - start] * (lines - 1 - len(times))
    seconds = time.perf_counter() - start
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    returns = [float(row["episode_return"]) for row in csv.DictReader(log.read_text().splitlines())]
    return seconds, list(zip(times, returns, strict=True))
