"""A model drawn again for each episode, and a curriculum on the reward's terms, against known answers."""

from dataclasses import replace

import fused_step
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import CURRICULUM, failure, initial_state, rows, tiny, tiny_flags, train

import ppo_nnx

KEYS = jax.random.split(jax.random.key(0), 8)


@pytest.mark.slow
def test_each_episode_has_its_own_mass_in_the_fused_step_and_newtons_law_holds():
    env = ppo_nnx.make_env("toy_robots:Sled", {"max_steps_in_episode": 2})
    env = fused_step.accelerate(env, "on", len(KEYS), print)

    def step(envs, key):
        envs, outcome = ppo_nnx.step_envs(env, envs, jnp.zeros((len(KEYS), 1)), key)
        return envs, outcome.final.obs

    seen = jax.jit(lambda: jax.lax.scan(step, jax.vmap(env.start)(KEYS), KEYS[:4])[1])()
    mass, speed = np.moveaxis(seen, -1, 0)
    assert (mass[0] == mass[1]).all() and (mass[2] == mass[3]).all()
    assert len(np.unique(mass)) == 2 * len(KEYS) and mass.min() >= 1 and mass.max() <= 3
    np.testing.assert_allclose(speed, 0.002 * np.array([[1], [2], [1], [2]]) / mass, rtol=1e-4)
    assert not env.kernel_faults(None, wait=True)
    assert env.source[0].description() == {
        "control_period": pytest.approx(0.002),
        "actuators": ["push"],
        "observation": {"speed": 1},
        "action_scale": 1.0,
    }


@pytest.mark.parametrize(
    ("draw", "words"),
    [
        ("wider", "changes the shape of link.inertia.mass: one key gives (1, 2), not (1, 1)"),
        ("unnamed", "changes link.inertia.mass, which its in_axes does not name"),
        ("bare", "a batch of models and its in_axes"),
    ],
)
def test_a_wrong_randomiser_is_refused_by_name(draw, words):
    with pytest.raises(ppo_nnx.UsageError) as error:
        ppo_nnx.make_env("toy_robots:Sled", {"draw": draw})
    assert words in str(error.value)


def test_the_other_terms_come_in_between_the_curriculums_steps():
    args, env = tiny(ppo_nnx, CURRICULUM)
    state = initial_state(ppo_nnx, args, env)
    rewards = jax.jit(lambda updates: ppo_nnx.rollout(args, env, state._replace(updates=updates), KEYS[0]).steps.reward)
    for updates, expected in enumerate([1.7, 1.7, 0.35, 0, 0]):
        np.testing.assert_allclose(rewards(updates), expected, atol=1e-6)
    plain = ppo_nnx.rollout(replace(args, main_terms=()), env, state, KEYS[0])
    assert (plain.steps.reward == 1).all()


@pytest.mark.slow
def test_the_logged_returns_stay_the_tasks_own():
    result = train(ppo_nnx, "run", f"{CURRICULUM} --eval-episodes 2")
    assert {row["charts/episodic_return"] for row in rows("run")} == {5} == {result["eval/episodic_return"]}


@pytest.mark.parametrize(
    ("flags", "words"),
    [("--main-terms gaol", "gaol is not reported. The terms are: goal, style"), ("--curriculum-steps 9 9", "before")],
)
def test_a_wrong_curriculum_is_refused(capsys, flags, words):
    assert words in failure(ppo_nnx, capsys, tiny_flags(ppo_nnx, f"--env-id toy_envs:styled {flags}"), 2)


def test_each_network_has_its_own_sizes_and_the_deviation_starts_where_it_is_told():
    args, env = tiny(ppo_nnx, "--actor-sizes 5 3 --critic-sizes 7 --init-std 0.25")
    agent = initial_state(ppo_nnx, args, env).policy.agent
    kernels = lambda network: [x.shape for x in jax.tree.leaves(network) if x.ndim == 2]
    assert kernels(agent.actor) == [(2, 5), (5, 3), (3, 2)] and kernels(agent.critic) == [(2, 7), (7, 1)]
    np.testing.assert_allclose(agent.distribution(jnp.zeros(2)).stddev(), 0.25, rtol=1e-6)


def test_playgrounds_recipe_has_its_published_settings_and_no_curriculum():
    args = ppo_nnx.parse_args(["--env-id", "playground/Go1JoystickFlatTerrain", "--recipe", "playground"])
    assert (args.total_timesteps, args.num_envs, args.actor_sizes) == (2e8, 8192, (512, 256, 128))
    assert args.value_obs_key == "privileged_state" and not args.main_terms
