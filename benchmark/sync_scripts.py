"""Copy the repeated sections of one script into the others.

    python benchmark/sync_scripts.py ppo_nnx.py               # into the other three
    python benchmark/sync_scripts.py ppo_nnx.py my_fork.py    # or into these files

A section is repeated if its heading ends in "(repeated)". Imports are not copied: `ruff check` names a missing one.
"""

import argparse
import re
from pathlib import Path

from common import ROOT, find_script, run_tool, user_path


def sections(path: Path) -> list[str]:
    return re.split(r"(?m)^(?=# ---- |# ==== )", path.read_text())


def heading(section: str) -> str:
    return section.partition("\n")[0]


def repeated(path: Path) -> dict[str, str]:
    return {heading(section): section for section in sections(path) if heading(section).endswith("(repeated) ----")}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", help="the script that has the edit")
    parser.add_argument("targets", nargs="*", type=user_path, help="default: the project's scripts")
    options = parser.parse_args(argv)
    newest = repeated(find_script(options.source))
    targets = options.targets or sorted(ROOT.glob("*_nnx.py"))
    for path in targets:
        if "# ==== The fold ====" not in path.read_text():
            raise ValueError(f"{path} has no fold, so it is not a script of this format. Nothing was changed")
    for path in targets:
        text = "".join(newest.get(heading(section), section) for section in sections(path))
        if text != path.read_text():
            path.write_text(text)
            print(f"Updated {path}")


if __name__ == "__main__":
    run_tool(main)
