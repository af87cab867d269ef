"""The one interface that `make_env` puts on every library."""

import importlib

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from craftax.craftax_env import make_craftax_env_from_name
from extra_envs import brax
from gymnax.wrappers import FlattenObservationWrapper
from gymnax.wrappers.purerl import GymnaxWrapper
from helpers import failure, rows, slow, tiny_flags, train

KEY = jax.random.key(0)


def idle(env):
    return jnp.zeros(len(env.choices), jnp.int32) if env.choices else jnp.zeros(env.num_outputs)


def endings(env, count):
    """(terminated, done) at each of an episode's first steps."""
    state, step, flags = jax.jit(env.reset)(KEY)[1], jax.jit(env.step), []
    for _ in range(count):
        _, state, _, terminated, done, _ = step(KEY, state, idle(env))
        flags.append((bool(terminated), bool(done)))
    return flags


def flattened_pendulum():
    env, params = gymnax.make("Pendulum-v1")
    return FlattenObservationWrapper(env), params


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "test_environments:flattened_pendulum"])
def test_a_time_limit_is_not_a_termination(one_script, env_id):
    assert endings(one_script.make_env(env_id), 200) == [(False, False)] * 199 + [(False, True)]


def test_death_on_the_last_step_is_a_termination(one_script):
    assert endings(one_script.make_env("toy_envs:clock", {"die_at": 5}), 5)[-2:] == [(False, False), (True, True)]


@pytest.mark.slow
@pytest.mark.parametrize(("env_id", "package"), [("craftax", "craftax"), ("craftax-classic", "craftax_classic")])
def test_craftax_reports_timeouts_deaths_and_achievements(one_script, env_id, package):
    env = one_script.make_env(env_id, {"max_timesteps": 3})
    step, (obs, state) = jax.jit(env.step), jax.jit(env.reset)(KEY)
    assert env.obs_size == {"craftax": 8268, "craftax-classic": 1345}[env_id]
    for t in (1, 2, 3):
        assert set(np.unique(obs[: env.abilities.binary_observations])) == {0, 1}
        before, (obs, state, _, terminated, done, _) = state, step(KEY, state, idle(env))
        assert (terminated, done) == (False, t == 3)
    assert step(KEY, before.replace(player_health=before.player_health * 0 - 9), idle(env))[3]

    achievements = importlib.import_module(f"craftax.{package}.constants").Achievement
    assert len(env.extras) == len(achievements)
    for achievement in achievements:
        earned = before.replace(achievements=before.achievements.at[achievement.value].set(True))
        extras = step(KEY, earned, idle(env))[-1]
        assert {name: x for name, x in extras.items() if x} == {f"Achievements/{achievement.name.lower()}": 100}


def wrapped_craftax():
    env = make_craftax_env_from_name("Craftax-Classic-Symbolic-v1", auto_reset=True)
    return GymnaxWrapper(env), env.default_params


@pytest.mark.slow
def test_a_wrapper_of_craftax_keeps_its_abilities(one_script):
    wrapped, plain = (one_script.make_env(name) for name in ("test_environments:wrapped_craftax", "craftax-classic"))
    assert wrapped.abilities == plain.abilities and wrapped.extras == plain.extras
    assert plain.abilities.binary_observations == 1323 and plain.abilities.steps_per_world


def test_craftax_scores(one_script):
    env = one_script.make_env("craftax-classic")
    rates = [100.0] * 11 + [0.0] * 11
    episodes = one_script.Stats(jnp.full((1, 24), 4.0), jnp.array([[11, 200, *rates]]), jnp.zeros((1, 24)))
    metrics = one_script.episode_metrics(env, episodes)
    assert metrics["charts/score"] == 50 and metrics["charts/crafter_score"] == pytest.approx(101**0.5 - 1)


@pytest.mark.slow
def test_brax_episodes_start_afresh_and_keep_their_final_observation(one_gradient_script):
    script = one_gradient_script
    env = script.make_env("brax/inverted_pendulum", {"max_steps_in_episode": 1, "backend": "spring"})
    envs, starts = jax.jit(jax.vmap(env.start))(KEY[None]), set()
    step = jax.jit(script.step_envs, static_argnums=0)
    for key in jax.random.split(KEY, 3):
        starts.add(tuple(envs.timestep.obs[0].tolist()))
        envs, outcome = step(env, envs, jnp.ones((1, 1)), key)
        assert outcome.done[0] and not outcome.terminated[0]
        assert outcome.final.obs[0, 2] > 0.1 > abs(envs.timestep.obs[0, 2])  # the pushed cart moves; a new one rests
    assert len(starts) == 3


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["spring", "positional", "generalized", "mjx"])
def test_every_brax_backend_traces(one_script, backend):
    env = one_script.make_env("brax/hopper", {"backend": backend})
    assert (env.obs_size, env.num_outputs, env.source[0].brax.backend) == (11, 3, backend)


