"""Copy the repeated part of one script into the others, or bring a fork up to date.

    python benchmark/sync_scripts.py ppo_nnx.py               # into the other three
    python benchmark/sync_scripts.py ppo_nnx.py my_fork.py    # or into these files

Everything below the fold is replaced, and so is a section above it whose heading ends in "(repeated)". Imports that are
missing are added. A file that you name is first copied to NAME.orig.
"""

import ast
import re
import shutil
from pathlib import Path

from nnx_rl.cli import new_parser, replacing, user_path
from nnx_rl.patches import FOLD
from nnx_rl.places import IN_A_CLONE, SCRIPTS
from nnx_rl.scripts import find_script

ROLLOUTS = "# ---- Rollouts (repeated) ----"  # ES has none


def sections(text: str) -> list[str]:
    return re.split(r"(?m)^(?=# ---- |# ==== )", text)


def heading(section: str) -> str:
    return section.partition("\n")[0]


def repeated(text: str) -> dict[str, str]:
    return {heading(section): section for section in sections(text) if heading(section).endswith("(repeated) ----")}


def imports(text: str) -> dict[str, str]:
    """A statement for each name that is imported at the top."""
    found: dict[str, str] = {}
    for node in ast.parse(text).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            origin = f"from {node.module} " if isinstance(node, ast.ImportFrom) else ""
            found |= {alias.asname or alias.name: f"{origin}import {ast.unparse(alias)}\n" for alias in node.names}
    return found


def defined(text: str) -> set[str]:
    return {*re.findall(r"(?m)^(?:def|class) (\w+)", text), *re.findall(r"(?m)^(\w+)(?::.*)? = ", text)}


def with_imports(text: str, source: str) -> str:
    present = imports(text)
    used = {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)}
    missing = [line for name, line in imports(source).items() if name not in present and name.split(".")[0] in used]
    future = "from __future__ import annotations\n"
    return text.replace(future, "".join([future, *missing]), 1)


def updated(path: Path, source: str) -> str:
    text = path.read_text()
    above, fold, _ = text.partition(FOLD)
    if not fold and "\nFORMAT_VERSION = 1\n" in text:
        raise ValueError(
            f"{path} is a script of format 1, which has no fold. Make your edits again above the fold of a current "
            "script, which resumes the runs of the old one. Nothing was changed"
        )
    if not fold:
        raise ValueError(f"{path} is not a script, as it has no fold. Nothing was changed")
    newest = repeated(source)
    above = "".join(newest.get(heading(section), section) for section in sections(above))

    guide = next(section for section in sections(text + source) if section.startswith(FOLD))  # its own, if it has one
    parts = repeated(source.partition(FOLD)[2])
    rollouts = parts.pop(ROLLOUTS, None) or repeated(find_script("ppo_nnx").read_text())[ROLLOUTS]
    below = "".join([guide, rollouts if "step_envs" in above else "", *parts.values()])
    if clashes := ", ".join(sorted(defined(above) & defined(below))):
        raise ValueError(f"{path} defines {clashes}, as the repeated part does. Rename yours. Nothing was changed")
    try:
        return with_imports(above + below, source)
    except SyntaxError as error:
        raise ValueError(f"{path} is not valid Python: {error}. Nothing was changed") from error


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("source", help="the script that has the edit")
    parser.add_argument("targets", nargs="*", type=user_path, help="default: a clone's four scripts")
    options = parser.parse_args(argv)
    if not (options.targets or IN_A_CLONE):
        raise ValueError("name the forks to bring up to date, as in: nnx-rl sync_scripts ppo_nnx my_fork.py")
    source = find_script(options.source).read_text()
    if FOLD not in source:
        raise ValueError(f"{options.source} has no fold, so there is nothing to copy from it")
    texts = {path: updated(path, source) for path in options.targets or SCRIPTS.values()}
    for path, text in texts.items():
        if text == path.read_text():
            continue
        kept = path
        while options.targets and kept.exists():
            kept = Path(f"{kept}.orig")
        if options.targets:
            shutil.copy(path, kept)
        with replacing(path) as file:
            file.write_text(text)
            shutil.copymode(path, file)
        print(f"Updated {path}" + (f". What it was is in {kept}" if options.targets else ""))
