"""Evolution strategies for feed-forward, recurrent and spiking policies, in Flax NNX.

Papers: ES (arXiv 1703.03864), low-rank noise (2511.16652), the spiking network (2305.17650).

    python es_nnx.py --env-id brax/humanoid
    python es_nnx.py --env-id brax/ant --noise-rank 4 --run-dir runs/mine    # again, to resume
    python es_nnx.py --env-id CartPole-v1 --network snn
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
from typing import Any, ClassVar, Literal, NamedTuple
from unittest import mock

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
    """Evolution strategies. The defaults shown are the preset of the given --env-id and --network."""

    env_id: str = "CartPole-v1"  # craftax, craftax-classic, a gymnax id, brax/ant, ssl/Shoot, module:factory
    env_kwargs: dict[str, int | float | bool | str] = field(default_factory=dict)  # as in: memory_length 30
    seed: int = 1  # seeds the weights, the environments and the noise
    total_generations: int = 100  # the budget; a generation is one update

    pop_size: int = 256  # members over all devices, the unperturbed ones included
    eval_size: int = 16  # unperturbed members, which measure the centre
    sigma: float = 0.1  # the noise's standard deviation
    noise_rank: int = 0  # rank of each matrix's noise; 0 is full rank
    learning_rate: float = 0.03  # AdamW's step size
    weight_decay: float = 0.1  # AdamW's weight decay
    norm_obs: bool = True  # normalise observations by running statistics
    action_repeat: int = 1  # environment steps for each step of the network
    warmup_steps: int = 0  # steps that let the network's state settle before the episode that counts

    network: str = "mlp"  # mlp, gru, lstm or snn
    hidden_size: int = 32  # units or neurons
    compute_dtype: Literal["auto", "float32", "bfloat16"] = "auto"  # of products with noise; auto: bf16 on a GPU

    exp_name: str = Path(__file__).stem  # names the experiment in the run directory and in W&B
    run_dir: str | None = None  # where the run is kept; a directory that holds a run is resumed
    init_from: str | None = None  # start from the policy of this run directory
    stop_after_updates: int | None = None  # save and leave once this many updates are done in all
    checkpoint_minutes: float = 10.0  # time between saves; 0 saves after every update
    eval_episodes: int = 128  # episodes of an evaluation; 0 skips it
    eval_interval: int = 0  # updates between evaluations; 0 evaluates at the end only
    eval_greedy: ClassVar[bool] = True  # not a flag: these policies never sample
    track: bool = False  # log to Weights & Biases
    wandb_project_name: str = "nnx-rl"  # W&B project
    wandb_entity: str | None = None  # W&B team or user
    distributed: bool = False  # join a jax.distributed job; SLURM is detected
    coordinator_address: str | None = None  # host:port of process 0, outside SLURM
    num_processes: int | None = None  # processes in the job, outside SLURM
    process_id: int | None = None  # this process's rank, outside SLURM


def preset(env_id: str, network: str | None = None) -> Args:
    """The tuned arguments of an environment's family and a network."""
    family = env_family(env_id)
    args = Args(env_id=env_id, network=network or ("lstm" if family == "brax" else "mlp"))
    match family:
        case "brax":
            args = replace(args, total_generations=1000, pop_size=10_240, eval_size=128, sigma=0.02)
            args = replace(args, learning_rate=0.01, hidden_size=128 if args.network == "lstm" else 256)
        case "ssl":
            args = replace(args, total_generations=500, pop_size=1024, eval_size=64, sigma=0.05, learning_rate=0.02)
        case "minatar" | "craftax":  # wide, sparse observations: full-rank noise is dear and scaling them harms
            args = replace(args, total_generations=500, noise_rank=4, norm_obs=False, hidden_size=64)
    return replace(args, sigma=0.3, learning_rate=0.15) if args.network == "snn" else args


def num_updates(args: Args) -> int:
    return args.total_generations


