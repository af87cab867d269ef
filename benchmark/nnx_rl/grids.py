"""The settings of a sweep: a grid, and random draws from ranges."""

import itertools
import math
import random
from dataclasses import asdict
from typing import Any, NamedTuple, get_args, get_type_hints
from urllib.parse import quote

MAX_SETTINGS = 1000


class Choice(NamedTuple):
    """Values for one flag or several."""

    labels: list[str]
    flags: list[str]


class Range(NamedTuple):
    text: str  # FLAG=LOW,HIGH
    log: bool


def flag_and_values(script: Any, option: str, text: str, example: str, taken: set[str]) -> tuple[str, list[str]]:
    name, _, values = text.lstrip("-").partition("=")
    name = name.replace("-", "_")
    if name not in asdict(script.Args()).keys() - {"seed", "run_dir"} or not values or name in taken:
        raise ValueError(f"{option} {text} must be a flag of the script, once, and values: learning-rate={example}")
    taken.add(name)
    return name, values.split(",")


def choice(script: Any, name: str, value: str) -> Choice:
    flag = name.replace("_", "-")
    flags = [f"--{flag}", *value.split()]
    if isinstance(getattr(script.Args(), name), bool):
        if value.lower() not in ("true", "false"):
            raise ValueError(f"--grid {flag} takes true and false, not {value!r}")
        flags = [f"--{flag}" if value.lower() == "true" else f"--no-{flag}"]
    return Choice([f"{flag}={quote(value, safe='')}"], flags)


def joined(choices: tuple[Choice, ...]) -> Choice:
    return Choice([x for each in choices for x in each.labels], [x for each in choices for x in each.flags])


def draw(script: Any, span: Range, count: int, seed: int, taken: set[str]) -> list[Choice]:
    """Each flag has a stream of its own, so more draws or another range leave the earlier values as they were."""
    option = "--log-uniform" if span.log else "--uniform"
    name, ends = flag_and_values(script, option, span.text, "1e-4,1e-2", taken)
    hint = get_type_hints(script.Args)[name]
    types = {hint, *get_args(hint)} - {type(None)}
    if not (hint in (int, float) or (type(None) in get_args(hint) and types & {int, float})):
        raise ValueError(f"{option} {span.text} must be a flag that takes one number")
    try:
        low, high = map(float, ends)
    except ValueError:
        low = high = math.nan
    if not (0 if span.log else -math.inf) < low < high < math.inf:
        raise ValueError(f"{option} {span.text} needs two {'positive ' * span.log}numbers, the lower one first")

    stream = random.Random(f"{name} {seed}")
    shares = [stream.random() for _ in range(count)]
    values = [low * (high / low) ** share if span.log else low + (high - low) * share for share in shares]
    if int in types:
        return [choice(script, name, str(round(value))) for value in values]
    # Three digits that tell values apart, so a discount from 0.99 to 0.999 gets five.
    digits = 3 + round(math.log10(max(-low, high) / (high - low)) + 0.25)
    return [choice(script, name, f"{value:.{digits}g}".replace("e+", "e")) for value in values]


def settings(script: Any, grid: list[str], ranges: list[Range], draws: int, seed: int) -> dict[str, list[str]]:
    """Every combination of the grid with every draw: the name of its directory, and its flags."""
    if not 1 <= draws <= MAX_SETTINGS:
        raise ValueError(f"--draws must be from 1 to {MAX_SETTINGS}, not {draws}")
    taken: set[str] = set()
    axes = []
    for text in grid:
        name, values = flag_and_values(script, "--grid", text, "1e-3,3e-3", taken)
        axes.append([choice(script, name, value) for value in values])
    if ranges:
        columns = [draw(script, span, draws, seed, taken) for span in ranges]
        axes.append([joined(row) for row in zip(*columns, strict=True)])
    if (size := math.prod(map(len, axes))) > MAX_SETTINGS:
        raise ValueError(f"--grid has {size} combinations, and the limit is {MAX_SETTINGS}")
    return {",".join(each.labels): each.flags for each in map(joined, itertools.product(*axes))}
