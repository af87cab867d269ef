"""gymnax environments that are not plain: what their episodes end on, and whether that is a death."""

import threading
import time
from functools import partial
from importlib import import_module

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import toy_envs
from flax import struct
from gymnax.environments.environment import EnvParams
from gymnax.wrappers import FlattenObservationWrapper, LegacyStepAPIWrapper, LogWrapper, StickyActionWrapper
from gymnax.wrappers.purerl import GymnaxWrapper
from toy_envs import Clock, FiveValues, Old, Params, Shifted

KEY = jax.random.key(0)


def episode(env, steps):
    """Each step's first observation value, whether it terminated, and whether it was the last."""

    def step(state, key):
        obs, state, _, terminated, done, _ = env.step(key, state, env.no_action)
        return state, (obs[0], terminated, done)

    play = jax.jit(lambda: jax.lax.scan(step, env.reset(KEY)[1], jax.random.split(KEY, steps))[1])
    return [x.tolist() for x in play()]


class Thorough(Shifted):
    """Shifts the final observation too, and blanks the one that follows an ending."""

    def step(self, key, state, action, params):
        obs, state, reward, terminated, truncated, info = super().step(key, state, action, params)
        info = info | {"final_observation": info["final_observation"] + 50}
        return jnp.where(terminated | truncated, 0, obs), state, reward, terminated, truncated, info


class FromState(GymnaxWrapper):
    def step(self, key, state, action, params):
        obs, state, *rest = self._env.step(key, state, action, params)
        return jnp.full(2, 50.0 + state.time), state, *rest


class Hurried(GymnaxWrapper):
    """Has a time limit of its own, at which it resets."""

    @partial(jax.jit, static_argnums=0)
    def reset(self, key, params):
        return self._env.reset(key, params)

    @partial(jax.jit, static_argnums=0)
    def step(self, key, state, action, params):
        obs, state, reward, terminated, _, info = self._env.step(key, state, action, params.replace(**FAR))
        late = state.time == 5
        obs, state = jax.tree.map(partial(jnp.where, late), self.reset(key, params), (obs, state))
        return obs, state, reward, terminated, late, info


class Branching(GymnaxWrapper):
    """The same, in a branch."""

    def step(self, key, state, action, params):
        obs, state, reward, terminated, _, info = self._env.step(key, state, action, params.replace(**FAR))
        late = state.time == 5
        return (
            *jax.lax.cond(late, lambda: self.reset(key, params), lambda: (obs, state)),
            reward,
            terminated,
            late,
            info,
        )


class OwnStep(Clock):
    def step(self, key, state, action, params):
        obs, *rest = super().step(key, state, action, params)
        return obs + 50, *rest


class Trials(GymnaxWrapper):
    """Hides every ending, and so relies on the reset inside."""

    def step(self, key, state, action, params):
        obs, state, reward, *_, info = self._env.step(key, state, action, params)
        return obs, state, reward, False, False, info


class Folded(Old):
    """As for gymnax 0.x, with the limit of its parameters."""

    def step_env(self, key, state, action, params):
        _, state, *rest = super().step_env(key, state, action, params)
        return jnp.full(2, state.time, float), state, *rest

    def is_terminal(self, state, params):
        return (state.time >= params.max_steps_in_episode) | (state.time == params.die_at)


class Copied(Folded):
    """With the five values of gymnax 0.x, and no final observation."""

    @partial(jax.jit, static_argnums=0)
    def step(self, key, state, action, params):
        obs, state, reward, done, info = self.step_env(key, state, action, params)
        return *jax.tree.map(partial(jnp.where, done), self.reset_env(key, params), (obs, state)), reward, done, info


class OtherParams(GymnaxWrapper):
    """Its parameters are a dict that holds the environment's."""

    def reset(self, key, params):
        return self._env.reset(key, params["inner"])

    def step(self, key, state, action, params):
        return self._env.step(key, state, action, params["inner"])


