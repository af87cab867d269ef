"""IMPALA, an actor-critic that corrects for stale actors with V-trace, in Flax NNX.

Paper: IMPALA (arXiv 1802.01561). This one is synchronous and stays on the device; --actor-lag makes the actors stale.

    python impala_nnx.py --env-id CartPole-v1 --actor-lag 4
    python impala_nnx.py --env-id Breakout-MinAtar --eval-interval 100 --run-dir runs/mine
    python impala_nnx.py --run-dir runs/mine    # resumes it

The algorithm is above the fold: the arguments, the agent, V-trace and the loss, and one update.
Below the fold are the environments, the run directory and the training loop.
"""

# /// script
# requires-python = ">=3.11,<3.14"
# dependencies = [
#   "jax>=0.10.2,<0.12", "flax>=0.12.8,<0.13", "optax>=0.2.7,<0.3", "distrax>=0.1.9,<0.2",
#   "gymnax>=1.1,<2", "craftax>=1.6.1,<2", "brax>=0.14.2,<0.15", "mujoco>=3.3,<4", "mujoco-mjx>=3.3,<4",
#   "orbax-checkpoint>=0.12,<0.13", "tyro>=1.0,<2", "tqdm>=4.66,<5", "tensorboardX>=2.6,<3", "wandb>=0.22,<1",
# ]
# ///
from __future__ import annotations

import contextlib
import difflib
import fcntl
import importlib.metadata
import inspect
import io
import itertools
import json
import linecache
import math
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
import uuid
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatch
from functools import cache, partial, wraps
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_type_hints

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from flax import nnx
from jax import Array
from jax.experimental import multihost_utils
from tensorboardX import SummaryWriter
from tensorboardX.summary import Summary, make_histogram
from tqdm import tqdm

__all__ = ["Args", "init", "load_policy", "make_env", "preset", "train", "update"]

# ---- Arguments ----

# A flag's type gives the least and the most that it takes.
Size = Annotated[int, 1, 2**24]
Count = Annotated[int, 0, 2**31 - 1]
Steps = Annotated[float, 1, 1e18]
Weight = Annotated[float, 0, 1e30]
Positive = Annotated[float, 1e-9, 1e30]
Fraction = Annotated[float, 0, 1]


@dataclass(frozen=True)
class Args:
    """IMPALA with V-trace. The values shown are the preset of the given --env-id."""

    # Task
    env_id: str = "CartPole-v1"  # craftax, a gymnax or gymnasium id, brax/ant, ssl/Shoot, module:factory
    env_kwargs: dict[str, int | float | bool | str] = field(default_factory=dict)  # as in: memory_length 30
    preset: str | None = None  # take the preset of this id, as for a factory that wraps brax/ant
    seed: Annotated[int, 0, 2**32 - 1] = 1  # seeds the weights, the environments and the actions
    total_timesteps: Steps = 1_000_000  # the budget, in environment steps

    # Rollouts
    num_envs: Size = 32  # parallel environments, over all devices
    num_steps: Size = 32  # steps in a trajectory
    actor_lag: Annotated[int, 0, 1000] = 0  # the actors use weights this many updates old
    bootstrap_timeouts: bool = True  # at a time limit, bootstrap from the final observation
    norm_obs: bool = False  # normalise observations by running statistics
    norm_reward: bool = True  # scale rewards by the running spread of the discounted return

    # V-trace
    gamma: Fraction = 0.99  # discount
    vtrace: bool = True  # correct for the actors' staleness; without it every ratio is taken as 1
    vtrace_lambda: Fraction = 0.95  # the trace's decay
    rho_clip: Weight = 1.0  # rho-bar, the largest ratio on a temporal difference
    c_clip: Weight = 1.0  # c-bar, the largest ratio on the trace
    pg_rho_clip: Weight = 1.0  # the largest ratio on the policy's advantage
    adv_mode: Literal["official", "acme"] = "official"  # acme mixes the next target and value by lambda

    # Learning
    num_minibatches: Size = 4  # minibatches per epoch; each is a set of whole trajectories
    update_epochs: Size = 1  # passes over a rollout
    learning_rate: Weight = 1e-3  # Adam's step size at the start
    anneal_lr: bool = True  # lower the learning rate linearly to 0
    ent_coef: Weight = 0.01  # weight of the entropy bonus
    vf_coef: Weight = 0.5  # weight of the value loss
    max_grad_norm: Positive | None = 10.0  # gradients are clipped to this norm; None does not clip

    # Networks
    actor_sizes: tuple[Size, ...] = (64, 64)  # the actor's hidden layers, as in: 64 64
    critic_sizes: tuple[Size, ...] = (64, 64)  # the critic's hidden layers
    policy_obs_key: str | None = None  # the entry of a dict observation that the actor sees; None is all
    value_obs_key: str | None = None  # the entry that the critic sees; None is all
    activation: Literal["relu", "tanh", "gelu", "silu"] = "tanh"  # of the hidden layers
    cnn: bool = True  # put a CNN on image observations, instead of flattening them

    # Run directory
    exp_name: str = Path(globals().get("__file__", "notebook")).stem  # labels the run, in figures and in W&B too
    run_dir: str | None = None  # where the run is kept; a directory that holds a run is resumed
    init_from: str | None = None  # start from the policy of this run directory
    stop_after_updates: Count | None = None  # save and leave once this many updates are done in all
    checkpoint_minutes: Weight = 10.0  # time between saves; 0 saves after every update
    snapshot_interval: Count = 0  # updates between the policies that are kept; 0 keeps one at each quarter

    # Evaluation and tracking
    eval_episodes: Count = 128  # episodes of an evaluation; 0 skips it
    eval_interval: Count = 0  # updates between evaluations; 0 evaluates at the end only
    eval_greedy: bool = True  # evaluate the most likely action instead of a sampled one
    track: bool = False  # log to Weights & Biases
    wandb_project_name: str = "nnx-rl"  # W&B project
    wandb_entity: str | None = None  # W&B team or user

    # Hardware
    compute_dtype: Literal["auto", "float32", "bfloat16"] = "float32"  # of products; auto is bfloat16 on a GPU
    fused_step: Literal["auto", "on", "off"] = "auto"  # compile the environment's step to one kernel
    distributed: bool = False  # join a jax.distributed job; SLURM is detected
    coordinator_address: str | None = None  # host:port of process 0, outside SLURM
    num_processes: int | None = None  # processes in the job, outside SLURM
    process_id: int | None = None  # this process's rank, outside SLURM


CONTROL = "--num-steps 16 --num-minibatches 8 --norm-obs --ent-coef 3e-4"
PRESETS = {  # every row that matches --env-id applies, in this order
    "CartPole-v1": "--learning-rate 5e-4 --norm-obs",
    "Acrobot-v1": "--learning-rate 2e-3 --no-norm-reward",
    "Pendulum-v1": "--num-steps 16 --update-epochs 2 --learning-rate 2e-3 --gamma 0.95 --ent-coef 3e-3 --norm-obs",
    "*-MinAtar": """--total-timesteps 1e7 --num-envs 64 --learning-rate 5e-3 --ent-coef 0.06 --no-norm-reward
        --activation relu --no-cnn""",
    "brax/*": f"{CONTROL} --total-timesteps 5e7 --num-envs 2048 --actor-sizes 256 256 --critic-sizes 256 256",
    "ssl/*": f"{CONTROL} --total-timesteps 2e7 --num-envs 512 --learning-rate 5e-4",
    "craftax*": """--total-timesteps 1e9 --num-envs 1024 --num-minibatches 8 --learning-rate 3e-4 --ent-coef 0.003
        --vtrace-lambda 0.8 --no-bootstrap-timeouts --no-norm-reward
        --actor-sizes 512 512 512 --critic-sizes 512 512 512 --compute-dtype auto""",
}
# A new tanh network is an odd function. Where observations are symmetric about 0, whatever it learns for one it
# unlearns for its opposite, and the policy can turn certain of the wrong action before the biases have moved.
UNTUNED = "--activation relu"


def preset(env_id: str) -> Args:
    """The tuned arguments for an environment."""
    return with_flags(Args(env_id=env_id), tuned_flags(env_id) or UNTUNED)


def num_updates(args: Args) -> int:
    return int(args.total_timesteps) // (args.num_envs * args.num_steps)


def check(args: Args, env: Env) -> None:
    """Refuse arguments that do not fit together, before anything compiles."""
    batch_size = args.num_envs * args.num_steps
    require(batch_size < 2**31, "--num-envs times --num-steps must be less than 2**31")
    shares = args.num_minibatches * jax.device_count()
    require(args.total_timesteps >= batch_size, f"--total-timesteps must be at least {batch_size}, one rollout")
    require_multiple(args, "num_envs", shares, "--num-minibatches times the device count")
    keys = ", ".join(env.parts) or "none, as it is not a dict"
    for option, key in (("--policy-obs-key", args.policy_obs_key), ("--value-obs-key", args.value_obs_key)):
        require(parts_of(env, key), f"{option} {key} is not in the observation. Its keys are: {keys}")


# ---- Features and heads (repeated) ----

# Channels, kernel size and stride of each convolution.
LARGE_CNN = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]  # from 36 pixels up (Mnih et al. 2015)
SMALL_CNN = [(16, 3, 1)]


def convolve(images: Array, kernel: Array, strides: tuple[int, int], padding: Any, **options: Any) -> Array:
    """On a CPU, as a matrix product: there the gradient of XLA's convolution is ten times slower inside a `scan`."""

    def product() -> Array:
        windows = np.lib.stride_tricks.sliding_window_view
        rows = windows(np.arange(images.shape[1]), kernel.shape[0])[:: strides[0]]
        columns = windows(np.arange(images.shape[2]), kernel.shape[1])[:: strides[1]]
        return jnp.tensordot(images[:, rows[:, None, :, None], columns[:, None]], kernel, axes=3)

    native = partial(jax.lax.conv_general_dilated, images, kernel, strides, padding, **options)
    return jax.lax.platform_dependent(cpu=product if padding == "VALID" else native, default=native)