def check(args: Args, env: Env) -> None:
    """Refuse arguments that cannot work, before anything compiles."""
    require_range(args, 1, math.inf, "total_generations action_repeat hidden_size")
    require_range(args, 0, math.inf, "eval_size noise_rank learning_rate weight_decay warmup_steps")
    require_range(args, 1e-9, math.inf, "sigma")
    require_multiple(args, "eval_size", 2, "a pair")
    require_range(args, args.eval_size + 2, math.inf, "pop_size")
    require_multiple(args, "pop_size", 2 * jax.device_count(), "a pair for each device")
    if args.network not in NETWORKS:
        raise UsageError(f"--network {args.network} is unknown. There are: {', '.join(NETWORKS)}")


# ---- Networks ----
# A network is written for one member, with its matrices in `Linear` layers. It has `initial(key) -> state` and
# `__call__(state, x) -> state, outputs, metrics`. To add one, write it and list it in NETWORKS.


class Perturbed(NamedTuple):
    """The matrix W + scale E, which is never formed: x W is shared by the population, and E by a pair."""

    weight: Array
    noise: tuple[Array, ...]  # (E,), or at a low rank (A, B) with E = A B
    scale: Array


class Linear(nnx.Module):
    """A dense layer whose kernel may be an array or a `Perturbed`."""

    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs, bias: bool = True, std: float | None = None):
        self.kernel = nnx.Param((std or inputs**-0.5) * rngs.normal((inputs, outputs)))
        self.bias = nnx.Param(jnp.zeros(outputs)) if bias else None

    def __call__(self, x: Array) -> Array:
        kernel, bias = self.kernel.get_value(), 0.0 if self.bias is None else self.bias[...]
        if not isinstance(kernel, Perturbed):
            return x @ kernel + bias
        change = x
        for factor in kernel.noise:
            change = jnp.dot(change.astype(factor.dtype), factor, preferred_element_type=jnp.float32)
        return x @ kernel.weight + kernel.scale * change + bias


class MLP(nnx.Module):
    def __init__(self, inputs: int, size: int, outputs: int, rngs: nnx.Rngs):
        self.hidden, self.readout = Linear(inputs, size, rngs), Linear(size, outputs, rngs)

    def initial(self, key: Array) -> None:
        """There is no state."""

    def __call__(self, state: None, x: Array) -> tuple[None, Array, Metrics]:
        return None, self.readout(jnp.tanh(self.hidden(x))), {}


class GRU(nnx.Module):
    def __init__(self, inputs: int, size: int, outputs: int, rngs: nnx.Rngs):
        self.gates, self.candidate = Linear(inputs + size, 2 * size, rngs), Linear(inputs + size, size, rngs)
        self.readout, self.size = Linear(size, outputs, rngs), size

    def initial(self, key: Array) -> Array:
        return jnp.zeros(self.size)

    def __call__(self, hidden: Array, x: Array) -> tuple[Array, Array, Metrics]:
        reset, keep = jnp.split(nnx.sigmoid(self.gates(jnp.concatenate([x, hidden]))), 2)
        hidden = keep * hidden + (1 - keep) * jnp.tanh(self.candidate(jnp.concatenate([x, reset * hidden])))
        return hidden, self.readout(hidden), {}


class LSTM(nnx.Module):
    def __init__(self, inputs: int, size: int, outputs: int, rngs: nnx.Rngs):
        self.gates, self.readout, self.size = Linear(inputs + size, 4 * size, rngs), Linear(size, outputs, rngs), size

    def initial(self, key: Array) -> tuple[Array, Array]:
        return jnp.zeros(self.size), jnp.zeros(self.size)

    def __call__(self, state: tuple[Array, Array], x: Array) -> tuple[tuple[Array, Array], Array, Metrics]:
        cell, hidden = state
        write, keep, read, candidate = jnp.split(self.gates(jnp.concatenate([x, hidden])), 4)
        cell = nnx.sigmoid(keep + 1) * cell + nnx.sigmoid(write) * jnp.tanh(candidate)  # + 1: start by keeping
        hidden = nnx.sigmoid(read) * jnp.tanh(cell)
        return (cell, hidden), self.readout(hidden), {}


class Neurons(NamedTuple):
    current: Array
    voltage: Array
    spikes: Array
    rate: Array  # spikes per millisecond, low-passed


