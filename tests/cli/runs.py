"""Tiny runs, and what they leave behind."""

import csv
from pathlib import Path
from unittest import mock

import pytest
from tensorboardX.proto.event_pb2 import Event

# Runs as each format version wrote them. They must open in every release, and are never remade.
VERSION_1, VERSION_2, VERSION_3, VERSION_4 = (Path(__file__).parent / f"version{n}" for n in "1234")
TINY = ["--set", "hidden_sizes=4", "--set", "rollout_length=8"]
RUNS = {
    "ppo": ["train", "ppo", "CartPole-v1", "--num-envs", "4", *TINY],
    "sac": [
        "train",
        "sac",
        "Pendulum-v1",
        "--set",
        "capacity=300",
        "--set",
        "warmup_steps=8",
        *TINY,
    ],
}
EVERY_OPTION = [
    *("train", "ppo", "tests.cli.own:Camera", "--num-envs", "2", "--steps", "96", *TINY),
    *("--network", "gru", "--sweep", "learning_rate=1e-2,1e-3", "--tensorboard"),
    *("--set", "network.size=3", "--set", "critic_network=conv", "--set", "minibatches=2"),
    *("--set", "normalize_obs=true", "--set", "normalize_rewards=true"),
    *("--set", "shared_log_std=true", "--set", "optimizer=tests.cli.own:optimizer"),
]
OWN_AGENT = [
    *("train", "examples:actor_critic", "CartPole-v1", "--num-envs", "2", "--steps", "192"),
    *("--sweep", "learning_rate=1e-2,1e-3", "--eval-every", "64", "--eval-episodes", "5"),
]
COUNTING = ["train", "tests.cli.counting", "tests.cli.counting:TASK", "--out", "run"]
SHORT = [*RUNS["ppo"], "--steps", "192"]


class Started(Exception):
    pass


def first_config(agent, start, *args, **options):
    """The config that the agent's `init` gets from `start`, which is stopped there."""

    def init(key, env, config):
        raise Started(config)

    with mock.patch.object(agent, "init", init), pytest.raises(Started) as caught:
        start(*args, **options)
    return caught.value.args[0]


def rows(folder, name="metrics.csv"):
    return list(csv.DictReader(Path(folder, name).read_text().splitlines()))


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def scalars(folder, tag):
    """Each `(step, value)` in a folder's event files. A record has 12 bytes before and 4 after."""
    points = []
    for data in (path.read_bytes() for path in Path(folder).glob("events.*")):
        while data:
            end = 12 + int.from_bytes(data[:8], "little")
            event, data = Event.FromString(data[12:end]), data[end + 4 :]
            points += [(event.step, x.simple_value) for x in event.summary.value if x.tag == tag]
    return points