class Features(nnx.Module):
    """The given parts of a flat observation as one vector, with a CNN on each image."""

    def __init__(self, args: Args, parts: list[Part], rngs: nnx.Rngs):
        self.parts = tuple(parts)
        self.cnns = nnx.List[nnx.Sequential]()
        self.size = 0
        conv = partial(nnx.Conv, padding="VALID", conv_general_dilated=convolve, dtype=compute_dtype(args), rngs=rngs)
        for _, shape in parts:
            layers: list[Callable] = []
            if args.cnn and len(shape) == 3 and min(shape[:2]) >= 3:
                for channels, kernel, stride in LARGE_CNN if min(shape[:2]) >= 36 else SMALL_CNN:
                    layers += [conv(shape[2], channels, (kernel, kernel), stride), nnx.relu]
                    shape = (*((side - kernel) // stride + 1 for side in shape[:2]), channels)
            self.cnns.append(nnx.Sequential(*layers))
            self.size += math.prod(shape)

    def __call__(self, obs: Array) -> Array:
        features = []
        for (start, shape), cnn in zip(self.parts, self.cnns, strict=True):
            part = obs[..., start : start + math.prod(shape)].reshape(-1, *shape)
            features.append(cnn(part).reshape(*obs.shape[:-1], -1))
        return jnp.concatenate(features, axis=-1)


def mlp(args: Args, sizes: list[int], gain: float, rngs: nnx.Rngs) -> nnx.Sequential:
    """Layers of these sizes, from input to output. The last has the given gain and computes in float32."""
    orthogonal = nnx.initializers.orthogonal
    layers: list[Callable] = []
    for inputs, outputs in itertools.pairwise(sizes[:-1]):
        layers.append(nnx.Linear(inputs, outputs, kernel_init=orthogonal(2**0.5), dtype=compute_dtype(args), rngs=rngs))
        layers.append(getattr(nnx, args.activation))
    return nnx.Sequential(*layers, nnx.Linear(sizes[-2], sizes[-1], kernel_init=orthogonal(gain), rngs=rngs))


# ---- Agent ----


def parts_of(env: Env, key: str | None) -> list[Part]:
    return [part for name, part in env.parts.items() if key is None or f"{name}/".startswith(f"{key}/")]


class Actor(nnx.Module):
    """Categorical branches, or a Gaussian whose sample goes through a tanh where the action has bounds."""

    def __init__(self, args: Args, env: Env, rngs: nnx.Rngs):
        outputs = env.num_outputs if env.choices else 2 * env.num_outputs
        self.features = Features(args, parts_of(env, args.policy_obs_key), rngs)
        self.mlp = mlp(args, [self.features.size, *args.actor_sizes, outputs], 0.01, rngs)
        self.branches = env.branches
        self.bounded = env.bounded  # for each continuous action

    def __call__(self, obs: Array) -> distrax.Distribution:
        """The distribution before the tanh. Its ratios equal those after it, and stay finite at the bounds."""
        outputs = self.mlp(self.features(obs))
        if self.branches.sizes:
            return distrax.Independent(distrax.Categorical(self.branches.logits(outputs, obs)), 1)
        mean, scale = jnp.split(outputs, 2, axis=-1)
        return distrax.Independent(distrax.Normal(mean, nnx.softplus(scale) + 1e-3), 1)

    def squash(self, sample: Array) -> Array:
        return sample if self.branches.sizes else jnp.where(np.array(self.bounded), jnp.tanh(sample), sample)

    def entropy(self, distribution: distrax.Distribution, key: Array) -> Array:
        """After the tanh, whose share is estimated from one reparameterised sample."""
        if self.branches.sizes:
            return distribution.entropy()
        log_slope = distrax.Tanh().forward_log_det_jacobian(distribution.sample(seed=key))
        return distribution.entropy() + log_slope.sum(-1, where=np.array(self.bounded))


class Agent(nnx.Module):
    def __init__(self, args: Args, env: Env, rngs: nnx.Rngs):
        self.actor = Actor(args, env, rngs)
        features = Features(args, parts_of(env, args.value_obs_key), rngs)
        self.critic = nnx.Sequential(features, mlp(args, [features.size, *args.critic_sizes, 1], 1.0, rngs))

    def value(self, obs: Array) -> Array:
        return self.critic(obs)[..., 0]


class Decision(NamedTuple):
    memory: None
    action: Array
    sample: Array  # the action before the tanh
    log_prob: Array


class Policy(NamedTuple):
    """All that acting needs. Training, evaluation, video and `load_policy` all act through it."""

    agent: Agent
    obs_stats: Stats | None

    def begin(self, num_envs: int, key: Array) -> None:
        """There is no memory to start."""

    def observe(self, timestep: TimeStep) -> Array:
        """What the networks are given."""
        return normalize(self.obs_stats, timestep.obs)

    def act(self, memory: None, timestep: TimeStep, key: Array, greedy: bool) -> Decision:
        distribution = self.agent.actor(self.observe(timestep))
        sample = distribution.mode() if greedy else distribution.sample(seed=key)
        return Decision(memory, self.agent.actor.squash(sample), sample, distribution.log_prob(sample))


# ---- V-trace ----
# Shapes: T steps in a trajectory, B environments.


class Transition(NamedTuple):
    timestep: TimeStep
    next_timestep: TimeStep  # what the step led to, before any reset
    sample: Array  # the action before the tanh
    log_prob: Array  # under the actor's weights
    reward: Array
    terminated: Array  # the task ended, so there is nothing to bootstrap from
    done: Array  # the episode ended, by termination or at a time limit


def vtrace_errors(
    td_error: Array, decay: Array, ratio: Array, rho_clip: float = 1.0, c_clip: float = 1.0
) -> tuple[Array, Array]:
    """V-trace's target minus V (Espeholt et al. 2018), at each step and at the step after. All arrays are [T, B].

    decay is gamma times lambda, and 0 where an episode ends. ratio is the learner's probability over the actor's.
    """

    def accumulate(later: Array, step: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        delta, trace = step
        error = delta + trace * later
        return error, (error, later)

    delta = jnp.minimum(rho_clip, ratio) * td_error
    trace = jnp.minimum(c_clip, ratio) * decay
    return jax.lax.scan(accumulate, jnp.zeros_like(delta[0]), (delta, trace), reverse=True)[1]


def vtrace(args: Args, steps: Transition, value: Array, next_value: Array, ratio: Array) -> tuple[Array, Array]:
    """Value targets and policy advantages [T, B]. next_value[t] is V of the state step t led to."""
    td_error = steps.reward + args.gamma * next_value * ~steps.terminated - value
    decay = args.gamma * args.vtrace_lambda * ~steps.done
    error, next_error = vtrace_errors(td_error, decay, ratio, args.rho_clip, args.c_clip)
    # The advantage looks ahead to the next target, V + error, but never into the next episode.
    trust = args.vtrace_lambda if args.adv_mode == "acme" else 1.0
    advantage = jnp.minimum(args.pg_rho_clip, ratio) * (td_error + args.gamma * trust * next_error * ~steps.done)
    return jax.lax.stop_gradient((value + error, advantage))


def next_values(value_of: Callable, steps: Transition, value: Array) -> Array:
    """V [T, B] of what each step led to. Short of a time limit, which is rare, that is the next step's value."""
    last = value_of(jax.tree.map(lambda x: x[-1:], steps.next_timestep))
    shifted = jnp.concatenate([jax.lax.stop_gradient(value[1:]), last])
    return jax.lax.cond((steps.done & ~steps.terminated).any(), value_of, lambda _: shifted, steps.next_timestep)


def impala_loss(agent: Agent, args: Args, state: TrainState, steps: Transition, key: Array) -> tuple[Array, Metrics]:
    """The loss of whole trajectories [T, B] on this device, with targets from today's weights."""
    obs = state.policy.observe(steps.timestep)
    distribution = agent.actor(obs)
    value = agent.value(obs)
    frozen = jax.lax.stop_gradient(agent)
    next_value = next_values(lambda timestep: frozen.value(state.policy.observe(timestep)), steps, value)
    log_prob = distribution.log_prob(steps.sample)
    log_ratio = log_prob - steps.log_prob
    ratio = jnp.exp(log_ratio)
    target, advantage = vtrace(args, steps, value, next_value, ratio if args.vtrace else jnp.ones_like(ratio))

    policy_loss = -(advantage * log_prob).mean()
    value_loss = ((value - target) ** 2).mean()
    entropy = agent.actor.entropy(distribution, key).mean()
    loss = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
    return loss, {
        "losses/total_loss": loss,
        "losses/policy_loss": policy_loss,
        "losses/value_loss": value_loss,
        "losses/entropy": entropy,
        "losses/approx_kl": (ratio - 1 - log_ratio).mean(),
        "losses/clipfrac": (ratio > args.rho_clip + 1e-4).mean(),  # rounding alone does not count
        "losses/explained_variance": 1 - moments(target - value)[1] / moments(target)[1],
        "charts/rho": ratio.mean(),
        "charts/value_mean": value.mean(),
    }


def gradients(agent: Agent, args: Args, state: TrainState, steps: Transition, key: Array) -> tuple[Agent, Metrics]:
    """The loss's gradient and metrics over all devices."""
    grads, metrics = jax.grad(impala_loss, has_aux=True)(agent, args, state, steps, key)
    return over_devices(jax.lax.pmean, (grads, metrics))


def optimizer(args: Args, learning_rate: Array | float) -> optax.GradientTransformation:
    """On all weights as one vector, which takes fewer kernels. Drop `flatten` for a rule that needs their shapes."""
    clip = optax.clip_by_global_norm(math.inf if args.max_grad_norm is None else args.max_grad_norm)
    return optax.flatten(optax.chain(clip, optax.adam(learning_rate)))


# ---- One update ----

XLA_OPTIONS: dict[str, Any] = {}  # for compiling the update, by backend


class Actors(NamedTuple):
    """The state with a row per environment, which is split over the devices."""

    envs: Envs
    discounted_return: Array


class TrainState(NamedTuple):
    policy: Policy
    history: Actor  # a ring of the actor's last actor_lag + 1 weights
    opt_state: optax.OptState
    return_stats: Stats
    actors: Actors
    key: Array
    updates: Array


class Rollout(NamedTuple):
    envs: Envs
    steps: Transition  # [T, B]
    metrics: Metrics


class Learner(NamedTuple):
    agent: Agent
    opt_state: optax.OptState


def init(args: Args, env: Env, key: Array) -> TrainState:
    key, agent_key, env_key = jax.random.split(key, 3)
    agent = Agent(args, env, nnx.Rngs(agent_key))
    obs_stats = Stats.initial(env.obs_size, exempt=env.mask) if args.norm_obs else None
    envs = jax.vmap(env.start)(jax.random.split(env_key, args.num_envs))
    return TrainState(
        policy=Policy(agent, obs_stats),
        history=jax.tree.map(lambda x: jnp.zeros((args.actor_lag + 1, *x.shape), x.dtype), agent.actor),
        opt_state=optimizer(args, 0.0).init(agent),
        return_stats=Stats.initial(),
        actors=Actors(envs, discounted_return=jnp.zeros(args.num_envs)),
        key=key,
        updates=jnp.int32(0),
    )


def rollout(args: Args, env: Env, state: TrainState, key: Array) -> Rollout:
    """Act for T steps with the weights of actor_lag updates ago."""
    slot = jnp.maximum(state.updates - args.actor_lag, 0) % (args.actor_lag + 1)
    policy = nnx.clone(state.policy)
    policy.agent.actor = jax.tree.map(lambda ring: ring[slot], state.history)

    def step(envs: Envs, keys: Array) -> tuple[Envs, Transition]:
        action_key, env_key = keys
        decision = policy.act(None, envs.timestep, action_key, greedy=False)
        next_envs, outcome = step_envs(env, envs, decision.action, env_key)
        transition = Transition(
            timestep=envs.timestep,
            next_timestep=outcome.final,
            sample=decision.sample,
            log_prob=decision.log_prob,
            reward=outcome.reward,
            terminated=outcome.terminated if args.bootstrap_timeouts else outcome.done,
            done=outcome.done,
        )
        return next_envs, transition

    begin_key, key = jax.random.split(key)
    envs = begin_rollout(env, state.actors.envs, args.num_steps, begin_key)
    envs, steps = jax.lax.scan(step, envs, jax.random.split(key, (args.num_steps, 2)))
    envs, metrics = end_rollout(env, envs)
    return Rollout(envs, steps, metrics)


def learn(args: Args, state: TrainState, steps: Transition, key: Array) -> tuple[Learner, Metrics]:
    """Epochs of gradient steps on minibatches of whole trajectories."""
    remaining = 1 - state.updates / float(num_updates(args))
    learning_rate = args.learning_rate * remaining if args.anneal_lr else args.learning_rate

    def train_step(learner: Learner, draw: tuple[Array, Array]) -> tuple[Learner, Metrics]:
        rows, key = draw
        grads, metrics = gradients(learner.agent, args, state, jax.tree.map(lambda x: x[:, rows], steps), key)
        changes, opt_state = optimizer(args, learning_rate).update(grads, learner.opt_state, learner.agent)
        return Learner(optax.apply_updates(learner.agent, changes), opt_state), metrics

    order_key, key = jax.random.split(key)
    rows = jnp.tile(jnp.arange(steps.reward.shape[1]), (args.update_epochs, 1))
    rows = jax.random.permutation(order_key, rows, axis=1, independent=True)
    rows = rows.reshape(args.update_epochs * args.num_minibatches, -1)
    learner = Learner(state.policy.agent, state.opt_state)
    learner, history = jax.lax.scan(train_step, learner, (rows, jax.random.split(key, len(rows))))
    return learner, jax.tree.map(jnp.mean, history) | {"charts/learning_rate": learning_rate}


def update(args: Args, env: Env, state: TrainState) -> tuple[TrainState, Metrics]:
    """Act with stale weights, then learn. Every entry of the metrics is logged."""
    key, device_key = jax.random.split(state.key)
    act_key, learn_key = jax.random.split(jax.random.fold_in(device_key, device_index()))
    slot = state.updates % (args.actor_lag + 1)
    history = jax.tree.map(lambda ring, x: ring.at[slot].set(x), state.history, state.policy.agent.actor)
    state = state._replace(history=history)
    envs, steps, metrics = rollout(args, env, state, act_key)

    return_stats = state.return_stats
    discounted_return = state.actors.discounted_return
    if args.norm_reward:
        discounted_return, returns = running_returns(discounted_return, steps.reward, steps.done, args.gamma)
        return_stats = return_stats.update(returns)
        steps = steps._replace(reward=steps.reward / jnp.sqrt(return_stats.variance + 1e-8))
    learner, losses = learn(args, state, steps, learn_key)

    # The statistics move only now, so acting and learning saw the same inputs.
    obs_stats = state.policy.obs_stats.update(steps.timestep.obs) if state.policy.obs_stats else None
    metrics |= losses
    state = state._replace(
        policy=Policy(learner.agent, obs_stats),
        opt_state=learner.opt_state,
        return_stats=return_stats,
        actors=Actors(envs, discounted_return),
        key=key,
        updates=state.updates + 1,
    )
    return state, metrics


# ==== The fold ====
# What follows is the same in every script, and a fork does not edit it. It calls `Policy`, `init` and `update`,
# saves the TrainState, and logs the metrics. The algorithm uses these names from it:
#
#   Env               obs_size; parts, a Part(start, shape) for each entry of the flat observation; num_outputs;
#                     choices, the sizes of the discrete branches, or none if actions are floats in [-1, 1];
#                     branches.logits(outputs, obs), with -inf for what is illegal; start(key), a new episode
#   TimeStep          obs, age (0 at an episode's first step), prev_action and prev_reward (zeros there)
#   Envs              episodes in progress, whose `timestep` is the one to act on, and whose `params` may vary
#   Outcome           of an action: reward, terminated, done, and final, the TimeStep before any reset
#   step_envs         steps Envs and restarts those that end, between begin_rollout and end_rollout
#   Stats             a running mean and variance, for normalize(stats, obs) and for running_returns
#   moments           mean and variance over all devices; over_devices(jax.lax.pmean, x) is any such reduction
#   require           refuses bad arguments with a message, as does require_multiple
#   compute_dtype     --compute-dtype, with auto resolved

# ---- Rollouts (repeated) ----


class Pool(NamedTuple):
    """Fresh worlds, made in one batch for a rollout where a reset is expensive."""

    worlds: Envs
    used: Array


def begin_rollout(env: Env, envs: Envs, num_steps: int, key: Array) -> Envs:
    num_envs = len(envs.episode_return)
    envs = envs._replace(tally=optax.tree.zeros_like(envs.tally))
    if not env.abilities.steps_per_world or envs.params:  # a pool's worlds would not have those
        return envs
    size = num_envs * num_steps // env.abilities.steps_per_world + 8
    worlds = jax.vmap(env.start)(jax.random.split(key, size))
    return envs._replace(pool=Pool(worlds._replace(tally=None), used=jnp.int32(0)))


def step_envs(env: Env, envs: Envs, action: Array, key: Array) -> tuple[Envs, Outcome]:
    step_keys, reset_keys = jax.random.split(key, (2, len(action)))
    stepped, outcome = jax.vmap(env.advance)(step_keys, envs._replace(pool=None), action)

    if pool := envs.pool:
        turn = (pool.used + jnp.cumsum(outcome.done) - 1) % len(pool.worlds.episode_return)
        source = jnp.where(outcome.done, turn, -1)
        rows = (env.replace_rows or replace_rows)(stepped._replace(tally=None), pool.worlds, source)
        pool = pool._replace(used=pool.used + outcome.done.sum(dtype=jnp.int32))
    else:
        # A CPU skips the resets when no episode has ended. A GPU would have to wait for the host to decide that.
        restart = partial(jax.vmap(env.restart_if), outcome.done, reset_keys)
        only_if_any = partial(jax.lax.cond, outcome.done.any(), restart, lambda rows: rows)
        rows = jax.lax.platform_dependent(stepped, cpu=only_if_any, default=restart)
    return rows._replace(tally=stepped.tally, pool=pool), outcome._replace(final=stepped.timestep)


def replace_rows(tree: Any, fresh: Any, source: Array) -> Any:
    """Row i becomes row source[i] of `fresh`, unless that is -1. Rows are large and few change, so no other is read."""
    chunk = math.ceil(len(source) / 64)
    changed = jnp.nonzero(source >= 0, size=len(source) + chunk, fill_value=len(source))[0]

    def rewrite(index: Array, tree: Any) -> Any:
        rows = changed[index * chunk + jnp.arange(chunk)]
        return jax.tree.map(lambda old, new: old.at[rows].set(new[source[rows]], mode="drop"), tree, fresh)

    return jax.lax.fori_loop(0, ((source >= 0).sum() + chunk - 1) // chunk, rewrite, tree)


def end_rollout(env: Env, envs: Envs) -> tuple[Envs, Metrics]:
    metrics = episode_metrics(env, envs.tally.episodes)
    if envs.pool:
        reused = jnp.maximum(envs.pool.used - len(envs.pool.worlds.episode_return), 0)
        metrics["charts/reused_worlds"] = over_devices(jax.lax.psum, reused)
    return envs._replace(pool=None), metrics


def running_returns(start: Array, reward: Array, done: Array, gamma: float) -> tuple[Array, Array]:
    """The discounted return so far: to carry on [B], and at each step [T, B]."""

    def accumulate(total: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        reward, done = step
        total = gamma * total + reward
        return jnp.where(done, 0.0, total), total

    return jax.lax.scan(accumulate, start, (reward, done))


# ---- Episodes (repeated) ----

Metrics = dict[str, Any]
AXIS = "devices"
MAX_EPISODE_STEPS = 200_000  # for whatever waits for an episode's end; twice Craftax's limit


class TimeStep(NamedTuple):
    stored: Any  # the observation, perhaps packed
    age: Array
    prev_action: Array
    prev_reward: Array

    @property
    def obs(self) -> Array:
        return jnp.concatenate([unpack(piece) for piece in jax.tree.leaves(self.stored)], axis=-1)


def unpack(piece: Array) -> Array:
    """As float32. An int8 holds eight bits, and a uint8 is a pixel."""
    if piece.dtype == jnp.int8:  # on a CPU, looking bytes up is faster than shifting their bits
        table = jnp.unpackbits(jnp.arange(256, dtype=jnp.uint8)[:, None], axis=1)
        return jax.lax.collapse(jnp.float32(table)[piece.view(jnp.uint8)], -2)
    return jnp.float32(piece / 255 if piece.dtype == jnp.uint8 else piece)


class Tally(NamedTuple):
    """What each environment went through in this update. The training loop reads it."""

    steps: Array
    faults: dict[str, Array]  # whether each thing that must end the run has happened
    episodes: Stats  # of those that ended: return, length, extras

    def playing(self) -> Array:
        """Whether the first episode is still to be waited for."""
        return (self.episodes.count == 0) & (self.steps < MAX_EPISODE_STEPS)

    def all_faults(self) -> dict[str, Array]:
        endless = (self.episodes.count == 0) & ~self.playing()
        return self.faults | {f"an episode that is not over after {MAX_EPISODE_STEPS:,} steps": endless}


class Envs(NamedTuple):
    timestep: TimeStep
    state: Any
    episode_return: Array
    tally: Any
    pool: Any = None
    params: dict[str, Array] | None = None  # these replace the environment's own, by name


class Outcome(NamedTuple):
    reward: Array
    terminated: Array
    done: Array
    final: Any = None  # the TimeStep that the action led to, before any reset


@jax.tree_util.register_static
class Part(NamedTuple):
    """Where one entry of an observation starts in the flat vector, and its shape."""

    start: int
    shape: tuple[int, ...]


class Branches(NamedTuple):
    """The discrete choices that make an action, and where the observation says which are legal."""

    sizes: tuple[int, ...]
    mask_starts: tuple[int, ...] | None  # of each branch's values

    def logits(self, outputs: Array, obs: Array) -> Array:
        """[..., num_outputs] -> [..., branches, widest branch], with -inf where illegal."""
        exists = np.arange(max(self.sizes)) < np.array(self.sizes)[:, None]
        legal = obs[..., np.array(self.mask_starts)[:, None] + exists.cumsum(1) - 1] > 0 if self.mask_starts else True
        return jnp.where(exists & legal, outputs.reshape(*outputs.shape[:-1], *exists.shape), -jnp.inf)


class Stats(NamedTuple):
    """A running mean and variance. The count is a float, so it never wraps."""

    count: Array  # type: ignore[assignment]
    mean: Array
    variance: Array
    exempt: Part | None = None  # from `normalize`

    @staticmethod
    def initial(*shape: int, exempt: Part | None = None) -> Stats:
        return Stats(jnp.zeros(()), jnp.zeros(shape), jnp.ones(shape), exempt)

    def update(self, x: Array) -> Stats:
        """Take in the batches [..., *shape] of all devices."""
        x = x.reshape(-1, *self.mean.shape)
        return self.merge(over_devices(jax.lax.psum, jnp.float32(len(x))), *moments(x, axis=0))

    def merge(self, count: Array, mean: Array, variance: Array | float) -> Stats:
        share = count / jnp.maximum(self.count + count, 1)
        shift = mean - self.mean
        variance = (1 - share) * (self.variance + share * shift**2) + share * variance
        return Stats(self.count + count, self.mean + share * shift, jnp.asarray(variance), self.exempt)


def normalize(stats: Stats | None, x: Array) -> Array:
    if stats is None:
        return x
    scaled = jnp.clip((x - stats.mean) / jnp.sqrt(stats.variance + 1e-8), -10, 10)
    if stats.exempt is None:
        return scaled
    offset = np.arange(x.shape[-1]) - stats.exempt.start
    return jnp.where((offset >= 0) & (offset < math.prod(stats.exempt.shape)), x, scaled)


def over_devices(reduce: Callable, x: Any, **options: Any) -> Any:
    """A collective such as jax.lax.pmean. Outside shard_map it does nothing."""
    return reduce(x, AXIS, **options) if AXIS in jax.sharding.get_abstract_mesh().manual_axes else x


def device_index() -> Array | int:
    return over_devices(lambda _, axis: jax.lax.axis_index(axis), 0)


def moments(x: Array, axis: int | None = None) -> tuple[Array, Array]:
    mean = over_devices(jax.lax.pmean, x.mean(axis))
    return mean, over_devices(jax.lax.pmean, ((x - mean) ** 2).mean(axis))


def not_finite(tree: Any) -> Array:
    return ~jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(tree)]).all()


def episode_metrics(env: Env, episodes: Stats, where: Array | bool = True) -> Metrics:
    """Means over the episodes of some environments, on all devices. NaN if there is none."""
    weights = (episodes.count * where)[..., None]

    def total(x: Array | float) -> Array:
        return over_devices(jax.lax.psum, (weights * x).sum(range(weights.ndim - 1), where=weights > 0))

    count = total(1.0)[0]
    means = total(episodes.mean) / count
    stds = jnp.sqrt(total(episodes.variance + (episodes.mean - means) ** 2) / count)
    metrics = dict(zip(("charts/episodic_return", "charts/episodic_length", *env.extras), means, strict=True))
    metrics |= {"charts/episodes": count, "charts/episodic_return_std": stds[0], "charts/episodic_length_std": stds[1]}
    if env.abilities.max_return:
        metrics["charts/score"] = 100 * means[0] / env.abilities.max_return
    if rates := [metrics[name] for name in env.extras if name.startswith("Achievements/")]:
        metrics["charts/crafter_score"] = jnp.expm1(jnp.log1p(jnp.array(rates)).mean())  # Hafner 2021
    return metrics


# ---- Environments (repeated) ----


class Abilities(NamedTuple):
    """What an environment may state, each as an attribute of this name."""

    binary_observations: int = 0  # this many leading observation values are always 0 or 1, and are stored as bits
    steps_per_world: int = 0  # a reset is expensive, so worlds are made in a batch, one for this many steps
    max_return: float = 0  # the return that is a score of 100
    on_host: bool = False  # a batch steps outside JAX, and `restart(state)` gives an ended episode's successor
    tile_map: tuple[int, ...] = ()  # the observation starts with a map [height, width, channels]
    facing: int = 0  # where it says which way the agent, at the map's centre, faces


class Step(NamedTuple):
    obs: Any
    state: Any
    reward: Array
    terminated: Array
    done: Array
    info: Any


def gymnax_step(env: Any, limit: int, key: Array, state: Any, action: Any, params: Any) -> Step:
    """One step without a reset, of an environment or a wrapper written for gymnax 1.1 or 0.x."""
    base = import_module("gymnax.environments.environment").Environment
    overrides = {name for name in dir(base) if getattr(type(env), name, None) is not getattr(base, name)}
    if overrides & {"is_terminal", "is_terminated"} == {"is_terminal"}:
        env.is_terminated = env.is_terminal  # for the `discount` that such an environment inherits
        limit = 0 if limit == 1 else limit  # 1 is inherited too
    if "step" in overrides:
        obs, state, reward, terminated, *truncated, info = env.step(key, state, action, params)
        if truncated:
            obs = optax.tree.where(jnp.any(terminated) | jnp.any(truncated[0]), info["final_observation"], obs)
    else:
        obs, state, reward, terminated, info = env.step_env(key, state, action, params)
        timed = "is_truncated" in overrides or (limit and hasattr(state, "time"))
        truncated = [env.is_truncated(state, params)] if timed else []
    if not truncated or "is_terminated" in vars(env):
        notice(f"Note: {type(env).__name__} follows gymnax 0.x, so its own time limits count as deaths.")
    elif limit == 1:
        notice("Note: episodes end after one step, as max_steps_in_episode is 1, gymnax's default.")
    return Step(obs, state, reward, terminated, jnp.logical_or(terminated, sum(truncated)), info)


def craftax_adapter(env: Any, params: Any) -> tuple[Callable, Abilities]:
    """The step and the abilities of Craftax, or of a subclass or a wrapper of it."""
    full = hasattr(env.static_env_params, "num_levels")
    achievements = import_module("craftax.craftax.constants" if full else "craftax.craftax_classic.constants")
    resets = env.step.__qualname__ == "EnvironmentAutoReset.step"

    def step(key: Array, state: Any, action: Any, params: Any) -> Step:
        endless = params.replace(max_timesteps=2**31 - 1)  # Craftax calls a timeout death, so we keep the time
        obs, state, reward, terminated, info = (env.step_env if resets else env.step)(key, state, action, endless)
        world = state
        while hasattr(world, "env_state"):
            world = world.env_state
        for each in achievements.Achievement:  # its own report is empty at a timeout
            name = f"Achievements/{each.name.lower()}"
            info[name] = jnp.maximum(info.get(name, 0), 100.0 * world.achievements[each.value])
        return Step(obs, state, reward, terminated, terminated | (world.timestep >= params.max_timesteps), info)

    abilities = Abilities(steps_per_world=160 if full else 96, max_return=226 if full else 22)
    size, tile_map, facing = (8268, (9, 11, 83), 8248) if full else (1345, (7, 9, 21), 1339)
    if getattr(env.observation_space(params), "shape", None) == (size,):  # the symbolic view
        abilities = abilities._replace(binary_observations=math.prod(tile_map), tile_map=tile_map, facing=facing)
    return step, abilities


def nested(space: Any) -> Any:
    """A Dict or a Tuple space as a dict or a tuple of plain spaces."""
    if isinstance(inner := getattr(space, "spaces", None), dict):
        return {name: nested(each) for name, each in inner.items()}
    return space if inner is None else tuple(map(nested, inner))


def encode(space: Any, obs: Any) -> dict[str, Array]:
    """An observation's entries, by name. Integers are one-hot, and pixels stay uint8."""
    if isinstance(space, dict | tuple):
        keys = space if isinstance(space, dict) else range(len(space))
        return {f"{key}/{name}".rstrip("/"): x for key in keys for name, x in encode(space[key], obs[key]).items()}
    found, stated = ([size for size in shape if size != 1] for shape in (np.shape(obs), space.shape))
    if math.prod(found) != math.prod(stated) or (found != stated and min(len(found), len(stated)) > 1):
        raise ValueError(f"an observation has shape {np.shape(obs)}, but its space says {space.shape}")
    x = jnp.asarray(obs).reshape(space.shape)
    if hasattr(space, "n"):
        return {"": jax.nn.one_hot(x - getattr(space, "start", 0), space.n, dtype=jnp.float32)}
    if space.dtype == np.uint8 and np.max(space.high) == 255:
        return {"": x if x.dtype == jnp.uint8 else x / 255}
    return {"": jnp.float32(x)}


def is_bounded(box: Any) -> np.ndarray:
    """For each value of a Box. A huge bound stands for none."""
    return np.broadcast_to(np.float64(box.high) / 2 - np.float64(box.low) / 2 < 5e8, box.shape)


def decode(space: Any, action: Array) -> Array:
    """An action as a plain space takes it, and always inside that space."""
    if hasattr(space, "n"):
        return action[0] + getattr(space, "start", 0)
    whole = not jnp.issubdtype(space.dtype, jnp.floating)
    limits: Any = jnp.iinfo(jnp.int32) if whole else jnp.finfo(jnp.float32)
    low, high = (np.float64(bound).clip(limits.min, limits.max) for bound in (space.low, space.high))
    centre = np.where(is_bounded(space), (high + low) / 2, np.clip(0, low, high))
    radius = np.where(is_bounded(space), (high - low + whole) / 2, 1)
    x = centre + radius * action.reshape(space.shape)
    return jnp.clip((x.round() if whole else x).astype(limits.dtype), *np.array([low, high], limits.dtype))


class Env:
    """One environment of any library, as pure functions. It never resets by itself.

    Observations are flat float32 vectors. Actions are vectors too: an integer for each discrete
    branch, or floats for which [-1, 1] spans the bounds.
    """

    replace_rows: Callable | None = None  # set if `accelerate` has put kernels in place of methods

    def __init__(self, env_id: str, env: Any, params: Any):
        self.id = env_id
        self.source = env, params
        step: Callable = partial(gymnax_step, env, getattr(params, "max_steps_in_episode", 0))
        abilities = Abilities()
        if hasattr(env, "static_env_params") and hasattr(params, "day_length"):
            step, abilities = craftax_adapter(env, params)
        self.abilities = Abilities._make(getattr(env, name, x) for name, x in abilities._asdict().items())
        exact = jax.default_matmul_precision("highest")  # a GPU would round the products of physics
        self.raw_reset = jax.jit(exact(lambda key, params=None: env.reset(key, self.varied(params))))
        self.raw_step = jax.jit(exact(lambda *inputs, params=None: step(*inputs, self.varied(params))))
        self.play = jax.jit(partial(play, self), static_argnums=(2, 3))  # here, so that it is freed with the rest
        self.obs_types, state = jax.eval_shape(self.raw_reset, jax.random.key(0))
        self.read_spaces()
        self.trace_step(state)

    def varied(self, params: dict[str, Array] | None) -> Any:
        names = [] if self.abilities.on_host else leaves_by_name(self.source[1])
        for name in params or ():
            require(name in names, f"{self.id} cannot vary {name}. It can vary: {', '.join(names) or 'nothing'}")
        return with_leaves(self.source[1], params) if params else self.source[1]

    def read_spaces(self) -> None:
        env, params = self.source
        self.obs_space = nested(env.observation_space(params))
        entries = jax.eval_shape(partial(encode, self.obs_space), self.obs_types)
        *starts, self.obs_size = itertools.accumulate((x.size for x in entries.values()), initial=0)
        self.parts = {name: Part(start, x.shape) for start, (name, x) in zip(starts, entries.items(), strict=True)}
        self.pixels = [x.dtype == jnp.uint8 for x in entries.values()]

        self.action_space = nested(env.action_space(params))
        spaces = jax.tree.leaves(self.action_space)
        self.choices = tuple(int(space.n) for space in spaces if hasattr(space, "n") and not space.shape)
        if len(self.choices) != len(spaces) and not all(hasattr(space, "low") for space in spaces):
            raise TypeError("its actions must be all Discrete or all Box, alone or in a Tuple or a Dict")
        self.bounded = () if self.choices else tuple(x for space in spaces for x in is_bounded(space).ravel().tolist())
        self.num_outputs = len(self.choices) * max(self.choices) if self.choices else len(self.bounded)
        self.no_action = np.zeros(len(self.choices) or self.num_outputs, np.int32 if self.choices else np.float32)
        masks = {
            name: part for name, part in self.parts.items() if self.choices and name.split("/")[0] == "action_mask"
        }
        self.mask = Part(min(masks.values()).start, (sum(self.choices),)) if masks else None
        self.branches = Branches(self.choices, self.mask_starts(masks) if masks else None)

    def mask_starts(self, masks: dict[str, Part]) -> tuple[int, ...]:
        """A nested mask matches the actions by name. A flat one follows their space's order."""
        ends = {name: part.start for name, part in masks.items()}
        starts = {}
        for name, choices in encode(self.action_space, self.decode(jnp.array(self.no_action))).items():
            entry = next((x for x in masks if f"action_mask/{name}/".startswith(f"{x}/")), min(masks))
            starts[name.replace("/", ".")] = ends[entry]
            ends[entry] += choices.size
        if ends != {name: start + math.prod(shape) for name, (start, shape) in masks.items()}:
            raise TypeError(f"its action_mask must have {sum(self.choices)} values, flat or nested as its actions are")
        return tuple(starts[name.replace("/", ".")] for name in leaves_by_name(self.action_space))

    def trace_step(self, first: Any) -> None:
        """Show faults before anything compiles, and find the types that the state settles on."""
        self.state_types = first
        action = jax.eval_shape(self.decode, self.no_action)
        for _ in range(32):  # an integer 0 from a reset may take some steps to become a float
            before = self.state_types
            step = jax.eval_shape(self.raw_step, jax.random.key(0), before, action)
            if jax.tree.map(jnp.shape, first) != jax.tree.map(jnp.shape, step.state):
                raise TypeError("its state must have the same fields and shapes after a reset and after a step")
            self.state_types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), step.state)
            if jax.tree.leaves(before) == jax.tree.leaves(self.state_types):
                break
        else:
            raise TypeError("the types of its state change at every step")
        jax.eval_shape(self.encode, step.obs)
        self.info_names = [name for name in step.info if "/" in name or name == "success"]
        self.extras = tuple("charts/success_rate" if name == "success" else name for name in self.info_names)
        scalars = {"reward": step.reward, "ending": step.done} | {name: step.info[name] for name in self.info_names}
        for name, x in scalars.items():
            if x.size != 1:
                raise TypeError(f"its {name} must be one number, but has shape {x.shape}")

    def encode(self, obs: Any) -> Array:
        entries = encode(self.obs_space, obs)
        return jnp.concatenate([unpack(entries[name]).ravel() for name in self.parts])

    def decode(self, action: Array) -> Any:
        spaces, structure = jax.tree.flatten(self.action_space)
        ends = np.cumsum([math.prod(space.shape) for space in spaces])
        return jax.tree.unflatten(structure, map(decode, spaces, jnp.split(action, ends[:-1])))

    def random_action(self, key: Array) -> Array:
        if self.choices:
            return jax.random.randint(key, self.no_action.shape, 0, np.array(self.choices), jnp.int32)
        return jax.random.uniform(key, self.no_action.shape, jnp.float32, minval=-1)

    def pack(self, obs: Array) -> list[Array]:
        """An observation as `unpack` reads it: on Craftax, in 4% of the space. A false claim of bits gives NaN."""
        if self.abilities.binary_observations > 8:
            bits, rest = jnp.split(obs, [(self.abilities.binary_observations - 1) // 8 * 8])
            return [jnp.packbits(bits > 0).view(jnp.int8), jnp.where(((bits == 0) | (bits == 1)).all(), rest, jnp.nan)]
        entries = jnp.split(obs, [part.start for part in self.parts.values()][1:])
        return [jnp.uint8(jnp.round(255 * x)) if pixels else x for x, pixels in zip(entries, self.pixels, strict=True)]

    def typed(self, state: Any) -> Any:
        return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), state, self.state_types)

    def reset(self, key: Array, ended: Any = None, params: dict | None = None) -> tuple[Array, Any]:
        restarts = self.abilities.on_host and ended is not None
        obs, state = self.source[0].restart(ended) if restarts else self.raw_reset(key, params)
        return self.encode(obs), self.typed(state)

    def step(self, key: Array, state: Any, action: Array, params: dict | None = None) -> Step:
        step = self.raw_step(key, state, self.decode(action), params=params)
        reward, terminated, done = (jnp.float32(x).reshape(()) for x in (step.reward, step.terminated, step.done))
        extras = jnp.array([step.info[name].reshape(()) for name in self.info_names], jnp.float32)
        return Step(self.encode(step.obs), self.typed(step.state), reward, terminated > 0, done > 0, extras)

    def faults(self, timestep: TimeStep, reward: Array) -> dict[str, Array]:
        claim = ", or a value that is not among its binary_observations" if self.abilities.binary_observations else ""
        faults = {f"NaN or infinity in the observation{claim}": not_finite(timestep.stored)}
        faults["NaN or infinity in the reward"] = not_finite(reward)
        if self.mask:
            logits = self.branches.logits(jnp.zeros(self.num_outputs), timestep.obs)
            faults["an action_mask that allows nothing"] = not_finite(logits.max(-1))
        return faults

    def start(self, key: Array, ended: Any = None, params: dict | None = None) -> Envs:
        """A new episode, as the scripts keep it."""
        obs, state = self.reset(key, ended, params)
        timestep = TimeStep(self.pack(obs), jnp.int32(0), jnp.asarray(self.no_action), jnp.float32(0))
        tally = Tally(jnp.int32(0), self.faults(timestep, jnp.float32(0)), Stats.initial(2 + len(self.extras)))
        return Envs(timestep, state, jnp.float32(0), optax.tree.zeros_like(tally), params=params)

    def advance(self, key: Array, envs: Envs, action: Array) -> tuple[Envs, Outcome]:
        """A step of such an episode."""
        action = action.astype(self.no_action.dtype)
        step = self.step(key, envs.state, action, envs.params)
        timestep = TimeStep(self.pack(step.obs), envs.timestep.age + 1, action, step.reward)
        episode_return = envs.episode_return + step.reward
        figures = jnp.where(step.done, jnp.hstack([episode_return, timestep.age, step.info]), 0)
        faults = jax.tree.map(jnp.logical_or, envs.tally.faults, self.faults(envs.timestep, step.reward))
        tally = Tally(envs.tally.steps + 1, faults, envs.tally.episodes.merge(step.done, figures, 0.0))
        envs = Envs(timestep, step.state, episode_return, tally, params=envs.params)
        return envs, Outcome(step.reward, step.terminated, step.done)

    def advance_if(self, wanted: Array, key: Array, envs: Envs, action: Array) -> tuple[Envs, Outcome]:
        """For callers that ignore a result that is not `wanted`. A kernel skips that work."""
        return self.advance(key, envs, action)

    def restart(self, key: Array, envs: Envs) -> Envs:
        return self.start(key, envs.state, envs.params)._replace(tally=envs.tally)

    def restart_if(self, done: Array, key: Array, envs: Envs) -> Envs:
        return optax.tree.where(done, self.restart(key, envs), envs)


def gymnax_factory(env_id: str) -> Callable:
    gymnax = import_module("gymnax")

    @wraps(type(gymnax.make(env_id)[0]), updated=())  # so that it has the constructor's signature
    def factory(**options: Any) -> tuple:
        env, params = gymnax.make(env_id, **options)
        env.binary_observations = math.prod(env.obs_shape) if env_id.endswith("MinAtar") else 0
        return env, params

    return factory


def make_craftax(env_id: str) -> tuple:
    library = import_module("craftax.craftax_env")
    env = library.make_craftax_env_from_name(env_id, auto_reset=False)
    return env, env.default_params


def make_brax(name: str, max_steps_in_episode: int = 1000, **options: Any) -> tuple:
    """Brax's own wrappers replay one start and lose the final observation, so this is ours."""
    from gymnax.environments import environment, spaces

    clip = lambda x, **low: jnp.clip(x, *low.values())  # the swimmer uses a keyword that is gone
    vars(import_module("brax.fluid"))["jp"] = SimpleNamespace(**vars(jnp) | {"clip": clip})
    options.setdefault("backend", "generalized" if name == "swimmer" else "positional")

    class Brax(environment.Environment):
        brax = import_module("brax.envs").get_environment(name, **options)

        def reset_env(self, key: Array, params: Any) -> tuple:
            state = self.brax.reset(key)
            return state.obs, (state, jnp.int32(0))

        def step_env(self, key: Array, state: Any, action: Array, params: Any) -> tuple:
            after = self.brax.step(jax.tree.map(lambda x: x, state[0]), action)  # on a copy
            return after.obs, (after, state[1] + 1), after.reward, after.done > 0, {}

        def is_truncated(self, state: Any, params: Any) -> Array:
            return state[1] >= params.max_steps_in_episode

        def observation_space(self, params: Any) -> Any:
            return spaces.Box(-np.inf, np.inf, (self.brax.observation_size,))

        def action_space(self, params: Any) -> Any:
            return spaces.Box(-1.0, 1.0, (self.brax.action_size,))

    return Brax(), environment.EnvParams(max_steps_in_episode)


CRAFTAX_IDS = [f"Craftax{game}-{view}-v1" for game in ("", "-Classic") for view in ("Symbolic", "Pixels")]
REVISION = 2  # of how environments are read. A run keeps the one that it began with
ALIASES = {"craftax": "Craftax-Symbolic-v1", "craftaxclassic": "Craftax-Classic-Symbolic-v1"}


def plain(name: str) -> str:
    return re.sub("[-_]", "", name.lower())


def library_ids(start: str = "") -> list[str]:
    """The ids that need no further package. Brax's are left out unless they can start this way."""
    ids = CRAFTAX_IDS + import_module("gymnax").registered_envs
    if "brax/".startswith(start[:5]):  # it is slow to import
        ids += [f"brax/{name}" for name in import_module("brax.envs")._envs]
    if find_spec("ssl_env"):
        ids += [f"ssl/{name}" for name in import_module("ssl_env").TASKS]
    return ids


def find_env(env_id: str) -> tuple[str, Callable]:
    """The id as its library spells it, and a factory of (env, params) or else of None."""
    if ":" in env_id:
        module, name = env_id.split(":", 1)
        sys.path += [] if os.getcwd() in sys.path else [os.getcwd()]
        return env_id, getattr(import_module(module), name) if name.isidentifier() else lambda: None
    wanted = plain(ALIASES.get(plain(env_id), env_id))
    spelled = next((name for name in library_ids(wanted) if plain(name) == wanted), None)
    if spelled is None:
        return env_id, lambda: None
    library, _, name = spelled.partition("/")
    if name:
        return spelled, partial(make_brax if library == "brax" else import_module("ssl_env").make, name)
    return spelled, partial(make_craftax, spelled) if spelled in CRAFTAX_IDS else gymnax_factory(spelled)


def construct(factory: Callable, options: dict[str, Any]) -> tuple[Any, Any] | None:
    """Give the factory the options that it takes, and set the rest as environment parameters."""
    takes = inspect.signature(factory).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in takes.values())
    given = {name: value for name, value in options.items() if takes_any or name in takes}
    if not (isinstance(made := factory(**given), tuple) and len(made) == 2):
        return None
    env, params = made
    defaults = {name: parameter.default for name, parameter in takes.items()} | getattr(params, "__dict__", {})
    for name, value in options.items():
        require(name in defaults or takes_any, f"--env-kwargs {name} is unknown. There are: {', '.join(defaults)}")
        mistyped = isinstance(value, str) and isinstance(defaults.get(name), int | float)
        require(not mistyped, f"--env-kwargs {name} takes a value like {defaults.get(name)}, not {value!r}")
        params = params if name in given else params.replace(**{name: value})
    return env, params