class SNN(nnx.Module):
    """Recurrent leaky integrate-and-fire neurons. Times are in milliseconds."""

    substeps, dt = 33, 0.5
    tau_synapse, tau_membrane, tau_output = 5.0, 10.0, 10.0

    def __init__(self, inputs: int, size: int, outputs: int, rngs: nnx.Rngs):
        linear = partial(Linear, rngs=rngs, bias=False, std=1.0)
        self.input, self.recurrent, self.readout = linear(inputs, size), linear(size, size), linear(size, outputs)
        self.size = size

    def initial(self, key: Array) -> Neurons:
        zeros = jnp.zeros(self.size)
        return Neurons(zeros, jax.random.uniform(key, (self.size,)), zeros, zeros)

    def __call__(self, neurons: Neurons, x: Array) -> tuple[Neurons, Array, Metrics]:
        taus = self.tau_synapse, self.tau_membrane, self.tau_output
        synapse, membrane, output = (math.exp(-self.dt / tau) for tau in taus)
        drive = math.sqrt(2 / len(x)) * self.input(x)

        def substep(_: int, old: Neurons) -> Neurons:
            current = synapse * old.current + 2 * math.sqrt(2 / self.size) * self.recurrent(old.spikes)
            voltage = membrane * old.voltage + (1 - membrane) * (current + drive)
            spikes = jnp.float32(voltage > 1)
            return Neurons(current, voltage * (1 - spikes), spikes, output * old.rate + (1 - output) * spikes / self.dt)

        neurons = jax.lax.fori_loop(0, self.substeps, substep, neurons)
        outputs = 5 / math.sqrt(self.size) * self.readout(neurons.rate)
        return neurons, outputs, {"charts/firing_rate": 1000 * neurons.rate.mean()}  # in Hz


NETWORKS: dict[str, Any] = {"mlp": MLP, "gru": GRU, "lstm": LSTM, "snn": SNN}


class Agent(nnx.Module):
    """A network that chooses one member's actions, each held for `action_repeat` steps."""

    def __init__(self, args: Args, env: Env, rngs: nnx.Rngs):
        self.network = NETWORKS[args.network](env.obs_size, args.hidden_size, env.num_outputs, rngs)
        self.choices, self.num_outputs, self.repeat = env.choices, env.num_outputs, args.action_repeat

    def initial(self, key: Array) -> tuple[Any, Array]:
        return self.network.initial(key), jnp.zeros(self.num_outputs)

    def action(self, outputs: Array) -> Array:
        return branch_logits(self.choices, outputs).argmax(-1) if self.choices else outputs


class Policy(NamedTuple):
    """All that acting needs. This is what `policies/` holds."""

    agent: Agent
    obs_stats: Stats | None

    def begin(self, num_envs: int, key: Array) -> Any:
        return jax.vmap(self.agent.initial)(jax.random.split(key, num_envs))

    def step(self, memory: Any, obs: Array, age: Array) -> tuple[Any, Array, Metrics]:
        """One member's step. Its memory is the network's state and the outputs being held."""
        state, outputs, metrics = self.agent.network(memory[0], normalize(self.obs_stats, obs))
        memory = optax.tree.where(age % self.agent.repeat == 0, (state, outputs), memory)
        return memory, self.agent.action(memory[1]), metrics

    def act(self, memory: Any, obs: Array, age: Array, key: Array, greedy: bool) -> tuple[Any, Array]:
        return jax.vmap(self.step)(memory, obs, age)[:2]


# ---- Evolution ----
# Shapes: P pairs on this device. A member is [pair, half], and the halves are +noise and -noise.

Noise = list[tuple[Array, ...]]  # the factors of each parameter's noise


def sample_noise(args: Args, agent: Agent, key: Array) -> Noise:
    """One pair's noise, of unit variance."""
    noise: Noise = []
    rank, weights = args.noise_rank, jax.tree.leaves(agent)
    for weight, (a, b) in zip(weights, jax.random.split(key, (len(weights), 2)), strict=True):
        if rank and weight.ndim == 2:
            rows, columns = weight.shape
            noise.append((jax.random.normal(a, (rows, rank)) / rank**0.5, jax.random.normal(b, (rank, columns))))
        else:
            noise.append((jax.random.normal(a, weight.shape),))
    return optax.tree.cast(noise, compute_dtype(args))


