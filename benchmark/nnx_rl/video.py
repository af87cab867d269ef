"""Film one episode of a policy. evaluate.py --video is its command line."""

import contextlib
import importlib
import importlib.util
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from PIL import Image

from nnx_rl.scripts import act

CLASSIC_CONTROL = ("Acrobot-v1", "CartPole-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1")
GRIDS = ("-MinAtar", "Catch-bsuite", "DeepSea-bsuite", "Pong-misc", "Snake-misc")  # the observation is the picture
PALETTE = np.vstack([np.zeros((1, 3), np.uint8), plt.get_cmap("tab10")(range(10), bytes=True)[:, :3]])
SHORTEST_SIDE = 320  # smaller pictures are magnified by a whole factor


class Moment(NamedTuple):
    obs: Any
    state: Any
    reward: float  # of the step that led here


def episode(env: Any, policy: Any, seed: int, greedy: bool) -> Iterator[Moment]:
    """The start of an episode, and then where each step leads, the last included. A NaN ends it a step earlier."""

    @jax.jit
    def step(policy: Any, key: jax.Array, memory: Any, moment: Moment, action: jax.Array, age: int) -> tuple:
        act_key, env_key = jax.random.split(jax.random.fold_in(key, age))
        reward = jnp.full(1, moment.reward, jnp.float32)
        memory, action = act(policy, memory, moment.obs[None], jnp.full(1, age), action, reward, act_key, greedy)
        return memory, action, env.step(env_key, moment.state, action[0])

    key, begin_key, reset_key = jax.random.split(jax.random.key(seed), 3)
    policy = jax.device_put(policy)
    memory = policy.begin(1, begin_key)
    action = np.zeros((1, len(env.choices) or env.num_outputs), np.int32 if env.choices else np.float32)
    obs, state = jax.jit(env.reset)(reset_key)
    yield (moment := Moment(obs, state, 0.0))
    for age in itertools.count():
        memory, action, (obs, state, reward, _, done, _) = step(policy, key, memory, moment, action, age)
        if not (np.isfinite(obs).all() and np.isfinite(reward)):
            return
        yield (moment := Moment(obs, state, float(reward)))
        if done:
            return


def draw_grid(cells: np.ndarray) -> np.ndarray:
    """[height, width] or [height, width, channels] -> a colour for each channel, the last on top, over black."""
    cells = np.atleast_3d(cells)
    return PALETTE[((cells != 0) * np.arange(1, cells.shape[-1] + 1)).max(-1)]


def as_pixels(drawn: Any) -> np.ndarray:
    """What an environment's `render` gave: RGB pixels, or as in gymnax a Matplotlib (figure, axes)."""
    if isinstance(drawn, tuple) and isinstance(figure := drawn[0], plt.Figure):
        figure.canvas.draw()
        drawn = np.array(figure.canvas.buffer_rgba())[..., :3]  # type: ignore[attr-defined]
        plt.close(figure)
    pixels = np.asarray(drawn)
    if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,):
        raise ValueError(f"render must return uint8 [height, width, 3], not {pixels.dtype} {list(pixels.shape)}")
    return pixels


def playground_painter(task: Any) -> tuple[Callable[[Moment], np.ndarray], int]:
    from extra_envs.menagerie import REMEDY

    from nnx_rl.robot_picture import draw_robot, mesh_painter

    model = task.mj_model()
    rate = min(round(1 / task.description()["control_period"]), 50)
    if not task.has_meshes:
        print(f"The robot's meshes are missing, so it is drawn as rods. {REMEDY}.")
    elif model.nmesh:
        draw = mesh_painter(model)
        return lambda moment: draw(moment.state.inner.data), rate
    return lambda moment: draw_robot(model, moment.state.inner.data.qpos), rate


