"""A run's start: what it shows, what it leaves out, and what its caches may serve."""

import io
import os
import pty
import re
import sys
from dataclasses import replace
from pathlib import Path

import jax
import pytest
from extra_envs.imports import deferring
from helpers import finish, forked, kind, launch, rows, tiny, tiny_flags, train
from nnx_rl import compiling, starting

ENVIRONMENT = """
import jax.numpy as jnp, numpy as np, planted

class Paying(planted.Planted):
    def step_env(self, key, state, action, params):
        obs, state, *_ = super().step_env(key, state, action, params)
        return obs, state, PAY * jnp.asarray(np.loadtxt("pay.txt"))[state.time % 2], False, {}

def make():
    return Paying(), planted.Params(max_steps_in_episode=4)
"""


def program_text(script, args, env):
    init, update = script.build(args, env)
    traced, rates = compiling.traced_update(script, args, env, update, init.eval_shape(jax.random.key(0)))
    return traced.lower().as_text(), rates


def test_other_rates_and_another_seed_make_the_same_program(script):
    args, env = tiny(script)
    text, rates = program_text(script, args, env)
    assert {"learning_rate", "sigma" if kind(script) == "es" else "ent_coef"} <= rates.keys()
    other = replace(args, seed=9, **{name: 0.3 * x + 0.1 for name, x in rates.items()})
    assert program_text(script, other, env)[0] == text


def test_a_rate_that_a_fork_needs_in_python_stays_a_constant_and_only_rounding_differs(one_script):
    last = "    return state, metrics\n"
    diff = f"+    metrics['charts/fast'] = jnp.float32(1 if args.learning_rate > 1e-5 else 0)\n {last}"
    train(forked(one_script, diff), "fork")
    train(one_script, "ours")
    for theirs, ours in zip(rows("fork"), rows("ours"), strict=True):
        assert theirs == pytest.approx(ours | {"charts/fast": 1}, rel=1e-3, abs=1e-5)


@pytest.mark.slow
def test_no_cache_serves_an_edited_environment_data_file_or_script(one_script):
    """Each run is a command of its own, with the caches of those before it."""

    def run(name, pay, data, script):
        Path("paying.py").write_text(ENVIRONMENT.replace("PAY", pay))
        Path("pay.txt").write_text(data)
        Path("mine.py").write_text(script)
        flags = tiny_flags(one_script, f"--env-id paying:make --fused-step on --run-dir {name}", updates=1)
        output = finish(launch("-B", "mine.py", *flags))
        assert output.startswith("Importing JAX and the environment: 0 s\n")
        return rows(name)[0]

    source = Path(one_script.__file__).read_text()
    assert run("first", "1.0", "1 2", source)["charts/episodic_return"] == 6
    assert run("code", "3.0", "1 2", source)["charts/episodic_return"] == 18
    assert run("data", "3.0", "1 4", source)["charts/episodic_return"] == 30
    doubled = source.replace("envs.episode_return + reward", "envs.episode_return + 2 * reward")
    assert run("script", "3.0", "1 4", doubled)["charts/episodic_return"] == 60


def test_on_a_terminal_the_status_makes_way_for_other_output_and_leaves_nothing():
    reader, writer = pty.openpty()
    with open(writer, "w", buffering=1) as screen:
        status = starting.Status(screen)
        above = starting.Above(screen, status)
        status.draw()
        print("A message", file=above)
        status.emit(starting.LOGGER.makeRecord("", 0, "", 0, "Compiling the update", (), None))
        status.draw()
        status.close()
        status.draw()
        print("The end", file=screen)
        shown = b""
        while not shown.endswith(b"The end\r\n"):
            shown += os.read(reader, 1000)
    os.close(reader)
    lines = [line.split(starting.ERASE) for line in shown.decode().split("\r\n")]
    assert [re.sub(r"\d+", "N", part) for part in lines[1]] == ["", "Compiling the update: N s", "The end"]
    assert lines[0][1].startswith("Importing JAX") and lines[0][-1] == "A message"


def test_the_status_does_not_break_into_a_line(tmp_path):
    with open("log", "w") as screen:
        status = starting.Status(screen)
        starting.Above(io.StringIO(), status).write("half a line")
        status.draw()
    assert Path("log").read_text() == ""


def test_a_deferred_module_is_imported_by_its_first_use(monkeypatch):
    Path("heavy").mkdir()
    Path("heavy/__init__.py").write_text("")
    Path("heavy/part.py").write_text("ANSWER = 42")
    monkeypatch.syspath_prepend(".")
    with deferring("heavy", "heavy.part"):
        import heavy.part as stand_in
    assert not {"heavy", "heavy.part"} & sys.modules.keys()
    assert stand_in.ANSWER == 42 and sys.modules.pop("heavy").part is sys.modules.pop("heavy.part")


@pytest.mark.slow
def test_a_command_makes_a_robot_without_plotting_libraries_or_warp():
    code = "import nnx_rl.starting as s; s.begin(); import ppo_nnx, sys; ppo_nnx.make_env('brax/inverted_pendulum')"
    output = finish(launch("-c", f"{code}; print({{'matplotlib', 'seaborn', 'warp'}} & sys.modules.keys())"))
    assert output.endswith("set()\n") and "Failed to import" not in output
