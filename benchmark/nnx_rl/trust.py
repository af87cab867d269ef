"""Whether opening a run would run a stranger's code: its script.py, or the factory that its config.json names."""

import ast
import contextlib
import hashlib
import os
from importlib.machinery import PathFinder
from pathlib import Path

from nnx_rl.old_formats.hashes import RELEASED
from nnx_rl.patches import FORKS, forked
from nnx_rl.places import IN_A_CLONE, ROOT, SCRIPTS

MEMORY_TASKS = ("proof_of_memory", "masked_cartpole", "minigrid_memory")
OUR_FACTORIES = {  # by the id that a run stores: the module that has it
    **{f"nnx_rl.memory_tasks:{name}": "nnx_rl.memory_tasks" for name in MEMORY_TASKS},
    **{f"benchmark.memory_tasks:{name}": "nnx_rl.memory_tasks" for name in MEMORY_TASKS},
    "nnx_rl.small_tasks:cue": "nnx_rl.small_tasks",
    "benchmark.lib.small_tasks:cue": "nnx_rl.small_tasks",
}
HELP = "run the run's script and factory even if they are not known on this machine"


def mark_of(content: bytes) -> Path:
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return caches / "nnx-rl" / "trusted" / hashlib.sha256(content).hexdigest()


def mark_as_trained_here(content: bytes) -> None:
    """A script does this whenever it trains, for its own text and for its --env-id."""
    with contextlib.suppress(OSError):  # a home that cannot be written does not stop a run
        mark_of(content).parent.mkdir(parents=True, exist_ok=True)
        mark_of(content).touch()


def trained_here(content: bytes) -> bool:
    return mark_of(content).exists()


def is_installed(source: bytes) -> bool:
    """In a clone that includes the user's forks beside our scripts, and what sync_scripts has kept of them."""
    files = [*ROOT.glob("*.py"), *ROOT.glob("*.py*.orig")] if IN_A_CLONE else SCRIPTS.values()
    if any(path.read_bytes() == source for path in files):
        return True
    for patch in FORKS.values():
        try:
            if forked(patch).encode() == source:
                return True
        except ValueError:  # the user has edited the script that it patches
            continue
    return False


def require_known_script(path: Path, source: bytes) -> None:
    if not (hashlib.sha256(source).hexdigest() in RELEASED or trained_here(source) or is_installed(source)):
        raise ValueError(
            f"{path} is not a script of nnx-rl, and this machine has no record of training with it. "
            "Opening the run executes that file: if it is yours, or you have read it, pass --trust"
        )


def users_file(module: str) -> Path | None:
    """A module's source in the working directory or on PYTHONPATH, found without importing anything."""
    *packages, name = module.split(".")
    folders = [Path(entry, *packages) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    spec = PathFinder.find_spec(name, [str(folder) for folder in (*folders, Path.cwd().joinpath(*packages))])
    return Path(spec.origin).resolve() if spec and spec.origin and spec.origin.endswith(".py") else None


def top_level_names(path: Path) -> set[str]:
    """Those that a file defines itself, and so none that it imports."""
    names = set()
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Assign):
            names |= {target.id for target in node.targets if isinstance(target, ast.Name)}
    return names


def doubt_about_factory(run_dir: Path, env_id: str) -> str | None:
    """Why `module:factory` may not be an environment of the user's own. It could name any function, as os:system."""
    module, _, name = env_id.partition(":")
    file = users_file(module) if all(part.isidentifier() for part in module.split(".")) else None
    if file:
        top = file.parents[module.count(".") - (file.name != "__init__.py")] if "." in module else file
        if file.is_relative_to(run_dir.resolve()) or run_dir.resolve().is_relative_to(top):
            return "came with the run"
    if trained_here(env_id.encode()):
        return None
    if file is None:
        return "is not in the working directory or on PYTHONPATH"
    try:
        names = top_level_names(file)
    except SyntaxError as error:
        return f"is not valid Python ({error})"
    is_ours = any(file.is_relative_to(ROOT / folder) for folder in ("benchmark", "ssl_env")) or module[:6] == "tests."
    if is_ours or "load_policy" in names:
        return "is a tool or a script"
    return None if name in names else f"does not define {name}"


def require_known_factory(run_dir: Path, env_id: str) -> None:
    if ":" in env_id and env_id not in OUR_FACTORIES and (doubt := doubt_about_factory(run_dir, env_id)):
        raise ValueError(
            f"opening {run_dir} calls {env_id} with the env_kwargs of its config.json, and that module {doubt}. "
            "If you know it for an environment, pass --trust"
        )
