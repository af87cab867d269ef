"""Robots whose right answers are known, for `--env-id toy_robots:NAME`."""

import jax
import jax.numpy as jnp
from brax.envs import base
from brax.envs.wrappers import training
from brax.io import mjcf
from gymnasium import spaces


class Ticker(base.Env):
    """Has no physics. It shows its time and a number drawn at its start, and pays 1 a step."""

    action_size = 1
    observation_size = 2
    backend = "none"

    def __init__(self, done_at=-1, time_out=False, nest=False):
        self.done_at, self.time_out, self.nest = done_at, time_out, nest

    def observe(self, physics, info):
        done = jnp.float32(physics[0] == self.done_at)
        obs = {"arm": {"time": physics[:1], "label": physics[1:]}, "all": physics} if self.nest else physics
        metrics = {"reward/x": jnp.float32(1)}
        return base.State(physics, obs, jnp.float32(1), done, metrics, info | {"time_out": done * self.time_out})

    def reset(self, key):
        return self.observe(jnp.array([0, jax.random.uniform(key)]), {})

    def step(self, state, action):
        return self.observe(state.pipeline_state.at[0].add(1), state.info)


class Bonus(base.Wrapper):
    """Adds a hundredth of the steps that brax's EpisodeWrapper has counted."""

    def step(self, state, action):
        state = self.env.step(state, action)
        return state.replace(reward=state.reward + state.info["steps"] / 100)


def repeated(done_at=-1):
    return training.EpisodeWrapper(Ticker(done_at), 6, action_repeat=3)


def buried(done_at=-1):
    return base.Wrapper(Bonus(training.AutoResetWrapper(repeated(done_at))))


MODEL = """<mujoco><worldbody><body><joint name="slide" type="slide"/><geom size="0.1"/></body></worldbody>
<actuator>{}</actuator></mujoco>"""


class Servo(base.PipelineEnv):
    def __init__(self, scale=1, actuators=1, own_space=False):
        servos = actuators * '<position joint="slide" ctrlrange="-3 3" ctrllimited="true"/>'
        super().__init__(mjcf.loads(MODEL.format(servos)), backend="spring")
        self.scale = scale
        if own_space:
            self.action_space = spaces.Box(-3, 3, (1,))

    def reset(self, key):
        return base.State(self.pipeline_init(jnp.zeros(1), jnp.zeros(1)), jnp.zeros(1), *jnp.zeros(2))

    def step(self, state, action):
        return state.replace(pipeline_state=self.pipeline_step(state.pipeline_state, self.scale * action))


class Sled(base.PipelineEnv):
    """A kilogram on ice, which a force of 1 N pushes."""

    description = {"observation": {"speed": 1}, "action_scale": 1.0}

    def __init__(self, draw="mass"):
        model = MODEL.replace('size="0.1"', 'size="0.1" mass="1"').replace('type="slide"', 'type="slide" axis="1 0 0"')
        super().__init__(mjcf.loads(model.format('<motor name="push" joint="slide"/>')), backend="generalized")
        self.draw = draw

    def randomization_fn(self, sys, keys):
        masses = jax.vmap(lambda key: jax.random.uniform(key, (1,), minval=1, maxval=3))(keys)
        batch = sys.tree_replace({"link.inertia.mass": masses.repeat(2, 1) if self.draw == "wider" else masses})
        axes = jax.tree.map(lambda _: None, sys)
        axes = axes if self.draw == "unnamed" else axes.tree_replace({"link.inertia.mass": 0})
        return batch if self.draw == "bare" else (batch, axes)

    def observe(self, physics):
        obs = {"state": physics.qd, "privileged_state": self.sys.link.inertia.mass}
        return base.State(physics, obs, jnp.float32(0), jnp.float32(0))

    def reset(self, key):
        return self.observe(self.pipeline_init(jnp.zeros(1), jnp.zeros(1)))

    def step(self, state, action):
        return self.observe(self.pipeline_step(state.pipeline_state, jnp.ones(1)))
