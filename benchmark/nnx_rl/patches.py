"""Applying the patches of benchmark/forks/."""

import re
from pathlib import Path

from nnx_rl.places import DATA, ROOT

FOLD = "# ==== The fold ====\n"
FORKS = {path.stem: path for path in sorted(DATA.glob("forks/*.patch"))}


def forked(patch: Path) -> str:
    """The script with the patch's hunks, which are found by their text and not by their line numbers."""
    header, *hunks = re.split(r"(?m)^@@.*\n", patch.read_text("utf-8"))
    named = re.search(r"(?m)^--- (?:\S*/)?(\w+\.py)", header)
    if not (hunks and named and (ROOT / named[1]).is_file()):
        raise ValueError(f"{patch} is not a unified diff of one of the scripts, such as `--- ppo_nnx.py`")
    rest, fold, below = (ROOT / named[1]).read_text("utf-8").partition(FOLD)
    done = ""
    for number, hunk in enumerate(hunks, 1):
        lines = hunk.splitlines()
        old = "".join(f"{line[1:]}\n" for line in lines if not line.startswith("+"))
        new = "".join(f"{line[1:]}\n" for line in lines if not line.startswith("-"))
        if rest.count(old) != 1:
            raise ValueError(f"hunk {number} of {patch} fits {rest.count(old)} places above the fold of {named[1]}")
        before, _, rest = rest.partition(old)
        done += before + new
    return done + rest + fold + below