@pytest.mark.slow
def test_every_gymnax_environment_gives_float_vectors(one_script):
    for env_id in set(gymnax.registered_envs) - {"MNISTBandit-bsuite"}:  # that one downloads its data
        env = one_script.make_env(env_id)
        first = jax.eval_shape(env.start, KEY)
        second, (reward, *_) = jax.eval_shape(env.advance, KEY, first, idle(env))
        obs, _ = jax.eval_shape(env.reset, KEY)
        assert (first.timestep, first.state) == (second.timestep, second.state), env_id
        assert (obs.shape, obs.dtype, reward.shape, reward.dtype) == ((env.obs_size,), "float32", (), "float32")


@pytest.mark.slow
def test_brax_swimmer_gets_the_one_backend_that_it_has(one_script):
    assert one_script.make_env("brax/swimmer").source[0].brax.backend == "generalized"


@pytest.mark.slow
@pytest.mark.parametrize("name", brax.CAN_HIDE_VELOCITIES)
def test_hidden_velocities_are_the_joints_and_nothing_else(one_script, name):
    whole, _ = jax.jit(one_script.make_env(f"brax/{name}").reset)(KEY)
    hidden, (state, _) = jax.jit(one_script.make_env(f"brax/{name}", {"velocities": False}).reset)(KEY)
    velocities = state.pipeline_state.qd
    assert velocities.all() and (whole[-len(velocities) :] == velocities).all()
    assert hidden.tolist() == [*whole[: -len(velocities)].tolist(), *[0] * len(velocities)]


@pytest.mark.slow
def test_a_step_hides_velocities_too_and_reports_the_distance(one_script):
    env = one_script.make_env("brax/hopper", {"velocities": False, "backend": "spring"})
    obs, (state, _), *_, extras = env.step(KEY, jax.jit(env.reset)(KEY)[1], jnp.ones(3))
    assert obs[:5].all() and not obs[5:].any()
    assert extras == {"charts/distance": state.pipeline_state.x.pos[0, 0]}


def test_a_pool_hands_out_each_world_once_and_counts_reuse(one_gradient_script):
    script, env = one_gradient_script, one_gradient_script.make_env("toy_envs:pooled")
    envs = script.begin_rollout(env, jax.vmap(env.start)(jax.random.split(KEY, 8)), 1, jax.random.key(1))
    worlds, handed, step = envs.pool[0].state.label.tolist(), [], jax.jit(script.step_envs, static_argnums=0)
    assert len(worlds) == 8
    for ending, reused in [([], 0), ([5], 0), ([0, 7], 0), (range(8), 3)]:
        done, before = np.isin(np.arange(8), ending), envs.state.label
        envs = envs._replace(state=envs.state.replace(time=jnp.int32(4 * done)))
        envs, _ = step(env, envs, jnp.zeros((8, 1), int), KEY)
        assert (envs.state.label[~done] == before[~done]).all() and (envs.timestep.obs[:, 1] == envs.state.label).all()
        assert script.end_rollout(env, envs)[1]["charts/reused_worlds"] == reused
        handed += envs.state.label[done].tolist()
    assert handed == worlds + worlds[:3]


def test_stored_observations_lose_nothing(one_script):
    env, random = one_script.make_env("craftax-classic"), np.random.default_rng(0)
    obs = np.float32(np.hstack([random.random((3, 1323)) < 0.1, random.random((3, env.obs_size - 1323))]))
    stored = jax.vmap(env.pack)(obs)
    assert (one_script.TimeStep(stored, 0, 0, 0).obs == obs).all() and sum(x.nbytes for x in stored) < obs.nbytes / 20


def test_a_false_claim_of_binary_observations_ends_the_run(one_script, capsys):
    flags = tiny_flags(one_script, "--env-id toy_envs:not_binary")
    assert "binary_observations" in failure(one_script, capsys, flags, 1)


@pytest.mark.slow
@pytest.mark.parametrize("game", ["Asterix", "Breakout", "Freeway", "Seaquest", "SpaceInvaders"])
def test_minatar_observations_fit_in_bits(one_gradient_script, game):
    script, env = one_gradient_script, one_gradient_script.make_env(f"{game}-MinAtar")

    def step(state, key):
        obs, state, *_ = env.step(key, state, jax.random.randint(key, (1,), 0, env.choices[0]))
        return state, (obs, script.TimeStep(env.pack(obs), 0, 0, 0).obs)

    obs, stored = jax.jit(lambda: jax.lax.scan(step, env.reset(KEY)[1], jax.random.split(KEY, 500))[1])()
    assert env.abilities.binary_observations == env.obs_size and obs.any() and (obs == stored).all()


