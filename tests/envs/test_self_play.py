"""Opponents in pgx's games, and the manual's recipe, against tic-tac-toe played by hand."""

import dataclasses
import re
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import stats

import policysample as ps
from policysample.agents import ppo, rollout
from policysample.agents._runs import _experiment
from tests.support import SIGNIFICANCE, assert_equal, quick_jit, raises

KEY, GAME = jax.random.key(0), "tic_tac_toe"
PAGE = Path(__file__).parents[2] / "docs" / "self-play.md"
CELLS = np.arange(9).reshape(3, 3)
LINES = [*CELLS, *CELLS.T, CELLS.diagonal(), CELLS[::-1].diagonal()]


@pytest.fixture(autouse=True)
def _allow_what_pgx_does():
    with jax.numpy_rank_promotion("allow"):
        yield


def first_free(legal, start):
    """The first legal cell from `start` on, in each row of `legal`."""
    return jnp.where(legal, (jnp.arange(9) - start) % 9, 9).argmin(-1)


def by_hand(starts, agent, opponent):
    """The last board, 1 for the agent and -1 for the opponent, and the agent's reward.

    Each player maps the board from their side, and their number of moves, to a cell to start from.
    """
    board, side = np.zeros(9, int), 1 if starts else -1
    while not board.all():
        start = (agent if side == 1 else opponent)(side * board, (board == side).sum())
        board[next(i % 9 for i in range(start, start + 9) if not board[i % 9])] = side
        if (board[LINES] == side).all(1).any():
            return board, side
        side = -side
    return board, 0


def play(env, steps, count=64):
    """Each step's timestep `[steps, count, ...]`, of an agent that takes the first free cell."""

    def step(envs, key):
        envs = rollout.step(key, env, envs, first_free(envs.timestep.legal, 0))
        return envs, envs.timestep

    def run(key):
        envs = rollout.reset(key, env, count)
        return envs.timestep, lax.scan(step, envs, jax.random.split(key, steps))[1]

    return jax.device_get(quick_jit(run)(KEY))


def boards(obs):
    return (obs[..., 0].astype(int) - obs[..., 1]).reshape(*obs.shape[:-3], 9)


class Counting:
    """Its move depends on its memory, and on which side of the board it is shown."""

    recurrent = True

    def initial_carry(self, batch_size):
        return {"moves": jnp.zeros(batch_size, int)}

    def act(self, obs, *, legal, key, carry):
        assert key is None
        start = 4 + 2 * carry["moves"] + 3 * obs[0, 0, 1]
        return first_free(legal, start), {"moves": carry["moves"] + 1}


def test_a_recurrent_opponent_plays_from_either_seat_and_forgets_each_game():
    _, seen = play(ps.envs.Pgx(GAME, opponent=Counting(), greedy=True), 15)
    games = [
        by_hand(starts, lambda *_: 0, lambda board, moves: 4 + 2 * moves + 3 * (board[0] == -1))
        for starts in (True, False)
    ]
    actual = np.c_[boards(seen.final_obs), seen.reward[..., None]][seen.terminated]
    assert seen.terminated.sum(0).min() >= 3
    assert {tuple(x) for x in actual} == {(*board, reward) for board, reward in games}


class Sampling:
    """It opens in cell 0 or 1, or off the board, and ignores the mask."""

    def act(self, obs, *, legal, key):
        return jax.random.choice(key, jnp.array([0, 1, 9]), p=jnp.array([0.5, 0.3, 0.2]))


def test_an_opponent_samples_and_never_makes_an_illegal_move():
    env = ps.envs.Pgx(GAME, time_limit=3, opponent=Sampling())
    first, seen = play(env, 3, 2000)
    openings = (boards(first.obs) == -1).sum(0)
    shares = np.r_[np.r_[0.5, 0.3, [0] * 7] + 0.2 / 9, 1] / 2
    assert stats.chisquare([*openings, 2000 - openings.sum()], 2000 * shares).pvalue > SIGNIFICANCE
    # An illegal move would end the game with a reward and no line.
    final = boards(seen.final_obs)
    won, lost = ((final[..., LINES] == side).all(-1).any(-1) for side in (1, -1))
    assert_equal(seen.reward, 1.0 * won - lost)
    cut = seen.truncated & ~seen.terminated
    assert cut.any()
    assert_equal(seen.final_legal[cut], final[cut] == 0)
    with raises(ps.CheckError, "the opponent chose the illegal move 9"):
        ps.checked(quick_jit(jax.vmap(env.reset)))(jax.random.split(KEY, 64))


def untrained(name, **settings):
    """What `load` returns, without the run that it would take."""
    settings |= {"agent": "ppo", "env": name, "num_envs": 8, "hidden_sizes": (4,)}
    experiment = _experiment.plan(settings, None)
    like = jax.eval_shape(lambda: ppo.init(KEY, experiment.env, experiment.config)).params
    params = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), like)
    return ps.agents.TrainedPolicy(experiment, params)