def make_env(env_id: str, env_kwargs: dict[str, Any] | None = None, revision: int = REVISION) -> Env:
    """The environment that --env-id and --env-kwargs name."""
    truth = {"true": True, "false": False}
    options = {name: truth.get(str(x).lower(), x) for name, x in (env_kwargs or {}).items()}
    with blaming(f"--env-id {env_id} cannot be used", " For more, run benchmark/check_env.py"):
        modern = hasattr(import_module("gymnax.environments.environment").Environment, "is_truncated")
        require(modern, "gymnax is older than 1.1, or popgym-arcade's stable-gymnax has overwritten it. Reinstall it")
        spelled, factory = find_env(env_id)
        made = construct(factory, options)
        if made is None and find_spec("extra_envs"):
            made = import_module("extra_envs").make(env_id, options, revision)
        if made is not None:
            return Env(spelled, *made)
    require(
        ":" not in env_id, f"--env-id {env_id} must return (env, params), or with extra_envs a gymnasium.Env or a robot"
    )
    known = {plain(name): name for name in library_ids()} | ALIASES
    nearest = ", ".join(known[x] for x in difflib.get_close_matches(plain(env_id), known, cutoff=0))
    more = "" if find_spec("extra_envs") else ". The packages extra_envs and ssl_env add more"
    raise UsageError(f"--env-id {env_id} is unknown. The nearest are: {nearest}{more}")


