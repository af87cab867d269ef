"""IMPALA, an actor-critic that corrects for stale actors with V-trace, in Flax NNX.

Paper: IMPALA (arXiv 1802.01561). This one is synchronous and stays on the device; --actor-lag makes the actors stale.

    python impala_nnx.py --env-id CartPole-v1 --actor-lag 4
    python impala_nnx.py --env-id Breakout-MinAtar --eval-interval 100
    python impala_nnx.py --env-id brax/ant --run-dir runs/mine    # again, to resume
"""

# /// script
# requires-python = ">=3.11,<3.14"
# dependencies = [
#   "jax>=0.10.2,<0.12", "flax>=0.12.8,<0.13", "optax>=0.2.6,<0.3", "distrax>=0.1.9,<0.2",
#   "gymnax>=1.1,<2", "craftax>=1.6.1,<2", "brax>=0.14.2,<0.15", "mujoco>=3.3,<4", "mujoco-mjx>=3.3,<4",
#   "orbax-checkpoint>=0.12,<0.13", "tyro>=1.0,<2", "tqdm>=4.66,<5", "tensorboardX>=2.6,<3", "wandb>=0.22,<1",
# ]
# ///
from __future__ import annotations

import argparse
import contextlib
import difflib
import fcntl
import importlib.metadata
import inspect
import io
import itertools
import json
import math
import os
import re
import signal
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple
from unittest import mock

import distrax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import tyro
from flax import nnx
from jax import Array
from jax.experimental import multihost_utils
from tensorboardX import SummaryWriter, summary
from tqdm import tqdm

__all__ = ["Args", "init", "load_policy", "make_env", "preset", "train", "update"]

# ---- Arguments ----


@dataclass(frozen=True)
class Args:
    """IMPALA with V-trace. The defaults shown are the preset of the given --env-id."""

    env_id: str = "CartPole-v1"  # craftax, craftax-classic, a gymnax id, brax/ant, ssl/Shoot, module:factory
    env_kwargs: dict[str, int | float | bool | str] = field(default_factory=dict)  # as in: memory_length 30
    seed: int = 1  # seeds the weights, the environments and the actions
    total_timesteps: float = 1_000_000  # the budget, in environment steps

    num_envs: int = 32  # parallel environments, over all devices
    num_steps: int = 32  # steps in a trajectory
    num_minibatches: int = 4  # minibatches per epoch; each is a set of whole trajectories
    update_epochs: int = 1  # passes over a rollout
    actor_lag: int = 0  # the actors use weights this many updates old
    learning_rate: float = 2e-3  # Adam's step size at the start
    anneal_lr: bool = True  # lower the learning rate linearly to 0
    gamma: float = 0.99  # discount
    vtrace: bool = True  # correct for the actors' staleness; without it every ratio is taken as 1
    vtrace_lambda: float = 0.95  # the trace's decay
    rho_clip: float = 1.0  # rho-bar, the largest ratio on a temporal difference
    c_clip: float = 1.0  # c-bar, the largest ratio on the trace
    pg_rho_clip: float = 1.0  # the largest ratio on the policy's advantage
    adv_mode: Literal["official", "acme"] = "official"  # acme mixes the next target and value by lambda
    bootstrap_timeouts: bool = True  # at a time limit, bootstrap from the final observation
    norm_obs: bool = False  # normalise observations by running statistics
    norm_reward: bool = False  # scale rewards by the running spread of the discounted return
    ent_coef: float = 0.01  # weight of the entropy bonus
    vf_coef: float = 0.5  # weight of the value loss
    max_grad_norm: float = 10.0  # gradients are clipped to this norm

    actor_sizes: tuple[int, ...] = (64, 64)  # the actor's hidden layers
    critic_sizes: tuple[int, ...] = (64, 64)  # the critic's hidden layers
    policy_obs_key: str | None = None  # the entry of a dict observation that the actor sees; None is all
    value_obs_key: str | None = None  # the entry that the critic sees; None is all
    activation: Literal["relu", "tanh", "gelu", "silu"] = "tanh"  # of the hidden layers
    cnn: bool = True  # put a CNN on image observations, instead of flattening them
    compute_dtype: Literal["auto", "float32", "bfloat16"] = "float32"  # of matrix products; auto: bf16 on a GPU

    exp_name: str = Path(__file__).stem  # names the experiment in the run directory and in W&B
    run_dir: str | None = None  # where the run is kept; a directory that holds a run is resumed
    init_from: str | None = None  # start from the policy of this run directory
    stop_after_updates: int | None = None  # save and leave once this many updates are done in all
    checkpoint_minutes: float = 10.0  # time between saves; 0 saves after every update
    eval_episodes: int = 128  # episodes of an evaluation; 0 skips it
    eval_interval: int = 0  # updates between evaluations; 0 evaluates at the end only
    eval_greedy: bool = True  # evaluate the most likely action instead of a sampled one
    track: bool = False  # log to Weights & Biases
    wandb_project_name: str = "nnx-rl"  # W&B project
    wandb_entity: str | None = None  # W&B team or user
    distributed: bool = False  # join a jax.distributed job; SLURM is detected
    coordinator_address: str | None = None  # host:port of process 0, outside SLURM
    num_processes: int | None = None  # processes in the job, outside SLURM
    process_id: int | None = None  # this process's rank, outside SLURM


def preset(env_id: str) -> Args:
    """The tuned arguments of an environment's family."""
    args = Args(env_id=env_id)
    control = replace(args, num_envs=512, num_steps=16, num_minibatches=8, norm_obs=True, norm_reward=True)
    match env_family(env_id):
        case "craftax":
            args = replace(args, total_timesteps=1e9, num_envs=1024, num_minibatches=8, learning_rate=3e-4)
            args = replace(args, vtrace_lambda=0.8, bootstrap_timeouts=False, ent_coef=0.003, compute_dtype="auto")
            return replace(args, actor_sizes=(512, 512, 512), critic_sizes=(512, 512, 512))
        case "minatar":
            args = replace(args, total_timesteps=1e7, num_envs=64, learning_rate=5e-3, ent_coef=0.06)
            return replace(args, activation="relu", cnn=False)
        case "brax":
            args = replace(control, total_timesteps=5e7, num_envs=2048, learning_rate=1e-3, ent_coef=3e-4)
            return replace(args, actor_sizes=(256, 256), critic_sizes=(256, 256))
        case "ssl":
            return replace(control, total_timesteps=2e7, learning_rate=5e-4, ent_coef=3e-4)
        case "gymnax" if plain(env_id) == "cartpolev1":  # on raw returns and at a higher rate, many seeds collapse
            return replace(args, learning_rate=5e-4, norm_obs=True, norm_reward=True)
        case "gymnax" if plain(env_id) == "pendulumv1":
            args = replace(args, num_steps=16, update_epochs=2, gamma=0.95, ent_coef=3e-3)
            return replace(args, norm_obs=True, norm_reward=True)
    return args


def num_updates(args: Args) -> int:
    return int(args.total_timesteps) // (args.num_envs * args.num_steps)


def check(args: Args, env: Env) -> None:
    """Refuse arguments that cannot work, before anything compiles."""
    require_range(args, 1, math.inf, "num_envs num_steps num_minibatches update_epochs")
    require_range(args, 0, math.inf, "learning_rate rho_clip c_clip pg_rho_clip ent_coef vf_coef")
    require_range(args, 1e-9, math.inf, "max_grad_norm")
    require_range(args, 0, 1, "gamma vtrace_lambda")
    require_range(args, 0, 1000, "actor_lag")
    require_range(args, args.num_envs * args.num_steps, math.inf, "total_timesteps")
    shares = args.num_minibatches * jax.device_count()
    require_multiple(args, "num_envs", shares, "--num-minibatches times the device count")
    if any(size < 1 for size in (*args.actor_sizes, *args.critic_sizes)):
        raise UsageError("--actor-sizes and --critic-sizes must be at least 1, as in: 64 64")
    for name in ("policy_obs_key", "value_obs_key"):
        if not parts_of(env, getattr(args, name)):
            keys = ", ".join(env.parts) or "none, as it is not a dict"
            raise UsageError(f"{flag(name)} {getattr(args, name)} is not in the observation. Its keys are: {keys}")


