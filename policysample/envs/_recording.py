"""Play one episode, and save it to look at."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from policysample import random
from policysample._core.arguments import as_count
from policysample._core.errors import names_errors, user_code, value_error
from policysample._core.files import replacing
from policysample._core.types import PyTree
from policysample.envs._adapter import import_suite
from policysample.envs._brax import Brax
from policysample.envs._pgx import Pgx
from policysample.envs._protocol import Env, Timestep

_LEAST_PIXELS = 240


@names_errors
def save_episode(
    key: random.Key,
    env: Env,
    act: Callable[[Timestep], PyTree],
    path: str | os.PathLike[str],
    *,
    max_steps: int = 1000,
) -> float:
    """Play one episode on the host, and save an animation of it. It needs the `train` extra.

    A `.gif` shows `env.render(state)` if the environment has that method, and otherwise the largest
    image among its observations: `[H, W]`, or `[H, W, C]` with RGB colors or any other planes.
    A brax environment is saved as brax's `.html` viewer, and a pgx board game as pgx's `.svg`.

    Args:
        key: a JAX key or a `Stream`, for the environment.
        env: the environment.
        act: a function from one `Timestep` to an action. It is called once a step, in order.
        path: the file to write. Its suffix must suit the environment.
        max_steps: the recording ends after this many steps, if the episode has not.

    Returns:
        The sum of the rewards in the recording.

    Raises:
        ValueError: if the suffix is wrong, or the environment has nothing to draw.

    Examples:
        >>> path = getfixture("tmp_path") / "fall.gif"
        >>> ps.envs.save_episode(jax.random.key(0), ps.envs.CartPole(), lambda _: 1, path) < 12
        True
    """
    path, max_steps = Path(path), as_count("max_steps", max_steps, least=1)
    with user_code():
        obs = jax.eval_shape(env.reset, key)[1].obs
    suffix, write = _format(env, obs)
    if path.suffix.lower() != suffix:
        raise value_error(f"this environment is saved as a {suffix} file, got {str(path)!r}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with user_code():
        states, timesteps = _play(key, env, act, max_steps)
    with replacing(path) as partial:
        write(partial, env, states, timesteps)
    return float(sum(timestep.reward for timestep in timesteps[1:]))


def _format(env: Any, obs: PyTree) -> tuple[str, Callable[..., None]]:
    if hasattr(env, "render"):
        return ".gif", _write_gif
    if isinstance(env, Brax) and hasattr(env.env, "sys"):
        return ".html", _write_html
    if isinstance(env, Pgx) and not env.env.id.startswith("minatar"):
        return ".svg", _write_svg
    if _image(obs) is None:
        raise value_error(
            "the environment has nothing to draw: no observation is an image, "
            "and it has no method render(state) that returns one"
        )
    return ".gif", _write_gif


def _play(key: Any, env: Any, act: Callable[..., Any], max_steps: int) -> tuple[list, list]:
    """The episode's states, and its timesteps from the reset to the end."""

    @jax.jit
    def step(time: int, state: PyTree, action: PyTree) -> tuple[PyTree, Timestep, PyTree]:
        step_key = random.fold_in(key, time)
        # `step` would reset a game before its deciding move could be seen.
        last = env._next(step_key, state[0], action)[0].final if isinstance(env, Pgx) else None
        state, timestep = env.step(step_key, state, action)
        return state, timestep, last

    state, timestep = jax.jit(env.reset)(key)
    states, timesteps = [state], [timestep]
    for time in range(max_steps):
        state, timestep, last = step(time, state, act(timestep))
        timesteps.append(timestep)
        if timestep.terminated or timestep.truncated:
            states += [] if last is None else [last]
            break
        states.append(state)
    return states, timesteps


def _write_html(path: Path, env: Any, states: Sequence[Any], _: object) -> None:
    html = import_suite("brax.io.html")
    system = env.env.sys.tree_replace({"opt.timestep": env.env.dt})  # For playback in real time.
    page = html.render(system, [state[0].pipeline_state for state in states], "100vh", colab=False)
    path.write_text(page, encoding="utf-8")


def _write_svg(path: Path, _env: object, states: Sequence[Any], _: object) -> None:
    pgx = import_suite("pgx")
    pgx.save_svg_animation([state[0] for state in states], path, frame_duration_seconds=0.8)


def _write_gif(path: Path, env: Any, states: Sequence[Any], timesteps: Sequence[Timestep]) -> None:
    from PIL import Image

    if hasattr(env, "render"):
        images, milliseconds = [env.render(state) for state in states], 30
    else:
        observations = [timesteps[0].obs, *(timestep.final_obs for timestep in timesteps[1:])]
        images, milliseconds = [_image(obs) for obs in observations], 80
    rgb = _as_rgb(np.stack(images))
    height, width = rgb.shape[1:3]
    zoom = -(-_LEAST_PIXELS // max(height, width))
    size = zoom * width, zoom * height
    first, *rest = (Image.fromarray(x).resize(size, Image.Resampling.NEAREST) for x in rgb)
    first.save(path, "GIF", save_all=True, append_images=rest, duration=milliseconds, loop=0)


def _image(obs: PyTree) -> Any:
    images = [x for x in jax.tree.leaves(obs) if x.ndim in (2, 3) and min(x.shape[:2]) > 1]
    return max(images, key=lambda x: x.size, default=None)


def _as_rgb(frames: np.ndarray) -> np.ndarray:
    """`[T, H, W]` or `[T, H, W, C]` of any dtype, as uint8 `[T, H, W, 3]`."""
    import matplotlib

    if frames.ndim not in (3, 4):
        raise value_error(f"an image must be [H, W] or [H, W, C], got shape {frames.shape[1:]}")
    frames = frames[..., None] if frames.ndim == 3 else frames
    planes = frames.shape[-1]
    if frames.dtype == np.uint8 and planes == 3 and frames.max() > 1:
        return frames
    # One scale for the whole episode, so that it does not flicker.
    x = np.nan_to_num(frames.astype(np.float32), posinf=0, neginf=0)
    x = (x - x.min()) / (np.ptp(x) or 1)
    colors = {1: np.ones((1, 3)), 3: np.eye(3)}.get(planes)
    if colors is None:
        colors = matplotlib.colormaps["hsv"](np.arange(planes) / planes)[:, :3]
    return (255 * (x @ colors.astype(np.float32)).clip(0, 1)).round().astype(np.uint8)
