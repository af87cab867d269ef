"""Parameters that vary by update and by environment."""

import re

import fused_step
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ROOT, checkpoint, forked, rows, slow, tiny_flags, train
from nnx_rl.scripts import load_script

(DIFF,) = re.findall(r"```diff\n(.*?)```", (ROOT / "docs/curricula.md").read_text(), re.DOTALL)
KEYS = jax.random.split(jax.random.key(0), 4)


@pytest.mark.parametrize(("name", "mode"), [("clock", "off"), ("pooled", "off"), *slow(("clock", "on"))])
def test_each_environment_keeps_its_own_parameters_across_resets(one_gradient_script, name, mode, capsys):
    script = one_gradient_script
    env = fused_step.accelerate(script.make_env(f"toy_envs:{name}"), mode, 4, print)
    limits, offsets = np.int32([2, 3, 4, 9]), np.float32([0, 10, 20, 30])

    @jax.jit
    def play(envs):
        def step(envs, key):
            envs, outcome = script.step_envs(env, envs, jnp.zeros((4, 1), int), key)
            return envs, (envs.timestep.obs[:, 0], outcome.done, outcome.terminated)

        envs, steps = jax.lax.scan(step, script.begin_rollout(env, envs, 8, KEYS[0]), jax.random.split(KEYS[0], 8))
        return script.end_rollout(env, envs)[0], steps

    envs = jax.vmap(env.start)(KEYS, params=jax.device_put({"max_steps_in_episode": limits, "offset": offsets}))
    envs, (seen, done, terminated) = play(envs)
    time = np.arange(1, 9)[:, None] % limits
    assert (seen == time + offsets).all() and (done == (time == 0)).all() and not terminated.any()
    _, (seen, _, _) = play(envs._replace(params=envs.params | {"offset": -envs.params["offset"]}))
    assert (seen == np.arange(9, 17)[:, None] % limits - offsets).all() and play._cache_size() == 1
    assert env.kernel_faults(envs, True) == {}
    assert ("With varied parameters, the fused step is used" in capsys.readouterr().out) == (mode == "on")


@pytest.mark.parametrize(
    ("env_id", "name", "message"),
    [
        ("toy_envs:clock", "gravity", "cannot vary gravity. It can vary: max_steps_in_episode, die_at"),
        ("ssl/Shoot", "delay_steps", "cannot vary delay_steps"),
        ("gymnasium/CartPole-v1", "max_steps_in_episode", "can vary: nothing"),
    ],
)
def test_a_parameter_that_cannot_vary_is_refused_by_name(one_script, env_id, name, message):
    with pytest.raises(one_script.UsageError, match=message):
        jax.eval_shape(one_script.make_env(env_id).start, KEYS[0], params={name: 1.0})


def test_parameters_that_init_does_not_give_are_refused():
    script = forked(load_script("ppo_nnx"), "@@\n".join(DIFF.split("@@\n")[::2]))
    with pytest.raises(ValueError, match="init and update .* differ in actors.envs.params.keeper_speed"):
        script.train(script.parse_args(tiny_flags(script, "--env-id ssl/Shoot")))


@pytest.mark.slow
def test_the_manuals_curriculum_runs_fused_resumes_exactly_and_is_traced_once(monkeypatch, capsys):
    script, traces = forked(load_script("ppo_nnx"), DIFF), []
    update = script.update
    monkeypatch.setattr(script, "update", lambda *inputs: traces.append(1) or update(*inputs))
    flags = "--env-id ssl/Shoot --env-kwargs max_steps_in_episode 5 --fused-step on --eval-episodes 2"
    train(script, "whole", flags)
    assert len(traces) == 1 and "With varied parameters, the fused step is used" in capsys.readouterr().out
    assert [row["curriculum/keeper_speed"] for row in rows("whole")] == [0, 0.375, 0.75, 0.75]
    saved = checkpoint("whole", 4)
    drawn = saved["actors.envs.params.max_acceleration"]
    assert len(set(drawn)) == 8 and (saved["actors.envs.state.physics.max_acceleration"] == drawn).all()

    train(script, "halves", f"{flags} --stop-after-updates 2")
    train(script, "halves", flags)
    assert rows("halves") == rows("whole")
    train(script, "plain", f"{flags} --fused-step off")
    assert rows("plain")[0] == pytest.approx(rows("whole")[0], rel=1e-3, abs=1e-4)