FAR = {"max_steps_in_episode": 99}
STACKS = {  # what each shows at its fifth step
    "shifted": (lambda: Shifted(Clock()), 55),
    "shifted over flattened": (lambda: Shifted(FlattenObservationWrapper(Clock())), 55),
    "logged over shifted twice": (lambda: LogWrapper(Shifted(Shifted(Clock()))), 105),
    "shifted over thorough": (lambda: Shifted(Thorough(Clock())), 105),
    "from state": (lambda: FromState(Clock()), 55),
    "shifted over hurried": (lambda: Shifted(Hurried(Clock())), 55),
    "hurried over shifted": (lambda: Hurried(Shifted(Clock())), 55),
    "branching": (lambda: Branching(Clock()), 5),
    "other params": (lambda: OtherParams(Shifted(Clock())), 55),
    "own step": (OwnStep, 55),
    "five values": (lambda: FiveValues(Clock()), 5),
    "shifted over legacy": (lambda: Shifted(LegacyStepAPIWrapper(Clock())), 55),
    "0.x": (Folded, 5),
    "shifted over 0.x": (lambda: Shifted(Folded()), 55),
    "0.x with its own step": (Copied, 5),
}


def stack(name):
    return STACKS[name][0](), {"inner": Params()} if name == "other params" else Params()


@pytest.mark.parametrize("name", STACKS)
def test_a_time_limit_bootstraps_from_what_the_outermost_wrapper_would_show(one_script, name):
    obs, terminated, done = episode(one_script.make_env("test_wrappers:stack", {"name": name}), 5)
    assert obs[-2:] == [STACKS[name][1] - 1, STACKS[name][1]]
    assert (terminated, done) == ([False] * 5, [False] * 4 + [True])


@pytest.mark.parametrize(("name", "die_at"), [("0.x", 3), ("0.x", 5), ("five values", 5), ("0.x with its own step", 5)])
def test_a_death_in_gymnax_0_stays_one_even_on_the_last_step(one_script, name, die_at):
    _, terminated, done = episode(one_script.make_env("test_wrappers:stack", {"name": name, "die_at": die_at}), die_at)
    assert terminated == done == [False] * (die_at - 1) + [True]


def trials():
    return Trials(Clock()), Params(max_steps_in_episode=2)


def test_a_wrapper_that_hides_an_ending_keeps_the_reset_inside(one_script):
    assert episode(one_script.make_env("test_wrappers:trials"), 5) == [[1, 0, 1, 0, 1], [False] * 5, [False] * 5]


def sticky():
    env, params = gymnax.make("Catch-bsuite")
    return LogWrapper(StickyActionWrapper(env, 0.5)), params


def test_a_wrapped_episode_is_gymnaxs_own_to_the_bit(one_script):
    env, (own, params) = one_script.make_env("test_wrappers:sticky"), sticky()
    state, step = own.reset(KEY, params)[1], jax.jit(env.step)
    for turn, key in enumerate(jax.random.split(KEY, 9)):
        ours = step(key, state, np.int32([turn % 3]))
        _, state, reward, terminated, _, info = own.step(key, state, turn % 3, params)
        expected = info["final_observation"].ravel(), state, reward, terminated
        assert jax.tree.all(jax.tree.map(np.array_equal, ours[:4], expected))
    assert terminated


@struct.dataclass
class Inheriting(EnvParams):
    die_at: int = -1
    nan_at: int = -1
    nan_above: float = -1.0
    offset: float = 0.0


@struct.dataclass
class Stating(Inheriting):
    max_steps_in_episode: int = 1


LIMITS = {
    "inherited": lambda: (Clock(), Inheriting()),
    "replaced": lambda: (Clock(), Inheriting().replace(offset=1.0)),
    "wrapped": lambda: (LogWrapper(Clock()), Inheriting(die_at=3)),
    "0.x": lambda: (Folded(), Inheriting()),
    "call": lambda: (Clock(), Inheriting(max_steps_in_episode=1)),
    "position": lambda: (Clock(), Inheriting(1)),
    "class": lambda: (Clock(), Stating()),
}