def perturb(agent: Agent, noise: Noise, scale: Array) -> Agent:
    """The member at agent + scale * noise. Only vectors are added up; matrices stay `Perturbed`."""
    weights, structure = jax.tree.flatten(agent)
    moved = [Perturbed(w, e, scale) if w.ndim == 2 else w + scale * e[0] for w, e in zip(weights, noise, strict=True)]
    return jax.tree.unflatten(structure, moved)


def centered_ranks(fitness: Array) -> Array:
    """Ranks [N] within [-0.5, 0.5] (Salimans et al. 2017). Ties share their mean rank, and NaN is last."""
    fitness = jnp.where(jnp.isnan(fitness), -jnp.inf, fitness)
    first, after_last = (jnp.searchsorted(jnp.sort(fitness), fitness, side) for side in ("left", "right"))
    return (first + after_last - len(fitness)) / (2 * (len(fitness) - 1))


def weighted_noise(agent: Agent, noise: Noise, weights: Array) -> Agent:
    """The sum over pairs of weights [P] times noise [P, ...], in the shape of the agent."""

    def combine(factors: tuple[Array, ...]) -> Array:
        pattern = "p,p...->..." if len(factors) == 1 else "p,pir,prj->ij"
        return jnp.einsum(pattern, weights.astype(factors[0].dtype), *factors, preferred_element_type=jnp.float32)

    return jax.tree.unflatten(jax.tree.structure(agent), map(combine, noise))


def optimizer(args: Args) -> optax.GradientTransformation:
    return optax.adamw(args.learning_rate, weight_decay=args.weight_decay)


# ---- One update ----

XLA_OPTIONS: dict[str, Any] = {}  # for compiling the update, by backend


class TrainState(NamedTuple):
    policy: Policy
    opt_state: optax.OptState
    key: Array


class Member(NamedTuple):
    """One member's episode so far."""

    memory: Any
    obs: Array
    state: Any
    live: Array
    episode: Array  # 1, return, length, extras
    sums: tuple[Any, Metrics]  # over its steps: the observation's first two moments, and the network's metrics


def init(args: Args, env: Env, key: Array) -> TrainState:
    key, agent_key = jax.random.split(key)
    agent = Agent(args, env, nnx.Rngs(agent_key))
    policy = Policy(agent, Stats.initial(env.obs_size) if args.norm_obs else None)
    return TrainState(policy, optimizer(args).init(agent), key)


def run_episodes(
    env: Env, policy: Policy, noise: Noise, scales: Array, memory: Any, keys: Array, limit: float = math.inf
) -> Member:
    """Every member [P, 2] plays one episode from a fresh start, until all are done or at the step limit."""

    def measure(obs: Array) -> Any:  # about the running mean, so that float32 keeps the variance
        return None if policy.obs_stats is None else jnp.stack([x := obs - policy.obs_stats.mean, x**2])

    def start(memory: Any, key: Array) -> Member:
        obs, state = env.reset(jax.random.fold_in(key, 0))
        sums = optax.tree.zeros_like((measure(obs), policy.step(memory, obs, jnp.int32(0))[2]))
        return Member(memory, obs, state, jnp.bool(True), jnp.zeros(3 + len(env.extras)), sums)

    def step(age: Array, noise: Noise, scale: Array, key: Array, old: Member) -> Member:
        perturbed = policy._replace(agent=perturb(policy.agent, noise, scale))
        memory, action, metrics = perturbed.step(old.memory, old.obs, age)
        obs, state, reward, _, done, extras = env.step(jax.random.fold_in(key, age + 1), old.state, action)
        healthy = jnp.isfinite(reward) & jnp.isfinite(memory[1]).all() & jnp.isfinite(old.obs).all()
        episode = old.episode + jnp.hstack([done, jnp.where(healthy, reward, jnp.nan), 1, jnp.where(done, extras, 0)])
        counted = memory, episode, optax.tree.add(old.sums, (measure(old.obs), metrics))
        memory, episode, sums = optax.tree.where(old.live, counted, (old.memory, old.episode, old.sums))
        return Member(memory, obs, state, old.live & healthy & ~done, episode, sums)

    step_all = jax.vmap(jax.vmap(step, (None, None, 0, 0, 0)), (None, 0, 0, 0, 0))  # the halves share the noise
    return jax.lax.while_loop(
        lambda loop: loop[1].live.any() & (loop[0] < limit),
        lambda loop: (loop[0] + 1, step_all(loop[0], noise, scales, keys, loop[1])),
        (jnp.int32(0), jax.vmap(jax.vmap(start))(memory, keys)),
    )[1]


