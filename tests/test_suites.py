"""The further JAX suites: their masks, their time limits and their refusals."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import failure, rows, train
from nnx_rl.commands.check_env import random_action

KEYS = jax.random.split(jax.random.key(0), 16)


def play(env, steps):
    """Random legal actions -> each step's state before, action and outcome."""

    def step(envs, key):
        action = random_action(env, key, envs.timestep.obs)
        after, outcome = env.advance(key, envs, action)
        return after, (envs.state, action, outcome)

    episode = lambda key: jax.lax.scan(step, env.start(key), jax.random.split(key, steps))[1]
    return jax.device_get(jax.jit(jax.vmap(episode))(KEYS))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env_id", "option"),
    [
        ("playground/CartpoleBalance", "episode_length"),
        ("pgx/2048", "max_steps_in_episode"),
        ("jumanji/Snake-v1", "time_limit"),
        ("navix/Navix-Empty-8x8-v0", "max_steps"),
        ("xminigrid/MiniGrid-Empty-8x8", "max_steps"),
    ],
)
def test_a_time_limit_is_not_a_termination(one_script, env_id, option):
    _, _, outcome = play(one_script.make_env(env_id, {option: 4}), 4)
    assert not outcome.done[:, :3].any() and outcome.done[:, 3].all() and not outcome.terminated.any()


@pytest.mark.slow
def test_legal_play_in_2048_is_never_punished(one_script):
    state, action, outcome = play(one_script.make_env("pgx/2048"), 60)
    assert not state.legal_action_mask.all() and (outcome.reward >= 0).all()  # an illegal move would cost 1
    assert np.take_along_axis(state.legal_action_mask, action, -1).all()


@pytest.mark.slow
def test_a_mask_over_all_parts_of_an_action_is_one_choice(one_script):
    env = one_script.make_env("jumanji/Minesweeper-v0")
    state, action, outcome = play(env, 6)
    running = outcome.done.cumsum(1) - outcome.done == 0
    cells = np.take_along_axis(state.inner.board.reshape(16, 6, -1), action, -1)[..., 0]
    assert env.choices == (100,) and (cells[running] == -1).all()  # unexplored


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env_id", "words"),
    [("pgx/tic_tac_toe", "has 2 players"), ("jumanji/Snak", "Snake-v1"), ("navix/Empty-5x5", "Navix-Empty-5x5-v0")],
)
def test_refusals(one_script, capsys, env_id, words):
    assert words in failure(one_script, capsys, ["--env-id", env_id], 2)


def test_a_missing_suite_is_named(one_script, capsys, monkeypatch):
    monkeypatch.setattr("extra_envs.find_spec", lambda name: None)
    assert "pip install '.[pgx]'" in failure(one_script, capsys, ["--env-id", "pgx/2048"], 2)


def jumanji_twin(name, **options):
    import jumanji

    inner = jumanji.make(name, **options)

    def step(timestep, action):
        state, timestep = inner.step(timestep[0], action.reshape(inner.action_spec.shape))
        return (state, timestep), timestep.reward.sum(), timestep.last()

    return lambda key: inner.reset(jax.random.key_data(key)), step


def navix_twin(name, **options):
    import navix

    inner = navix.make(name, **options)
    step = lambda before, action: ((after := inner.step(before, action[0])), after.reward, after.is_done())
    return lambda key: inner.reset(jax.random.key_data(key)), step


def pgx_twin(name):
    import pgx

    inner = pgx.make(name)
    return inner.init, lambda before, action, key: (
        (x := inner.step(before, action[0], key)),
        x.rewards[0],
        x.terminated,
    )


def xminigrid_twin(name, **options):
    import xminigrid

    inner, settings = xminigrid.make(name, **options)
    step = lambda before, action: ((after := inner.step(settings, before, action[0])), after.reward, after.last())
    return partial(inner.reset, settings), step


