"""The recorded results of benchmark/results/, and the tables that are made from them."""

import json
import math
import re
import statistics
from typing import Any

from nnx_rl.cli import replacing
from nnx_rl.estimates import mean_of
from nnx_rl.places import DATA
from nnx_rl.suites import SUITES, Task
from nnx_rl.tables import markdown_table

RESULTS = DATA / "results"
Result = dict[str, Any]
COLUMNS = ["Run", "Steps", "Score (seeds)", "95% interval", "Mark", "Verdict", "Published", "Hardware", "Commit"]
PREFACE = """# Recorded results

`python benchmark/reproduce.py SUITE --record` trains a suite and writes its JSON file in this folder, with each run's
command, versions and a small curve. `python benchmark/reproduce.py --tables` makes this page from those files.

| Column | Meaning |
| --- | --- |
| Run | The script, its `--env-id` and its flags |
| Score | The training return, or success rate, over the last 5% of a run: the mean, and then each seed's |
| Score in `playground`, `brax-impala` and `brax-es-cpu` | That of the final greedy evaluation, over 128 episodes |
| Score in `craftax-hour` | That of the final evaluation, with sampled actions |
| Score with `--recipe million` or `hour` | It uses the game's symmetry, unless the row has `--no-egocentric` |
| 95% interval | Student's, of that mean. One seed has none |
| Mark | What the mean must reach, or for a control stay under |
| Hardware | The machine. Most runs had only one of its cores |
| Commit | What was measured. With `-dirty`, the tree had changes that were not committed |

| A published score marked | Is from |
| --- | --- |
| gymnax | The PPO column of the README of RobertTLange/gymnax |
| CleanRL | The result tables in CleanRL's documentation |
| Playground | Reported for brax's PPO on MuJoCo Playground's tasks, on a GPU: 50M steps, and 202M for the G1 |
| DiscoGen | The baselines of AlexGoldie/discogen at commit d6e69b7: a tuned PPO after 50M steps |
| EvoJAX | OpenES in google/evojax's benchmarks, after 1,200 generations. Its ant is brax's old one, another task |
| Reytuag | The runs of Reytuag/transformerXL_PPO_JAX |
| Craftax paper | [Matthews et al. 2024](https://arxiv.org/abs/2402.16801), as a return out of 226 |
"""


def recorded(suite: str) -> dict[str, Result]:
    path = RESULTS / f"{suite}.json"
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def all_recorded() -> dict[str, Result]:
    return {name: result for suite in SUITES for name, result in recorded(suite).items()}


def scores(result: Result) -> list[float]:
    return [math.nan if score is None else score for score in result["scores"]]


def verdict(task: Task, result: Result | None) -> str:
    if result is None:
        return "not yet run"
    if task.at_least is None and task.at_most is None:
        return "no mark"
    low = -math.inf if task.at_least is None else task.at_least
    high = math.inf if task.at_most is None else task.at_most
    return "pass" if low <= statistics.fmean(scores(result)) <= high else "**miss**"


def row(task: Task, result: Result | None) -> list[str]:
    bounds = {"≥": task.at_least, "≤": task.at_most}
    cells = {
        "Run": f"`{task.name}`" + (" (success rate)" if task.metric.endswith("success_rate") else ""),
        "Mark": ", ".join(f"{sign} {bound:g}" for sign, bound in bounds.items() if bound is not None),
        "Verdict": verdict(task, result),
        "Published": task.published,
    }
    if result:
        mean, low, high = mean_of(scores(result))
        seeds = ", ".join("none" if score is None else f"{score:.4g}" for score in result["scores"])
        cells["Steps"] = f"{result['steps'] / 1e6:.3g}M"
        cells["Score (seeds)"] = f"{mean:.4g} ({seeds})"
        cells["95% interval"] = "" if math.isnan(low) else f"{low:.4g} to {high:.4g}"
        cells["Hardware"] = result["hardware"]
        cells["Commit"] = re.sub(r"([0-9a-f]{7})[0-9a-f]{33}", r"\1", result["commit"] or "")
    return [cells.get(column, "") for column in COLUMNS]


def table(tasks: list[Task], results: dict[str, Result]) -> str:
    return markdown_table(COLUMNS, [row(task, results.get(task.name)) for task in tasks])


def page() -> str:
    sections = [f"## {suite}\n\n{table(tasks, recorded(suite))}\n" for suite, tasks in SUITES.items()]
    return "\n".join([PREFACE, *sections])


def write_page() -> None:
    with replacing(RESULTS / "README.md") as file:
        file.write_text(page(), "utf-8")


def record(suite: str, results: dict[str, Result]) -> None:
    merged = recorded(suite) | results
    if current := {task.name: merged[task.name] for task in SUITES[suite] if task.name in merged}:
        on_one_line = lambda numbers: json.dumps(json.loads(numbers[0]))
        text = re.sub(r"\[\n[-+.,\de\s]*\]", on_one_line, json.dumps(current, indent=1))
        with replacing(RESULTS / f"{suite}.json") as file:
            file.write_text(text + "\n", "utf-8")
    write_page()