def accelerate(env: Env, mode: str, rows: int | None = None) -> None:
    """Let the package fused_step make a step of this many environments one kernel."""
    with blaming(f"--fused-step {mode} cannot be used"):
        if find_spec("fused_step"):
            import_module("fused_step").accelerate(env, mode, rows, say)
        elif mode != "off":
            require(mode != "on", "--fused-step on needs nnx-rl's package fused_step")
            say("The fused step is not used: it needs nnx-rl's package fused_step.")


# ---- Evaluation (repeated) ----


def play(env: Env, policy: Policy, key: Array, count: int, greedy: bool) -> Tally:
    """One episode in each of `count` environments."""

    def step(carry: tuple[Array, Any, Envs]) -> tuple[Array, Any, Envs]:
        key, memory, envs = carry
        keys = jax.random.split(key, count + 2)
        decision = policy.act(memory, envs.timestep, keys[1], greedy)
        stepped, _ = jax.vmap(env.advance_if)(envs.tally.playing(), keys[2:], envs, decision.action)
        tally = jax.vmap(optax.tree.where)(envs.tally.playing(), stepped.tally, envs.tally)
        return keys[0], decision.memory, stepped._replace(tally=tally)

    keys = jax.random.split(key, count + 2)
    start = keys[0], policy.begin(count, keys[1]), jax.vmap(env.start)(keys[2:])
    _, _, envs = jax.lax.while_loop(lambda carry: carry[2].tally.playing().any(), step, start)
    return envs.tally


