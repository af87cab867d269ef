"""Plot IMPALA's return against actor lag, with V-trace's correction and without it.

    python benchmark/actor_lag.py

Flags that this tool does not know go to impala_nnx.py. Repeating the command resumes it.
"""

import statistics
from dataclasses import replace
from pathlib import Path

from matplotlib.figure import Figure
from nnx_rl.cli import new_parser, run_tool, user_path
from nnx_rl.runs import read_run
from nnx_rl.scripts import load_script
from nnx_rl.sweeps import sweep
from nnx_rl.tables import markdown_table


def main() -> None:
    parser = new_parser(__doc__)
    parser.allow_abbrev = False  # other flags are the script's
    parser.add_argument("--lags", type=int, nargs="+", default=[0, 4, 16, 64])
    parser.add_argument("--seeds", type=int, default=16)
    parser.add_argument("--runs", type=user_path, default=Path("runs/actor-lag"), help="holds the runs and the plot")
    options, flags = parser.parse_known_args()
    script = load_script("impala_nnx")
    args = script.parse_args(["--eval-episodes", "0", *flags])

    figure, rows = Figure(figsize=(6, 3.6), layout="constrained"), []
    axes = figure.subplots()
    for vtrace, label in ((True, "V-trace"), (False, "no correction")):
        scores = []
        for lag in options.lags:
            run_dir = options.runs / f"lag-{lag}-{'vtrace' if vtrace else 'plain'}"
            sweep(script, [(replace(args, actor_lag=lag, vtrace=vtrace, run_dir=str(run_dir)), options.seeds)])
            scores.append([read_run(path).final() for path in sorted(run_dir.glob("seed-*"))])
        means, places = [statistics.fmean(seeds) for seeds in scores], range(len(scores))
        axes.plot(places, means, marker="o", label=label)
        axes.fill_between(places, list(map(min, scores)), list(map(max, scores)), alpha=0.2)
        rows.append([label, *(f"{statistics.fmean(s):.0f} ({min(s):.0f} to {max(s):.0f})" for s in scores)])
    axes.set_xticks(range(len(options.lags)), map(str, options.lags))
    axes.set(xlabel="actor lag (updates)", ylabel="return over the last 5% of training")
    axes.set_title(f"{args.env_id}: mean and range of {options.seeds} seeds", parse_math=False)
    axes.legend()
    figure.savefig(options.runs / "actor_lag.png", dpi=110)
    print(markdown_table(["Actor lag", *map(str, options.lags)], rows))
    print(f"The plot is {options.runs / 'actor_lag.png'}")


if __name__ == "__main__":
    run_tool(main)
