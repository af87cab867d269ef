"""A NaN ends its episode and not the run, and an episode that has ended is never stepped."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import rough_envs
from helpers import failure, initial_state, kind, rows, tiny, tiny_flags, train, weights

KEY = jax.random.key(0)


@pytest.mark.parametrize(("in_obs", "at", "ends"), [(False, 2, 2), (False, 4, 4), (True, 4, 4), (True, 0, 1)])
def test_a_nan_is_a_termination_without_reward_that_no_statistic_sees(one_script, in_obs, at, ends):
    env = one_script.make_env("rough_envs:flaky", {"in_obs": in_obs, "share": 1.0, "at": at})
    envs, advance, outcomes = env.start(KEY), jax.jit(env.advance), []
    for _ in range(ends):
        assert np.isfinite(envs.timestep.obs).all()
        envs, outcome = advance(KEY, envs, jnp.zeros(1, int))
        outcomes.append((outcome.reward.item(), outcome.terminated.item(), outcome.done.item()))
    assert outcomes == [(1, False, False)] * (ends - 1) + [(0, True, True)]
    assert np.isfinite(envs.timestep.obs).all() and envs.timestep.prev_reward == 0
    assert envs.tally.broken == 1 and not np.any(jax.tree.leaves(envs.tally.episodes))


@pytest.mark.slow
def test_a_run_and_its_evaluation_outlast_rare_nans_and_count_them(script, capsys):
    script.notice.cache_clear()
    options = "in_obs True at 4" if kind(script) in ("ppo", "es") else "at 2"
    flags = f"--env-id rough_envs:flaky --env-kwargs {options} --eval-episodes 1024"
    result = train(script, "run", flags, updates=80)
    assert 0 < sum(row["charts/nan_episodes"] for row in rows("run")) < 20
    assert {(row["charts/episodic_return"], row["info/reward"]) for row in rows("run")} == {(4, 1)}
    assert 0 < result["eval/nan_episodes"] == 1024 - result["eval/episodes"] and result["eval/episodic_return"] == 4
    assert all(np.isfinite(x).all() for x in weights("run").values())
    output = capsys.readouterr().out
    assert output.count("has ended an episode") == 1 and output.count("ranks last") == (kind(script) == "es")


@pytest.mark.parametrize(("broken", "begun", "ends"), [(8, 9, False), (9, 899, True), (9, 900, False), (3, 3, True)])
def test_over_one_in_a_hundred_and_more_than_eight_end_a_run(one_script, broken, begun, ends):
    if ends:
        with pytest.raises(one_script.RunError, match=f"in {broken} of {begun} episodes here"):
            one_script.raise_faults({}, "here", broken, begun)
    else:
        assert one_script.raise_faults({}, "here", broken, begun) is None


@pytest.mark.slow
def test_the_count_of_nans_outlasts_a_resume(one_gradient_script, capsys):
    """About two an update, so no start of two updates would reach the limit by itself."""
    flags = "--env-id rough_envs:flaky --env-kwargs share 0.1 --run-dir run"
    assert 0 < train(one_gradient_script, "run", f"{flags} --stop-after-updates 3", 30)["nan_episodes"] <= 8
    message = failure(one_gradient_script, capsys, tiny_flags(one_gradient_script, flags, 30), 1)
    total = int(message.split(" of ")[0].split()[-1])
    assert sum(row["charts/nan_episodes"] for row in rows("run")) <= 8 < total


def test_evaluation_never_steps_an_episode_that_has_ended(one_script):
    args, env = tiny(one_script, "--env-id rough_envs:filling")
    rough_envs.Filling.stuck.clear()
    figures = one_script.evaluate(env, initial_state(one_script, args, env).policy, 16, 0, False)
    jax.effects_barrier()
    assert (
        figures["eval/episodic_length_std"] > 1 and figures["eval/episodic_return"] == figures["eval/episodic_length"]
    )
    assert rough_envs.Filling.stuck and not any(rough_envs.Filling.stuck)


def test_nor_does_a_generation(es):
    rough_envs.Filling.stuck.clear()
    train(es, "run", "--env-id rough_envs:filling", updates=1)
    assert rows("run")[0]["charts/episodic_length_std"] > 1
    assert rough_envs.Filling.stuck and not any(rough_envs.Filling.stuck)