def evaluate(env: Env, policy: Policy, episodes: int, seed: int, greedy: bool) -> dict[str, float]:
    """Play whole episodes, at most 256 at a time, on a random stream that training never uses."""
    keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), 2**31), math.ceil(episodes / 256))
    tallies = [env.play(jax.device_get(policy), key, min(episodes, 256), greedy) for key in keys]
    tally = jax.tree.map(lambda *rows: np.concatenate(rows)[:episodes], *tallies)
    raise_faults(tally.all_faults(), "in evaluation")
    metrics = episode_metrics(env, jax.device_put(tally.episodes))
    return {f"eval/{name.removeprefix('charts/')}": float(x) for name, x in metrics.items() if np.isfinite(x)}


def open_run(run_dir: str | Path, name: str = "latest") -> tuple[Args, Env, Policy]:
    """A run's arguments, its environment, and one of its saved policies."""
    args = saved_args(run_dir)
    env = make_env(args.env_id, args.env_kwargs, read_config(run_dir).get("revision", 1))
    return args, env, read_policy(run_dir, jax.eval_shape(partial(init, args, env), jax.random.key(0)).policy, name)


def load_policy(run_dir: str | Path, greedy: bool = True, seed: int = 0) -> Callable:
    """A run's newest policy as `act(obs, first=False, reward=None) -> action`, in the environment's own formats.

    Pass `first=True` with an episode's first observation, and with the others the reward of the last action.
    With a leading axis, `obs` is a batch, and `first` and `reward` may have a value for each row.
    """
    _, env, policy = open_run(run_dir)
    policy = jax.device_put(policy)
    plain_obs, own_action = (getattr(env.source[0], x, lambda x: x) for x in ("plain_obs", "own_action"))
    keys: Any = np.zeros(0)
    last = None

    @jax.jit
    @partial(jax.vmap, in_axes=(None, 0, 0, 0, 0, 0))
    def step(policy: Policy, key: Array, last: Any, obs: Any, first: Array | None, reward: Array) -> tuple:
        key, begin_key, act_key = jax.random.split(key, 3)
        fresh = policy.begin(1, begin_key), jnp.asarray(env.no_action), jnp.int32(0)
        memory, action, age = last if first is None else optax.tree.where(first, fresh, last or fresh)
        timestep = TimeStep(env.encode(obs), age, action, jnp.where(age == 0, 0, reward))
        decision = policy.act(memory, jax.tree.map(lambda x: x[None], timestep), act_key, greedy)
        last = decision.memory, decision.action[0], age + 1
        return key, last, env.decode(decision.action[0]), jnp.isnan(optax.tree.sum(decision))

    def act(obs: Any, first: Any = False, reward: Any = None) -> Any:
        nonlocal keys, last
        obs = jax.tree.map(np.asarray, plain_obs(obs), is_leaf=lambda x: isinstance(x, list))
        batched = jax.tree.leaves(obs)[0].ndim > jax.tree.leaves(env.obs_types)[0].ndim
        obs = obs if batched else jax.tree.map(lambda x: x[None], obs)
        rows = len(jax.tree.leaves(obs)[0])
        require({np.size(first), np.size(reward)} <= {1, rows}, f"`first` and `reward` need {rows} values, or one")
        if rows != len(keys):
            require(last is None or np.all(first), f"the batch had {len(keys)} rows, so {rows} need first=True")
            keys, last = jax.vmap(jax.random.key)(seed + np.arange(rows)), None
        first = np.full(rows, first, bool) if last is None or np.any(first) else None
        keys, now, action, broken = step(policy, keys, last, obs, first, np.full(rows, reward, np.float32))
        causes = "it needs `reward`, or the observation is NaN or allows no action"
        require(not np.any(np.asarray(broken)), f"the policy gave NaN: {causes}")
        last = now
        return own_action(jax.tree.map(lambda x: np.asarray(x)[() if batched else 0], action))

    return act


