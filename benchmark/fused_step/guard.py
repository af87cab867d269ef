"""Checks a run's kernels against the plain step for as long as it uses them, in a thread beside the training."""

import shlex
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax.experimental import multihost_utils

from fused_step.comparison import Fault, Judge, Samples
from fused_step.faults import Origin, Report, origin_in, write_report

TAKING_OVER = "The plain step takes over, and does again what has not been saved."


class Sampler(Protocol):
    judge: Judge

    def is_due(self) -> bool: ...

    def is_empty(self) -> bool: ...

    def take(self) -> Samples: ...


class Watch(NamedTuple):
    method: str  # "step", "reset" or "rollout"
    sampler: Sampler


class Guard:
    def __init__(self, say: Callable[[str], None] | None, folder: Path | None, origin: Origin | None):
        """Without `say`, a fault is only returned. The origin is by default that of the run in `folder`."""
        self.say = say
        self.folder = folder
        self.origin = origin
        self.watches: list[Watch] = []
        self.thread: threading.Thread | None = None
        self.newest: Any = None  # an array of the last update
        self.found: str | None = None  # by this process
        self.verdict: dict[str, bool] = {}  # that all processes have agreed on

    def faults(self, state: Any, wait: bool) -> dict[str, bool]:
        """With `wait`, every sample so far has been checked, those of the update that gives `state` too."""
        if self.verdict:
            return dict(self.verdict)
        if state is not None:
            self.newest = next((x for x in jax.tree.leaves(state) if isinstance(x, jax.Array)), None)
        if wait:
            self.finish()
        elif not (self.thread and self.thread.is_alive()):
            self.start([watch for watch in self.watches if watch.sampler.is_due()])

        message = self.found
        if jax.process_count() > 1:
            finders = np.flatnonzero(multihost_utils.process_allgather(np.array(bool(message))))
            if len(finders) and not message:
                message = f"the fused step has failed its check in process {finders[0]}, which keeps the step"
        if message:
            self.verdict = {message: True}
            if self.say:
                self.say(f"Warning: {message}. {TAKING_OVER}")
        return dict(self.verdict)

    def start(self, watches: list[Watch]) -> None:
        if watches and not self.found:
            self.thread = threading.Thread(target=self.check, args=[watches], name="fused-step-guard")
            self.thread.start()

    def finish(self) -> None:
        if self.newest is not None and not self.newest.is_deleted():
            self.newest.block_until_ready()
        if self.thread:
            self.thread.join()
        self.start([watch for watch in self.watches if not watch.sampler.is_empty()])
        if self.thread:
            self.thread.join()  # and so signals are heard while the plain step compiles

    def check(self, watches: list[Watch]) -> None:
        try:
            for method, sampler in watches:
                if fault := sampler.judge.fault_in(sampler.take()):
                    self.found = self.report(method, fault)
                    return
        except Exception as error:  # a kernel that cannot be checked is not trusted
            self.found = f"the fused step cannot be checked ({type(error).__name__}: {error})"

    def report(self, method: str, fault: Fault) -> str:
        fields = ", ".join(fault.fields[:5])
        message = f"the fused {method} differs from the plain one by more than rounding, in {fields}"
        if self.folder is None or method == "rollout":  # which only its own script could take again
            return message
        try:
            path = write_report(self.folder, Report(self.origin or origin_in(self.folder), method, fault))
        except OSError as error:
            return f"{message} (and cannot be kept: {error})"
        return f"{message} (to see it: nnx-rl check_fused_step --replay {shlex.quote(str(path))})"
