"""Draw the recorded runs of --recipe hour: against steps, beside the published curve, and against time.

python benchmark/craftax_curves.py docs/images
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter
from nnx_rl.cli import new_parser, run_tool, user_path
from nnx_rl.records import recorded
from nnx_rl.suites import RETURN

# Millions of steps, and the training return there: the mean of the five seeds of Reytuag/transformerXL_PPO_JAX.
PUBLISHED = {1: 1.6, 2: 3.2, 5: 4.4, 10: 4.0, 20: 3.2, 30: 6.8, 40: 10.4, 50: 13.9, 70: 17.0, 100: 17.5}
PUBLISHED |= {150: 18.4, 200: 20.8, 300: 27.9, 500: 36.1, 700: 38.9, 1000: 41.5}
PPO = 26.9  # after a billion steps (Matthews et al. 2024)


def draw(path: Path, against_time: bool) -> None:
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for number, result in enumerate(recorded("craftax-hour").values()):
        steps, *seeds = np.array(result["curves"][RETURN])
        x = steps / result["steps"] * result["seconds"] / 60 if against_time else steps
        lines = axes.plot(x, np.transpose(seeds), color=f"C{number}")
        lines[0].set_label(f"--recipe hour for {result['steps'] / 1e6:.0f}M steps, with the symmetry")
    axes.axhline(PPO, color="grey", linestyle=":", label="Published PPO after 1B steps, without it")
    if against_time:
        axes.set(xlabel="Minutes of training on one core", xlim=0)
    else:
        axes.plot(1e6 * np.array([*PUBLISHED]), [*PUBLISHED.values()], "k--", label="Published GTrXL, without it")
        axes.set(xlabel="Environment steps", xscale="log")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.set(ylabel="Training return", ylim=0)
    axes.legend(fontsize="small")
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("folder", type=user_path, help="for the two pictures")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    draw(folder / "craftax-hour.png", against_time=False)
    draw(folder / "craftax-hour-time.png", against_time=True)


if __name__ == "__main__":
    run_tool(main)
