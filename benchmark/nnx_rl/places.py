"""Where the project's files are, in a clone and in an installed wheel."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
IN_A_CLONE = PACKAGE.parent.name == "benchmark"
ROOT = PACKAGE.parents[1] if IN_A_CLONE else PACKAGE.parent  # holds the scripts
DATA = PACKAGE.parent if IN_A_CLONE else PACKAGE  # holds forks/ and results/
SCRIPTS = {name: ROOT / f"{name}.py" for name in ("ppo_nnx", "ppo_trxl_nnx", "impala_nnx", "es_nnx")}


def as_typed(path: Path) -> str:
    """A file's path for a command that is run in the working directory."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def tool_words(tool: str) -> list[str]:
    """What follows `python` to start a tool."""
    return [as_typed(DATA / f"{tool}.py")] if IN_A_CLONE else ["-m", "nnx_rl", tool]