def limited(how):
    return LIMITS[how]()


@pytest.mark.parametrize("how", ["inherited", "replaced", "wrapped", "0.x"])
def test_an_inherited_limit_of_one_step_is_refused_but_for_a_stored_run(one_script, how):
    with pytest.raises(one_script.UsageError, match="would last one step.*--env-kwargs max_steps_in_episode"):
        one_script.make_env("test_wrappers:limited", {"how": how})
    assert one_script.make_env("test_wrappers:limited", {"how": how}, revision=2).source[1].max_steps_in_episode == 1
    assert Inheriting().max_steps_in_episode == 1


@pytest.mark.parametrize(
    "options", [{"how": "call"}, {"how": "position"}, {"how": "class"}, {"how": "inherited", "max_steps_in_episode": 1}]
)
def test_a_stated_limit_of_one_step_is_taken(one_script, options):
    assert one_script.make_env("test_wrappers:limited", options).source[1].max_steps_in_episode == 1


@pytest.mark.parametrize(("arguments", "refused"), [("offset=1.0", True), ("max_steps_in_episode=1", False)])
def test_parameters_that_are_made_on_import_are_judged_alike(one_script, tmp_path, monkeypatch, arguments, refused):
    source = f"from test_wrappers import *\nMADE = Inheriting({arguments})\nmake = lambda: (Clock(), MADE)\n"
    (tmp_path / f"made_{refused}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    if refused:
        with pytest.raises(one_script.UsageError, match="would last one step"):
            one_script.make_env(f"made_{refused}:make")
    else:
        assert one_script.make_env(f"made_{refused}:make").source[1].max_steps_in_episode == 1


def with_state(first, later):
    return toy_envs.variant(
        reset_env=lambda self, key, params: (jnp.zeros(2), first),
        step_env=lambda self, key, state, action, params: (jnp.zeros(2), later(state), 0.0, False, {}),
        is_truncated=lambda self, state, params: False,
    )


swelling = with_state({"x": jnp.zeros(1)}, lambda state: {"x": jnp.zeros(2)})
restless = with_state((jnp.int32(0), jnp.float32(0)), lambda state: state[::-1])


@pytest.mark.parametrize(("name", "words"), [("swelling", r"differs in state\['x'\]"), ("restless", "types of its")])
def test_a_state_that_does_not_settle_is_explained(one_script, name, words):
    with pytest.raises(one_script.UsageError, match=words):
        one_script.make_env(f"test_wrappers:{name}")


@struct.dataclass
class Agent:
    place: jax.Array

    def __eq__(self, other):
        return (self.place == other.place).all()


comparing = with_state(Agent(jnp.zeros(2)), lambda state: state)


def test_a_state_may_define_its_own_equality(one_script):
    assert one_script.make_env("test_wrappers:comparing").state_types.place.shape == (2,)


def test_two_first_users_of_craftaxs_textures_take_turns(one_script, monkeypatch, tmp_path):
    one_script.make_env("craftax-classic")
    constants, renderer = (import_module(f"craftax.craftax_classic.{name}") for name in ("constants", "renderer"))
    built = []

    def build(size):
        built.append(size)
        time.sleep(0.05)
        return {"full_map_block_textures": np.zeros((len(constants.BlockType), 7 * size, 9 * size, 3), bool)}

    monkeypatch.setattr(constants, "TEXTURE_CACHE_FILE", str(tmp_path / "textures.pbz2"))
    monkeypatch.setattr(constants, "load_all_textures_given_size", build)
    constants.load_all_textures.cache_clear()
    threads = [threading.Thread(target=renderer.load_all_textures) for _ in range(2)]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        constants.load_all_textures.cache_clear()
    assert len(built) == 3 and set(constants.load_compressed_pickle(tmp_path / "textures.pbz2")) == set(built)