# ---- Features and heads (repeated) ----


class Features(nnx.Module):
    """The given parts of a flat observation as one vector, with a CNN on each image."""

    def __init__(self, parts: list[Part], cnn: bool, dtype: Any, rngs: nnx.Rngs):
        self.parts, self.size = tuple(parts), 0
        self.cnns = nnx.List[nnx.Sequential]()
        conv = partial(nnx.Conv, padding="VALID", dtype=dtype, rngs=rngs)
        for _, shape in parts:
            layers: list[Callable] = []
            if cnn and len(shape) == 3 and min(shape[:2]) >= 3:
                pixels = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]  # channels, kernel, stride (Mnih et al. 2015)
                for channels, kernel, stride in pixels if min(shape[:2]) >= 36 else [(16, 3, 1)]:
                    layers += [conv(shape[2], channels, (kernel, kernel), stride), nnx.relu]
                    shape = (*((side - kernel) // stride + 1 for side in shape[:2]), channels)
            self.cnns.append(nnx.Sequential(*layers))
            self.size += math.prod(shape)

    def __call__(self, obs: Array) -> Array:
        batch, features = obs.shape[:-1], []
        for (start, shape), cnn in zip(self.parts, self.cnns, strict=True):
            part = obs[..., start : start + math.prod(shape)].reshape(-1, *shape)
            features.append(cnn(part).reshape(*batch, -1))
        return jnp.concatenate(features, axis=-1)


def mlp(args: Args, sizes: list[int], gain: float, rngs: nnx.Rngs) -> nnx.Sequential:
    """Layers of these sizes, from input to output. The last has the given gain and computes in float32."""
    layers: list[Callable] = []
    linear, orthogonal = partial(nnx.Linear, rngs=rngs), nnx.initializers.orthogonal
    for inputs, outputs in itertools.pairwise(sizes[:-1]):
        layers.append(linear(inputs, outputs, kernel_init=orthogonal(2**0.5), dtype=compute_dtype(args)))
        layers.append(getattr(nnx, args.activation))
    return nnx.Sequential(*layers, linear(*sizes[-2:], kernel_init=orthogonal(gain)))


# ---- Agent ----


def parts_of(env: Env, key: str | None) -> list[Part]:
    return [part for name, part in env.parts.items() if key is None or f"{name}/".startswith(f"{key}/")]


class Actor(nnx.Module):
    """Categorical branches, or a Gaussian whose sample goes through a tanh on its way to the environment."""

    def __init__(self, args: Args, env: Env, rngs: nnx.Rngs):
        self.features = Features(parts_of(env, args.policy_obs_key), args.cnn, compute_dtype(args), rngs)
        outputs = env.num_outputs if env.choices else 2 * env.num_outputs
        self.mlp = mlp(args, [self.features.size, *args.actor_sizes, outputs], 0.01, rngs)
        self.choices = env.choices

    def __call__(self, x: Array) -> distrax.Distribution:
        """The distribution before the tanh. Its ratios equal those after it, and stay finite at the bounds."""
        outputs = self.mlp(self.features(x))
        if self.choices:
            return distrax.Independent(distrax.Categorical(branch_logits(self.choices, outputs)), 1)
        mean, scale = jnp.split(outputs, 2, axis=-1)
        return distrax.Independent(distrax.Normal(mean, nnx.softplus(scale) + 1e-3), 1)

    def squash(self, sample: Array) -> Array:
        return sample if self.choices else jnp.tanh(sample)

    def entropy(self, actions: distrax.Distribution, key: Array) -> Array:
        """After the tanh, whose share is estimated from one reparameterised sample."""
        if self.choices:
            return actions.entropy()
        return actions.entropy() + distrax.Tanh().forward_log_det_jacobian(actions.sample(seed=key)).sum(-1)


class Agent(nnx.Module):
    def __init__(self, args: Args, env: Env, rngs: nnx.Rngs):
        self.actor = Actor(args, env, rngs)
        features = Features(parts_of(env, args.value_obs_key), args.cnn, compute_dtype(args), rngs)
        self.critic = nnx.Sequential(features, mlp(args, [features.size, *args.critic_sizes, 1], 1.0, rngs))


class Policy(NamedTuple):
    """All that acting needs. This is what `policies/` holds."""

    agent: Agent
    obs_stats: Stats | None

    def begin(self, num_envs: int, key: Array) -> None:
        """There is no memory to start."""

    def act(self, memory: None, obs: Array, age: Array, key: Array, greedy: bool) -> tuple[None, Array]:
        actions = self.agent.actor(normalize(self.obs_stats, obs))
        return None, self.agent.actor.squash(actions.mode() if greedy else actions.sample(seed=key))


# ---- V-trace ----
# Shapes: T steps in a trajectory, B environments.


class Transition(NamedTuple):
    obs: tuple[Array, Array]  # see `pack`
    next_obs: tuple[Array, Array]  # what the step led to, before any reset
    action: Array  # before the tanh
    log_prob: Array  # under the actor's weights
    reward: Array
    terminated: Array  # the task ended, so there is nothing to bootstrap from
    done: Array  # the episode ended, by termination or at a time limit


def vtrace(args: Args, steps: Transition, value: Array, next_value: Array, ratio: Array) -> tuple[Array, Array]:
    """Value targets and policy advantages [T, B] (Espeholt et al. 2018).

    next_value[t] is V of the state step t led to, and ratio is the learner's probability over the actor's.
    """
    td_error = steps.reward + args.gamma * next_value * ~steps.terminated - value
    decay = args.gamma * args.vtrace_lambda * jnp.minimum(args.c_clip, ratio) * ~steps.done

    def accumulate(later: Array, step: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        delta, decay = step
        error = delta + decay * later
        return error, (error, later)

    delta = jnp.minimum(args.rho_clip, ratio) * td_error
    error, next_error = jax.lax.scan(accumulate, jnp.zeros_like(value[0]), (delta, decay), reverse=True)[1]
    # The advantage looks ahead to the next target, V + error, but never into the next episode.
    trust = args.vtrace_lambda if args.adv_mode == "acme" else 1.0
    advantage = jnp.minimum(args.pg_rho_clip, ratio) * (td_error + args.gamma * trust * next_error * ~steps.done)
    return jax.lax.stop_gradient((value + error, advantage))


def next_values(value_of: Callable, steps: Transition, value: Array) -> Array:
    """V [T, B] of what each step led to. Short of a time limit, which is rare, that is the next step's value."""
    last = value_of(jax.tree.map(lambda x: x[-1:], steps.next_obs))
    shifted = jnp.concatenate([jax.lax.stop_gradient(value[1:]), last])
    return jax.lax.cond((steps.done & ~steps.terminated).any(), value_of, lambda _: shifted, steps.next_obs)


def impala_loss(agent: Agent, args: Args, env: Env, state: TrainState, batch: tuple) -> tuple[Array, Metrics]:
    """The loss of whole trajectories [T, B] on this device, with targets from today's weights."""
    steps, key = batch
    see = lambda obs: normalize(state.policy.obs_stats, unpack(env, obs))
    actions, value = agent.actor(see(steps.obs)), agent.critic(see(steps.obs))[..., 0]
    next_value = next_values(lambda obs: jax.lax.stop_gradient(agent).critic(see(obs))[..., 0], steps, value)
    log_prob = actions.log_prob(steps.action)
    log_ratio = log_prob - steps.log_prob
    ratio = jnp.exp(log_ratio)
    target, advantage = vtrace(args, steps, value, next_value, ratio if args.vtrace else jnp.ones_like(ratio))

    policy_loss = -(advantage * log_prob).mean()
    value_loss = ((value - target) ** 2).mean()
    entropy = agent.actor.entropy(actions, key).mean()
    return policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy, {
        "losses/policy_loss": policy_loss,
        "losses/value_loss": value_loss,
        "losses/entropy": entropy,
        "losses/approx_kl": (ratio - 1 - log_ratio).mean(),
        "losses/clipfrac": (ratio > args.rho_clip + 1e-4).mean(),  # rounding alone does not count
        "losses/explained_variance": 1 - moments(target - value)[1] / moments(target)[1],
        "charts/rho": ratio.mean(),
        "charts/value_mean": value.mean(),
    }


def gradients(agent: Agent, args: Args, env: Env, state: TrainState, batch: tuple) -> tuple[Agent, Metrics]:
    """The loss's gradient and metrics over all devices."""
    return over_devices(jax.lax.pmean, jax.grad(impala_loss, has_aux=True)(agent, args, env, state, batch))


def optimizer(args: Args, learning_rate: Array | float) -> optax.GradientTransformation:
    """On all weights as one vector, which takes fewer kernels. Drop `flatten` for a rule that needs their shapes."""
    return optax.flatten(optax.chain(optax.clip_by_global_norm(args.max_grad_norm), optax.adam(learning_rate)))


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


def init(args: Args, env: Env, key: Array) -> TrainState:
    key, agent_key, env_key = jax.random.split(key, 3)
    agent = Agent(args, env, nnx.Rngs(agent_key))
    policy = Policy(agent, Stats.initial(env.obs_size) if args.norm_obs else None)
    history = jax.tree.map(lambda x: jnp.zeros((args.actor_lag + 1, *x.shape)), agent.actor)
    actors = Actors(reset_envs(env, jax.random.split(env_key, args.num_envs)), jnp.zeros(args.num_envs))
    return TrainState(policy, history, optimizer(args, 0.0).init(agent), Stats.initial(), actors, key, jnp.int32(0))


def rollout(args: Args, env: Env, state: TrainState, key: Array) -> tuple[Envs, Transition, Metrics]:
    """Act for T steps with the weights of actor_lag updates ago -> the environments, the steps [T, B], metrics."""
    actor = jax.tree.map(lambda ring: ring[jnp.maximum(state.updates - args.actor_lag, 0) % len(ring)], state.history)

    def step(carry: tuple[Envs, Pool], keys: Array) -> tuple[tuple[Envs, Pool], tuple[Transition, Array]]:
        envs, pool = carry
        action_key, env_key = keys
        actions = actor(normalize(state.policy.obs_stats, envs.obs))
        action = actions.sample(seed=action_key)
        next_envs, pool, result = step_envs(env, envs, pool, actor.squash(action), env_key)
        terminated = result.terminated if args.bootstrap_timeouts else result.done
        obs, next_obs, log_prob = pack(env, envs.obs), pack(env, result.final_obs), actions.log_prob(action)
        transition = Transition(obs, next_obs, action, log_prob, result.reward, terminated, result.done)
        return (next_envs, pool), (transition, result.episodes)

    pool_key, key = jax.random.split(key)
    carry = state.actors.envs, make_pool(env, pool_key, len(state.actors.envs.age), args.num_steps)
    (envs, pool), (steps, episodes) = jax.lax.scan(step, carry, jax.random.split(key, (args.num_steps, 2)))
    return envs, steps, episode_metrics(env, episodes, pool)


def learn(
    args: Args, env: Env, state: TrainState, steps: Transition, key: Array
) -> tuple[Agent, optax.OptState, Metrics]:
    """Epochs of gradient steps on minibatches of whole trajectories."""
    learning_rate = args.learning_rate * (1 - state.updates / num_updates(args) if args.anneal_lr else 1)

    def descend(learner: tuple, draw: tuple[Array, Array]) -> tuple[tuple, Metrics]:
        (agent, opt_state), (rows, key) = learner, draw
        grads, metrics = gradients(agent, args, env, state, (jax.tree.map(lambda x: x[:, rows], steps), key))
        changes, opt_state = optimizer(args, learning_rate).update(grads, opt_state, agent)
        return (optax.apply_updates(agent, changes), opt_state), metrics

    order_key, key = jax.random.split(key)
    rows = jnp.tile(jnp.arange(steps.reward.shape[1]), (args.update_epochs, 1))
    rows = jax.random.permutation(order_key, rows, axis=1, independent=True)
    rows = rows.reshape(args.update_epochs * args.num_minibatches, -1)
    learner = state.policy.agent, state.opt_state
    (agent, opt_state), metrics = jax.lax.scan(descend, learner, (rows, jax.random.split(key, len(rows))))
    return agent, opt_state, jax.tree.map(jnp.mean, metrics) | {"charts/learning_rate": learning_rate}


def update(args: Args, env: Env, state: TrainState) -> tuple[TrainState, Metrics]:
    """Act with stale weights, then learn. Every entry of the metrics is logged."""
    key, device_key = jax.random.split(state.key)
    act_key, learn_key = jax.random.split(jax.random.fold_in(device_key, device_index()))
    slot = state.updates % (args.actor_lag + 1)
    history = jax.tree.map(lambda ring, x: ring.at[slot].set(x), state.history, state.policy.agent.actor)
    envs, steps, episodes = rollout(args, env, state._replace(history=history), act_key)

    return_stats, discounted_return = state.return_stats, state.actors.discounted_return
    if args.norm_reward:
        discounted_return, returns = running_returns(discounted_return, steps.reward, steps.done, args.gamma)
        return_stats = return_stats.update(returns)
        steps = steps._replace(reward=steps.reward / jnp.sqrt(return_stats.variance + 1e-8))
    agent, opt_state, losses = learn(args, env, state, steps, learn_key)

    obs_stats = state.policy.obs_stats  # they move only now, so acting and learning saw the same inputs
    policy = Policy(agent, obs_stats.update(unpack(env, steps.obs)) if obs_stats else None)
    metrics = episodes | losses | finite(observation=steps.obs, reward=steps.reward, weights=policy)
    metrics["steps"] = args.num_envs * args.num_steps
    actors = Actors(envs, discounted_return)
    return TrainState(policy, history, opt_state, return_stats, actors, key, state.updates + 1), metrics


# ---- Rollout helpers (repeated) ----


class Envs(NamedTuple):
    """A batch of environments in mid-episode."""

    obs: Array
    state: Any
    age: Array
    episode_return: Array


class Pool(NamedTuple):
    """Fresh worlds, made in one batch for a rollout where a reset is dear, and how many were handed out."""

    worlds: Envs | None
    used: Array


class StepResult(NamedTuple):
    final_obs: Array  # what the step led to, before any reset
    reward: Array
    terminated: Array
    done: Array
    episodes: Array  # sums over the episodes that ended: count, return, length, extras


def reset_envs(env: Env, keys: Array) -> Envs:
    obs, state = jax.vmap(env.reset)(keys)
    return Envs(obs, state, age=jnp.zeros(len(keys), jnp.int32), episode_return=jnp.zeros(len(keys)))


def make_pool(env: Env, key: Array, num_envs: int, num_steps: int) -> Pool:
    size = num_envs * math.ceil(num_steps / 128)  # about twice as many as Craftax needs
    return Pool(reset_envs(env, jax.random.split(key, size)) if env.pooled else None, jnp.int32(0))


def restart(env: Env, envs: Envs, pool: Pool, done: Array, keys: Array) -> tuple[Envs, Pool]:
    """Begin a new episode in the environments that are done."""
    count, worlds = len(done), pool.worlds
    if worlds is None:
        return jax.vmap(optax.tree.where)(done, reset_envs(env, keys), envs), pool
    # A Craftax state is 273 kB and few end at once, so only their rows are rewritten, a chunk at a time.
    chunk = math.ceil(count / 64)
    ended = jnp.nonzero(done, size=count + chunk, fill_value=count)[0]

    def rewrite(index: Array, envs: Envs) -> Envs:
        ranks = index * chunk + jnp.arange(chunk)
        rows, picks = ended[ranks], (pool.used + ranks) % len(worlds.age)
        return jax.tree.map(lambda x, new: x.at[rows].set(new[picks], mode="drop"), envs, worlds)

    envs = jax.lax.fori_loop(0, (done.sum() + chunk - 1) // chunk, rewrite, envs)
    return envs, Pool(worlds, pool.used + done.sum())


def step_envs(env: Env, envs: Envs, pool: Pool, action: Array, key: Array) -> tuple[Envs, Pool, StepResult]:
    step_keys, reset_keys = jax.random.split(key, (2, len(action)))
    obs, state, reward, terminated, done, extras = jax.vmap(env.step)(step_keys, envs.state, action)
    envs = Envs(obs, state, envs.age + 1, envs.episode_return + reward)
    episodes = jnp.column_stack([done, envs.episode_return, envs.age, extras]).sum(0, where=done[:, None])
    return *restart(env, envs, pool, done, reset_keys), StepResult(obs, reward, terminated, done, episodes)


def episode_metrics(env: Env, episodes: Array, pool: Pool) -> Metrics:
    """Means over the episodes that ended in a rollout, on any device."""
    metrics = episode_means(env, over_devices(jax.lax.psum, episodes.sum(0)))
    if pool.worlds is not None:
        reused = jnp.maximum(pool.used - len(pool.worlds.age), 0)
        metrics["charts/reused_worlds"] = over_devices(jax.lax.psum, reused)
    return metrics


def pack(env: Env, obs: Array) -> tuple[Array, Array]:
    """Store observations without loss, their binary values as bits: on Craftax, in 4% of the space."""
    return jnp.packbits(obs[..., : env.binary] > 0, axis=-1), obs[..., env.binary :]


def unpack(env: Env, packed: tuple[Array, Array]) -> Array:
    bits, rest = packed
    table = jnp.unpackbits(jnp.arange(256, dtype=jnp.uint8)[:, None], axis=1)
    values = jnp.float32(table)[bits]  # on a CPU, looking bytes up is faster than shifting their bits
    return jnp.concatenate([jax.lax.collapse(values, -2)[..., : env.binary], rest], axis=-1)


def running_returns(start: Array, reward: Array, done: Array, gamma: float) -> tuple[Array, Array]:
    """The discounted return so far, whose spread scales rewards: to carry on [B], and at each step [T, B]."""

    def accumulate(total: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        reward, done = step
        total = gamma * total + reward
        return jnp.where(done, 0.0, total), total

    return jax.lax.scan(accumulate, start, (reward, done))


# ---- Environments (repeated) ----

CRAFTAX = {"craftax": "Craftax-Symbolic-v1", "craftax-classic": "Craftax-Classic-Symbolic-v1"}
CRAFTAX_IDS = [*CRAFTAX.values(), "Craftax-Pixels-v1", "Craftax-Classic-Pixels-v1"]


class Part(NamedTuple):
    """Where one entry of an observation starts in the flat vector, and its shape."""

    start: int
    shape: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Env:
    """One environment of any library, as pure functions. It never resets by itself.

    Observations are flat float32 vectors. Actions are vectors too: an integer for each discrete
    branch, or floats for which [-1, 1] spans the bounds.
    """

    id: str
    reset: Callable  # key -> obs, state
    step: Callable  # key, state, action -> obs, state, reward, terminated, done, extras
    encode: Callable  # the library's observation -> ours
    decode: Callable  # our action -> the library's
    obs_size: int
    parts: dict[str, Part]  # by the key of a dict observation
    choices: tuple[int, ...]  # the size of each discrete branch; empty when actions are continuous
    num_outputs: int  # the logits or means that a network must give
    extras: tuple[str, ...]  # metric names of the values reported at an episode's end
    binary: int  # how many leading observation values are always 0 or 1
    pooled: bool  # a reset is too dear to compute at every step
    source: Any  # the library's (environment, parameters)


class Stats(NamedTuple):
    """A running mean and variance. The count is a float, so it never wraps."""

    count: Array  # type: ignore[assignment]
    mean: Array
    variance: Array

    @staticmethod
    def initial(*shape: int) -> Stats:
        return Stats(jnp.zeros(()), jnp.zeros(shape), jnp.ones(shape))

    def update(self, x: Array) -> Stats:
        """Take in the batches [..., *shape] of all devices."""
        x = x.reshape(-1, *self.mean.shape)
        return self.merge(Stats(over_devices(jax.lax.psum, jnp.float32(len(x))), *moments(x, axis=0)))

    def merge(self, other: Stats) -> Stats:
        share, shift = other.count / jnp.maximum(self.count + other.count, 1), other.mean - self.mean
        variance = (1 - share) * (self.variance + share * shift**2) + share * other.variance
        return Stats(self.count + other.count, self.mean + share * shift, variance)


def normalize(stats: Stats | None, x: Array) -> Array:
    return x if stats is None else jnp.clip((x - stats.mean) / jnp.sqrt(stats.variance + 1e-8), -10, 10)


def branch_logits(choices: tuple[int, ...], outputs: Array) -> Array:
    """[..., num_outputs] -> [..., branches, widest branch], with -inf where a branch has no such choice."""
    exists = np.arange(max(choices)) < np.array(choices)[:, None]
    return jnp.where(exists, outputs.reshape(*outputs.shape[:-1], *exists.shape), -jnp.inf)


def episode_means(env: Env, sums: Array | np.ndarray) -> Metrics:
    """Metrics from episodes' summed (count, return, length, extras). With none, the means are undefined."""
    names, means = ("charts/episodic_return", "charts/episodic_length", *env.extras), sums[1:] / sums[0]
    metrics = {"charts/episodes": sums[0], **dict(zip(names, means, strict=True))}
    if env.id in CRAFTAX_IDS:
        metrics["charts/score"] = 100 * means[0] / (22 if "Classic" in env.id else 226)  # of all rewards
        metrics["charts/crafter_score"] = jnp.expm1(jnp.log1p(means[2:]).mean())  # Hafner 2021
    return metrics


def plain(name: str) -> str:
    return re.sub("[-_]", "", name.lower())


def env_family(env_id: str) -> str:
    """craftax, brax, ssl, minatar, gymnax, or user for a module:factory."""
    known = re.search("^craftax|^brax(?=/)|^ssl(?=/)|minatar$", plain(env_id))
    return "user" if ":" in env_id else known[0] if known else "gymnax"


def brax_factory(name: str) -> Callable:
    """Brax behind gymnax's interface. Its own wrappers replay one start and lose the final observation."""
    from brax import envs
    from gymnax.environments import environment, spaces

    class Brax(environment.Environment):
        def __init__(self, **options: Any):
            self.brax = envs.get_environment(name, **options)

        def reset_env(self, key: Array, params: Any) -> tuple:
            state = self.brax.reset(key)
            return state.obs, (state, jnp.int32(0))

        def step_env(self, key: Array, state: Any, action: Array, params: Any) -> tuple:
            after = self.brax.step(jax.tree.map(lambda x: x, state[0]), action)  # it edits its argument
            return after.obs, (after, state[1] + 1), after.reward, after.done > 0, {}

        def is_truncated(self, state: Any, params: Any) -> Array:
            return state[1] >= params.max_steps_in_episode

        def observation_space(self, params: Any) -> Any:
            return spaces.Box(-np.inf, np.inf, (self.brax.observation_size,))

        def action_space(self, params: Any) -> Any:
            return spaces.Box(-1.0, 1.0, (self.brax.action_size,))

    def factory(backend: str = "positional", max_steps_in_episode: int = 1000, **options: Any) -> tuple:
        return Brax(backend=backend, **options), environment.EnvParams(max_steps_in_episode)

    return factory


def find_env(env_id: str) -> tuple[str, Callable, Callable]:
    """The id as its library spells it, a factory of (environment, parameters), and what takes its options."""
    import gymnax  # only now: importing it starts JAX's backend, which must wait for jax.distributed

    family = env_family(env_id)
    if family == "user":
        module, name = env_id.split(":", 1)
        sys.path += [] if os.getcwd() in sys.path else [os.getcwd()]
        factory = getattr(importlib.import_module(module), name)
        return env_id, factory, factory
    ids = [*CRAFTAX, *CRAFTAX_IDS, *gymnax.registered_envs]
    if plain(env_id).startswith("brax"):  # brax is slow to import
        ids += [f"brax/{name}" for name in importlib.import_module("brax.envs")._envs]
    if family == "ssl":
        ids += [f"ssl/{name}" for name in importlib.import_module("ssl_env").TASKS]
    spelled = {plain(name): CRAFTAX.get(name, name) for name in ids}
    if plain(env_id) not in spelled:
        nearest = [spelled[name] for name in difflib.get_close_matches(plain(env_id), spelled, cutoff=0)]
        raise UsageError(f"--env-id {env_id} is unknown. The nearest are: {', '.join(nearest)}")
    env_id = spelled[plain(env_id)]
    name = env_id.split("/")[-1]
    if family == "brax":
        factory = brax_factory(name)
    elif family == "ssl":
        factory = lambda: importlib.import_module("ssl_env").make(name)
    elif family == "craftax":
        env = importlib.import_module("craftax.craftax_env").make_craftax_env_from_name(name, auto_reset=False)
        factory = lambda: (env, env.default_params)
    else:
        return env_id, partial(gymnax.make, name), type(gymnax.make(name)[0])
    return env_id, factory, factory


def construct(factory: Callable, constructor: Callable, options: dict[str, Any]) -> tuple[Any, Any]:
    """Give the constructor the options that it takes, and set the rest as environment parameters."""
    takes = inspect.signature(constructor).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in takes.values())
    made = factory(**{name: value for name, value in options.items() if takes_any or name in takes})
    if not (isinstance(made, tuple) and len(made) == 2):
        raise TypeError(f"its factory must return (env, params), not {type(made).__name__}")
    env, params = made
    defaults = {name: parameter.default for name, parameter in takes.items()} | getattr(params, "__dict__", {})
    for name, value in options.items():
        if name not in defaults and not takes_any:
            raise UsageError(f"--env-kwargs {name} is unknown. This environment has: {', '.join(defaults)}")
        if isinstance(value, str) and isinstance(defaults.get(name), int | float):
            raise UsageError(f"--env-kwargs {name} takes a value like {defaults[name]}, not {value!r}")
        if name not in takes and not takes_any:
            params = params.replace(**{name: value})
    return env, params


def encode(space: Any, obs: Any) -> dict[str, Array]:
    """An observation's entries by name, as float32: integers one-hot, and uint8 pixels within [0, 1]."""
    if hasattr(space, "spaces"):
        inner = space.spaces if isinstance(space.spaces, dict) else dict(enumerate(space.spaces))
        entries = ((key, encode(subspace, obs[key])) for key, subspace in inner.items())
        return {f"{key}/{name}".rstrip("/"): x for key, entry in entries for name, x in entry.items()}
    if np.size(obs) != math.prod(space.shape):
        raise ValueError(f"an observation has shape {np.shape(obs)}, but its space says {space.shape}")
    x = jnp.asarray(obs).reshape(space.shape)
    if hasattr(space, "n"):
        return {"": jax.nn.one_hot(x, space.n)}
    return {"": x / 255 if space.dtype == np.uint8 and np.max(space.high) == 255 else x.astype(jnp.float32)}


def decode(space: Any, action: Array) -> Any:
    """An action as the environment takes it, always within its bounds."""
    if hasattr(space, "spaces"):
        return tuple(action)
    if hasattr(space, "n"):
        return action[0]
    bounded = np.isfinite(space.low) & np.isfinite(space.high)
    low, high = np.where(bounded, space.low, -1), np.where(bounded, space.high, 1)
    return jnp.clip((high + low) / 2 + (high - low) / 2 * action.reshape(space.shape), space.low, space.high)


def transition(env: Any, params: Any, key: Array, state: Any, action: Any) -> tuple:
    """One step with no reset -> obs, state, reward, terminated, truncated, info."""
    from gymnax.environments.environment import Environment

    if type(env).__module__.startswith("craftax."):  # it calls a timeout death, so we keep the time
        # Its many short loops leave a GPU waiting between kernels. Unrolled, training is 1.4 times as fast.
        with mock.patch("jax.lax.scan", partial(jax.lax.scan, unroll=jax.default_backend() != "cpu")):
            obs, state, reward, done, _ = env.step_env(key, state, action, params.replace(max_timesteps=2**31 - 1))
        achievements = importlib.import_module(type(env).__module__.split(".envs.")[0] + ".constants").Achievement
        info = {f"Achievements/{each.name.lower()}": 100.0 * state.achievements[each.value] for each in achievements}
        return obs, state, reward, done, state.timestep >= params.max_timesteps, info
    if getattr(type(env), "step", None) is Environment.step:
        obs, state, reward, terminated, info = env.step_env(key, state, action, params)
        return obs, state, reward, terminated, env.is_truncated(state, params), info
    _, state, reward, terminated, truncated, info = env.step(key, state, action, params)  # a wrapper
    return info["final_observation"], state, reward, terminated, truncated, info


def adapt(env_id: str, env: Any, params: Any) -> Env:
    """Wrap an environment, and trace it once so that its faults show before anything compiles."""
    obs_space, action_space, key = env.observation_space(params), env.action_space(params), jax.random.key(0)
    branches = getattr(action_space, "spaces", [action_space])
    choices = tuple(int(branch.n) for branch in branches if hasattr(branch, "n"))
    if len(choices) != len(branches) and not hasattr(action_space, "low"):
        raise TypeError("its action space must be Discrete, a Tuple of Discrete, or a Box")
    num_outputs = len(choices) * max(choices) if choices else math.prod(action_space.shape)
    action = jnp.zeros(len(choices), jnp.int32) if choices else jnp.zeros(num_outputs)
    raw_reset = jax.jit(lambda key: env.reset(key, params))
    raw_step = jax.jit(lambda key, state, x: transition(env, params, key, state, decode(action_space, x)))
    first_obs, first = jax.eval_shape(raw_reset, key)
    _, later, *scalars, info = jax.eval_shape(raw_step, key, first, action)
    if jax.tree.map(jnp.shape, first) != jax.tree.map(jnp.shape, later):
        raise TypeError("its state must have the same fields and shapes after a reset and after a step")
    for name, x in zip(("reward", "terminated", "truncated"), scalars, strict=True):
        if x.size != 1:
            raise TypeError(f"its {name} must be one number, but has shape {x.shape}")
    extras = [name for name in info if "/" in name or name == "success"]
    parts, size = {}, 0
    for name, x in jax.eval_shape(partial(encode, obs_space), first_obs).items():
        parts[name], size = Part(size, x.shape), size + x.size

    def flat(obs: Any) -> Array:
        entries = encode(obs_space, obs)
        return jnp.concatenate([entries[name].ravel() for name in parts])

    def typed(state: Any) -> Any:  # one strong type for each field, or the update would compile twice
        return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), state, later)

    def reset(key: Array) -> tuple[Array, Any]:
        obs, state = raw_reset(key)
        return flat(obs), typed(state)

    def step(key: Array, state: Any, action: Array) -> tuple:
        obs, state, *scalars, info = raw_step(key, state, action)
        reward, terminated, truncated = (jnp.float32(x).reshape(()) for x in scalars)
        values = jnp.array([info[name].reshape(()) for name in extras], jnp.float32)
        return flat(obs), typed(state), reward, terminated > 0, terminated + truncated > 0, values

    names = tuple("charts/success_rate" if name == "success" else name for name in extras)
    maps = {CRAFTAX["craftax"]: 8217, CRAFTAX["craftax-classic"]: 1323}  # the sizes of their one-hot maps
    binary = size if env_family(env_id) == "minatar" else maps.get(env_id, 0)
    functions, pooled = (reset, step, flat, partial(decode, action_space)), env_id in CRAFTAX_IDS
    return Env(env_id, *functions, size, parts, choices, num_outputs, names, binary, pooled, (env, params))


def make_env(env_id: str, env_kwargs: dict[str, Any] | None = None) -> Env:
    """The environment that --env-id and --env-kwargs name."""
    try:
        spelled, factory, constructor = find_env(env_id)
        return adapt(spelled, *construct(factory, constructor, env_kwargs or {}))
    except UsageError:
        raise
    except Exception as error:
        last = inspect.trace(0)[-1]
        where = "" if last.filename == __file__ else f" ({last.filename}, line {last.lineno})"
        raise UsageError(f"--env-id {env_id} cannot be used: {type(error).__name__}: {error}{where}") from error


# ---- Run bookkeeping (repeated) ----

Metrics = dict[str, Any]
AXIS = "devices"
FORMAT_VERSION = 1
MAY_CHANGE = re.compile(  # the flags that a resumed run may change
    "exp_name|run_dir|init_from|stop_after_updates|checkpoint_minutes|compute_dtype|eval_(episodes|interval|greedy)"
    "|track|wandb_.*|distributed|coordinator_address|num_processes|process_id"
)


class UsageError(ValueError):
    """Bad arguments: exit status 2."""


class RunError(RuntimeError):
    """A run that cannot go on: exit status 1."""


def say(message: str) -> None:
    if jax.process_index() == 0:
        tqdm.write(message)
        sys.stdout.flush()


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def require_range(args: Args, low: float, high: float, names: str) -> None:
    for name in names.split():
        if (value := getattr(args, name)) is not None and not (low <= value <= high and math.isfinite(value)):
            allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
            raise UsageError(f"{flag(name)} must be {allowed}, not {value}")


def require_multiple(args: Args, name: str, divisor: int, what: str) -> None:
    if (value := getattr(args, name)) % divisor:
        nearest = math.ceil(value / divisor) * divisor
        raise UsageError(f"{flag(name)} {value} must be a multiple of {what} ({divisor}); try {nearest}")


def compute_dtype(args: Args) -> str:
    automatic = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    return automatic if args.compute_dtype == "auto" else args.compute_dtype


def over_devices(reduce: Callable, x: Any, **options: Any) -> Any:
    """A collective such as jax.lax.pmean. Outside shard_map there is one device, and it does nothing."""
    return reduce(x, AXIS, **options) if AXIS in jax.sharding.get_abstract_mesh().manual_axes else x


def device_index() -> Array | int:
    return over_devices(lambda _, axis: jax.lax.axis_index(axis), 0)


def moments(x: Array, axis: int | None = None) -> tuple[Array, Array]:
    """Mean and variance over all devices."""
    mean = over_devices(jax.lax.pmean, x.mean(axis))
    return mean, over_devices(jax.lax.pmean, ((x - mean) ** 2).mean(axis))


def finite(**quantities: Any) -> Metrics:
    """Metrics that end the run, by name, if a quantity holds a NaN or an infinity."""
    sums = {name: over_devices(jax.lax.psum, optax.tree.sum(tree)) for name, tree in quantities.items()}
    return {f"faults/{name}": ~jnp.isfinite(x) for name, x in sums.items()}


def any_process(*values: int) -> list[int]:
    """The largest of each value over all processes, so that they decide alike."""
    if jax.process_count() == 1:
        return list(values)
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
    named = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in named}


def with_leaves(tree: Any, leaves: dict[str, Any]) -> Any:
    return jax.tree.unflatten(jax.tree.structure(tree), (leaves_by_name(tree) | leaves).values())


def write_policy(path: Path, policy: Policy) -> None:
    np.savez(buffer := io.BytesIO(), **leaves_by_name(policy))
    write_file(path, buffer.getvalue())


def read_policy(run_dir: str | Path, like: Policy, name: str = "latest") -> Policy:
    if not (path := Path(run_dir, "policies", f"{name}.npz")).is_file():
        raise UsageError(f"there is no policy at {path}")
    with np.load(path) as file:
        saved = dict(file)
    found, needed = ({name: x.shape for name, x in tree.items()} for tree in (saved, leaves_by_name(like)))
    for leaf in sorted(found | needed):
        if found.get(leaf) != needed.get(leaf):
            raise UsageError(f"{path} is another network: {leaf} is {found.get(leaf)}, not {needed.get(leaf)}")
    return with_leaves(like, saved)


def read_config(run_dir: str | Path) -> dict[str, Any]:
    try:
        config = json.loads(Path(run_dir, "config.json").read_text())
        version = config["format_version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{run_dir} holds no run (its config.json: {error!r})") from error
    if version > FORMAT_VERSION:
        raise UsageError(f"{run_dir} has format {version}; this script reads up to {FORMAT_VERSION}")
    return config


@contextlib.contextmanager
def claim_run_dir(args: Args) -> Iterator[Path]:
    """Make or find the run's directory and lock it. The system frees the lock of a killed process."""
    name = re.sub(r"[^\w.-]+", "-", f"{args.env_id}__{args.exp_name}")[:150]
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
    path = Path(args.run_dir or f"runs/{name}__{args.seed}__{stamp}").expanduser().resolve()
    if path.is_file() or (path.is_dir() and {*os.listdir(path)} - {".lock", ".partial"}):
        if not (path / "config.json").exists():
            raise UsageError(f"--run-dir {path} holds other files and no run; name a new or empty directory")
        saved, given = read_config(path)["args"], json.loads(json.dumps(asdict(args)))
        changed = [name for name in saved if saved[name] != given.get(name) and not MAY_CHANGE.fullmatch(name)]
        if changes := ", ".join(f"{flag(name)} {saved[name]} (not {given.get(name)})" for name in changed):
            raise UsageError(f"the run in {path} has {changes}. Repeat its flags, or name a new --run-dir")
    path.mkdir(parents=True, exist_ok=True)
    with open(path / ".lock", "w") as lock:
        busy = False
        try:
            if jax.process_index() == 0:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            busy = True
        if any_process(busy)[0]:
            raise UsageError(f"another process is writing to --run-dir {path}; stop it or name another")
        yield path


def describe_run(args: Args, run_dir: Path) -> None:
    """Write config.json, once, and the script's copy. A copy that differs is kept beside the new one."""
    if not (run_dir / "config.json").exists():
        commit = None
        with contextlib.suppress(OSError, subprocess.CalledProcessError):
            git = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty", "--abbrev=40"]
            commit = subprocess.check_output(git, text=True, stderr=subprocess.DEVNULL).strip()
        config = {
            "format_version": FORMAT_VERSION,
            "args": asdict(args),
            "run_id": uuid.uuid4().hex,
            "command": sys.argv,
            "git_commit": commit,
            "versions": {package.name: package.version for package in importlib.metadata.distributions()},
            "devices": [device.device_kind for device in jax.devices()],
            "compute_dtype": compute_dtype(args),
        }
        write_file(run_dir / "config.json", json.dumps(config, indent=2).encode())
    copy, source = run_dir / "script.py", Path(__file__).read_bytes()
    if copy.exists() and copy.read_bytes() != source:
        say("Warning: the script has changed since this run was last trained.")
        write_file(run_dir / f"script.until-{time.time():.0f}.py", copy.read_bytes())
    write_file(copy, source)


@dataclass
class Progress:
    """Counted on the host, where integers do not wrap."""

    updates: int = 0
    global_step: int = 0
    wall_time: float = 0.0  # seconds of training, without compilation


def storable(state: TrainState) -> dict[str, Array]:
    return {name: x for name, x in leaves_by_name(state).items() if x.size}  # orbax refuses empty arrays


def save(checkpoints: ocp.CheckpointManager, state: TrainState, progress: Progress) -> None:
    """Copy the state to the host; orbax writes it in the background and renames it into place when it is whole."""
    items = {"state": ocp.args.StandardSave(storable(state)), "progress": ocp.args.JsonSave(asdict(progress))}
    checkpoints.save(progress.updates, args=ocp.args.Composite(**items))


def restore(checkpoints: ocp.CheckpointManager, state: TrainState) -> tuple[TrainState, Progress]:
    """The newest checkpoint that can be read, laid out on today's devices."""
    damaged: list[Path] = []
    wanted = ocp.args.Composite(state=ocp.args.StandardRestore(storable(state)), progress=ocp.args.JsonRestore())
    for step in sorted(checkpoints.all_steps(), reverse=True):
        try:
            saved = checkpoints.restore(step, args=wanted)
        except Exception as error:  # orbax has no one error for damage
            say(f"Checkpoint {step} is damaged or does not fit, so it is passed over: {str(error)[:300]}")
            damaged.append(Path(checkpoints.directory, str(step)))
            continue
        for path in damaged if jax.process_index() == 0 else []:
            path.rename(path.parents[1] / f"damaged-checkpoint-{path.name}-{time.time():.0f}")
        any_process(0)  # wait for that
        checkpoints.reload()
        say(f"Resuming after update {step}.")
        return with_leaves(state, saved["state"]), Progress(**saved["progress"])
    if damaged:
        raise RunError(f"no checkpoint in {checkpoints.directory} can be read; --init-from takes the policy")
    return state, Progress()


class Log:
    """Rows to metrics.jsonl, TensorBoard, W&B and the screen. Only process 0 makes one."""

    def __init__(self, args: Args, run_dir: Path, progress: Progress, stack: contextlib.ExitStack):
        self.wandb: Any = None
        if args.track:
            import wandb

            names = {"project": args.wandb_project_name, "entity": args.wandb_entity, "name": run_dir.name}
            run_id = read_config(run_dir)["run_id"]
            run = wandb.init(id=run_id, resume="allow", config=asdict(args), dir=run_dir, **names)  # type: ignore[arg-type]
            self.wandb = stack.enter_context(run)
        self.file = stack.enter_context((run_dir / "metrics.jsonl").open("a+b", buffering=0))
        self.file.seek(0)  # drop the rows newer than the checkpoint, and a half-written one
        rows = itertools.islice(io.BytesIO(self.file.read()), progress.updates)
        self.file.truncate(sum(len(row) for row in rows if row.endswith(b"\n")))
        self.board = stack.enter_context(SummaryWriter(str(run_dir), purge_step=progress.global_step + 1))
        self.bar = stack.enter_context(tqdm(total=num_updates(args), initial=progress.updates, disable=None))
        self.total, self.shown_at, self.shown_return = num_updates(args), -math.inf, "none yet"

    def write(self, row: dict[str, float], progress: Progress, last: bool) -> None:
        self.file.write(json.dumps(row).encode() + b"\n")
        scalars = [summary.Summary.Value(tag=name, simple_value=value) for name, value in row.items()]
        self.board.file_writer.add_summary(summary.Summary(value=scalars), progress.global_step)
        if self.wandb:
            self.wandb.log(row, step=progress.global_step)
        if "charts/episodic_return" in row:
            self.shown_return = f"{row['charts/episodic_return']:.2f}"
        status = f"step {progress.global_step:,}, return {self.shown_return}, {row['charts/SPS']:,.0f} steps/s"
        self.bar.set_postfix_str(status, refresh=False)
        self.bar.update()
        if self.bar.disable and (last or time.monotonic() > self.shown_at + 10):  # not on a terminal
            left = tqdm.format_interval(progress.wall_time * (self.total / progress.updates - 1))
            say(f"update {progress.updates}/{self.total}: {status}, {left} left")
            self.shown_at = time.monotonic()


def make_row(metrics: Metrics, progress: Progress) -> dict[str, float]:
    """Count an update's metrics into the progress and give their row, without those that are undefined."""
    values = {name: float(x) for name, x in jax.device_get(metrics).items()}
    progress.updates += 1
    progress.global_step += int(values.pop("steps"))
    faults = [name[7:] for name in list(values) if name.startswith("faults/") and values.pop(name)]
    if faults:
        where = f"update {progress.updates}, step {progress.global_step}"
        raise RunError(f"NaN or infinity in {', '.join(faults)} at {where}. Earlier checkpoints are kept")
    return {"global_step": progress.global_step} | {name: x for name, x in values.items() if math.isfinite(x)}


@contextlib.contextmanager
def caught_signals() -> Iterator[list[int]]:
    """Note the signals that ask for a stop, instead of dying of them."""
    caught: list[int] = []
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
                before = signal.signal(number, lambda number, _: caught.append(number))
                stack.callback(signal.signal, number, before)
        yield caught


@partial(jax.jit, static_argnums=(0, 3, 4))
def play(env: Env, policy: Policy, key: Array, count: int, greedy: bool) -> Array:
    """One episode in each of `count` environments -> [count, (1, return, length, extras)]."""

    def step(loop: tuple) -> tuple:
        key, memory, (obs, state), totals = loop
        keys, live, age = jax.random.split(key, count + 2), totals[:, :1] == 0, jnp.int32(totals[:, 2])
        memory, action = policy.act(memory, obs, age, keys[1], greedy)
        obs, state, reward, _, done, extras = jax.vmap(env.step)(keys[2:], state, action)
        gains = jnp.column_stack([done, reward, live, jnp.where(done[:, None], extras, 0)])
        return keys[0], memory, (obs, state), totals + jnp.where(live, gains, 0)

    keys, totals = jax.random.split(key, count + 2), jnp.zeros((count, 3 + len(env.extras)))
    start = keys[0], policy.begin(count, keys[1]), jax.vmap(env.reset)(keys[2:]), totals
    return jax.lax.while_loop(lambda loop: ~loop[-1][:, 0].all(), step, start)[-1]


def evaluate(env: Env, policy: Policy, episodes: int, seed: int, greedy: bool) -> dict[str, float]:
    """Play whole episodes, at most 256 at a time, on a random stream that training never uses."""
    key, policy = jax.random.fold_in(jax.random.key(seed), 2**31), jax.device_get(policy)
    keys = jax.random.split(key, math.ceil(episodes / 256))
    played = np.concatenate([play(env, policy, key, min(episodes, 256), greedy) for key in keys])[:episodes]
    metrics = episode_means(env, played.sum(0)) | {"episodic_return_std": played[:, 1].std()}
    return {f"eval/{name.removeprefix('charts/')}": float(x) for name, x in metrics.items() if np.isfinite(x)}


def open_run(run_dir: str | Path, name: str = "latest") -> tuple[Args, Env, Policy]:
    """A run's arguments, its environment, and one of its saved policies."""
    saved = read_config(run_dir)["args"]
    if unknown := saved.keys() - asdict(Args()).keys():
        raise UsageError(f"{run_dir} has {flag(min(unknown))}: it is another script's. Import its script.py")
    args = Args(**saved)
    env = make_env(args.env_id, args.env_kwargs)
    return args, env, read_policy(run_dir, jax.eval_shape(partial(init, args, env), jax.random.key(0)).policy, name)


def load_policy(run_dir: str | Path, greedy: bool = True, seed: int = 0) -> Callable:
    """A run's newest policy as `act(obs, first=False) -> action`, in the environment's own formats.

    It remembers the episode so far: pass `first=True` with the first observation of a new one.
    """
    _, env, policy = open_run(run_dir)
    policy, key, carry, age = jax.device_put(policy), jax.random.key(seed), None, 0

    @jax.jit
    def step(policy: Policy, key: Array, carry: Any, obs: Any, age: int) -> tuple:
        key, begin_key, act_key = jax.random.split(key, 3)
        carry = policy.begin(1, begin_key) if carry is None else carry
        carry, action = policy.act(carry, env.encode(obs)[None], jnp.full(1, age), act_key, greedy)
        return key, carry, env.decode(action[0])

    def act(obs: Any, first: bool = False) -> Any:
        nonlocal key, carry, age
        carry, age = (None, 0) if first or carry is None else (carry, age + 1)
        arrays = jax.tree.map(np.asarray, obs, is_leaf=lambda x: isinstance(x, list))
        key, carry, action = step(policy, key, carry, arrays, age)
        return jax.device_get(action)

    return act


# ---- Training loop (repeated) ----


def set_up(args: Args) -> tuple[Args, Env]:
    """Start JAX, make the environment and check the arguments."""
    if args.distributed and not jax.distributed.is_initialized():
        if args.run_dir is None:
            raise UsageError("--distributed needs a --run-dir that every process can reach")
        try:
            jax.distributed.initialize(args.coordinator_address, args.num_processes, args.process_id)
        except ValueError as error:
            flags = "--coordinator-address, --num-processes and --process-id"
            raise UsageError(f"outside SLURM, --distributed needs {flags}: {error}") from error
    if jax.config.values["jax_compilation_cache_dir"] is None:
        cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "nnx-rl")
        jax.config.update("jax_compilation_cache_dir", str(cache))
    require_range(args, 0, 2**32 - 1, "seed")
    require_range(args, 0, math.inf, "stop_after_updates checkpoint_minutes eval_episodes eval_interval")
    env = make_env(args.env_id, args.env_kwargs)
    check(args, env)
    return replace(args, env_id=env.id), env


