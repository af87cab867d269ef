"""What a script's `Run` does only with nnx-rl installed.

That is a short start, --init-from, a check of the memory, going on after damage, format 1, and a record of its past.
"""

import contextlib
import errno
import re
import shutil
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from nnx_rl import compiling, history, memory, starting
from nnx_rl.first_policy import first_policy
from nnx_rl.old_formats import read_checkpoint
from nnx_rl.trust import mark_as_trained_here

NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
ROW = re.compile(rb'\{.*"global_step".*\}')
CODE = {"script.py": "the script", history.ENV_SOURCE: "the environment's file"}


def is_whole(path: Path) -> bool:
    with contextlib.suppress(Exception), zipfile.ZipFile(path) as archive:
        return archive.testzip() is None
    return False


def differences(script: Any, args: Any, other: Any) -> list[str]:
    """The names of the hyperparameters that differ."""
    fixed = [name for name in asdict(args) if not script.MAY_CHANGE.fullmatch(name)]
    return [name for name in fixed if getattr(args, name) != getattr(other, name)]


def careful(plain: Any) -> Any:
    """A subclass of a script's `Run`."""
    script = sys.modules[plain.__module__]

    class Run(plain):
        def __init__(self, args: Any, env: Any):
            init_from = args.init_from and str(Path(args.init_from).expanduser().resolve())
            super().__init__(replace(args, init_from=init_from), env)
            self.sources = history.sources(script, env.id)
            self.first_policy: Any = None
            self.resumed_policy: Any = None
            self.damaged: list[Path] = []
            self.converted: bytes | None = None  # a checkpoint of format 1, as one of format 2

        def result(self) -> dict[str, Any] | None:
            if script.checkpoints(self.dir) and not is_whole(self.dir / "policies/latest.npz"):
                return None  # which the checkpoint then mends
            with script.blaming(f"{self.dir / 'script.py'} is damaged or missing"):
                result = super().result()
            changed = result and history.ENV_SOURCE in history.edited(self.dir, self.sources)
            advice = "Name a new --run-dir"
            script.require(not changed, f"the environment's file has changed since {self.dir} was finished. {advice}")
            return result

        @contextlib.contextmanager
        def lock(self) -> Iterator[None]:
            """What can be refused is refused first, so that no directory is made for it."""
            swept = "sweep" in self.config or any(self.dir.glob("seed-*"))
            advice = "resume it with nnx-rl sweep, or --init-from a seed's policy"
            script.require(not swept, f"{self.dir} is a sweep's: {advice}")
            on_host = self.env.abilities.on_host
            if on_host:
                script.require(jax.device_count() == 1, f"{self.env.id} steps on the host, so it takes one device")
            if self.args.init_from and not script.checkpoints(self.dir):
                self.first_policy = first_policy(script, self.args, self.env)
            with self.exclusive(), contextlib.closing(self.env.source[0]) if on_host else contextlib.nullcontext():
                changes = differences(script, self.args, script.preset(self.args.env_id))
                if shown := [f"{name}={getattr(self.args, name)}" for name in changes]:
                    script.say(f"Beside the preset: {', '.join(shown)}")
                yield

        def exclusive(self) -> Any:
            try:
                return super().lock()
            except script.UsageError as error:
                if getattr(error.__cause__, "errno", None) not in NO_LOCKS:
                    raise
            script.say("Warning: the run directory cannot be locked, so start only one process on it.")
            return contextlib.nullcontext()

        def compiled(self, jitted: Any, argument: Any) -> Any:
            is_init = not compiling.holds_a_state(script, argument)
            phase = "Compiling the first state" if is_init else "Compiling the update"
            starting.phase(phase)
            if isinstance(argument, script.TrainState):
                traced, rates = compiling.traced_update(script, self.args, self.env, jitted, argument)
                before = script.leaves_by_name(argument).keys()
                new = ", ".join(sorted(before ^ script.leaves_by_name(traced.out_info[0]).keys()))
                script.require(not new, f"init and update must give the same state, but differ in {new}")
            else:
                traced, rates = jitted.trace(argument), {}
            starting.phase(phase)  # tracing may have built a kernel
            program = compiling.compiled(traced, runs_once=is_init)
            need, limit = memory.needed(program) / 2**30, memory.available() / 2**30
            script.require(need <= limit, f"these sizes need {need:,.1f} GiB, and this job has {limit:,.1f}")
            return partial(program, **rates)

        def restore(self, state: Any, paths: list[Path]) -> Any:
            """From the newest checkpoint that can be read. Nothing changes in the directory yet."""
            if self.first_policy and not (self.dir / "policies/latest.npz").exists():
                return state._replace(policy=jax.device_put(self.first_policy, state.key.sharding))
            for path in paths:
                try:
                    state = self.restore_from(path, state)
                except script.UsageError as error:
                    script.say(f"Checkpoint {path.stem} is passed over. {str(error)[:400]}")
                    self.damaged.append(path)
                    continue
                if self.env.abilities.on_host:
                    script.say("The host's state was not saved, so it goes on with new episodes.")
                self.resumed_policy = state.policy
                return state
            if paths:
                advice = "--init-from takes the policy"
                raise script.RunError(f"no checkpoint in {self.dir} fits this script and can be read; {advice}")
            lost = (self.dir / "policies/latest.npz").exists()
            script.require(not lost, f"{self.dir} has no checkpoint; --init-from its policy")
            return state

        def restore_from(self, path: Path, state: Any) -> Any:
            self.converted = None
            if path.is_file():
                with script.blaming(f"{path} is damaged"), np.load(path) as file:
                    script.require("progress.wall_time" in file, f"{path} is damaged: its end is missing")
                return super().restore(state, [path])
            with script.blaming(f"{path}, of format 1, cannot be read"):
                arrays = read_checkpoint(path, self.storable(state), self.env.pack)
            with tempfile.TemporaryDirectory() as folder:
                copy = Path(folder, "copy.npz")
                np.savez(copy, **arrays)
                self.converted = copy.read_bytes()
                return super().restore(state, [copy])

        def begin(self) -> None:
            multihost_utils.sync_global_devices("all have read the directory, so it may change")
            if jax.process_index() == 0:
                self.record_history()
                self.set_aside()
            log = b"".join(path.read_bytes() for path in self.dir.glob("metrics.jsonl"))
            if (lost := self.progress.updates - len(ROW.findall(log))) > 0:
                script.say(f"Warning: {self.dir / 'metrics.jsonl'} has lost {lost} of its rows.")
                script.write_file(self.dir / f"damaged-metrics-{time.time():.0f}.jsonl", log)
            super().begin()
            starting.end()
            if history.ENV_SOURCE in self.sources:
                script.write_file(self.dir / history.ENV_SOURCE, self.sources[history.ENV_SOURCE])
            if self.converted and jax.process_index() == 0:
                script.write_file(self.dir / f"checkpoints/{self.progress.updates}.npz", self.converted)
            for path in self.dir.glob("checkpoints/*/") if jax.process_index() == 0 else ():
                shutil.move(path, self.dir / f"checkpoint-of-format-1-{path.name}")

        def show(self, row: dict[str, Any]) -> None:
            if row.get("charts/nan_members"):
                script.notice("A member has met NaN or infinity, and ranks last. The metric nan_members counts those.")
            super().show(row)

        def record_history(self) -> None:
            mark_as_trained_here(script.SOURCE)
            mark_as_trained_here(self.env.id.encode())
            if "command" not in self.config:
                self.config |= history.origin(script.SCRIPT)
            if not self.progress.updates:
                self.config["init_from"] = self.args.init_from
            if faults := sorted(path.name for path in self.dir.glob("kernel-fault-*")):
                self.config["kernel_faults"] = faults
            budget = getattr(self.args, script.BUDGET)
            if (before := self.config.get("args", {}).get(script.BUDGET, budget)) != budget:
                script.say(
                    f"The budget goes from {before:,.0f} to {budget:,.0f}. A schedule over it now spans the new one."
                )
                self.config.setdefault("extensions", []).append({"from": before, "to": budget, "command": sys.argv})
            for name in history.edited(self.dir, self.sources) if "args" in self.config else ():
                script.say(f"Warning: {CODE[name]} has changed since this run was last trained.")
                script.write_file(kept := self.dir / history.stamped(name), (self.dir / name).read_bytes())
                self.config.setdefault("edits", []).append({"after_update": self.progress.updates, "before": kept.name})

        def set_aside(self) -> None:
            for path in self.damaged:
                path.rename(self.dir / f"damaged-checkpoint-{time.time():.0f}-{path.name}")
            if self.resumed_policy is None:
                return
            # A kill may have come between the checkpoint and the policy.
            script.write_arrays(self.dir / "policies/latest.npz", self.resumed_policy)
            if (self.dir / "result.json").exists():  # an extension keeps the finished policy
                script.write_arrays(self.dir / f"policies/{self.progress.global_step}.npz", self.resumed_policy)
            self.resumed_policy = None

    return Run
