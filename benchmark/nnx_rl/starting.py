"""The start of a script that is run as a command: a line that says what it is waiting for, and less to wait for.

A script calls `begin` before it imports JAX, so this file imports nothing that takes time.
"""

import atexit
import contextlib
import gc
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator
from functools import partial
from importlib import import_module
from typing import Any, TextIO

from extra_envs import imports

ERASE = "\r\x1b[K"
LOG_SECONDS = 10  # between two lines, where they cannot be written over
COLLECT_AFTER = 200_000  # new objects. Imports and traces make millions, and looking for garbage took a third of them
UNTIL_TRAINING = contextlib.ExitStack()
LOGGER = logging.getLogger("start-up")  # each message names the phase that begins


class Status(logging.Handler):
    """The phase that was logged last, and the seconds that it has taken."""

    def __init__(self, screen: TextIO):
        super().__init__()
        self.screen = screen
        self.in_place = screen.isatty()
        self.phase = "Importing JAX and the environment"
        self.since = time.monotonic()
        self.visible = False
        self.in_a_line = False  # of other output
        self.writing = threading.RLock()
        self.ended = threading.Event()

    def emit(self, record: logging.LogRecord) -> None:
        self.phase = record.getMessage()
        self.since = time.monotonic()

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):  # losing the screen never ends a run
            os.write(self.screen.fileno(), text.encode())

    def draw(self) -> None:
        text = f"{self.phase}: {time.monotonic() - self.since:.0f} s"
        with self.writing:
            if not (self.in_a_line or self.ended.is_set()):
                self.write(ERASE + text if self.in_place else text + "\n")
                self.visible = self.in_place

    def erase(self) -> None:
        with self.writing:
            self.write(ERASE if self.visible else "")
            self.visible = False

    def keep_drawing(self) -> None:
        while not self.ended.wait(0.5 if self.in_place else LOG_SECONDS):
            self.draw()

    def close(self) -> None:
        self.ended.set()
        self.erase()
        super().close()


class Above:
    """A stream whose text goes above the status."""

    def __init__(self, stream: TextIO, status: Status):
        self.stream = stream
        self.status = status

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        with self.status.writing:
            self.status.erase()
            self.status.in_a_line = not text.endswith("\n") if text else self.status.in_a_line
            return self.stream.write(text)


@contextlib.contextmanager
def showing_status() -> Iterator[None]:
    status = Status(sys.stdout)
    status.draw()
    LOGGER.setLevel(logging.INFO)
    LOGGER.addHandler(status)
    LOGGER.propagate = False
    threading.Thread(target=status.keep_drawing, daemon=True).start()
    out: Any = Above(sys.stdout, status)
    err: Any = Above(sys.stderr, status)
    with contextlib.closing(status), contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        yield


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    usual = gc.get_threshold()
    gc.set_threshold(COLLECT_AFTER, 100)
    yield
    gc.freeze()  # what is there by now stays for the whole run
    gc.set_threshold(*usual)


def begin() -> None:
    if "jax" in sys.modules or "IPython" in sys.modules:  # then the process is not the script's own
        return
    imports.OWN_PROCESS = True
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    UNTIL_TRAINING.enter_context(collecting_seldom())
    UNTIL_TRAINING.enter_context(imports.deferring("google.cloud.storage"))  # for tensorboardX to write to a bucket
    if sys.stdout and {"-h", "--help", "--distributed"}.isdisjoint(sys.argv):
        UNTIL_TRAINING.enter_context(showing_status())
    atexit.register(end)


def phase(name: str) -> None:
    LOGGER.info(name)


def end() -> None:
    UNTIL_TRAINING.close()


def run_script(name: str) -> None:
    begin()
    import_module(name).main()


# The installed commands.
ppo_nnx = partial(run_script, "ppo_nnx")
ppo_trxl_nnx = partial(run_script, "ppo_trxl_nnx")
impala_nnx = partial(run_script, "impala_nnx")
es_nnx = partial(run_script, "es_nnx")