# ---- Messages (repeated) ----


class UsageError(ValueError):
    """Bad arguments: exit status 2."""


class RunError(RuntimeError):
    """A run that cannot go on: exit status 1."""


class Screen:
    @staticmethod
    def write(text: str) -> None:
        try:
            if jax.process_index() == 0:
                print(text, end="", flush=True)
        except OSError:  # losing the screen never ends a run
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


say = partial(tqdm.write, file=Screen)
notice = cache(say)  # says it only once


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def require(condition: Any, message: str) -> None:
    if not condition:
        raise UsageError(message)


def require_multiple(args: Args, name: str, divisor: int, what: str) -> None:
    value = getattr(args, name)
    nearest = math.ceil(value / divisor) * divisor
    require(value == nearest, f"{flag(name)} {value} must be a multiple of {what} ({divisor}); try {nearest}")


def raise_faults(faults: dict[str, Any], where: str) -> None:
    if found := [name for name, happened in faults.items() if np.any(happened)]:
        raise RunError(f"{'; '.join(found)} {where}")


@contextlib.contextmanager
def blaming(subject: str, advice: str = "") -> Iterator[None]:
    """Turn any failure into one message about its subject."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        last = inspect.trace(0)[-1]
        where = f" ({last.filename}, line {last.lineno})" if advice and last.filename != SCRIPT else ""
        raise UsageError(f"{subject}: {type(error).__name__}: {error}{where}.{advice}") from error


# ---- The run directory (repeated) ----

FORMAT_VERSION = 2
SCRIPT = inspect.getfile(make_env)  # a file, or a notebook's cell
linecache.checkcache(SCRIPT)
SOURCE = "".join(linecache.getlines(SCRIPT)).encode()
BUDGET = "total_timesteps" if hasattr(Args, "total_timesteps") else "total_generations"
PER_START = ("init_from", "stop_after_updates", "distributed", "coordinator_address", "num_processes", "process_id")
MAY_CHANGE = re.compile(  # the flags that a resumed run may change
    "preset|exp_name|run_dir|checkpoint_minutes|snapshot_interval|compute_dtype|fused_step"
    "|eval_(episodes|interval|greedy)|track|wandb_.*|" + "|".join(PER_START)
)


@dataclass
class Progress:
    """Counted on the host, where integers do not wrap."""

    updates: int = 0
    global_step: int = 0
    wall_time: float = 0.0  # seconds of training, without compilation and evaluation


def any_process(*values: int) -> list[int]:
    """The largest of each value over all processes, so that they decide alike."""
    return multihost_utils.process_allgather(np.array(values, np.int32)).max(0).tolist()


def write_file(path: Path, content: bytes) -> None:
    """All or nothing: a kill or a full disk leaves the old file."""
    if jax.process_index() == 0:
        path.parent.mkdir(exist_ok=True)
        with open(path.parent / ".partial", "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)


def leaves_by_name(tree: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(tree)}


def with_leaves(tree: Any, leaves: dict[str, Any]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(tree), (leaves_by_name(tree) | leaves).values())


def write_arrays(path: Path, tree: Any) -> None:
    np.savez(buffer := io.BytesIO(), **leaves_by_name(tree))
    write_file(path, buffer.getvalue())


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    with blaming(f"{path} is damaged"), np.load(path) as file:
        require(file.zip.testzip() is None, f"{path} is damaged: it fails its checksum")
        return dict(file)


def require_fit(path: Path, saved: dict[str, Any], wanted: dict[str, Any]) -> None:
    for name in sorted(saved | wanted):
        found, needed = (getattr(tree.get(name), "shape", "absent") for tree in (saved, wanted))
        require(found == needed, f"{path} is another network: {name} is {found}, not {needed}")


def read_policy(run_dir: str | Path, like: Policy, name: str = "latest") -> Policy:
    path = Path(run_dir, "policies", f"{name}.npz").expanduser()
    require(path.is_file(), f"there is no policy at {path}")
    require_fit(path, saved := read_arrays(path), leaves_by_name(like))
    return with_leaves(like, saved)


def read_config(run_dir: str | Path) -> dict[str, Any]:
    with blaming(f"{run_dir} holds no run, or its config.json is damaged"):
        config = json.loads(Path(run_dir, "config.json").expanduser().read_text())
        version = config["format_version"]
        require(version <= FORMAT_VERSION, f"{run_dir} has format {version}; this script reads up to {FORMAT_VERSION}")
        checksum = zlib.crc32(json.dumps(config["args"]).encode())
    require(config.get("checksum", checksum) == checksum, f"the arguments in {run_dir}/config.json have been changed")
    return config


def saved_args(run_dir: str | Path) -> Args:
    """A flag that the run does not know has its default."""
    saved = read_config(run_dir)["args"]
    unknown = ", ".join(map(flag, sorted(saved.keys() - asdict(Args()).keys())))
    require(not unknown, f"{run_dir} has {unknown}: it is another script's. Use its script.py")
    values: dict[str, Any] = {name: tuple(x) if isinstance(x, list) else x for name, x in saved.items()}
    return Args(**values)


def differences(args: Args, other: Args) -> list[str]:
    """The names of the hyperparameters that differ."""
    ours, theirs = asdict(args), asdict(other)
    return [name for name in ours if ours[name] != theirs[name] and not MAY_CHANGE.fullmatch(name)]


def has_trained(run_dir: Path) -> bool:
    traces = ("metrics.jsonl", "seed-*/metrics.jsonl", "*/*.npz")
    written = (path.stat().st_size for pattern in traces for path in run_dir.glob(pattern))
    return (run_dir / "config.json").is_file() and any(written)


def find_run_dir(args: Args) -> Path:
    """A new directory, or that of a run with these hyperparameters."""
    name = re.sub(r"[^\w.-]+", "-", f"{args.env_id}__{args.exp_name}").encode()[:150].decode(errors="ignore")
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
    path = Path(args.run_dir or f"runs/{name}__{args.seed}__{stamp}").expanduser().resolve()
    occupied = path.is_file() or (path.is_dir() and {*os.listdir(path)} - {".lock", ".partial"})
    require(not occupied or (path / "config.json").exists(), f"--run-dir {path} holds other files and no run")
    if has_trained(path):
        saved = saved_args(path)
        done = [int(x.stem) for folder in (path, *path.glob("seed-*")) for x in checkpoints(folder)]
        if num_updates(args) >= max(done, default=num_updates(saved)):  # then the budget may change
            saved = replace(saved, **{BUDGET: getattr(args, BUDGET)})
        changed = [f"{flag(x)} {getattr(saved, x)} (not {getattr(args, x)})" for x in differences(args, saved)]
        require(not changed, f"the run in {path} has {', '.join(changed)}. Leave that out, or name a new --run-dir")
    return path


@contextlib.contextmanager
def locked(run_dir: Path) -> Iterator[None]:
    """The system frees the lock of a killed process."""
    with blaming(f"--run-dir {run_dir} cannot be written"):
        run_dir.mkdir(parents=True, exist_ok=True)
        lock = (run_dir / ".lock").open("a")
    with lock:
        busy = False
        try:
            if jax.process_index() == 0:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            busy = True
        except OSError as error:
            say(f"Warning: the run directory cannot be locked ({error}), so start only one process on it.")
        require(not any_process(busy)[0], f"another process is writing to --run-dir {run_dir}; stop it or name another")
        yield


@cache
def package_versions() -> dict[str, str]:
    return {package.name: package.version for package in importlib.metadata.distributions()}


def describe_run(args: Args, run_dir: Path, **more: Any) -> None:
    """Write config.json and the script's copy. A copy that differs is kept beside the new one."""
    commit = None
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        git = ["git", "-C", str(Path(SCRIPT).parent), "describe", "--always", "--dirty", "--abbrev=40"]
        commit = subprocess.check_output(git, text=True, stderr=subprocess.DEVNULL).strip()
    config: dict[str, Any] = {
        "revision": REVISION,
        "run_id": uuid.uuid4().hex,
        "command": sys.argv,
        "git_commit": commit,
        "versions": package_versions(),
        "devices": [device.device_kind for device in jax.devices()],
        "compute_dtype": compute_dtype(args),
    }
    if has_trained(run_dir):
        config = read_config(run_dir)
        if (before := config["args"][BUDGET]) != (after := getattr(args, BUDGET)):
            say(f"The budget goes from {before:,.0f} to {after:,.0f}. A schedule over it now spans the new one.")
            config.setdefault("extensions", []).append({"from": before, "to": after, "command": sys.argv})
    checksum = zlib.crc32(json.dumps(asdict(args)).encode())
    config |= {"format_version": FORMAT_VERSION, "args": asdict(args), "checksum": checksum, **more}
    write_file(run_dir / "config.json", json.dumps(config, indent=2).encode())
    copy = run_dir / "script.py"
    if copy.exists() and copy.read_bytes() != SOURCE:
        say("Warning: the script has changed since this run was last trained.")
        write_file(run_dir / f"script.until-{time.time():.0f}.py", copy.read_bytes())
    write_file(copy, SOURCE)


