"""A script's command line as people type it: repeated --env-kwargs, KEY=VALUE, and advice on a flag that is unknown."""

import difflib
import sys
from dataclasses import fields
from pathlib import Path
from typing import Any

import tyro

from nnx_rl.trust import OUR_FACTORIES, doubt_about_factory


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


def require_known_id(script: Any, run_dir: Path) -> None:
    """A config.json could name any function as its factory, and a resume would call it."""
    env_id = str(script.read_config(run_dir)["args"].get("env_id")) if (run_dir / "config.json").is_file() else ""
    if ":" in env_id and env_id not in OUR_FACTORIES and (doubt := doubt_about_factory(run_dir, env_id)):
        advice = "If you know it for an environment, give it as --env-id"
        raise script.UsageError(f"resuming {run_dir} calls {env_id}, and that module {doubt}. {advice}")


def tidied(typed: list[str], args_class: Any) -> list[str]:
    """The words as tyro reads them. One that is no flag raises the script's UsageError."""
    words = gathered(typed)
    args, unknown = tyro.cli(args_class, args=words, add_help=False, return_unknown_args=True)
    script = sys.modules[args_class.__module__]
    if args.run_dir and not any(word.replace("_", "-").startswith("--env-id") for word in words):
        require_known_id(script, Path(args.run_dir).expanduser())
    if not unknown or {"-h", "--help"} & set(words):
        return words
    if unknown[0].lower() in ("true", "false"):
        switch = words[words.index(unknown[0]) - 1].removeprefix("--").removeprefix("no-")
        raise script.UsageError(f"a switch takes no value: write --{switch} or --no-{switch}")
    flags = [script.flag(field.name) for field in fields(args_class)]
    nearest = ", ".join(difflib.get_close_matches(unknown[0], flags, cutoff=0))
    raise script.UsageError(
        f"{unknown[0]} is not a flag. The nearest are: {nearest}. For CleanRL's, see docs/cleanrl.md"
    )
