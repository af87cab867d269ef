"""Train many seeds of a script or a fork at once, with vmap, and optionally a grid or a random search.

    python benchmark/sweep.py ppo_nnx --seeds 64 --run-dir runs/cartpole --env-id CartPole-v1
    python benchmark/sweep.py ppo_nnx --seeds 5 --run-dir runs/rates --grid learning-rate=3e-4,1e-3,3e-3
    python benchmark/sweep.py ppo_nnx --seeds 4 --draws 16 --log-uniform learning-rate=1e-4,1e-2 --uniform gamma=0.9,1

Flags that this tool does not know go to the script. The seeds count up from --seed, and each gets a run directory,
seed-N, that plot.py, evaluate.py and load_policy read. Settings that differ only in rates, coefficients and other
fractional numbers share one compilation, and train together. Repeating the command resumes the sweep, and it may then
have more seeds, more settings or a longer budget. It uses one device, and writes no TensorBoard events.
"""

import math
import shlex
import statistics
import sys
import zlib
from pathlib import Path
from typing import NamedTuple

from nnx_rl.cli import command_of, new_parser, user_path
from nnx_rl.grids import Range, settings
from nnx_rl.places import SCRIPTS, as_typed
from nnx_rl.runs import FAILURE, read_run
from nnx_rl.scripts import find_script, load_script
from nnx_rl.seeds import seed_dirs
from nnx_rl.sweeps import sweep
from nnx_rl.tables import markdown_table


class Scores(NamedTuple):
    """Of one setting's seeds."""

    failed: int
    trained: list[float]
    evaluated: list[float]


def read_scores(root: Path) -> Scores:
    paths = seed_dirs(root).values()
    runs = [read_run(path) for path in paths if not (path / FAILURE).exists()]
    evaluated = [(run.result or {}).get("eval/episodic_return", math.nan) for run in runs]
    return Scores(len(paths) - len(runs), [run.final() for run in runs], evaluated)


def summary(roots: list[Path], scores: list[Scores]) -> str:
    def spread(values: list[float]) -> str:
        values = [x for x in values if math.isfinite(x)]
        return f"{statistics.fmean(values):.4g} ({min(values):.4g} to {max(values):.4g})" if values else ""

    rows = [
        [root.name, str(len(trained)), str(failed), spread(trained), spread(evaluated)]
        for root, (failed, trained, evaluated) in zip(roots, scores, strict=True)
    ]
    return markdown_table(["Setting", "Seeds", "Failed", "Final training return", "Evaluation return"], rows)


def best(script: str, flags: list[list[str]], scores: list[Scores]) -> str:
    """The command of the setting with the highest mean. One with a failed seed is passed over."""
    sound = {index: each for index, each in enumerate(scores) if not each.failed}
    by_evaluation = all(math.isfinite(x) for each in sound.values() for x in each.evaluated)
    means = {index: statistics.fmean(x.evaluated if by_evaluation else x.trained) for index, x in sound.items()}
    means = {index: mean for index, mean in means.items() if math.isfinite(mean)}
    if not means:
        return "No setting has a return for each of its seeds, so none is the best."
    winner = max(means, key=means.__getitem__)
    path = find_script(script)
    program = ["-m", path.stem] if path in SCRIPTS.values() else [as_typed(path)]
    measure = "evaluation" if by_evaluation else "final training"
    return f"The best {measure} return is {means[winner]:.4g}:\n{shlex.join(['python', *program, *flags[winner]])}"


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.allow_abbrev = False  # other flags are the script's
    repeated: dict = {"action": "append", "default": []}
    parser.add_argument("script", help="one of the scripts by name, or the path of a fork")
    parser.add_argument("--seeds", type=int, help="how many; default 8, or as many as the sweep has")
    parser.add_argument("--grid", metavar="FLAG=A,B", help="try each; may be repeated", **repeated)
    parser.add_argument("--uniform", metavar="FLAG=LOW,HIGH", help="draw from this range; may be repeated", **repeated)
    parser.add_argument("--log-uniform", metavar="FLAG=LOW,HIGH", help="likewise, on a log scale", **repeated)
    parser.add_argument("--draws", type=int, help="how many settings to draw; default 16")
    parser.add_argument("--draw-seed", type=int, default=0, help="seeds those draws; default 0")
    parser.add_argument("--together", type=int, help="the most settings that train at once; default: up to 256 seeds")
    parser.add_argument("--run-dir", "--run_dir", type=user_path, help="holds the seeds, or a folder for each setting")
    parser.add_argument("--commands", action="store_true", help="print a command for each setting, and run nothing")
    options, flags = parser.parse_known_args(argv)
    ranges = [Range(x, log=False) for x in options.uniform] + [Range(x, log=True) for x in options.log_uniform]
    if options.draws is not None and not ranges:
        raise ValueError("--draws needs a range from --uniform or --log-uniform")
    if options.together is not None and options.together < 1:
        raise ValueError(f"--together must be at least 1, not {options.together}")
    script = load_script(options.script)
    named = settings(script, options.grid, ranges, 16 if options.draws is None else options.draws, options.draw_seed)

    root = options.run_dir
    if root is None and (options.grid or ranges or options.commands):  # a name that repeating the command finds again
        checksum = zlib.crc32(str([flags, options.grid, *ranges]).encode())
        root = Path("runs", f"{Path(options.script).stem}__grid__{checksum:08x}")
    jobs = []
    for name, own in named.items():
        words = [*flags, *own, *(["--run-dir", str(root / name)] if root else [])]
        started = len(seed_dirs(root / name)) if root else 0
        count = (started or 8) if options.seeds is None else options.seeds
        jobs.append((words, script.parse_args(words), count))
    if options.commands:
        for words, _, count in jobs:
            print(shlex.join([*command_of("sweep"), options.script, "--seeds", str(count), *words]))
        return

    roots = sweep(script, [(args, count) for _, args, count in jobs], options.together)
    scores = [read_scores(root) for root in roots]
    script.say(summary(roots, scores))
    if len(roots) > 1 and len({args.env_id for _, args, _ in jobs}) == 1:
        script.say(best(options.script, [[*flags, *own] for own in named.values()], scores))
    if failures := [path for root in roots for path in root.glob(f"seed-*/{FAILURE}")]:
        sys.exit(f"error: {len(failures)} of the seeds failed. See {failures[0]}")