def test_a_reward_of_shape_one_does_not_broadcast(one_script):
    env, keys = one_script.make_env("toy_envs:column_reward"), jax.random.split(KEY, 3)
    assert jax.vmap(env.step)(keys, jax.vmap(env.reset)(keys)[1], jnp.zeros((3, 1), int))[2].shape == (3,)


def test_actions_span_uneven_bounds_and_never_leave_them(one_script):
    decode = one_script.make_env("toy_envs:bounded").decode
    decoded = [decode(jnp.full(2, x)).tolist() for x in (-9.0, -1.0, 0.0, 1.0, 9.0)]
    assert decoded == [[1, -5], [1, -5], [2, -4.5], [3, -4], [3, -4]]


def test_integers_are_one_hot_and_pixels_are_scaled(one_script):
    env = one_script.make_env("toy_envs:mixed")
    assert env.parts == {"image": (0, (4, 4, 3)), "number": (48, (2,))} and env.choices == (2, 3)
    assert env.encode({"number": 1, "image": np.full((4, 4, 3), 255, np.uint8)}).tolist() == [1] * 48 + [0, 1]


def test_options_reach_the_constructor_and_the_parameters(one_script):
    env = one_script.make_env("MemoryChain-bsuite", {"num_bits": 3, "memory_length": 7})
    assert env.obs_size == 5 and endings(env, 8)[-2:] == [(False, False), (True, True)]


@pytest.mark.parametrize(
    ("env_id", "options", "message"),
    [
        ("toy_envs:vector_reward", {}, r"reward must be one number, but has shape \(2,\)"),
        ("toy_envs:wrong_shape", {}, r"observation has shape \(2,\), but its space says \(3,\)"),
        ("toy_envs:channels_first", {}, r"shape \(3, 4, 4\), but its space says \(4, 4, 3\)"),
        ("toy_envs:growing", {}, r"shape \(3,\), but its space says \(2,\)"),
        ("toy_envs:vector_info", {}, r"reward/joints must be one number.*check_env"),
        ("toy_envs:short_mask", {}, r"action_mask must have 2 values"),
        ("toy_envs:no_params", {}, r"must return \(env, params\)"),
        ("toy_envs:untraceable", {}, "TracerBoolConversionError"),
        ("toy_envs:absent", {}, "no attribute 'absent'"),
        ("absent:factory", {}, "No module named 'absent'"),
        ("CartPole-v1", {"gravty": 1}, "gravty is unknown.*gravity"),
        ("CartPole-v1", {"gravity": "low"}, "gravity takes a value like 9.8"),
        ("brax/ant", {"gravty": 1}, "gravty"),
        ("brax/humanoid", {"velocities": False}, "only for ant, halfcheetah"),
        ("brax/ant", {"velocities": "no"}, "velocities takes a value like True"),
        ("ssl/Shoot", {"delay_steps": -1}, "delay_steps"),
    ],
)
def test_a_faulty_environment_is_explained(one_script, env_id, options, message):
    with pytest.raises(one_script.UsageError, match=message):
        one_script.make_env(env_id, options)


def observations(env, count):
    obs, state = env.reset(KEY)
    seen = [obs]
    for _ in range(count):
        obs, state, *_ = env.step(KEY, state, idle(env))
        seen.append(obs)
    return np.array(seen)


def test_an_observation_wrapper_is_obeyed_and_a_time_limit_has_the_final_observation(one_script):
    assert observations(one_script.make_env("toy_envs:shifted"), 5)[:, 0].tolist() == [50, 51, 52, 53, 54, 55]


def test_a_state_field_that_starts_as_an_integer_can_become_a_float(one_script):
    assert observations(one_script.make_env("toy_envs:trail"), 3)[:, 1].tolist() == [0, 0, 0.25, 0.5]


@pytest.mark.parametrize("name", ["five_values", *slow("only_is_terminal", "timeless")])
def test_an_environment_for_gymnax_0_trains(one_script, name):
    train(one_script, "run", f"--env-id toy_envs:{name}")
    assert {row["charts/episodic_length"] for row in rows("run")} == {3}


def test_an_info_key_under_faults_is_logged_like_any_other(one_script):
    train(one_script, "run", "--env-id toy_envs:motor")
    assert [row["faults/motor"] for row in rows("run")] == [1] * 4


def test_an_overwritten_gymnax_is_named(one_script, monkeypatch):
    monkeypatch.delattr(gymnax.environments.environment.Environment, "is_truncated")
    with pytest.raises(one_script.UsageError, match="stable-gymnax"):
        one_script.make_env("CartPole-v1")


def test_products_in_a_step_ask_for_the_highest_precision(one_script):
    env = one_script.make_env("toy_envs:product")
    program = jax.jit(env.step).lower(KEY, env.reset(KEY)[1], idle(env)).as_text()
    assert [line.count("HIGHEST") for line in program.splitlines() if "dot_general" in line] == [2]