def painter(env: Any) -> tuple[Callable[[Moment], np.ndarray], int]:
    """A function that draws a moment as uint8 [height, width, 3], and the frames per second."""
    source, params = env.source
    if ":" not in env.id and env.id.startswith("Craftax"):
        game = "craftax_classic" if "Classic" in env.id else "craftax"
        render = jax.jit(importlib.import_module(f"craftax.{game}.renderer").make_craftax_pixel_renderer(16))
        return lambda moment: np.asarray(render(moment.state)).clip(0, 255).astype(np.uint8), 10
    if hasattr(source, "brax"):
        from nnx_rl.robot_picture import draw_robot

        rate = min(round(1 / float(source.brax.dt)), 50)  # a robot with shorter steps is in slow motion
        return lambda moment: draw_robot(source.brax.sys.mj_model, moment.state[0].pipeline_state.q), rate
    if hasattr(source, "has_meshes"):
        return playground_painter(source)
    if env.id in CLASSIC_CONTROL:
        from gymnax.visualize.vis_gym import render_gym_frame

        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # pygame needs no screen and no sound
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        return lambda moment: render_gym_frame(env.id, moment.state, params), 50 if "CartPole" in env.id else 20
    if env.id.endswith(GRIDS):
        return lambda moment: draw_grid(np.reshape(moment.obs, env.parts[""].shape)), 10
    if hasattr(source, "render"):
        plt.switch_backend("agg")
        rate = getattr(source, "frames_per_second", 10)
        return lambda moment: as_pixels(source.render(moment.state, params)), rate
    raise ValueError(f"--video cannot draw {env.id}: it has no render(state, params). Leave --video out")


def magnify(pixels: np.ndarray) -> np.ndarray:
    factor = -(-SHORTEST_SIDE // min(pixels.shape[:2]))
    return pixels.repeat(factor, 0).repeat(factor, 1)


def write_gif(path: Path, frames: Iterator[np.ndarray], rate: int) -> None:
    # A GIF counts in hundredths of a second, so the durations vary to keep the mean rate.
    images = [Image.fromarray(frame).quantize(method=Image.Quantize.FASTOCTREE) for frame in frames]
    durations = 10 * np.diff(np.arange(len(images) + 1) * 100 // rate)
    images[0].save(path, save_all=True, append_images=images[1:], duration=durations.tolist(), loop=0)


def write_mp4(path: Path, frames: Iterator[np.ndarray], rate: int) -> None:
    import imageio_ffmpeg

    os.environ.setdefault("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1")  # or it forks, which JAX warns can deadlock
    even = (np.pad(frame, [(0, len(frame) % 2), (0, frame.shape[1] % 2), (0, 0)]) for frame in frames)  # for H.264
    first = next(even)
    writer = imageio_ffmpeg.write_frames(path.absolute(), first.shape[1::-1], fps=rate, quality=8, macro_block_size=1)
    with contextlib.closing(writer):
        writer.send(None)
        for frame in itertools.chain([first], even):
            writer.send(np.ascontiguousarray(frame))


def film(env: Any, policy: Any, seed: int, greedy: bool, max_steps: int, path: Path) -> tuple[int, float]:
    """Write an episode, or its first `max_steps`, in the format of the path's suffix -> steps, return."""
    suffix, suffixes = path.suffix.lower(), [".gif", ".mp4", *[".html"] * hasattr(env.source[0], "brax")]
    if suffix not in suffixes:
        raise ValueError(f"--video of {env.id} must end in {' or '.join(suffixes)}, not {path.name}")
    if suffix == ".mp4" and not importlib.util.find_spec("imageio_ffmpeg"):
        raise ValueError("an .mp4 needs imageio-ffmpeg, of the `benchmark` extra. Install it, or write a .gif")
    rewards = []

    def moments() -> Iterator[Moment]:  # one at a time: a long Craftax episode would not fit in memory
        for moment in itertools.islice(episode(env, policy, seed, greedy), max_steps + 1):
            rewards.append(moment.reward)
            yield moment

    if suffix == ".html":
        from brax.io import html

        brax = env.source[0].brax
        system = brax.sys.tree_replace({"opt.timestep": brax.dt})  # the viewer shows one state a time step
        states = [jax.device_get(moment.state[0].pipeline_state) for moment in moments()]
        path.write_text(html.render(system, states, height="100vh", colab=False))
    else:
        draw, rate = painter(env)
        (write_gif if suffix == ".gif" else write_mp4)(path, (magnify(draw(moment)) for moment in moments()), rate)
    return len(rewards) - 1, sum(rewards)
