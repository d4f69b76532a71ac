import base64
import dataclasses
import json
import re
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image, ImageSequence

import policysample as ps
from tests.support import assert_close, assert_equal, raises

KEY = ps.random.stream(0)


@dataclasses.dataclass(frozen=True)
class Dot:
    """A dot crosses the top row of an image in three steps."""

    planes: tuple[int, ...]
    lit: np.generic
    action_spec = ps.envs.Discrete(1)

    def reset(self, key):
        return self.step(key, -1, 0)

    def step(self, key, time, action):
        def obs(time):
            image = jnp.zeros((2, 4, *self.planes), self.lit.dtype).at[0, time].set(self.lit)
            return {"clock": time, "image": image}

        time += 1
        return time % 3, ps.envs.Timestep(obs(time % 3), 1.0, time == 3, False, obs(time))


@pytest.mark.parametrize(
    "env", [Dot((), np.float32(0.3)), Dot((3,), np.uint8(255)), Dot((6,), np.True_)], ids=str
)
def test_image_observations_are_shown_to_the_final_one(env, tmp_path):
    assert ps.envs.save_episode(KEY, env, lambda _: 0, tmp_path / "dot.gif") == 3
    with Image.open(tmp_path / "dot.gif") as gif:
        frames = np.stack([frame.convert("L") for frame in ImageSequence.Iterator(gif)])
    assert_equal(frames[:, 30, 30::60], 255 * np.eye(4))
    assert not frames[:, 60:].any()


def test_large_drawings_are_scaled_down_and_may_share_one_array(tmp_path):
    canvas = np.zeros((4, 70_000, 3), np.uint8)  # Wider than a GIF can be.

    class Painted(Dot):
        def render(self, time):
            canvas[:] = 100 * int(time)
            return canvas

    ps.envs.save_episode(KEY, Painted((), np.True_), lambda _: 0, tmp_path / "wide.gif")
    with Image.open(tmp_path / "wide.gif") as gif:
        assert 300 < gif.width <= 600
        assert [x.convert("L").getpixel((0, 0)) for x in ImageSequence.Iterator(gif)] == [
            0,
            100,
            200,
        ]


def test_an_environment_with_nothing_to_draw_says_so(tmp_path):
    with raises(ValueError, "nothing to draw", "render(state)"):
        ps.envs.save_episode(KEY, Dot((1, 1), np.True_), lambda _: 0, tmp_path / "dot.gif")


@pytest.mark.parametrize(
    ("env", "physics", "middle"),
    [
        (ps.envs.CartPole(), [1, 0, np.pi / 6, 0], [1.25, -0.5 + 0.75**0.5 / 2]),
        (ps.envs.Pendulum(), [np.pi / 2, 0], [-0.88, 0]),  # Anticlockwise, as gymnasium draws it.
    ],
)
def test_a_pole_is_drawn_where_it_is(env, physics, middle):
    rows, columns = np.nonzero(env.render(ps.envs.State(physics, 0))[..., 0] == 200)
    assert_close([columns.mean() / 50 - 3, 2 - rows.mean() / 50], middle, 0.03)


@pytest.mark.slow
def test_a_game_is_shown_to_its_deciding_move(tmp_path):
    moves, path = [], tmp_path / "game.svg"

    def act(timestep):
        moves.append(timestep.legal.argmax())
        return moves[-1]

    with jax.numpy_rank_promotion("allow"):
        ps.envs.save_episode(KEY, ps.envs.Pgx("tic_tac_toe"), act, path)
    frames = path.read_text().split('class="frame"')[1:]
    marks = [frame.count("<circle") + frame.count("<line") for frame in frames]
    assert len(marks) == len(moves) + 1
    assert marks == sorted(set(marks))


@pytest.mark.slow
def test_brax_is_shown_in_its_own_viewer_with_the_chosen_physics(tmp_path):
    with jax.numpy_rank_promotion("allow"):
        env = ps.envs.make("brax:inverted_pendulum:positional")
        assert env.env.backend == "positional"
        assert env != ps.envs.make("brax:inverted_pendulum")
        ps.envs.save_episode(KEY, env, lambda _: jnp.zeros(1), tmp_path / "a.html", max_steps=3)
    packed = max(re.findall(r"[\w+/=]+", (tmp_path / "a.html").read_text()), key=len)
    assert len(json.loads(zlib.decompress(base64.b64decode(packed)))["states"]["x"]) == 4
