"""A script's command line as people type it: repeated --env-kwargs, KEY=VALUE, and advice on a flag that is unknown."""

import difflib
import sys
from dataclasses import fields
from typing import Any

import tyro


def gathered(typed: list[str]) -> list[str]:
    """With the pairs of every --env-kwargs behind one, as KEY VALUE."""
    words: list[str] = []
    pairs: list[str] = []
    into = words
    for word in typed:
        if word in ("--env-kwargs", "--env_kwargs"):
            into = pairs
        elif word.startswith("--") or word == "-h":
            into = words
            words.append(word)
        else:
            into += word.split("=", 1) if into is pairs and len(pairs) % 2 == 0 else [word]
    return [*words, "--env-kwargs", *pairs] if pairs else words


def tidied(typed: list[str], args_class: Any) -> list[str]:
    """The words as tyro reads them. One that is no flag raises the script's UsageError."""
    words = gathered(typed)
    _, unknown = tyro.cli(args_class, args=words, add_help=False, return_unknown_args=True)
    if not unknown or {"-h", "--help"} & set(words):
        return words
    script = sys.modules[args_class.__module__]
    if unknown[0].lower() in ("true", "false"):
        switch = words[words.index(unknown[0]) - 1].removeprefix("--").removeprefix("no-")
        raise script.UsageError(f"a switch takes no value: write --{switch} or --no-{switch}")
    flags = [script.flag(field.name) for field in fields(args_class)]
    nearest = ", ".join(difflib.get_close_matches(unknown[0], flags, cutoff=0))
    raise script.UsageError(
        f"{unknown[0]} is not a flag. The nearest are: {nearest}. For CleanRL's, see docs/cleanrl.md"
    )