def playground_twin(name):
    from mujoco_playground import registry

    inner = registry.load(name, config_overrides={"impl": "jax"})
    return inner.reset, lambda before, action: ((after := inner.step(before, action)), after.reward, after.done > 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env_id", "options"),
    [
        ("jumanji/MMST-v0", {}),
        ("jumanji/Snake-v1", {"num_rows": 3, "num_cols": 3, "time_limit": 60}),
        ("navix/Navix-Empty-5x5-v0", {"max_steps": 60}),
        ("pgx/2048", {}),
        ("xminigrid/MiniGrid-Empty-5x5", {"max_steps": 60}),
        ("playground/CartpoleBalance", {}),
    ],
)
def test_the_same_actions_give_the_librarys_own_rewards_and_endings(one_script, env_id, options):
    suite, name = env_id.split("/")
    _, actions, outcome = play(one_script.make_env(env_id, options), 80)
    reset, step = globals()[f"{suite}_twin"](name, **options)

    def advance(state, inputs):
        state, *figures = step(state, *inputs[: 2 if suite == "pgx" else 1])
        return state, figures

    episode = lambda key, actions: jax.lax.scan(advance, reset(key), (actions, jax.random.split(key, 80)))[1]
    reward, done = jax.device_get(jax.jit(jax.vmap(episode))(KEYS, actions))
    running = done.cumsum(1) - done == 0
    assert (outcome.done == done)[running].all() and reward[running].any()
    np.testing.assert_allclose(outcome.reward[running], reward[running], atol=1e-4)


def test_a_death_on_jumanjis_last_allowed_step_is_a_termination(one_script):
    env = one_script.make_env("jumanji/Snake-v1", {"num_rows": 2, "num_cols": 2, "time_limit": 1})
    envs = jax.jit(jax.vmap(env.start))(KEYS)
    _, outcome = jax.jit(jax.vmap(env.advance))(KEYS, envs, np.zeros((16, 1), "int32"))
    into_the_wall = envs.state.inner.head_position.row == 0
    assert outcome.done.all() and (outcome.terminated == into_the_wall).all() and 0 < into_the_wall.sum() < 16


@pytest.mark.slow
def test_xland_draws_its_tasks_from_a_benchmark_and_is_refused_without_one(one_script, monkeypatch, capsys):
    from xminigrid.benchmarks import Benchmark

    env_id = "xminigrid/XLand-MiniGrid-R1-9x9"
    assert "--env-kwargs benchmark NAME" in failure(one_script, capsys, ["--env-id", env_id], 2)
    assert one_script.make_env(env_id, revision=1).source[0].rulesets is None
    goals = jnp.uint8([[1, 3, 1, 0, 0], [1, 3, 2, 0, 0]])
    tasks = Benchmark(goals, jnp.zeros((2, 1, 7), "uint8"), goals[:, None, 1:3], jnp.zeros(2))
    monkeypatch.setattr("xminigrid.load_benchmark", {"trivial-21k": tasks}.get)
    env = one_script.make_env(env_id, {"benchmark": "trivial-21k"})
    drawn = jax.jit(jax.vmap(env.start))(KEYS).state.state.goal_encoding
    assert np.unique(drawn, axis=0).tolist() == goals.tolist()


ONE_OF_EACH = [
    "playground/CartpoleBalance",
    "pgx/2048",
    "jumanji/Snake-v1",
    "navix/Navix-Empty-8x8-v0",
    "xminigrid/MiniGrid-Empty-8x8",
]


@pytest.mark.slow
@pytest.mark.parametrize("env_id", ONE_OF_EACH)
def test_every_suite_takes_one_name_for_its_limit_and_refuses_a_misspelt_option(one_script, env_id):
    assert one_script.make_env(env_id, {"max_steps_in_episode": 50}).source[1].max_steps_in_episode == 50
    nearest = ".*nearest are: episode_length" if "playground" in env_id else ""
    with pytest.raises(one_script.UsageError, match=f"episode_lenght{nearest}"):
        one_script.make_env(env_id, {"episode_lenght": 50})


@pytest.mark.slow
def test_connector_trains(one_gradient_script):
    train(one_gradient_script, "run", "--env-id jumanji/Connector-v3 --env-kwargs time_limit 4", updates=1)
    assert rows("run")[0]["charts/episodic_length"] == 4


@pytest.mark.slow
def test_playgrounds_reacher_loads_with_this_mujoco(one_script):
    assert one_script.make_env("playground/ReacherHard").num_outputs == 2
