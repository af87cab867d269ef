"""The algorithm of a format 1 script, which has no fold, made to fit above one.

Its text is kept. The few names whose meaning has changed get the suffix _1, and a section from `interface/` gives them
their old meaning in today's terms.
"""

import re
from pathlib import Path

INTERFACE = Path(__file__).with_name("interface")
END = re.compile(r"(?m)^# ---- (Rollout helpers|Environments) \(repeated\) ----$")
NEW_FLAGS = """\
    snapshot_interval: int = 0  # updates between the policies that are kept; 0 keeps one at each quarter
    fused_step: Literal["auto", "on", "off"] = "auto"  # compile the environment's step to one kernel
"""
EDITS = {
    r"(?<![.\w])(init|update|step_envs|unpack|episode_metrics)\(": r"\1_1(",
    r"(def |\.)act\(": r"\1act_1(",
    r"\bEnvs\b": "Envs_1",
    r"\.merge\(Stats\(": ".merge(*(",
    r"(?m)^    process_id: .*\n": rf"\g<0>{NEW_FLAGS}",
    r" \(repeated\) ----": " ----",  # today's Features takes other arguments
}


def algorithm(text: str) -> str | None:
    """What goes above the fold, or None if this is not a script of format 1."""
    if not (end := END.search(text)) or "\nFORMAT_VERSION = 1\n" not in text:
        return None
    text = text[: end.start()]
    for pattern, replacement in EDITS.items():
        text = re.sub(pattern, replacement, text)
    kind = "rollouts" if end[1] == "Rollout helpers" else "episodes"
    if kind == "episodes":
        text = re.sub(r"class TrainState\(NamedTuple\):\n(    .*\n)+", r"\g<0>    tally: Any = None\n", text)
    return text + "".join((INTERFACE / f"{name}.txt").read_text() + "\n\n" for name in ("common", kind))
