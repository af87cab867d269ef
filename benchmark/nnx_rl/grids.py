"""The settings of a sweep: a grid, and random draws from ranges."""

import itertools
import math
import random
import re
import zlib
from dataclasses import asdict
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints
from urllib.parse import quote

MAX_SETTINGS = 1000
MAX_NAME = 255  # of a folder
CLOSING = {"(": ")", "[": "]", "{": "}", '"': '"'}


class Choice(NamedTuple):
    """Values for one flag or several."""

    labels: list[str]
    flags: list[str]


class Range(NamedTuple):
    text: str  # FLAG=LOW,HIGH
    log: bool


def split(text: str, separator: str) -> list[str]:
    """At each character that the pattern matches, unless it is inside brackets or double quotes."""
    pieces = [""]
    awaited: list[str] = []
    for character in text:
        if not awaited and re.match(separator, character):
            pieces.append("")
            continue
        pieces[-1] += character
        if awaited[-1:] == [character]:
            awaited.pop()
        elif character in CLOSING and awaited[-1:] != ['"']:
            awaited.append(CLOSING[character])
    if awaited:
        raise ValueError(f"a closing {awaited[-1]} is missing in {text}")
    return pieces


def unquoted(word: str) -> str:
    return word[1:-1] if re.fullmatch('"[^"]*"', word) else word


def flag_and_values(script: Any, option: str, text: str, example: str) -> tuple[str, list[str]]:
    name, _, values = text.lstrip("-").partition("=")
    name = name.strip().replace("-", "_")
    if name not in asdict(script.Args()).keys() - {"seed", "run_dir"} or not values:
        raise ValueError(f"{option} {text} must be a flag of the script, once, and values: learning-rate={example}")
    return name, split(values, ",")


def take(names: set[str], taken: set[str], source: str) -> None:
    if twice := names & taken:
        raise ValueError(f"{source} varies {min(twice)} again. Name each flag, and each of env-kwargs, once")
    taken |= names


def pairs_of(value: str) -> list[str]:
    """The keys and values of --env-kwargs, in turn."""
    words: list[str] = []
    for word in filter(None, split(value, r"\s")):
        words += word.split("=", 1) if len(words) % 2 == 0 else [word]
    if len(words) % 2:
        raise ValueError(f"--grid env-kwargs needs a key and a value in each, as in 'size 5,size 8', not {value!r}")
    return [unquoted(word) for word in words]


def words_of(script: Any, name: str, value: str) -> list[str]:
    """What follows the flag on a command line."""
    default = getattr(script.Args(), name)
    if isinstance(default, dict):
        return pairs_of(value)
    hint = get_type_hints(script.Args)[name]
    if any(get_origin(each) in (tuple, list) for each in (hint, *get_args(hint))):
        return re.findall(r'[^][()",\s]+', value)  # 64 64, or [64, 64]
    return [unquoted(value)]


def choice(script: Any, name: str, text: str) -> Choice:
    flag = name.replace("_", "-")
    if not (value := text.strip()):
        raise ValueError(f"--grid {flag} has an empty value")
    flags = [f"--{flag}", *words_of(script, name, value)]
    if isinstance(getattr(script.Args(), name), bool):
        if value.lower() not in ("true", "false"):
            raise ValueError(f"--grid {flag} takes true and false, not {value!r}")
        flags = [f"--{flag}" if value.lower() == "true" else f"--no-{flag}"]
    return Choice([f"{flag}={quote(text, safe='')}"], flags)


def meaning(word: str) -> float | str:
    """Equal for two ways to write one value, such as 1e-3 and 0.001."""
    try:
        return float(word)
    except ValueError:
        return word.lower() if word.lower() in ("true", "false") else word


def axis(script: Any, text: str, taken: set[str]) -> list[Choice]:
    """A value that is given twice is tried once."""
    name, values = flag_and_values(script, "--grid", text, "1e-3,3e-3")
    choices = [choice(script, name, value) for value in values]
    keys = {f"env-kwargs {key}" for each in choices for key in each.flags[1::2]}
    take(keys if name == "env_kwargs" else {name}, taken, f"--grid {text}")
    is_text = get_type_hints(script.Args)[name] in (str, str | None)
    distinct: dict[tuple, Choice] = {}
    for each in choices:
        distinct.setdefault(tuple(each.flags if is_text else map(meaning, each.flags)), each)
    return list(distinct.values())


def folder_name(setting: Choice) -> str:
    name = ",".join(setting.labels)
    return name if len(name) <= MAX_NAME else f"{name[: MAX_NAME - 9]}-{zlib.crc32(name.encode()):08x}"


def joined(choices: tuple[Choice, ...]) -> Choice:
    return Choice([x for each in choices for x in each.labels], [x for each in choices for x in each.flags])


def draw(script: Any, span: Range, count: int, seed: int, taken: set[str]) -> list[Choice]:
    """Each flag has a stream of its own, so more draws or another range leave the earlier values as they were."""
    option = "--log-uniform" if span.log else "--uniform"
    name, ends = flag_and_values(script, option, span.text, "1e-4,1e-2")
    take({name}, taken, f"{option} {span.text}")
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
    axes = [axis(script, text, taken) for text in grid]
    if ranges:
        columns = [draw(script, span, draws, seed, taken) for span in ranges]
        axes.append([joined(row) for row in zip(*columns, strict=True)])
    if (size := math.prod(map(len, axes))) > MAX_SETTINGS:
        raise ValueError(f"--grid has {size} combinations, and the limit is {MAX_SETTINGS}")
    return {folder_name(each): each.flags for each in map(joined, itertools.product(*axes))}