def storable(env: Env, state: TrainState) -> dict[str, Array]:
    """The arrays that carry a run on. Episodes on the host cannot be saved."""
    lost = r"^actors\." if env.abilities.on_host else r"\btally\."
    leaves = leaves_by_name(optax.tree.unwrap_random_key_data(state))
    return {name: x for name, x in leaves.items() if x.size and not re.search(lost, name)}


def checkpoints(run_dir: Path) -> list[Path]:
    """Newest first. Those of format 1 are folders."""
    paths = [path for path in run_dir.glob("checkpoints/*") if path.name.removesuffix(".npz").isdigit()]
    return sorted(paths, key=lambda path: int(path.stem), reverse=True)


def save(env: Env, run_dir: Path, state: TrainState, progress: Progress) -> None:
    arrays = multihost_utils.process_allgather(storable(env, state), tiled=True)
    write_arrays(run_dir / "checkpoints" / f"{progress.updates}.npz", arrays | {"progress": asdict(progress)})
    write_arrays(run_dir / "policies" / "latest.npz", state.policy)
    for path in checkpoints(run_dir)[2:] if jax.process_index() == 0 else []:
        (shutil.rmtree if path.is_dir() else os.remove)(path)


def load(env: Env, path: Path, state: TrainState) -> tuple[TrainState, Progress]:
    """A checkpoint, laid out on the devices as `state` is."""
    wanted = storable(env, state)
    if path.is_dir():
        with blaming(f"nnx-rl's package old_formats cannot read {path}, of format 1"):
            saved = import_module("nnx_rl.old_formats").read_checkpoint(path, wanted, env.pack)
    else:
        saved = read_arrays(path)
    progress = {name: saved.pop(f"progress.{name}", np.array(-1)).item() for name in asdict(Progress())}
    require(min(progress.values()) >= 0, f"{path} is damaged")
    require_fit(path, saved, wanted)
    for name, like in leaves_by_name(state).items():
        if name in saved:
            dtype = wanted[name].dtype  # which is that of the bits, for a random key
            x = saved[name].view(dtype) if saved[name].dtype.kind == "V" else saved[name]  # bfloat16
            saved[name] = jax.device_put(x.astype(dtype), like.sharding)
            if dtype != like.dtype:
                saved[name] = jax.random.wrap_key_data(saved[name], impl=jax.random.key_impl(like))
    return with_leaves(state, saved), Progress(**progress)


def restore(env: Env, run_dir: Path, state: TrainState) -> tuple[TrainState, Progress]:
    """The newest checkpoint that can be read. If there is none, nothing changes."""
    for index, path in enumerate(paths := checkpoints(run_dir)):
        try:
            state, progress = load(env, path, state)
        except UsageError as error:
            say(f"Checkpoint {path.stem} is passed over. {str(error)[:400]}")
            continue
        any_process(0)  # so that all have read before anything moves
        for damaged in paths[:index] if jax.process_index() == 0 else []:
            damaged.rename(run_dir / f"damaged-checkpoint-{time.time():.0f}-{damaged.name}")
        say(f"Resuming after update {progress.updates}" + (", with new episodes." if env.abilities.on_host else "."))
        return state, progress
    if paths:
        raise RunError(f"no checkpoint in {run_dir} fits this script and can be read; --init-from takes the policy")
    return state, Progress()


def trim_log(run_dir: Path, progress: Progress) -> None:
    """Drop the rows of metrics.jsonl that are newer than the checkpoint, or not whole."""
    path = run_dir / "metrics.jsonl"
    content = path.read_bytes() if path.exists() else b""
    rows = re.finditer(rb'(\{"global_step": (\d+),.*\})\r?\n', content + b"\n")
    kept = [row[1] + b"\n" for row in rows if int(row[2]) <= progress.global_step]
    if len(kept) < progress.updates:
        say(f"Warning: {path} has lost {progress.updates - len(kept)} of its rows.")
        write_file(run_dir / f"damaged-metrics-{time.time():.0f}.jsonl", content)
    write_file(path, b"".join(kept))


def finished_result(args: Args, run_dir: Path) -> dict[str, Any] | None:
    """What result.json holds, unless the budget has grown or a checkpoint must mend a file."""
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        if checkpoints(run_dir):
            read_arrays(run_dir / "policies" / "latest.npz")
        result = json.loads((run_dir / "result.json").read_text())
        return result if result["updates"] >= num_updates(args) else None
    return None


# ---- The training loop (repeated) ----


class Report(NamedTuple):
    metrics: Metrics
    steps: Array
    faults: dict[str, Array]


def compute_dtype(args: Args) -> str:
    automatic = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    return automatic if args.compute_dtype == "auto" else args.compute_dtype


def set_up(args: Args) -> tuple[Args, Env]:
    """Start JAX, make the environment and check the arguments."""
    for_json = lambda x: x.item() if hasattr(x, "item") else str(x) if isinstance(x, Path) else x
    args = replace(args, **jax.tree.map(for_json, asdict(args)))
    for name, hint in get_type_hints(Args, include_extras=True).items():
        for low, high in (each.__metadata__ for each in (hint, *get_args(hint)) if hasattr(each, "__metadata__")):
            valid = all(low <= x <= high for x in jax.tree.leaves(getattr(args, name)))
            require(valid, f"{flag(name)} must be from {low:,} to {high:,}, not {getattr(args, name)}")
    if args.distributed and not jax.distributed.is_initialized():
        require(args.run_dir, "--distributed needs a --run-dir that every process can reach")
        jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
        with blaming("outside SLURM, --distributed needs --coordinator-address, --num-processes and --process-id"):
            jax.distributed.initialize(args.coordinator_address, args.num_processes, args.process_id)
    if jax.config.values["jax_compilation_cache_dir"] is None:
        caches = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
        jax.config.update("jax_compilation_cache_dir", str(caches / "nnx-rl"))
    trained = args.run_dir and has_trained(Path(args.run_dir).expanduser())
    config: dict = read_config(args.run_dir or "") if trained else {"revision": REVISION}
    env = make_env(args.env_id, args.env_kwargs, config.get("revision", 1))
    require(jax.device_count() == 1 or not env.abilities.on_host, f"{env.id} steps on the host, so it takes one device")
    check(args, env)
    rows = getattr(args, "num_envs", 0) or getattr(args, "pop_size", 1)
    mode: str = args.fused_step
    if trained and mode == "auto":  # it keeps the step that it had
        mode = "keep" if config.get("fused", config["args"].get("fused_step") == "on") else "off"
    accelerate(env, mode, math.ceil(rows / jax.device_count()))
    return replace(args, env_id=env.id), env


def reported_update(args: Args, env: Env, state: TrainState) -> tuple[TrainState, Report]:
    """`update`, with the steps that it took and whatever must end the run."""
    names = leaves_by_name(state).keys()
    state, metrics = update(args, env, state)
    new = ", ".join(sorted(names ^ leaves_by_name(state).keys()))
    require(not new, f"init and update must give the same state, but differ in {new}")
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, Tally | Stats))
    tally = next(node for node in nodes if isinstance(node, Tally))
    steps, faults = over_devices(jax.lax.all_gather, (tally.steps, tally.all_faults()))
    faults["NaN or infinity in the weights"] = not_finite(state.policy)
    faults["NaN or infinity in the running statistics"] = not_finite([x for x in nodes if isinstance(x, Stats)])
    faults |= {f"an overflow in {name}": abs(x) > 1e30 for name, x in metrics.items() if name.endswith("_loss")}
    return state, Report(metrics, steps, faults)


def build(args: Args, env: Env) -> tuple[Any, Any]:
    """Jitted `init` and `reported_update`. Devices split `state.actors`, and copy the rest."""
    mesh = jax.sharding.Mesh(jax.devices(), (AXIS,))
    specs: Any = TrainState._make(jax.P(AXIS) if name == "actors" else jax.P() for name in TrainState._fields)
    layout = jax.tree.map(partial(jax.NamedSharding, mesh), specs)

    def sharded(state: TrainState) -> tuple[TrainState, Report]:
        # An empty array that enters shard_map crashes jax 0.11.2 on several devices. So those of the state go in
        # padded, and the inner jit keeps the constants inside.
        pad = lambda x: x if x.size else jnp.zeros(np.maximum(x.shape, 1), x.dtype)
        trim = lambda x, whole: x if whole.size else x[tuple(map(slice, whole.shape))]
        local = jax.jit(lambda padded: reported_update(args, env, jax.tree.map(trim, padded, state)))
        # Environment libraries do not trace under check_vma. Without it, nothing is reduced unless we ask.
        mapped = jax.shard_map(local, mesh=mesh, in_specs=(specs,), out_specs=(specs, jax.P()), check_vma=False)
        return mapped(jax.tree.map(pad, state))

    options = XLA_OPTIONS.get(jax.default_backend())
    jitted = jax.jit(sharded, out_shardings=(layout, None), donate_argnums=0, compiler_options=options)
    return jax.jit(partial(init, args, env), out_shardings=layout), jitted


