"""Play a saved policy of any script or fork, print its figures, and optionally film an episode.

    python benchmark/evaluate.py runs/mine --episodes 1000 --greedy
    python benchmark/evaluate.py runs/mine --env-kwargs delay_steps 2 --video delayed.gif

This runs the run's own script.py, so the run must be one you trust.
"""

import argparse
import contextlib
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import video
from common import markdown_table, parse_pairs, run_tool, script_of, user_path


def open_policy(run_dir: Path, name: str) -> tuple[Any, Any, Any, Any]:
    """A run's script, arguments and environment, and one of its policies."""
    script = script_of(run_dir)
    names = sorted((path.stem for path in run_dir.glob("policies/*.npz")), key=lambda name: (len(name), name))
    if not names and (seeds := sorted(run_dir.glob("seed-*"))):
        raise ValueError(f"{run_dir} is a sweep; name one of its seeds, such as {seeds[0]}")
    if name not in names:
        raise ValueError(f"{run_dir} has no policy {name}. It has: {', '.join(names) or 'none yet'}")
    if not zipfile.is_zipfile(path := run_dir / "policies" / f"{name}.npz"):
        raise ValueError(f"{path} is damaged")
    return script, *script.open_run(run_dir, name)


def rebuild(script: Any, args: Any, env: Any, run_dir: Path, name: str) -> Any:
    """The saved weights in a network made for other arguments or another environment."""
    like = jax.eval_shape(partial(script.init, args, env), jax.random.key(0)).policy
    return script.read_policy(run_dir, like, name)


def choose_step(script: Any, env: Any, options: argparse.Namespace) -> None:
    config = script.read_config(options.run_dir)
    fused = config.get("fused", config["args"].get("fused_step") == "on")
    mode = options.fused_step or ("keep" if fused else "off")
    if hasattr(script, "step_mode"):
        script.accelerate(env, mode, options.episodes)
    elif hasattr(script, "accelerate"):
        script.accelerate(env, mode)
    elif mode == "on":
        raise ValueError("the script of this run is older than the fused step")


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary file that becomes `path` only if the block succeeds. A bad path fails before the block."""
    if path.is_dir():
        raise ValueError(f"{path} is a directory")
    try:
        folder = tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-")
    except OSError as error:
        raise ValueError(f"{path} cannot be written: {error.strerror}") from error
    with folder:
        yield (temporary := Path(folder.name, path.name))
        temporary.replace(path)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run_dir", type=user_path)
    parser.add_argument("--episodes", type=int, default=128, help="default 128; 0 only makes the video")
    parser.add_argument("--seed", type=int, help="default: the run's")
    parser.add_argument("--greedy", action="store_true", help="take the most likely action instead of a sampled one")
    parser.add_argument("--policy", default="latest", metavar="NAME", help="policies/NAME.npz; default latest")
    parser.add_argument("--env-kwargs", nargs="+", default=[], metavar="KEY VALUE", help="merged over the run's")
    parser.add_argument("--video", type=user_path, metavar="FILE", help="one episode, as .gif, .mp4 or brax's .html")
    parser.add_argument("--video-steps", type=int, default=1000, help="cut the video here; default 1000")
    parser.add_argument("--fused-step", choices=["auto", "on", "off"], help="default: the step that the run took")
    options = parser.parse_args(argv)
    if options.episodes < (least := 0 if options.video else 1):
        raise ValueError(f"--episodes must be at least {least}, not {options.episodes}")
    if options.video_steps < 1:
        raise ValueError(f"--video-steps must be at least 1, not {options.video_steps}")
    if not 0 <= (options.seed or 0) < 2**32:
        raise ValueError(f"--seed must be from 0 to {2**32 - 1}, not {options.seed}")
    changes = parse_pairs(options.env_kwargs)

    script, args, env, policy = open_policy(options.run_dir, options.policy)
    if changes:
        if broken := [name for name, value in changes.items() if value != value]:
            raise RuntimeError(f"NaN in --env-kwargs {broken[0]}")
        args = replace(args, env_kwargs=args.env_kwargs | changes)
        env = script.make_env(args.env_id, args.env_kwargs)
        policy = rebuild(script, args, env, options.run_dir, options.policy)
    seed = args.seed if options.seed is None else options.seed
    if options.video:
        with replacing(options.video) as file:
            steps, total = video.film(env, policy, seed, options.greedy, options.video_steps, file)
        print(f"Wrote {options.video}: {steps} steps, return {total:.6g}")
    if options.episodes:
        never_samples = args.eval_greedy and "eval_greedy" not in vars(args)  # ES, where it is not a flag
        actions = "greedy" if options.greedy or never_samples else "sampled"
        setting = " ".join([env.id, *(f"{key}={value}" for key, value in args.env_kwargs.items())])
        print(f"{setting}: policy {options.policy}, {actions} actions, seed {seed}\n", flush=True)
        choose_step(script, env, options)
        figures = script.evaluate(env, policy, options.episodes, seed, options.greedy)
        if "eval/episodic_return" not in figures:  # a script of format 1 leaves a NaN out
            raise RuntimeError("NaN or infinity in the reward in evaluation")
        print(markdown_table(["Figure", "Value"], [[name, f"{x:.7g}"] for name, x in figures.items()]))


if __name__ == "__main__":
    run_tool(main)
