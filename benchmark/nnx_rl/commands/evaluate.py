"""Play a saved policy of any script or fork, print its figures, and optionally film an episode.

    python benchmark/evaluate.py runs/mine --episodes 1000 --greedy
    python benchmark/evaluate.py runs/mine --env-kwargs delay_steps 2 --video delayed.gif

This executes the run's own script.py. One that is neither nnx-rl's nor has trained on this machine needs --trust.
"""

import argparse
from dataclasses import replace
from typing import Any

import fused_step
from fused_step.faults import Origin

from nnx_rl import trust, video
from nnx_rl.cli import new_parser, replacing, user_path
from nnx_rl.old_formats.scripts import is_earlier
from nnx_rl.scripts import closing, open_policy, parse_pairs, rebuild
from nnx_rl.tables import markdown_table


def play(script: Any, args: Any, env: Any, policy: Any, seed: int, options: argparse.Namespace) -> dict[str, float]:
    """On the step that was asked for. If a kernel turns out wrong, the plain step plays again, as in training."""
    figures_on = lambda env: script.evaluate(env, policy, options.episodes, seed, options.greedy)
    if is_earlier(script):
        return figures_on(env)
    config = script.read_config(options.run_dir)
    was_fused = None if options.fused_step else config.get("fused", False)
    origin = Origin(env.id, args.env_kwargs, config.get("revision", 1))
    rows = min(options.episodes, 256)
    mode = options.fused_step or "auto"
    with script.blaming(f"--fused-step {mode} cannot be used"):
        chosen = fused_step.accelerate(env, mode, rows, script.say, options.run_dir, was_fused, origin)
    try:
        return figures_on(chosen)
    except script.RunError:
        if mode == "on" or not any(chosen.kernel_faults(None, wait=True).values()):
            raise
    return figures_on(env)


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("run_dir", type=user_path)
    parser.add_argument("--episodes", type=int, default=128, help="default 128; 0 only makes the video")
    parser.add_argument("--seed", type=int, help="default: the run's")
    parser.add_argument("--greedy", action="store_true", help="take the most likely action instead of a sampled one")
    parser.add_argument("--policy", default="latest", metavar="NAME", help="policies/NAME.npz; default latest")
    parser.add_argument(
        "--env-kwargs", nargs="+", action="extend", default=[], metavar="KEY VALUE", help="merged over the run's"
    )
    parser.add_argument("--video", type=user_path, metavar="FILE", help="one episode, as .gif, .mp4 or brax's .html")
    parser.add_argument("--video-steps", type=int, default=1000, help="cut the video here; default 1000")
    parser.add_argument("--fused-step", choices=["auto", "on", "off"], help="default: the step that the run took")
    parser.add_argument("--trust", action="store_true", help=trust.HELP)
    options = parser.parse_args(argv)
    if options.episodes < (least := 0 if options.video else 1):
        raise ValueError(f"--episodes must be at least {least}, not {options.episodes}")
    if options.video_steps < 1:
        raise ValueError(f"--video-steps must be at least 1, not {options.video_steps}")
    if not 0 <= (options.seed or 0) < 2**32:
        raise ValueError(f"--seed must be from 0 to {2**32 - 1}, not {options.seed}")
    changes = parse_pairs(options.env_kwargs)

    script, args, env, policy = open_policy(options.run_dir, options.policy, options.trust)
    if options.fused_step == "on" and is_earlier(script):
        raise ValueError("the script of this run is of an earlier release, and plays on the plain step only")
    if changes:
        if broken := [name for name, value in changes.items() if value != value]:
            raise RuntimeError(f"NaN in --env-kwargs {broken[0]}")
        args = replace(args, env_kwargs=args.env_kwargs | changes)
        revision = [script.read_config(options.run_dir).get("revision", 1)] if hasattr(script, "REVISION") else []
        env = script.make_env(args.env_id, args.env_kwargs, *revision)
        policy = rebuild(script, args, env, policy)
    seed = args.seed if options.seed is None else options.seed
    if options.video:
        with closing(env), replacing(options.video) as file:
            steps, total = video.film(env, policy, seed, options.greedy, options.video_steps, file)
        print(f"Wrote {options.video}: {steps} steps, return {total:.6g}")
    if options.episodes:
        never_samples = args.eval_greedy and "eval_greedy" not in vars(args)  # ES, where it is not a flag
        actions = "greedy" if options.greedy or never_samples else "sampled"
        setting = " ".join([env.id, *(f"{key}={value}" for key, value in args.env_kwargs.items())])
        print(f"{setting}: policy {options.policy}, {actions} actions, seed {seed}\n", flush=True)
        with closing(env):
            figures = play(script, args, env, policy, seed, options)
        if "eval/episodic_return" not in figures:  # a script of format 1 leaves a NaN out
            raise RuntimeError("NaN or infinity in the reward in evaluation")
        print(markdown_table(["Figure", "Value"], [[name, f"{x:.7g}"] for name, x in figures.items()]))
