"""Many players: in this process, or shared among worker processes."""

import _signal  # type: ignore[import-not-found]
import contextlib
import math
import multiprocessing
import os
import signal
import socket
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from typing import Any
from unittest import mock

import cloudpickle

from extra_envs.player import EnvironmentFailure, Player, Recipe, Result, own_frames

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
MAX_WORKERS = 64
GRACE_SECONDS = 5  # for a worker's step, once the run has been told to stop


@contextlib.contextmanager
def handlers_left_alone() -> Iterator[None]:
    """JAX calls us on a thread of its own, where Python would refuse a constructor's `signal.signal`."""
    install = _signal.signal

    def install_from_main_thread(number: int, handler: Any) -> Any:
        on_main = threading.current_thread() is threading.main_thread()
        return install(number, handler) if on_main else _signal.getsignal(number)

    with mock.patch.object(_signal, "signal", install_from_main_thread):
        yield


class Local:
    def __init__(self, recipe: Recipe, seeds: list[int], restarts: bool = True):
        with own_frames(), handlers_left_alone():
            self.players = [Player(recipe, seed, restarts) for seed in seeds]
        self.first_obs = [player.obs for player in self.players]

    def step(self, actions: list[Any]) -> list[Result]:
        with own_frames():
            return [player.step(action) for player, action in zip(self.players, actions, strict=True)]

    def close(self) -> None:
        for player in self.players:
            player.env.close()


def ignore_stop_signals() -> None:
    """A signal to the whole job must leave the workers up until the run has saved."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def end_with_parent() -> None:
    wait([multiprocessing.parent_process().sentinel])  # type: ignore[union-attr]
    os._exit(1)


def work(pipe: Connection, recipe: bytes, seeds: list[int]) -> None:
    """Answer each list of actions. An empty list ends it."""
    ignore_stop_signals()
    threading.Thread(target=end_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        try:
            batch = Local(cloudpickle.loads(recipe), seeds)
            ignore_stop_signals()  # whatever the constructor has installed
            pipe.send(batch.first_obs)
            while actions := pipe.recv():
                pipe.send(batch.step(actions))
            batch.close()
        except EnvironmentFailure as failure:
            pipe.send(failure)


class Alarm:
    """Tells any thread that a signal has come, even while the main thread waits for JAX and runs no handler."""

    def __init__(self) -> None:
        self.bell, self.rope = socket.socketpair()
        self.rope.setblocking(False)
        self.rung = False
        self.before = None
        if threading.current_thread() is threading.main_thread():
            self.before = signal.set_wakeup_fd(self.rope.fileno(), warn_on_full_buffer=False)

    def wait_for(self, pipe: Connection) -> None:
        while not self.rung:
            if self.bell not in wait([pipe, self.bell]):
                return
            self.rung = any(number in STOP_SIGNALS for number in self.bell.recv(64))
        if not pipe.poll(GRACE_SECONDS):
            raise EnvironmentFailure(
                f"the run is told to stop, and a worker has not answered in {GRACE_SECONDS} seconds"
            )

    def close(self) -> None:
        if self.before is not None:
            signal.set_wakeup_fd(self.before)
        self.bell.close()
        self.rope.close()


class Workers:
    def __init__(self, recipe: Recipe, seeds: list[int], alarm: Alarm):
        context = multiprocessing.get_context("spawn")  # forking under JAX's threads can deadlock
        self.alarm = alarm
        self.pipes: list[Connection] = []
        self.processes = []
        size = math.ceil(len(seeds) / MAX_WORKERS)
        self.shares = [slice(start, start + size) for start in range(0, len(seeds), size)]
        with mock.patch.dict(os.environ, JAX_PLATFORMS="cpu"):  # or each would claim a GPU's memory
            for share in self.shares:
                pipe, theirs = context.Pipe()
                self.pipes.append(pipe)
                inputs = theirs, cloudpickle.dumps(recipe), seeds[share]
                self.processes.append(context.Process(target=work, args=inputs))
                self.processes[-1].start()
                theirs.close()
        try:
            self.first_obs = self.ask([])
        except EnvironmentFailure:
            self.close()
            raise

    def ask(self, actions: list[Any]) -> list[Any]:
        """Send any actions, and take an answer from each worker."""
        answers = []
        try:
            for pipe, share in zip(self.pipes, self.shares, strict=True):
                if actions:
                    pipe.send(actions[share])
            for pipe in self.pipes:
                self.alarm.wait_for(pipe)
                if isinstance(answer := pipe.recv(), EnvironmentFailure):
                    raise answer
                answers += answer
        except (EOFError, ConnectionError):
            raise EnvironmentFailure("an environment's worker process has died") from None
        return answers

    step = ask

    def close(self) -> None:
        for pipe in self.pipes:
            with contextlib.suppress(OSError), pipe:
                pipe.send([])
        patience = 2.0
        for process in self.processes:
            process.join(patience)
            patience = 0 if process.is_alive() else patience
            process.kill()
            process.join()