def build(args: Args, env: Env) -> tuple[Any, Any]:
    """Jitted `init` and `update` for all devices: `state.actors` is split over them, the rest is copied."""
    mesh = jax.sharding.Mesh(jax.devices(), (AXIS,))
    specs: Any = TrainState._make(jax.P(AXIS) if name == "actors" else jax.P() for name in TrainState._fields)
    layout = jax.tree.map(partial(jax.NamedSharding, mesh), specs)

    def sharded(state: TrainState) -> tuple[TrainState, Metrics]:
        # An empty array that enters shard_map crashes jax 0.11.2 on several devices. So those of the state go in
        # padded, and the inner jit keeps the constants inside.
        pad = lambda x: x if x.size else jnp.zeros(np.maximum(x.shape, 1), x.dtype)
        trim = lambda x, whole: x if whole.size else x[tuple(map(slice, whole.shape))]
        local = jax.jit(lambda padded: update(args, env, jax.tree.map(trim, padded, state)))
        # Environment libraries do not trace under check_vma. Without it, nothing is reduced unless we ask.
        mapped = jax.shard_map(local, mesh=mesh, in_specs=(specs,), out_specs=(specs, jax.P()), check_vma=False)
        return mapped(jax.tree.map(pad, state))

    options = XLA_OPTIONS.get(jax.default_backend())
    jitted = jax.jit(sharded, out_shardings=(layout, None), donate_argnums=0, compiler_options=options)
    return jax.jit(partial(init, args, env), out_shardings=layout), jitted