def compiled(jitted: Any, argument: Any) -> Any:
    """Compile in a thread, so that signals are heard meanwhile. Refuse what cannot fit."""
    program = ThreadPoolExecutor().submit(jitted.lower(argument).compile).result()
    needs = program.memory_analysis()
    need = needs.temp_size_in_bytes + max(needs.argument_size_in_bytes, needs.output_size_in_bytes)
    host = {"bytes_limit": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")}
    limit = (jax.local_devices()[0].memory_stats() or host)["bytes_limit"]
    require(need <= limit, f"these sizes need {need / 2**30:,.1f} GiB, and the device has {limit / 2**30:,.1f}")
    return program


def make_row(report: Report, progress: Progress) -> Metrics:
    """Count an update into the progress, and give its row without the undefined metrics."""
    metrics, steps, faults = jax.device_get(report)
    progress.updates += 1
    progress.global_step += int(steps.sum(dtype=np.int64))
    where = f"at update {progress.updates}, step {progress.global_step}"
    raise_faults(faults, f"{where}. Earlier checkpoints are kept")
    values = {name: float(np.sum(x)) if np.size(x) == 1 else np.float64(x) for name, x in metrics.items()}
    defined = {name: x for name, x in values.items() if np.isfinite(x).any()}
    return {"global_step": progress.global_step} | defined


class Run(contextlib.AbstractContextManager):
    """A run's progress, and its logs: metrics.jsonl, TensorBoard, W&B and the screen."""

    def __init__(self, args: Args, run_dir: Path, progress: Progress):
        writes = jax.process_index() == 0
        trim_log(run_dir, progress)
        self.file = open(run_dir / "metrics.jsonl" if writes else os.devnull, "ab", buffering=0)  # noqa: SIM115
        self.board = SummaryWriter(str(run_dir), purge_step=progress.global_step + 1, write_to_disk=writes)
        self.wandb: Any = None
        if args.track and writes:
            names = {"project": args.wandb_project_name, "entity": args.wandb_entity, "name": run_dir.name}
            names["id"] = read_config(run_dir).get("run_id")
            with self.tracking():
                self.wandb = import_module("wandb").init(resume="allow", config=asdict(args), dir=run_dir, **names)
        pause = 0.1 if os.isatty(1) else 10
        self.bar = tqdm(total=num_updates(args), initial=progress.updates, file=Screen, mininterval=pause)
        self.progress = progress
        self.started = time.monotonic() - progress.wall_time

    @contextlib.contextmanager
    def tracking(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            say(f"Warning: W&B has failed, and the run goes on without it: {error!r}")
            self.wandb = None
            with contextlib.suppress(Exception, SystemExit):  # or it fails again at exit
                import_module("wandb").teardown()

    def record(self, report: Report) -> Metrics:
        row = make_row(report, self.progress)
        self.progress.wall_time = time.monotonic() - self.started
        row["charts/SPS"] = self.progress.global_step / self.progress.wall_time
        arrays = {name: x[np.isfinite(x)] for name, x in row.items() if isinstance(x, np.ndarray)}
        numbers = {name: x for name, x in row.items() if name not in arrays}
        self.file.write(json.dumps(numbers).encode() + b"\n")
        # One event for the row takes a tenth of the time of an add_scalar for each metric.
        values = [Summary.Value(tag=name, simple_value=x) for name, x in numbers.items()]
        values += [Summary.Value(tag=name, histo=make_histogram(x, bins=64)) for name, x in arrays.items()]
        self.board.file_writer.add_summary(Summary(value=values), row["global_step"])
        if self.wandb:
            with self.tracking():
                histograms = {name: import_module("wandb").Histogram(x) for name, x in arrays.items()}
                self.wandb.log(numbers | histograms, step=row["global_step"])
        if "charts/episodic_return" in row:
            shown = {"return": row["charts/episodic_return"], "SPS": f"{row['charts/SPS']:,.0f}"}
            self.bar.set_postfix(shown, refresh=False)
        self.bar.update()
        return row

    def __exit__(self, failure: Any, *_: Any) -> None:
        for output in (self.file, self.board, self.bar):
            output.close()
        if self.wandb:
            with self.tracking():
                self.wandb.finish(exit_code=int(failure is not None))


@contextlib.contextmanager
def on_signals(handle: Callable[[int], Any]) -> Iterator[None]:
    """Hear the signals that ask for a stop, instead of dying of them."""
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if threading.current_thread() is threading.main_thread() and not under_nohup:
                before = signal.signal(number, lambda number, _: handle(number))
                stack.callback(signal.signal, number, before)
        yield


def train(args: Args, callback: Callable[[Metrics, TrainState], Any] | None = None) -> dict[str, Any]:
    """Train, resume or extend a run, and return its result. An early stop writes none.

    `callback(row, state)` is called after each update. If it returns True, the run is saved, evaluated and stopped.
    """
    args, env = set_up(args)
    run_dir = find_run_dir(args)
    if result := finished_result(args, run_dir):
        say(f"The run in {run_dir} is finished. A larger {flag(BUDGET)} extends it.")
        return result
    swept = any(run_dir.glob("seed-*")) or (has_trained(run_dir) and "sweep" in read_config(run_dir))
    require(not swept, f"{run_dir} is a sweep's: resume it with benchmark/sweep.py, or --init-from a seed's policy")
    latest = run_dir / "policies" / "latest.npz"
    require(checkpoints(run_dir) or not latest.exists(), f"{run_dir} has no checkpoint; --init-from its policy")
    jitted_init, jitted_update = build(args, env)
    key = jax.random.key(args.seed)
    first_policy = None
    if args.init_from and not checkpoints(run_dir):
        first_policy = read_policy(args.init_from, jitted_init.eval_shape(key).policy)
    total = num_updates(args)
    stop = total if args.stop_after_updates is None else min(total, args.stop_after_updates)
    play_episodes = partial(evaluate, env, episodes=args.eval_episodes, seed=args.seed, greedy=args.eval_greedy)

    with locked(run_dir), contextlib.ExitStack() as stack:
        if env.abilities.on_host:
            stack.callback(env.source[0].close)

        # Compile, and find the state to go on from. Only then does the directory change.
        changes = [f"{x}={getattr(args, x)}" for x in differences(args, preset(args.env_id))]
        say(", ".join([f"{args.exp_name} on {env.id}", *changes]))
        say(f"Run directory: {run_dir}")
        say(f"Compiling for {jax.device_count()} x {jax.devices()[0].device_kind}; the first time is slow...")
        state = compiled(jitted_init, key)(key)
        if first_policy:
            state = state._replace(policy=jax.device_put(first_policy, state.key.sharding))
        state, progress = restore(env, run_dir, state)
        step = compiled(jitted_update, state)
        any_process(0)  # so that all have looked at the directory before it changes
        describe_run(args, run_dir, fused=bool(env.replace_rows))
        (run_dir / "result.json").unlink(missing_ok=True)
        if progress.updates:  # a kill may have come between the checkpoint and the policy
            write_arrays(latest, state.policy)
        run = stack.enter_context(Run(args, run_dir, progress))

        # Train. A report is read one update late, so that the device never waits for the host.
        unread: list[Report] = []
        signals = [0]
        enough = 0
        saved_at = time.monotonic()
        with on_signals(signals.append), run.bar:
            for done in range(progress.updates + 1, stop + 1):
                state, report = step(state)
                if unread:
                    run.record(unread.pop())
                if args.eval_episodes and args.eval_interval and done % args.eval_interval == 0:
                    make_row(report, replace(progress))  # waits, and names any fault first
                    paused_at = time.monotonic()
                    report.metrics.update(play_episodes(state.policy))
                    run.started += time.monotonic() - paused_at
                unread.append(report)
                if callback:  # it gets a copy, as the next update takes over the state's memory
                    enough = bool(callback(run.record(unread.pop()), jax.device_put(state, may_alias=False)))
                minutes = (time.monotonic() - saved_at) / 60
                overdue, caught, enough = any_process(minutes >= args.checkpoint_minutes, max(signals), enough)
                quarter = 4 * done // total > 4 * (done - 1) // total
                snapshot = done % args.snapshot_interval == 0 if args.snapshot_interval else quarter
                saving = overdue or caught or enough or quarter or done == stop
                if unread and (saving or snapshot):
                    run.record(unread.pop())  # now, so that a state with a NaN is never saved
                if snapshot:
                    write_arrays(latest.with_stem(str(progress.global_step)), state.policy)
                if saving:
                    save(env, run_dir, state, progress)
                    saved_at = time.monotonic()
                if caught or enough:
                    break

        (caught,) = any_process(max(signals))
        if caught or progress.updates < total:
            say(f"Saved after update {progress.updates}. To carry on, pass --run-dir {shlex.quote(str(run_dir))}")
            if caught:
                raise SystemExit(128 + caught)
            return asdict(progress) | (play_episodes(state.policy) if enough and args.eval_episodes else {})

        # The budget is used. Evaluate, and write the result.
        result = asdict(progress)
        say(f"Trained for {progress.global_step:,} steps in {tqdm.format_interval(progress.wall_time)}.")
        if args.eval_episodes:
            result |= play_episodes(state.policy)
            figures = "return {eval/episodic_return:.4g} (spread {eval/episodic_return_std:.3g})"
            figures += ", success {eval/success_rate:.1%}" if "eval/success_rate" in result else ""
            figures += ", score {eval/score:.1f}%" if "eval/score" in result else ""
            say(f"Over {args.eval_episodes} episodes: {figures.format_map(result)}.")
        write_file(run_dir / "result.json", json.dumps(result, indent=2).encode())
        if run.wandb:
            with run.tracking():
                run.wandb.summary.update(result)
                run.wandb.log_artifact(latest, f"policy-{run.wandb.id}", "model")
        return result


# ---- The command line (repeated) ----


def with_flags(args: Args, flags: str) -> Args:
    args, unknown = tyro.cli(Args, args=flags.split(), default=args, return_unknown_args=True)
    require(not unknown, f"the preset of {args.env_id} sets {' '.join(unknown)}, which Args lacks. Edit PRESETS")
    return args


def tuned_flags(env_id: str) -> str:
    """Those of every row of PRESETS whose pattern matches."""
    name = plain(env_id).removeprefix("gymnasium/")
    rows = [flags for pattern, flags in PRESETS.items() if fnmatch(name, plain(pattern))]
    return "" if ":" in env_id else " ".join(rows)


def parse_args(argv: list[str] | None = None) -> Args:
    """The command line, on top of the run that it names or else the preset that it selects."""
    words: list[str] = []
    pairs: list[str] = []  # of every --env-kwargs, as KEY VALUE or KEY=VALUE
    into = words
    for word in sys.argv[1:] if argv is None else argv:
        if word.startswith("--") or word == "-h":
            into = pairs if plain(word) == "envkwargs" else words
        if word not in ("--env-kwargs", "--env_kwargs"):
            into += word.split("=", 1) if into is pairs and len(pairs) % 2 == 0 else [word]
    words += ["--env-kwargs", *pairs] if pairs else []
    peek: Callable = partial(tyro.cli, add_help=False, return_unknown_args=True)
    typed, unknown = peek(Args, args=words)
    if unknown and not {"-h", "--help"} & set(words):
        before = words[words.index(unknown[0]) - 1].removeprefix("--").removeprefix("no-")
        require(
            plain(unknown[0]) not in ("true", "false"), f"a switch takes no value: write --{before} or --no-{before}"
        )
        nearest = ", ".join(difflib.get_close_matches(unknown[0], map(flag, asdict(typed)), cutoff=0))
        raise UsageError(f"{unknown[0]} is not a flag. The nearest are: {nearest}. For CleanRL's, see docs/cleanrl.md")
    run_dir = Path(typed.run_dir or os.devnull).expanduser()
    named_alone = sum(word.startswith("--") for word in words) == 1
    if has_trained(run_dir) or (named_alone and (run_dir / "config.json").is_file()):
        per_start = {name: getattr(Args, name) for name in PER_START}  # a resume inherits none
        defaults = replace(saved_args(run_dir), **per_start)
    else:
        family = getattr(typed, "preset", None)
        require(not family or tuned_flags(family), f"--preset {family} matches none of: {', '.join(PRESETS)}")
        defaults, _ = peek(preset, args=[*words, "--env-id", family or typed.env_id])
    args = tyro.cli(Args, args=words, default=replace(defaults, env_kwargs={}))
    return replace(args, env_kwargs=defaults.env_kwargs | args.env_kwargs)


def leave(number: int) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"Stopped by {signal.Signals(number).name}, with nothing to save.\n".encode())
    os._exit(128 + number)  # without waiting for the compiler


def main(argv: list[str] | None = None) -> None:
    try:
        with on_signals(leave):
            train(parse_args(argv))
    except (UsageError, RunError, OSError, jax.errors.JaxRuntimeError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)


if __name__ == "__main__" and "__file__" in globals():  # and so not in a notebook
    main()