def total(values: Any, where: Array) -> Any:
    """Sums over the chosen members [P, 2] of all devices."""
    chosen = lambda x: x.sum((0, 1), where=jnp.expand_dims(where, range(2, x.ndim)))
    return over_devices(jax.lax.psum, jax.tree.map(chosen, values))


def update(args: Args, env: Env, state: TrainState) -> tuple[TrainState, Metrics]:
    """One generation. Every entry of the metrics is logged."""
    policy, (key, *streams) = state.policy, jax.random.split(state.key, 5)

    # All that is random about a pair follows from its global number, so the device count changes nothing.
    num_pairs, num_perturbed = args.pop_size // 2, (args.pop_size - args.eval_size) // 2
    local = num_pairs // over_devices(jax.lax.psum, 1)
    pairs = device_index() * local + jnp.arange(local)
    perturbed = jnp.tile((pairs < num_perturbed)[:, None], 2)
    scales = jnp.where(perturbed, jnp.array([args.sigma, -args.sigma]), 0.0)
    starts = 2 * pairs[:, None] + jnp.where(perturbed, 0, jnp.arange(2))  # mirrored halves share their luck
    memory_keys, warmup_keys, episode_keys = (
        jax.vmap(jax.vmap(partial(jax.random.fold_in, stream)))(starts) for stream in streams[1:]
    )
    draw = lambda pair: sample_noise(args, policy.agent, jax.random.fold_in(streams[0], pair))
    noise = jax.lax.map(draw, pairs, batch_size=math.gcd(local, 64))  # in chunks, to bound the float32 draws

    memory = jax.vmap(jax.vmap(policy.agent.initial))(memory_keys)
    metrics: Metrics = {"steps": 0}
    if args.warmup_steps:
        warm = run_episodes(env, policy, noise, scales, memory, warmup_keys, args.warmup_steps)
        memory, counted = warm.memory, perturbed & jnp.isfinite(warm.episode[..., 1])
        metrics["charts/warmup_return"] = total(warm.episode[..., 1], counted) / total(counted, counted)
        metrics["steps"] += over_devices(jax.lax.psum, warm.episode[..., 2].astype(int).sum())
    members = run_episodes(env, policy, noise, scales, memory, episode_keys)

    fitness = over_devices(jax.lax.all_gather, members.episode[..., 1], tiled=True)[:num_perturbed]
    ranks = centered_ranks(fitness.ravel()).reshape(-1, 2)
    weights = jnp.pad(ranks[:, 1] - ranks[:, 0], (0, num_pairs - num_perturbed))  # optax descends, hence - minus +
    grads = over_devices(jax.lax.psum, weighted_noise(policy.agent, noise, weights[pairs] / num_perturbed))
    changes, opt_state = optimizer(args).update(grads, state.opt_state, policy.agent)

    healthy, obs_stats = jnp.isfinite(members.episode[..., 1]), policy.obs_stats
    steps = total(members.episode[..., 2], healthy)
    obs_moments, network_metrics = optax.tree.scale(1 / steps, total(members.sums, healthy))
    if obs_stats:
        shift, square = obs_moments
        obs_stats = obs_stats.merge(Stats(steps, obs_stats.mean + shift, jnp.maximum(square - shift**2, 0)))
    policy = Policy(optax.apply_updates(policy.agent, changes), obs_stats)

    metrics["steps"] += over_devices(jax.lax.psum, members.episode[..., 2].astype(int).sum())
    metrics |= episode_means(env, total(members.episode, healthy & perturbed)) | network_metrics
    centre = episode_means(env, total(members.episode, healthy & ~perturbed))
    metrics["charts/eval_return"] = centre["charts/episodic_return"]
    metrics["charts/nan_members"] = total(~healthy, ~healthy)
    metrics["charts/parameter_norm"] = optax.tree.norm(policy.agent)
    metrics["charts/learning_rate"] = args.learning_rate
    metrics |= finite(weights=policy.agent) | {"faults/every member's return": jnp.isnan(fitness).all()}
    return TrainState(policy, opt_state, key), metrics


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
