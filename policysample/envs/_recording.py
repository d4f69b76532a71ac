"""Play one episode, and save it to look at."""

import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from policysample import random
from policysample._core.arguments import as_count
from policysample._core.errors import names_errors, user_code, value_error
from policysample._core.extras import import_extra
from policysample._core.files import replacing
from policysample._core.types import PyTree
from policysample.envs._episodes import Defined
from policysample.envs._pgx import Pgx, game_and_memory
from policysample.envs._physics import Brax
from policysample.envs._protocol import Env, Timestep

# The longer side of a GIF. Every frame is in memory until the file is written.
_LEAST_PIXELS, _MOST_PIXELS = 240, 600


@names_errors
def save_episode(
    key: random.Key,
    env: Env,
    act: Callable[[Timestep], PyTree],
    path: str | os.PathLike[str],
    *,
    max_steps: int = 1000,
) -> float:
    """Return the sum of the rewards in one episode of `env`, and save it to watch at `path`.

    `act` maps one `Timestep` to an action, and is called once a step, in order, for at most
    `max_steps`. `key` is for the environment. The result of several agents is their mean.

    A `.gif`, which needs the `train` extra, shows `env.render(state)` if the environment has that
    method, and otherwise the largest image among its observations: `[H, W]`, or `[H, W, C]` with
    RGB colors or any other planes. A side over 600 pixels is scaled down. A brax environment is
    saved as brax's `.html` viewer, and a pgx board game as pgx's `.svg`.

    Raises:
        ValueError: if the suffix does not suit the environment, or that has nothing to draw.

    Examples:
        >>> path = getfixture("tmp_path") / "fall.gif"
        >>> ps.envs.save_episode(jax.random.key(0), ps.envs.CartPole(), lambda _: 1, path) < 12
        True
    """
    path, max_steps = Path(path), as_count("max_steps", max_steps, least=1)
    with user_code():
        obs = jax.eval_shape(env.reset, key)[1].obs
    suffix, to_frame, write = _format(env, obs)
    if path.suffix.lower() != suffix:
        raise value_error(f"this environment is saved as a {suffix} file, got {str(path)!r}")
    path.parent.mkdir(parents=True, exist_ok=True)
    frames, total = [], 0.0
    with user_code():
        for state, obs, reward in _play(key, env, act, max_steps):
            frames.append(to_frame(state, obs))
            total += float(np.mean(reward))
    with replacing(path) as partial:
        write(partial, env, [frame for frame in frames if frame is not None])
    return total


def _format(env: Any, obs: PyTree) -> tuple[str, Callable[..., Any], Callable[..., None]]:
    """The file's suffix, what to keep of a state and its observation, and how to write those."""

    def drawn(state: PyTree, _: PyTree) -> Any:
        return None if state is None else _shrunk(env.render(state))

    if hasattr(env, "render"):
        return ".gif", drawn, _write_gif
    if isinstance(env, Brax) and hasattr(env.env, "sys"):
        return ".html", lambda state, _: state and state[0].pipeline_state, _write_html
    if isinstance(env, Pgx) and not env.env.id.startswith("minatar"):
        return ".svg", lambda state, _: game_and_memory(state[0])[0], _write_svg

    def image(obs: PyTree) -> Any:
        """Of several agents, the first one's."""
        has_agents = isinstance(env, Defined) and env.agents
        return _image(jax.tree.map(lambda x: x[0], obs) if has_agents else obs)

    if jax.eval_shape(image, obs) is None:
        raise value_error(
            "the environment has nothing to draw: no observation is an image, "
            "and it has no method render(state) that returns one"
        )
    return ".gif", lambda _, obs: _shrunk(image(obs)), _write_gif


def _play(key: Any, env: Any, act: Callable[..., Any], max_steps: int) -> Iterator[tuple[Any, ...]]:
    """Each state, observation and reward of an episode. A state that a reset replaced is None."""

    @jax.jit
    def step(time: int, state: PyTree, action: PyTree) -> tuple[PyTree, Timestep, PyTree]:
        step_key = random.fold_in(key, time)
        # `step` would reset a game before its deciding move could be seen.
        last = env._call_move(step_key, state[0], action)[0].final if isinstance(env, Pgx) else None
        state, timestep = env.step(step_key, state, action)
        return state, timestep, last

    state, timestep = jax.jit(env.reset)(key)
    yield state, timestep.obs, 0.0
    for time in range(max_steps):
        state, timestep, last = step(time, state, act(timestep))
        ended = timestep.terminated or timestep.truncated
        yield last if ended else state, timestep.final_obs, timestep.reward
        if ended:
            return


def _write_html(path: Path, env: Any, states: Sequence[Any]) -> None:
    html = import_extra("brax.io.html")
    system = env.env.sys.tree_replace({"opt.timestep": env.env.dt})  # For playback in real time.
    path.write_text(html.render(system, states, "100vh", colab=False), encoding="utf-8")


def _write_svg(path: Path, _: object, states: Sequence[Any]) -> None:
    import_extra("pgx").save_svg_animation(states, path, frame_duration_seconds=0.8)


def _write_gif(path: Path, env: Any, frames: Sequence[np.ndarray]) -> None:
    from PIL import Image

    height, width = frames[0].shape[:2]
    zoom = -(-_LEAST_PIXELS // max(height, width))
    size, milliseconds = (zoom * width, zoom * height), 30 if hasattr(env, "render") else 80
    images = (Image.fromarray(x).resize(size, Image.Resampling.NEAREST) for x in _as_rgb(frames))
    first = next(images)
    first.save(path, "GIF", save_all=True, append_images=images, duration=milliseconds, loop=0)


def _image(obs: PyTree) -> Any:
    images = [x for x in jax.tree.leaves(obs) if x.ndim in (2, 3) and min(x.shape[:2]) > 1]
    return max(images, key=lambda x: x.size, default=None)


def _shrunk(image: Any) -> np.ndarray:
    """A copy as `[H, W, C]`, since `render` may draw every frame into one array."""
    if (image := np.asarray(image)).ndim not in (2, 3):
        raise value_error(f"an image must be [H, W] or [H, W, C], got shape {image.shape}")
    stride = -(-max(image.shape[:2]) // _MOST_PIXELS)
    return np.atleast_3d(image)[::stride, ::stride].copy()


def _as_rgb(frames: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """Frames `[H, W, C]` of any dtype, as uint8 `[H, W, 3]`, one at a time."""
    import matplotlib

    def finite(frame: np.ndarray) -> np.ndarray:
        return np.nan_to_num(frame.astype(np.float32), posinf=0, neginf=0)

    planes = frames[0].shape[-1]
    if frames[0].dtype == np.uint8 and planes == 3 and any(x.max() > 1 for x in frames):
        return iter(frames)
    # One scale for the whole episode, so that it does not flicker.
    limits = np.array([(x.min(), x.max()) for x in map(finite, frames)])
    low, span = limits.min(), np.ptp(limits) or 1
    colors = {1: np.ones((1, 3)), 3: np.eye(3)}.get(planes)
    if colors is None:
        colors = matplotlib.colormaps["hsv"](np.arange(planes) / planes)[:, :3]
    mixed = ((finite(x) - low) / span @ colors for x in frames)
    return ((255 * x.clip(0, 1)).round().astype(np.uint8) for x in mixed)
