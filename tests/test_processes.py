"""Real processes: signals, kills, several devices and several hosts."""

import json
import random
import signal
import socket
import time
from pathlib import Path

import pytest
from helpers import ROOT, assert_trees_close, finish, launch, rows, tiny_flags, train, wait_for_rows, weights

ENDLESS = 1_000_000


def start(script, flags, updates, devices=1):
    return launch(script.__file__, *tiny_flags(script, f"--run-dir run {flags}", updates), devices=devices)


def saved_updates():
    return max(int(path.name) for path in Path("run/checkpoints").iterdir())


def test_each_signal_saves_and_gives_its_status(one_script):
    done = 0
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        process = start(one_script, "", ENDLESS)
        wait_for_rows(process, "run", done + 2)
        process.send_signal(number)
        finish(process, 128 + number)
        done = saved_updates()
        assert len(rows("run")) == done
    train(one_script, "whole", f"--stop-after-updates {done}", ENDLESS)
    assert rows("run") == rows("whole")


def test_a_run_killed_at_random_moments_ends_as_an_unbroken_one(one_script):
    """It saves after every update, so nearly every kill lands in a save."""
    dice = random.Random(0)
    for count in (1, 6, 12, 18):
        process = start(one_script, "--checkpoint-minutes 0", 60)
        wait_for_rows(process, "run", count)
        time.sleep(dice.uniform(0, 0.1))
        process.kill()
        finish(process, -signal.SIGKILL)
    train(one_script, "run", updates=60)
    train(one_script, "whole", updates=60)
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
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        job = f"--distributed --coordinator-address {address} --num-processes 2 {flags}"
        return [start(one_script, f"{job} --process-id {rank}", 40) for rank in (0, 1)]

    processes = pair("--checkpoint-minutes 0")
    try:
        wait_for_rows(processes[0], "run", 3)
        processes[1].send_signal(signal.SIGTERM)  # only one hears it
        first, second = (finish(process, 128 + signal.SIGTERM) for process in processes)
        assert "Saved after" in first and "Saved after" not in second
        assert len(rows("run")) == saved_updates() < 40
        processes = pair("--eval-episodes 2")
        assert ["eval/episodic_return" in finish(process) for process in processes] == [True, False]
    finally:
        for process in processes:
            process.kill()
    Path("run").rename("pair")
    finish(start(one_script, "", 40, devices=2))
    for ours, theirs in zip(rows("pair")[:20], rows("run")[:20], strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)
    assert len(rows("pair")) == 40