class Linear:
    def __init__(self, weights):
        self.weights = weights

    def act(self, obs, *, legal, key):
        return ps.categorical.sample(key, ps.logits.mask(self.weights, legal))


def test_a_diverged_opponent_is_refused_or_marks_its_games():
    loaded = untrained(f"pgx:{GAME}")
    loaded.params.actor.network[-1].bias[3] = np.nan
    for opponent in (loaded, Linear(np.full(9, np.nan)), Linear(jnp.full(9, np.inf))):
        with raises(ValueError, "envs.Pgx: opponent has diverged"):
            ps.envs.Pgx(GAME, opponent=opponent)

    @quick_jit
    def reward(weights):
        env = ps.envs.Pgx(GAME, opponent=Linear(weights))
        state, first = env.reset(KEY)
        return env.step(KEY, state, first.legal.argmax())[1].reward

    assert_equal([reward(np.full(9, x, np.float32)) for x in (0, np.nan)], [0, np.nan])


def test_a_loaded_policy_needs_its_masks_and_is_not_made_by_hand():
    policy = untrained(f"pgx:{GAME}")
    assert re.fullmatch(r"TrainedPolicy\(ppo on Pgx\(pgx:tic.*\), \d+ parameters\)", repr(policy))
    obs = np.zeros((2, 3, 3, 2), bool)
    assert_equal(policy.act(obs, legal=[False] * 8 + [True]), [8, 8])
    with raises(ValueError, "TrainedPolicy.act", "has illegal actions, so pass its mask as legal="):
        policy.act(obs)
    with raises(ValueError, "TrainedPolicy.act: obs must fit in bool"):
        policy.act(obs + 2, legal=[True] * 9)
    with raises(TypeError, "only ps.agents.load makes one", "policy.act(key, actor, obs, legal)"):
        ps.agents.TrainedPolicy(policy.env, policy.policy, policy.actor)


def test_a_recurrent_network_fits_and_tells_environments_apart():
    policy = untrained(f"pgx:{GAME}", network=ps.agents.networks.Gru(size=4))
    env = ps.envs.Pgx(GAME, opponent=policy)
    assert env == ps.envs.Pgx(GAME, opponent=policy)
    others = ps.envs.Pgx(GAME), ps.envs.Pgx(GAME, opponent=policy, greedy=True)
    assert len({env, *others}) == len({repr(x) for x in (env, *others)}) == 3
    state, _ = jax.eval_shape(env.reset, KEY)
    assert jax.eval_shape(env.step, KEY, state, 0)[0] == state


def test_an_opponent_that_cannot_play_is_refused():
    with raises(TypeError, "envs.Pgx: opponent must be a trained policy, got str", "agents.load"):
        ps.envs.Pgx(GAME, opponent="runs/1")
    with raises(ValueError, "envs.Pgx: opponent cannot play this game", "obs must have the shape"):
        ps.envs.Pgx(GAME, opponent=untrained("CartPole-v1"))
    with raises(ValueError, "this game has one player"):
        ps.envs.Pgx("2048", opponent=Sampling())
    with raises(ValueError, "greedy needs an opponent"):
        ps.envs.Pgx(GAME, greedy=True)


class State(NamedTuple):
    params: jax.Array


class Shifting:
    """An agent that takes the first free cell from `params` on, which each update moves by one."""

    @dataclasses.dataclass(frozen=True)
    class Config(ps.agents.Config):
        total_steps: int = 1
        num_envs: int = 1
        rollout_length: int = 1

    def init(self, key, env, config):
        return State(jnp.float32(0))

    def step(self, key, state, env, config):
        return State(state.params + 1), {"start": state.params}

    def act(self, key, params, obs, legal, env, config):
        return first_free(legal, params.astype(int))


@pytest.mark.slow
@pytest.mark.unoptimized
def test_the_manuals_generations_start_from_the_last_and_meet_it(tmp_path):
    page = {}
    exec(re.findall(r"```python\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[0], page)
    first, second = page["self_play"](Shifting, GAME, 2, tmp_path, progress=False)
    assert (first.params, second.params) == (1, 2)
    rewards = {by_hand(starts, lambda *_: 2, lambda *_: 1)[1] for starts in (True, False)}
    counts = page["match"](KEY, GAME, second, first, 50)
    assert sum(counts) == 50
    assert [count > 0 for count in counts] == [x in rewards for x in (1, 0, -1)]

    def resume(opponent):
        env, options = ps.envs.Pgx(GAME, opponent=opponent), {"resume": True, "progress": False}
        return ps.agents.train(Shifting, env, out=tmp_path / "2", steps=2, **options)

    # It plays just as the first does, so only its parameters give it away.
    other = ps.agents.load(tmp_path / "1", agent=Shifting)
    other.params = other.params + 0.5
    with raises(ps.agents.RunError, "this env does not do what the run's own did", "opponent="):
        resume(other)
    assert resume(ps.agents.load(tmp_path / "1", agent=Shifting)).state.params == 3