def train(args: Args) -> dict[str, Any]:
    """Train or resume a run, and return what result.json holds. A run that stops early writes no result."""
    args, env = set_up(args)
    total = num_updates(args)
    stop = total if args.stop_after_updates is None else min(total, args.stop_after_updates)
    jitted_init, jitted_update = build(args, env)
    key, first_policy = jax.random.key(args.seed), None
    if args.init_from and not (args.run_dir and any(Path(args.run_dir).glob("checkpoints/*[0-9]"))):
        first_policy = read_policy(args.init_from, jitted_init.eval_shape(key).policy)

    with claim_run_dir(args) as run_dir, contextlib.ExitStack() as stack:
        if (run_dir / "result.json").exists():
            say(f"The run in {run_dir} is finished.")
            return json.loads((run_dir / "result.json").read_text())
        say(f"{args}\nRun directory: {run_dir}")
        say(f"Compiling for {jax.device_count()} x {jax.devices()[0].device_kind}; the first time is slow...")
        describe_run(args, run_dir)
        state = jitted_init(key)
        if first_policy is not None:
            state = state._replace(policy=jax.device_put(first_policy, state.key.sharding))
        options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
        checkpoints = stack.enter_context(ocp.CheckpointManager(run_dir / "checkpoints", options=options))
        state, progress = restore(checkpoints, state)
        step = jitted_update.lower(state).compile() if progress.updates < stop else jitted_update
        log = Log(args, run_dir, progress, stack) if jax.process_index() == 0 else None

        def record(metrics: Metrics) -> None:
            row = make_row(metrics, progress)
            progress.wall_time = time.monotonic() - started
            if log:
                row["charts/SPS"] = progress.global_step / progress.wall_time
                log.write(row, progress, last=progress.updates == stop)

        with caught_signals() as caught:
            saved_at = time.monotonic()
            started, waiting, stop_signal = saved_at - progress.wall_time, None, 0
            for done in range(progress.updates + 1, stop + 1):
                state, metrics = step(state)
                if waiting:  # read one update behind, so that the device never waits for the host
                    record(waiting)
                if args.eval_episodes and args.eval_interval and done % args.eval_interval == 0:
                    metrics |= evaluate(env, state.policy, args.eval_episodes, args.seed, args.eval_greedy)
                waiting = metrics
                minutes = (time.monotonic() - saved_at) / 60
                overdue, stop_signal = any_process(minutes >= args.checkpoint_minutes, max(caught, default=0))
                quarter = 4 * done // total > 4 * (done - 1) // total
                if overdue or stop_signal or quarter or done == stop:
                    record(waiting)  # first, so that a state with a NaN is never saved
                    for name in ["latest", str(progress.global_step)] if quarter else ["latest"]:
                        write_policy(run_dir / "policies" / f"{name}.npz", state.policy)
                    save(checkpoints, state, progress)
                    saved_at, waiting = time.monotonic(), None
                if stop_signal:
                    break
            checkpoints.wait_until_finished()

        result = asdict(progress)
        if stop_signal or progress.updates < total:
            say(f"Saved after update {progress.updates}. To carry on, repeat with --run-dir {run_dir}")
            if stop_signal:
                raise SystemExit(128 + stop_signal)
            return result
        if args.eval_episodes:
            say(f"Evaluating over {args.eval_episodes} episodes...")
            result |= evaluate(env, state.policy, args.eval_episodes, args.seed, args.eval_greedy)
        if log and log.wandb:
            log.wandb.summary.update(result)
            log.wandb.log_artifact(run_dir / "policies" / "latest.npz", f"policy-{log.wandb.id}", "model")
        write_file(run_dir / "result.json", json.dumps(result, indent=2).encode())
        say(", ".join(f"{name} {x:.10g}" for name, x in result.items() if name.count("/") < 2))
        return result


def parse_args(argv: list[str] | None = None) -> Args:
    """The command line, on top of the preset that it selects."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for name in inspect.signature(preset).parameters:
        parser.add_argument(*{flag(name), f"--{name}"}, dest=name)
    selected = {"env_id": Args.env_id} | vars(parser.parse_known_args(argv)[0])
    return tyro.cli(Args, args=argv, default=preset(**selected))


def main(argv: list[str] | None = None) -> None:
    try:
        train(parse_args(argv))
    except (UsageError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)


if __name__ == "__main__":
    main()
