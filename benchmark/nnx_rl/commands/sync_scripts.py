"""Copy the repeated part of one script into the others, or bring a fork up to date.

    python benchmark/sync_scripts.py ppo_nnx.py               # into the other three
    python benchmark/sync_scripts.py ppo_nnx.py my_fork.py    # or into these files

Everything below the fold is replaced, and so is a section above it whose heading ends in "(repeated)". Imports and
dependencies that are missing are added. A file that you name is first copied to NAME.orig.
"""

import ast
import json
import re
import shutil
import symtable
import tomllib
from pathlib import Path

from nnx_rl.cli import new_parser, replacing, user_path
from nnx_rl.patches import FOLD
from nnx_rl.places import IN_A_CLONE, SCRIPTS
from nnx_rl.scripts import find_script

ROLLOUTS = "# ---- Rollouts (repeated) ----"  # ES has none
HEADER = re.compile(r"(?ms)^# /// script\n.*?^# ///\n")
DROPPED = {"orbax-checkpoint"}  # dependencies that only released scripts had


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


def dependencies(header: str) -> dict[str, str]:
    """The requirements of a script's header, by package."""
    listed = tomllib.loads(re.sub(r"(?m)^# ///.*|^# ?", "", header)).get("dependencies", [])
    return {re.split(r"[^\w.-]", requirement)[0].lower(): requirement for requirement in listed}


def with_header(text: str, source: str) -> str:
    """The source's, and the packages that the fork has added to its own."""
    if not ((old := HEADER.search(text)) and (new := HEADER.search(source))):
        return text
    known = dependencies(new[0]).keys() | DROPPED
    own = [f"#   {json.dumps(line)},\n" for name, line in dependencies(old[0]).items() if name not in known]
    return text.replace(old[0], new[0].replace("# ]\n", "".join([*own, "# ]\n"])))


def with_preset_flag(above: str) -> str:
    """The repeated part reads Args.preset, which the first scripts with a fold lack."""
    if "\n    preset: " in above:
        return above
    flag = re.findall(r"(?m)^    preset: .*\n", SCRIPTS["ppo_nnx"].read_text())[0]
    return re.sub(r"(?m)^    env_kwargs: .*\n", lambda line: line[0] + flag, above, count=1)


def lost_names(before: str, after: str) -> list[str]:
    """Those that the new text takes from its module, and that only the old one defines."""
    tables = [symtable.symtable(after, "fork", "exec")]
    wanted = set()
    for table in tables:
        tables += table.get_children()
        wanted |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global()}
    return sorted(wanted & defined(before) - defined(after) - imports(after).keys())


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
    newest = repeated(SCRIPTS["ppo_nnx"].read_text()) | repeated(source)  # ES lacks some sections
    above = "".join(newest.get(heading(section), section) for section in sections(above))

    guide = next(section for section in sections(source) if section.startswith(FOLD))
    parts = [section for title, section in repeated(source.partition(FOLD)[2]).items() if title != ROLLOUTS]
    below = "".join([guide, newest[ROLLOUTS] if "step_envs" in above else "", *parts])
    if clashes := ", ".join(sorted(defined(above) & defined(below))):
        raise ValueError(f"{path} defines {clashes}, as the repeated part does. Rename yours. Nothing was changed")
    try:
        new = with_header(with_imports(with_preset_flag(above) + below, source), source)
    except (SyntaxError, tomllib.TOMLDecodeError) as error:
        raise ValueError(f"{path} is not a valid script: {error}. Nothing was changed") from error
    if lost := ", ".join(lost_names(text, new)):
        raise ValueError(
            f"{path} uses {lost}, which the repeated part no longer has. Move that into a section of your own, above "
            "the fold. Nothing was changed"
        )
    return new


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
