"""Real processes: signals, kills, several devices and several hosts."""

import json
import random
import signal
import socket
import time
from pathlib import Path

import psutil
import pytest
from helpers import ROOT, assert_trees_close, finish, launch, rows, tiny_flags, train, wait_for_rows, weights

pytestmark = pytest.mark.slow
ENDLESS = 1_000_000


def start(script, flags, updates, devices=1):
    return launch(script.__file__, *tiny_flags(script, f"--run-dir run {flags}", updates), devices=devices)


def saved_updates():
    return max(int(path.stem) for path in Path("run/checkpoints").glob("*.npz"))


@pytest.fixture
def hang_ups_are_heard():
    """If the tests run under nohup, what they start would ignore SIGHUP too. A handler is not inherited."""
    before = signal.signal(signal.SIGHUP, lambda *_: None)
    yield
    signal.signal(signal.SIGHUP, before)


def test_each_signal_saves_and_gives_its_status(one_script, hang_ups_are_heard):
    done = 0
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
        process = start(one_script, "", ENDLESS)
        wait_for_rows(process, "run", done + 2)
        if number in (signal.SIGINT, signal.SIGHUP):  # as under `| tee`, or when the terminal goes
            process.stdout.close()
        process.send_signal(number)
        assert process.wait(600) == 128 + number
        done = saved_updates()
        assert len(rows("run")) == done
    train(one_script, "whole", f"--stop-after-updates {done}", ENDLESS)
    assert rows("run") == rows("whole")


def test_a_signal_that_also_ends_wandbs_processes_is_a_clean_stop(one_script, monkeypatch):
    for name in ("DATA", "CACHE", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(Path.cwd()))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    process = start(one_script, "--track", ENDLESS)
    wait_for_rows(process, "run", 2)
    children = psutil.Process(process.pid).children()
    assert children
    for each in (*children, process):
        each.terminate()
    output = finish(process, 128 + signal.SIGTERM)
    assert f"Saved after update {saved_updates()}" in output and "Traceback" not in output


@pytest.mark.parametrize(("number", "distributed"), [(signal.SIGINT, False), (signal.SIGTERM, True)])
def test_a_signal_while_compiling_stops_with_one_line(one_script, number, distributed):
    job = f"--distributed --coordinator-address {free_address()} --num-processes 1 --process-id 0" * distributed
    process = start(one_script, job, ENDLESS)
    assert any(line.startswith("Compiling") for line in process.stdout)
    process.send_signal(number)
    assert finish(process, 128 + number).splitlines() == [f"Stopped by {number.name}, with nothing to save."]


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def test_a_run_killed_at_random_moments_ends_as_an_unbroken_one(one_script):
    """It saves after every update, so nearly every kill lands in a save."""
    dice = random.Random(0)
    for count in (1, 50, 100):
        process = start(one_script, "--checkpoint-minutes 0", 400)
        wait_for_rows(process, "run", count)
        time.sleep(dice.uniform(0, 0.1))
        process.kill()
        finish(process, -signal.SIGKILL)
    train(one_script, "run", updates=400)
    train(one_script, "whole", updates=400)
    assert rows("run") == rows("whole")
    assert_trees_close(weights("run"), weights("whole"))


def test_on_four_devices(one_script, pytestconfig):
    """A process's device count is fixed when JAX starts, so these tests get one of their own."""
    fork = [f"--script={one_script.__file__}"] if pytestconfig.getoption("script") else []
    output = finish(
        launch("-m", "pytest", "-q", "-p", "no:cacheprovider", ROOT / "tests/four_devices.py", *fork, devices=4)
    )
    assert " passed" in output


def test_a_checkpoint_from_two_devices_resumes_on_one(one_script):
    finish(start(one_script, "--stop-after-updates 2", 4, devices=2))
    before = rows("run")
    assert train(one_script, "run")["updates"] == 4
    assert rows("run")[:2] == before and len(rows("run")) == 4
    assert json.loads(Path("run/config.json").read_text())["devices"] == ["cpu", "cpu"]


def test_two_processes_stop_together_and_equal_two_devices(one_script):
    def pair(flags):
        job = f"--distributed --coordinator-address {free_address()} --num-processes 2 {flags}"
        return [start(one_script, f"{job} --process-id {rank}", 200) for rank in (0, 1)]

    processes = pair("--checkpoint-minutes 0")
    try:
        wait_for_rows(processes[0], "run", 3)
        processes[1].send_signal(signal.SIGTERM)  # only one hears it
        first, second = (finish(process, 128 + signal.SIGTERM) for process in processes)
        assert "Saved after" in first and "Saved after" not in second
        assert len(rows("run")) == saved_updates() < 200
        processes = pair("--eval-episodes 2")
        assert ["eval/episodic_return" in finish(process) for process in processes] == [True, False]
    finally:
        for process in processes:
            process.kill()
    Path("run").rename("pair")
    finish(start(one_script, "", 200, devices=2))
    for ours, theirs in zip(rows("pair")[:20], rows("run")[:20], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)
    assert len(rows("pair")) == 200
