"""Loading a script, a fork or a run's own copy, and acting with its policy."""

import contextlib
import importlib
import re
import sys
import types
import zipfile
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import jax

from nnx_rl.cli import user_path
from nnx_rl.old_formats import scripts as old_scripts
from nnx_rl.places import ROOT
from nnx_rl.runs import read_config
from nnx_rl.trust import OUR_FACTORIES, require_known_factory, require_known_script


def find_script(name: str | Path) -> Path:
    """A path to a script, or the name of one of ours."""
    for path in (user_path(str(name)), ROOT / name, ROOT / f"{name}.py", user_path(f"{name}.py")):
        if path.is_file():
            return path.resolve()
    raise ValueError(f"there is no script {name}; give a path, or a name such as ppo_nnx")


def execute(path: Path, source: bytes) -> Any:
    """This source as a module. An import would prefer the bytecode in a __pycache__, which may be anything."""
    module_name = "script_" + re.sub(r"\W", "_", f"{path}_{zlib.crc32(source):08x}")
    if module_name not in sys.modules:
        sys.modules[module_name] = module = types.ModuleType(module_name)
        module.__file__ = str(path)
        try:
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        except Exception as error:
            del sys.modules[module_name]
            raise ValueError(f"{path} is damaged or cannot be imported: {error!r}") from error
    return sys.modules[module_name]


def load_script(name: str | Path) -> Any:
    """Import a script or a fork that the user has named."""
    path = find_script(name)
    if path.suffix != ".py":
        raise ValueError(f"{path} is not a Python file")
    return execute(path, path.read_bytes())


def script_of(run_dir: Path, trust: bool = False) -> Any:
    """The script that trained a run. Without `trust`, it must be one that is known on this machine."""
    if not (path := run_dir / "script.py").is_file():
        raise ValueError(f"{run_dir} holds no run: it has no script.py")
    source = path.read_bytes()
    if not trust:
        require_known_script(path, source)
    script = execute(path.resolve(), source)
    if not hasattr(script, "main"):  # which is its last function
        raise ValueError(f"{path} is damaged: its end is missing")
    if old_scripts.is_earlier(script):
        script.read_config = partial(old_scripts.read_config, script)
    return script


def offer_our_factory(env_id: str) -> None:
    """Let a stored id that starts with `benchmark.` be imported in any folder that has no such module itself."""
    module = env_id.partition(":")[0]
    if env_id in OUR_FACTORIES and not Path(*module.split(".")).with_suffix(".py").exists():
        sys.modules.setdefault(module, importlib.import_module(OUR_FACTORIES[env_id]))


def parse_pairs(words: list[str]) -> dict[str, Any]:
    """--env-kwargs, as the scripts read them."""
    pairs = load_script("ppo_nnx").parse_args(["--env-kwargs", *words]).env_kwargs
    truth = {"true": True, "false": False}  # which a script of format 1 would leave as text
    return {name: truth.get(str(value).lower(), value) for name, value in pairs.items()}


def open_policy(run_dir: Path, name: str, trust: bool = False) -> tuple[Any, Any, Any, Any]:
    """A run's script, arguments and environment, and one of its policies."""
    script = script_of(run_dir, trust)
    env_id = str(read_config(run_dir)["args"].get("env_id"))
    if not trust:
        require_known_factory(run_dir, env_id)
    offer_our_factory(env_id)
    names = sorted((path.stem for path in run_dir.glob("policies/*.npz")), key=lambda name: (len(name), name))
    if not names and (seeds := sorted(run_dir.glob("seed-*"))):
        raise ValueError(f"{run_dir} is a sweep; name one of its seeds, such as {seeds[0]}")
    if name not in names:
        raise ValueError(f"{run_dir} has no policy {name}. It has: {', '.join(names) or 'none yet'}")
    if not zipfile.is_zipfile(path := run_dir / "policies" / f"{name}.npz"):
        raise ValueError(f"{path} is damaged")
    return script, *script.open_run(run_dir, name)


def closing(env: Any) -> contextlib.AbstractContextManager:
    """Closing an environment on the host ends its workers, and raises its failure as one message."""
    on_host = getattr(env.source[0], "on_host", False)
    return contextlib.closing(env.source[0]) if on_host else contextlib.nullcontext()


def rebuild(script: Any, args: Any, env: Any, policy: Any) -> Any:
    """A policy's weights in a network made for other arguments or another environment."""
    like = jax.eval_shape(partial(script.init, args, env), jax.random.key(0)).policy
    saved = script.leaves_by_name(policy)
    wanted = script.leaves_by_name(like)
    for name in sorted(saved | wanted):
        found, needed = (getattr(leaves.get(name), "shape", "absent") for leaves in (saved, wanted))
        if found != needed:
            raise ValueError(f"the policy is another network than this needs: {name} is {found}, not {needed}")
    return script.with_leaves(like, saved)


def act(
    policy: Any, memory: Any, obs: Any, age: Any, prev_action: Any, prev_reward: Any, key: Any, greedy: bool
) -> tuple[Any, Any]:
    """The next memory and the action of any run's policy, for a batch."""
    script = sys.modules[type(policy).__module__]
    if not hasattr(script, "TimeStep"):  # the script of a format 1 run, which is told less
        return policy.act(memory, obs, age, key, greedy)
    decision = policy.act(memory, script.TimeStep(obs, age, prev_action, prev_reward), key, greedy)
    return decision.memory, decision.action
