"""Evolution strategies for feed-forward, recurrent and spiking policies, in Flax NNX.

Papers: ES (arXiv 1703.03864), low-rank noise (2511.16652), the spiking network (2305.17650).

    python es_nnx.py --env-id CartPole-v1 --network snn
    python es_nnx.py --env-id brax/ant --recipe cpu --run-dir runs/mine
    python es_nnx.py --run-dir runs/mine    # resumes it

The algorithm is above the fold: the arguments, the networks, the noise and the ranks, and one generation.
Below the fold are the environments, the run directory and the training loop.
"""

# /// script
# requires-python = ">=3.11,<3.14"
# dependencies = [
#   "jax>=0.10.2,<0.12", "flax>=0.12.8,<0.13", "optax>=0.2.8,<0.3", "distrax>=0.1.9,<0.2",
#   "gymnax>=1.1,<2", "craftax>=1.6.1,<2", "brax>=0.14.2,<0.15", "mujoco>=3.3,<4", "mujoco-mjx>=3.3,<4",
#   "typeguard>=4,<5", "tyro>=1.0,<2", "tqdm>=4.66,<5", "tensorboardX>=2.6,<3", "wandb>=0.22,<1",
# ]
# ///
from __future__ import annotations

import ast
import contextlib
import fcntl
import inspect
import io
import itertools
import json
import linecache
import math
import os
import pkgutil
import re
import shlex
import signal
import sys
import threading
import time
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
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, get_args, get_type_hints

if __name__ == "__main__" and find_spec("nnx_rl"):
    import_module("nnx_rl.starting").begin()  # shows what the start is waiting for

import jax
import jax.numpy as jnp
import numpy as np
import optax
import typeguard
import tyro
from flax import nnx
from jax import Array
from jax.experimental import multihost_utils
from tensorboardX import SummaryWriter, summary
from tqdm import tqdm

__all__ = ["Args", "init", "load_policy", "make_env", "preset", "train", "update"]

# ---- Arguments ----

# A flag's type gives the least and the most that it takes.
Size = Annotated[int, 1, 2**24]
Count = Annotated[int, 0, 2**31 - 1]
Weight = Annotated[float, 0, 1e30]
Positive = Annotated[float, 1e-9, 1e30]


@dataclass(frozen=True)
class Args:
    """Evolution strategies. The values shown are the preset of the given --env-id, --network and --recipe."""

    # Task
    env_id: str = "CartPole-v1"  # craftax, a gymnax id, brax/ant, ssl/Shoot, module:factory
    env_kwargs: dict[str, int | float | bool | str] = field(default_factory=dict)  # as in: memory_length 30
    preset: str | None = None  # take the preset of this id, as for a factory that wraps brax/ant
    seed: Annotated[int, 0, 2**32 - 1] = 1  # seeds the weights, the environments and the noise
    total_generations: Annotated[int, 1, 2**31 - 1] = 100  # the budget; a generation is one update
    recipe: Literal["cpu"] | None = None  # named flags on top of the preset: cpu trains brax's robots in minutes

    # Evolution
    pop_size: Size = 256  # members over all devices, the unperturbed ones included
    eval_size: Count = 16  # unperturbed members, which measure the centre
    sigma: Positive = 0.1  # the noise's standard deviation
    noise_rank: Count = 0  # rank of each matrix's noise; 0 is full rank
    learning_rate: Weight = 0.03  # AdamW's step size
    weight_decay: Weight = 0.1  # AdamW's weight decay
    ramp_generations: Count = 0  # generations over which the time limit grows from a tenth to the whole

    # Network
    network: str = "mlp"  # mlp, gru, lstm or snn
    hidden_size: Size = 32  # units or neurons
    policy_obs_key: str | None = None  # the entry of a dict that it sees; None is all but privileged_state
    norm_obs: bool = True  # normalise observations by running statistics
    action_repeat: Size = 1  # environment steps for each step of the network
    warmup_steps: Count = 0  # steps that let the network's state settle before the episode that counts

    # Run directory
    exp_name: str = Path(globals().get("__file__", "notebook")).stem  # labels the run, in figures and in W&B too
    run_dir: str | None = None  # where the run is kept; a directory that holds a run is resumed
    init_from: str | None = None  # start from the policy of this run directory, or from one of its policies/*.npz
    stop_after_updates: Count | None = None  # save and leave once this many updates are done in all
    checkpoint_minutes: Weight = 10.0  # time between saves; 0 saves after every update
    snapshot_interval: Count = 0  # updates between the policies that are kept; 0 keeps one at each quarter

    # Evaluation and tracking
    eval_episodes: Count = 128  # episodes of an evaluation; 0 skips it
    eval_interval: Count = 0  # updates between evaluations; 0 evaluates at the end only
    eval_greedy: ClassVar[bool] = True  # not a flag: these policies never sample
    track: bool = False  # log to Weights & Biases
    wandb_project_name: str = "nnx-rl"  # W&B project
    wandb_entity: str | None = None  # W&B team or user

    # Hardware
    compute_dtype: Literal["auto", "float32", "bfloat16"] = "auto"  # of products; auto is bfloat16 on a GPU
    fused_step: Literal["auto", "on", "off"] = "auto"  # compile the environment's step to one kernel
    distributed: bool = False  # join a jax.distributed job; SLURM is detected
    coordinator_address: str | None = None  # host:port of process 0, outside SLURM
    num_processes: int | None = None  # processes in the job, outside SLURM
    process_id: int | None = None  # this process's rank, outside SLURM


# For wide, sparse observations, full-rank noise is expensive and normalising does harm.
SPARSE = "--total-generations 500 --noise-rank 4 --no-norm-obs --hidden-size 64"
PRESETS = {  # every row that matches --env-id applies, in this order
    "*-MinAtar": SPARSE,
    "craftax*": SPARSE,
    "brax/*": """--total-generations 1000 --pop-size 10240 --eval-size 128 --sigma 0.02 --learning-rate 0.01
        --network lstm --hidden-size 128""",
    "ssl/*": "--total-generations 500 --pop-size 1024 --eval-size 64 --sigma 0.05 --learning-rate 0.02",
}
OWN = "--weight-decay 0.5"  # for a module:factory. If the weights outgrow the noise, no member tries another action
CPU = """--total-generations 1000 --ramp-generations 1000 --pop-size 256 --eval-size 4 --hidden-size 32 --noise-rank 1
    --sigma 0.04 --learning-rate 0.01"""
CPU_SNN = "--sigma 0.15 --learning-rate 0.04"  # its weights start with a deviation of 1


def preset(env_id: str, network: str | None = None, recipe: Literal["cpu"] | None = None) -> Args:
    """The tuned arguments for an environment and a network."""
    args = with_flags(Args(env_id=env_id), OWN if ":" in env_id else tuned_flags(env_id))
    if args.network == "lstm" and network not in (None, "lstm"):  # the others have fewer weights to a unit
        args = replace(args, hidden_size=2 * args.hidden_size)
    if network == "snn":
        args = replace(args, sigma=0.3, learning_rate=0.15)
    if recipe:
        args = with_flags(args, f"{CPU} {CPU_SNN}" if network == "snn" else CPU)
    return replace(args, network=network or args.network, recipe=recipe)


def num_updates(args: Args) -> int:
    return args.total_generations


def check(args: Args, env: Env) -> None:
    """Refuse arguments that do not fit together, before anything compiles."""
    require(args.network in NETWORKS, f"--network {args.network} is unknown. There are: {', '.join(NETWORKS)}")
    require(args.pop_size >= args.eval_size + 2, f"--pop-size must be at least {args.eval_size + 2}")
    require_multiple(args, "eval_size", 2, "a pair")
    require_multiple(args, "pop_size", 2 * jax.device_count(), "a pair for each device")
    require(not env.abilities.on_host, f"{env.id} steps on the host, and ES needs an environment written in JAX")
    has_limit = "max_steps_in_episode" in leaves_by_name(env.source[1])
    require(has_limit or not args.ramp_generations, f"--ramp-generations needs a max_steps_in_episode in {env.id}")
    keys = ", ".join(env.entries) or "none"
    require(seen_by(args, env), f"--policy-obs-key {args.policy_obs_key} finds no observation. Its keys are: {keys}")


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
        kernel = self.kernel.get_value()
        bias = 0.0 if self.bias is None else self.bias[...]
        if not isinstance(kernel, Perturbed):
            return x @ kernel + bias
        change = x
        for factor in kernel.noise:
            change = jnp.dot(change.astype(factor.dtype), factor, preferred_element_type=jnp.float32)
        return x @ kernel.weight + kernel.scale * change + bias


class MLP(nnx.Module):
    def __init__(self, inputs: int, size: int, outputs: int, rngs: nnx.Rngs):
        self.hidden = Linear(inputs, size, rngs)
        self.readout = Linear(size, outputs, rngs)

    def initial(self, key: Array) -> None:
        """There is no state."""

    def __call__(self, state: None, x: Array) -> tuple[None, Array, Metrics]:
        return None, self.readout(jnp.tanh(self.hidden(x))), {}


class GRU(nnx.Module):
    def __init__(self, inputs: int, size: int, outputs: int, rngs: nnx.Rngs):
        self.gates = Linear(inputs + size, 2 * size, rngs)
        self.candidate = Linear(inputs + size, size, rngs)
        self.readout = Linear(size, outputs, rngs)
        self.size = size

    def initial(self, key: Array) -> Array:
        return jnp.zeros(self.size)

    def __call__(self, hidden: Array, x: Array) -> tuple[Array, Array, Metrics]:
        reset, keep = jnp.split(nnx.sigmoid(self.gates(jnp.concatenate([x, hidden]))), 2)
        hidden = keep * hidden + (1 - keep) * jnp.tanh(self.candidate(jnp.concatenate([x, reset * hidden])))
        return hidden, self.readout(hidden), {}


class LSTM(nnx.Module):
    def __init__(self, inputs: int, size: int, outputs: int, rngs: nnx.Rngs):
        self.gates = Linear(inputs + size, 4 * size, rngs)
        self.readout = Linear(size, outputs, rngs)
        self.size = size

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

    substeps = 33
    dt = 0.5
    synapse_decay = math.exp(-dt / 5)
    membrane_decay = math.exp(-dt / 10)
    rate_decay = math.exp(-dt / 10)

    def __init__(self, inputs: int, size: int, outputs: int, rngs: nnx.Rngs):
        linear = partial(Linear, rngs=rngs, bias=False, std=1.0)
        self.input = linear(inputs, size)
        self.recurrent = linear(size, size)
        self.readout = linear(size, outputs)
        self.size = size

    def initial(self, key: Array) -> Neurons:
        zeros = jnp.zeros(self.size)
        return Neurons(current=zeros, voltage=jax.random.uniform(key, (self.size,)), spikes=zeros, rate=zeros)

    def __call__(self, neurons: Neurons, x: Array) -> tuple[Neurons, Array, Metrics]:
        drive = math.sqrt(2 / len(x)) * self.input(x)

        def substep(_: int, old: Neurons) -> Neurons:
            current = self.synapse_decay * old.current + 2 * math.sqrt(2 / self.size) * self.recurrent(old.spikes)
            voltage = self.membrane_decay * old.voltage + (1 - self.membrane_decay) * (current + drive)
            spikes = (voltage > 1).astype(voltage.dtype)
            rate = self.rate_decay * old.rate + (1 - self.rate_decay) * spikes / self.dt
            return Neurons(current, voltage * (1 - spikes), spikes, rate)

        neurons = jax.lax.fori_loop(0, self.substeps, substep, neurons)
        outputs = 5 / math.sqrt(self.size) * self.readout(neurons.rate)
        return neurons, outputs, {"charts/firing_rate": 1000 * neurons.rate.mean()}  # in Hz


NETWORKS: dict[str, Any] = {"mlp": MLP, "gru": GRU, "lstm": LSTM, "snn": SNN}


class Memory(NamedTuple):
    state: Any  # the network's
    outputs: Array  # held for `action_repeat` steps


def seen_by(args: Args, env: Env) -> tuple[range, ...]:
    """Where the network's inputs are in the flat observation."""
    named = [part for name, part in env.entries.items() if f"{name}/".startswith(f"{args.policy_obs_key}/")]
    parts = env.parts.values() if args.policy_obs_key is None else named
    return tuple(range(start, start + math.prod(shape)) for start, shape in parts)


class Agent(nnx.Module):
    def __init__(self, args: Args, env: Env, rngs: nnx.Rngs):
        self.seen = seen_by(args, env)
        self.network = NETWORKS[args.network](sum(map(len, self.seen)), args.hidden_size, env.num_outputs, rngs)
        self.branches = env.branches
        self.num_outputs = env.num_outputs
        self.repeat = args.action_repeat

    def initial(self, key: Array) -> Memory:
        return Memory(self.network.initial(key), jnp.zeros(self.num_outputs))

    def action(self, outputs: Array, obs: Array) -> Array:
        return self.branches.logits(outputs, obs).argmax(-1) if self.branches.sizes else outputs


class Decision(NamedTuple):
    memory: Memory
    action: Array
    metrics: Metrics  # the network's


class Policy(NamedTuple):
    """All that acting needs. Training, evaluation, video and `load_policy` all act through it."""

    agent: Agent
    obs_stats: Stats | None

    def begin(self, num_envs: int, key: Array) -> Memory:
        return jax.vmap(self.agent.initial)(jax.random.split(key, num_envs))

    def step(self, memory: Memory, timestep: TimeStep) -> Decision:
        """One member's."""
        obs = normalize(self.obs_stats, timestep.obs)
        inputs = jnp.concatenate([obs[span.start : span.stop] for span in self.agent.seen])
        state, outputs, metrics = self.agent.network(memory.state, inputs)
        memory = optax.tree.where(timestep.age % self.agent.repeat == 0, Memory(state, outputs), memory)
        return Decision(memory, self.agent.action(memory.outputs, obs), metrics)

    def act(self, memory: Memory, timestep: TimeStep, key: Array, greedy: bool) -> Decision:
        return jax.vmap(self.step)(memory, timestep)


# ---- Evolution ----
# Shapes: P pairs on this device. A member is [pair, half], and the halves are +noise and -noise.

Noise = list[tuple[Array, ...]]  # the factors of each parameter's noise


def sample_noise(args: Args, agent: Agent, key: Array) -> Noise:
    """One pair's noise, of unit variance."""
    weights = jax.tree.leaves(agent)
    noise: Noise = []
    for weight, keys in zip(weights, jax.random.split(key, (len(weights), 2)), strict=True):
        if args.noise_rank and weight.ndim == 2:
            left = jax.random.normal(keys[0], (weight.shape[0], args.noise_rank))
            right = jax.random.normal(keys[1], (args.noise_rank, weight.shape[1]))
            noise.append((left / args.noise_rank**0.5, right))
        else:
            noise.append((jax.random.normal(keys[0], weight.shape),))
    return optax.tree.cast(noise, compute_dtype(args))


def perturb(agent: Agent, noise: Noise, scale: Array) -> Agent:
    """The member at agent + scale * noise. Only vectors are added up; matrices stay `Perturbed`."""

    def move(weight: Array, factors: tuple[Array, ...]) -> Array | Perturbed:
        return Perturbed(weight, factors, scale) if weight.ndim == 2 else weight + scale * factors[0]

    weights, structure = jax.tree.flatten(agent)
    return jax.tree.unflatten(structure, map(move, weights, noise))


def centered_ranks(fitness: Array) -> Array:
    """Ranks [N] within [-0.5, 0.5] (Salimans et al. 2017). Ties share their mean rank, and NaN is last."""
    fitness = jnp.where(jnp.isnan(fitness), -jnp.inf, fitness)
    first = jnp.searchsorted(jnp.sort(fitness), fitness, "left")
    after_last = jnp.searchsorted(jnp.sort(fitness), fitness, "right")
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


class Actors(NamedTuple):
    """The state with a row per pair, which is split over the devices."""

    tally: Tally


class TrainState(NamedTuple):
    policy: Policy
    opt_state: optax.OptState
    actors: Actors
    key: Array


class Sums(NamedTuple):
    """Over a member's steps."""

    reward: Array  # NaN once the member has met one
    shift: Array | None  # of observations from their running mean, about which float32 keeps the variance
    squared_shift: Array | None
    metrics: Metrics


class Member(NamedTuple):
    memory: Memory
    envs: Envs
    sums: Sums
    live: Array


def init(args: Args, env: Env, key: Array) -> TrainState:
    key, agent_key = jax.random.split(key)
    agent = Agent(args, env, nnx.Rngs(agent_key))
    obs_stats = Stats.initial(env.obs_size, exempt=env.mask) if args.norm_obs else None
    envs = jax.vmap(jax.vmap(env.start))(jax.random.split(key, (args.pop_size // 2, 2)))
    return TrainState(Policy(agent, obs_stats), optimizer(args).init(agent), Actors(envs.tally), key)


def time_limit(args: Args, env: Env, opt_state: optax.OptState) -> dict[str, Array] | None:
    """Short episodes make the first generations cheap. The limit grows by the same factor in each."""
    if not args.ramp_generations:
        return None
    _, generation = optax.tree.get_all_with_path(opt_state, "count")[0]
    remaining = jnp.maximum(1 - generation / args.ramp_generations, 0)
    return {"max_steps_in_episode": jnp.ceil(env.source[1].max_steps_in_episode * 0.1**remaining).astype(int)}


def run_episodes(
    env: Env,
    policy: Policy,
    noise: Noise,
    scales: Array,
    memory: Memory,
    keys: Array,
    warmup_steps: int = 0,
    params: dict[str, Array] | None = None,
) -> Member:
    """Every member [P, 2] plays one episode from a fresh start, or else that many steps of as many as it takes."""

    def measure(timestep: TimeStep, decision: Decision, reward: Array) -> Sums:
        reward = jnp.where(not_finite(decision.memory.outputs), jnp.nan, reward)
        if policy.obs_stats is None:
            return Sums(reward, None, None, decision.metrics)
        shift = timestep.obs - policy.obs_stats.mean
        return Sums(reward, shift, shift**2, decision.metrics)

    def start(memory: Memory, key: Array) -> Member:
        envs = env.start(jax.random.fold_in(key, 0), params=params)
        sums = measure(envs.timestep, policy.step(memory, envs.timestep), jnp.float32(0))
        return Member(memory, envs, optax.tree.zeros_like(sums), live=jnp.bool(True))

    def step(noise: Noise, scale: Array, key: Array, old: Member) -> Member:
        key = jax.random.fold_in(key, old.envs.tally.steps + 1)
        perturbed = policy._replace(agent=perturb(policy.agent, noise, scale))
        decision = perturbed.step(old.memory, old.envs.timestep)
        envs, outcome = env.advance_if(old.live, key, old.envs, decision.action)
        reward = jnp.where(envs.tally.broken, jnp.nan, outcome.reward)
        sums = optax.tree.add(old.sums, measure(old.envs.timestep, decision, reward))
        playing = envs.tally.playing()
        if warmup_steps:
            envs = env.restart_if(outcome.done, jax.random.fold_in(key, 0), envs)
            playing = envs.tally.steps < warmup_steps
        # A member that is done may step on with the others, but nothing of that counts.
        counts = optax.tree.where(old.live, (decision.memory, envs.tally, sums), (old.memory, old.envs.tally, old.sums))
        memory, tally, sums = counts
        return Member(memory, envs._replace(tally=tally), sums, old.live & playing & jnp.isfinite(sums.reward))

    step_pair = jax.vmap(step, in_axes=(None, 0, 0, 0))  # the halves share the noise
    step_all = partial(jax.vmap(step_pair), noise, scales, keys)
    members = jax.vmap(jax.vmap(start))(memory, keys)
    return jax.lax.while_loop(lambda members: members.live.any(), step_all, members)


def mean_over(values: Any, where: Array, counts: Array | int = 1) -> Any:
    """The sums of values [P, 2, ...] over the chosen members of all devices, divided by the sum of their counts."""

    def total(x: Array) -> Array:
        return over_devices(jax.lax.psum, x.sum((0, 1), where=jnp.expand_dims(where, range(2, x.ndim))))

    return jax.tree.map(lambda x: total(x) / total(counts * jnp.ones(where.shape)), values)


def update(args: Args, env: Env, state: TrainState) -> tuple[TrainState, Metrics]:
    """One generation. Every entry of the metrics is logged."""
    policy = state.policy
    key, noise_key, memory_key, warmup_key, episode_key = jax.random.split(state.key, 5)

    # All that is random about a pair follows from its global number, so the device count changes nothing.
    num_pairs = args.pop_size // 2
    num_perturbed = (args.pop_size - args.eval_size) // 2
    local = num_pairs // over_devices(jax.lax.psum, 1)
    pairs = device_index() * local + jnp.arange(local)
    perturbed = jnp.tile((pairs < num_perturbed)[:, None], 2)
    scales = jnp.where(perturbed, jnp.array([args.sigma, -args.sigma]), 0.0)

    def member_keys(key: Array) -> Array:
        numbers = 2 * pairs[:, None] + jnp.where(perturbed, 0, jnp.arange(2))  # mirrored halves share their luck
        return jax.vmap(jax.vmap(partial(jax.random.fold_in, key)))(numbers)

    def pair_noise(pair: Array) -> Noise:
        return sample_noise(args, policy.agent, jax.random.fold_in(noise_key, pair))

    noise = jax.lax.map(pair_noise, pairs, batch_size=math.gcd(local, 64))  # in chunks, to bound the float32 draws
    memory = jax.vmap(jax.vmap(policy.agent.initial))(member_keys(memory_key))
    metrics: Metrics = {}
    warmup_steps = 0
    if args.warmup_steps:
        warm = run_episodes(env, policy, noise, scales, memory, member_keys(warmup_key), args.warmup_steps)
        memory = warm.memory
        warmup_steps = warm.envs.tally.steps
        healthy = jnp.isfinite(warm.sums.reward)
        metrics["charts/warmup_return"] = mean_over(warm.sums.reward, healthy & perturbed)
        metrics["charts/warmup_eval_return"] = mean_over(warm.sums.reward, healthy & ~perturbed)
    limit = time_limit(args, env, state.opt_state)
    members = run_episodes(env, policy, noise, scales, memory, member_keys(episode_key), params=limit)

    fitness = over_devices(jax.lax.all_gather, members.sums.reward, tiled=True)[:num_perturbed]
    ranks = centered_ranks(fitness.ravel()).reshape(-1, 2)
    weights = jnp.pad(ranks[:, 1] - ranks[:, 0], (0, num_pairs - num_perturbed))  # optax descends, hence - minus +
    grads = over_devices(jax.lax.psum, weighted_noise(policy.agent, noise, weights[pairs] / num_perturbed))
    changes, opt_state = optimizer(args).update(grads, state.opt_state, policy.agent)

    tally = members.envs.tally
    healthy = jnp.isfinite(members.sums.reward)
    means = mean_over(members.sums, healthy, counts=tally.steps)
    obs_stats = policy.obs_stats
    if obs_stats:
        count = over_devices(jax.lax.psum, tally.steps.sum(dtype=float, where=healthy))
        variance = jnp.maximum(means.squared_shift - means.shift**2, 0)
        obs_stats = obs_stats.merge(count, obs_stats.mean + means.shift, variance)
    policy = Policy(optax.apply_updates(policy.agent, changes), obs_stats)

    metrics |= episode_metrics(env, tally.episodes, healthy & perturbed) | means.metrics
    metrics["charts/eval_return"] = mean_over(members.sums.reward, healthy & ~perturbed)
    metrics["charts/nan_members"] = over_devices(jax.lax.psum, (~healthy).sum())
    metrics["charts/nan_episodes"] = metrics["charts/nan_members"]
    metrics["charts/parameter_norm"] = optax.tree.norm(policy.agent)
    metrics["charts/learning_rate"] = args.learning_rate

    # A NaN only ranks its member last. It counts against the run if no member is without one.
    tally = tally._replace(steps=tally.steps + warmup_steps, broken=jnp.isnan(fitness).all() * jnp.int32(~healthy))
    return TrainState(policy, opt_state, Actors(tally), key), metrics


# ==== The fold ====
# The rest is the same in every script, and a fork does not edit it. See docs/forking.md.

# ---- Episodes (repeated) ----

Metrics = dict[str, Any]
AXIS = "devices"
MAX_EPISODE_STEPS = 200_000  # for whatever waits for an episode's end; twice Craftax's limit
ENDLESS = f"an episode that is not over after {MAX_EPISODE_STEPS:,} steps"
STUCK = "an action_mask that allows nothing"
BROKEN = "NaN or infinity in the reward or the observation, or a false binary_observations,"


class TimeStep(NamedTuple):
    stored: Any  # the observation, perhaps packed
    age: Array  # 0 as an episode starts, when the next two are zeros
    prev_action: Array
    prev_reward: Array

    @property
    def obs(self) -> Array:
        return jnp.concatenate([unpack(piece) for piece in jax.tree.leaves(self.stored)], axis=-1)


def unpack(piece: Array) -> Array:
    if piece.dtype == jnp.int8:  # eight bits. On a CPU, looking them up is faster than shifting
        table = jnp.unpackbits(jnp.arange(256, dtype=jnp.uint8)[:, None], axis=1)
        return jax.lax.collapse(jnp.float32(table)[piece.view(jnp.uint8)], -2)
    return jnp.float32(piece / 255 if piece.dtype == jnp.uint8 else piece)


class Tally(NamedTuple):
    steps: Array  # that one environment took in this update
    faults: dict[str, Array]  # whether each thing that must end the run has happened
    episodes: Stats  # of those that ended: return, length, extras
    broken: Array  # episodes that a NaN or an infinity ended, which are not among those

    def playing(self) -> Array:  # whether the first episode is still to be waited for
        return (self.episodes.count[..., 0] + self.broken == 0) & (self.steps < MAX_EPISODE_STEPS)


class Envs(NamedTuple):
    timestep: TimeStep
    state: Any
    episode_return: Array
    tally: Any
    pool: Any = None  # where a reset is expensive: fresh worlds, and how many of them are used
    params: dict[str, Array] | None = None  # these replace the environment's own, by name


class Outcome(NamedTuple):
    reward: Array
    terminated: Array
    done: Array
    final: Any = None  # the TimeStep that the action led to, before any reset
    extras: Any = None  # what else the step reports, by the names of the metrics


@jax.tree_util.register_static
class Part(NamedTuple):
    start: int  # of one entry of an observation, in the flat vector
    shape: tuple[int, ...]


class Branches(NamedTuple):
    sizes: tuple[int, ...]  # of the discrete choices that make an action
    mask_starts: tuple[int, ...] | None  # where the observation says which of each are legal

    def logits(self, outputs: Array, obs: Array) -> Array:
        """[..., num_outputs] -> [..., branches, widest branch], with -inf where illegal."""
        legal = np.arange(max(self.sizes)) < np.array(self.sizes)[:, None]
        if self.mask_starts:
            legal = legal & (obs[..., np.array(self.mask_starts)[:, None] + legal.cumsum(1) - 1] > 0)
        return jnp.where(legal, outputs.reshape(*outputs.shape[:-1], len(self.sizes), -1), -jnp.inf)


class Stats(NamedTuple):
    count: Array  # type: ignore[assignment]  # a float, so it never wraps
    mean: Array
    variance: Array
    exempt: Part | None = None  # from `normalize`

    @staticmethod
    def initial(*shape: int, exempt: Part | None = None) -> Stats:
        return Stats(jnp.zeros(()), jnp.zeros(shape), jnp.ones(shape), exempt)

    def update(self, x: Array) -> Stats:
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
    exempt = np.isin(range(x.shape[-1]), stats.exempt.start + np.arange(*stats.exempt.shape)) if stats.exempt else False
    return jnp.where(exempt, x, jnp.clip((x - stats.mean) / jnp.sqrt(stats.variance + 1e-8), -10, 10))


def over_devices(reduce: Callable, x: Any, **options: Any) -> Any:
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
    weights = episodes.count * jnp.expand_dims(where, -1)
    total = lambda x: over_devices(jax.lax.psum, (weights * x).sum(range(weights.ndim - 1), where=weights > 0))
    counts = total(1.0)
    means = total(episodes.mean) / counts
    stds = jnp.sqrt(total(episodes.variance + (episodes.mean - means) ** 2) / counts)
    metrics = dict(zip(("charts/episodic_return", "charts/episodic_length", *env.extras), means, strict=True))
    metrics["charts/episodes"] = counts[0]
    metrics |= {"charts/episodic_return_std": stds[0], "charts/episodic_length_std": stds[1]}
    if env.abilities.max_return:
        metrics["charts/score"] = 100 * means[0] / env.abilities.max_return
    if rates := [metrics[name] for name in env.extras if name.startswith("Achievements/")]:
        metrics["charts/crafter_score"] = jnp.expm1(jnp.log1p(jnp.array(rates)).mean())
    return metrics


# ---- Environments (repeated) ----

REVISION = 4  # of how environments are read. A run keeps the one that it began with
NEEDS_PACKAGES = "needs nnx-rl's packages, which `pip install .` installs in a clone"
ALIASES = {"craftax": "Craftax-Symbolic-v1", "craftax-classic": "Craftax-Classic-Symbolic-v1"}


class Abilities(NamedTuple):  # an environment may state each as an attribute
    binary_observations: int = 0  # this many leading values are 0 or 1, and are stored as bits
    steps_per_world: int = 0  # resets are made in a batch, one for this many steps
    max_return: float = 0  # the return that is a score of 100
    on_host: bool = False  # a batch steps outside JAX, and `restart(state)` begins the next episode
    tile_map: tuple[int, ...] = ()  # the observation starts with a map [height, width, channels]
    facing: int = 0  # where it says which way the agent, at the map's centre, faces
    mask_offsets: tuple[int, ...] = ()  # of each branch in the action_mask, if not in order


def encode(name: str, space: Any, obs: Any) -> Array:
    """One entry of an observation. Integers become one-hot, and pixels stay uint8."""
    x = jnp.asarray(obs[name] if name else obs)
    found, stated = ([n for n in shape if n != 1] for shape in (x.shape, space.shape))
    fits = found == stated or (x.size == math.prod(stated) and min(len(found), len(stated)) <= 1)
    require(fits, f"an observation has shape {x.shape}, but its space says {space.shape}")
    x = x.reshape(space.shape)
    if hasattr(space, "n"):
        return jax.nn.one_hot(x - getattr(space, "start", 0), space.n, dtype=jnp.float32)
    if space.dtype == np.uint8 and np.max(space.high) == 255:
        return x if x.dtype == jnp.uint8 else x / 255
    return jnp.float32(x)


def is_bounded(box: Any) -> np.ndarray:
    return np.broadcast_to(np.float64(box.high) / 2 - np.float64(box.low) / 2 < 5e8, box.shape)


def decode(space: Any, action: Array) -> Array:  # which is always inside the space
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
    """A gymnax environment as pure functions of flat vectors. It never resets by itself."""

    def __init__(self, env_id: str, env: Any, params: Any, revision: int = REVISION):
        self.id = env_id
        self.fused = False
        self.source = env, params
        self.abilities = Abilities(**{x: getattr(env, x) for x in Abilities._fields if hasattr(env, x)})
        exact = jax.default_matmul_precision("highest")  # a GPU would round the products of physics
        self.raw_reset = jax.jit(exact(lambda key, params: env.reset(key, self.varied(params))))
        self.step = jax.jit(exact(self.raw_step))
        self.obs_types, self.state_types = jax.eval_shape(self.raw_reset, jax.random.key(0), None)
        self.read_spaces(env.observation_space(params), env.action_space(params))
        self.parts = {name: x for name, x in self.entries.items() if revision < 4 or "privileged_state" not in name}
        for _ in range(32):  # an integer 0 from a reset may take some steps to become a float
            _, state, *_, extras = jax.eval_shape(self.step, jax.random.key(0), self.state_types, self.no_action, None)
            self.state_types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state)
        self.typed = lambda state: jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), state, self.state_types)
        self.extras = tuple("charts/success_rate" if name == "success" else name for name in extras)

    def read_spaces(self, obs_space: Any, action_space: Any) -> None:
        self.obs_space = dict(sorted(getattr(obs_space, "spaces", {"": obs_space}).items()))
        entries = [jax.eval_shape(partial(encode, name, x), self.obs_types) for name, x in self.obs_space.items()]
        *starts, self.obs_size = itertools.accumulate((x.size for x in entries), initial=0)
        self.entries = {name: Part(starts[i], entries[i].shape) for i, name in enumerate(self.obs_space)}
        self.pixels = [x.dtype == jnp.uint8 for x in entries]

        self.action_space = tuple(getattr(action_space, "spaces", ())) or action_space
        spaces = jax.tree.leaves(self.action_space)
        self.choices = tuple(int(space.n) for space in spaces if hasattr(space, "n"))
        require(len(self.choices) in (0, len(spaces)), "actions must be all Discrete or all Box")
        self.bounded = tuple(bool(x) for box in spaces if not self.choices for x in is_bounded(box).flat)
        self.num_outputs = len(self.choices) * max(self.choices) if self.choices else len(self.bounded)
        self.no_action = np.zeros(len(self.choices or self.bounded), "int32" if self.choices else "float32")

        masks = [part for name, part in self.entries.items() if name.split("/")[0] == "action_mask"]
        size = sum(math.prod(part.shape) for part in masks if self.choices)
        require(size in (0, sum(self.choices)), f"the action_mask must have {sum(self.choices)} values")
        self.mask = Part(masks[0].start, (size,)) if size else None
        offsets = self.abilities.mask_offsets or itertools.accumulate(self.choices[:-1], initial=0)
        self.branches = Branches(self.choices, tuple(masks[0].start + x for x in offsets) if size else None)

    def encode(self, obs: Any) -> Array:
        entries = [encode(name, space, obs) for name, space in self.obs_space.items()]
        return jnp.concatenate([unpack(entry).ravel() for entry in entries])

    def decode(self, action: Array) -> Any:
        spaces, structure = jax.tree.flatten(self.action_space)
        ends = np.cumsum([math.prod(space.shape) for space in spaces])
        return jax.tree.unflatten(structure, map(decode, spaces, jnp.split(action, ends[:-1])))

    def pack(self, obs: Array) -> list[Array]:
        if self.abilities.binary_observations > 8:  # a false claim of that gives NaN
            bits, rest = jnp.split(obs, [(self.abilities.binary_observations - 1) // 8 * 8])
            rest = jnp.where(((bits == 0) | (bits == 1)).all(), rest, jnp.nan)
            return [jnp.packbits(bits > 0).view(jnp.int8), rest]
        entries = jnp.split(obs, [part.start for part in self.entries.values()][1:])
        return [jnp.uint8(jnp.round(255 * x)) if self.pixels[i] else x for i, x in enumerate(entries)]

    def varied(self, params: dict[str, Array] | None) -> Any:
        names = [] if self.abilities.on_host else leaves_by_name(self.source[1])
        for name in params or ():
            require(name in names, f"{self.id} cannot vary {name}. It can vary: {', '.join(names) or 'nothing'}")
        return with_leaves(self.source[1], params) if params else self.source[1]

    def raw_step(self, key: Array, state: Any, action: Array, params: dict | None = None) -> tuple:
        env = self.source[0]
        obs, state, reward, terminated, info = env.step_env(key, state, self.decode(action), self.varied(params))
        done = jnp.logical_or(terminated, env.is_truncated(state, self.varied(params)))
        number = lambda x: jnp.float32(x).reshape(())
        extras = {name: number(x) for name, x in info.items() if "/" in name or name == "success"}
        return self.encode(obs), state, number(reward), number(terminated) > 0, number(done) > 0, extras

    def reset(self, key: Array, ended: Any = None, params: dict | None = None) -> tuple[Array, Any]:
        restarts = self.abilities.on_host and ended is not None
        obs, state = self.source[0].restart(ended) if restarts else self.raw_reset(key, params)
        return self.encode(obs), self.typed(state)

    def store(self, obs: Array, episode_return: Array | float) -> tuple[list[Array], Array]:
        broken = not_finite((stored := self.pack(obs), episode_return))
        return [jnp.where(broken, 1, x) if x.dtype == jnp.float32 else x for x in stored], broken

    def start(self, key: Array, ended: Any = None, params: dict | None = None) -> Envs:
        obs, state = self.reset(key, ended, params)
        stored, broken = self.store(obs, 0.0)
        timestep = TimeStep(stored, jnp.int32(0), jnp.asarray(self.no_action), jnp.float32(0))
        episodes = Stats(*jnp.zeros((3, 2 + len(self.extras))))
        tally = Tally(jnp.int32(0), dict.fromkeys((ENDLESS, STUCK), jnp.bool(False)), episodes, jnp.int32(0))
        return Envs(timestep, state, jnp.where(broken, jnp.nan, jnp.float32(0)), tally, params=params)

    def advance(self, key: Array, envs: Envs, action: Array) -> tuple[Envs, Outcome]:
        """A step. A NaN ends the episode as a termination without reward."""
        action = action.astype(self.no_action.dtype)
        obs, state, reward, terminated, done, extras = self.step(key, envs.state, action, envs.params)
        episode_return = envs.episode_return + reward
        stored, broken = self.store(obs, episode_return)
        outcome = Outcome(jnp.where(broken, 0, reward), terminated | broken, done | broken, extras=extras)
        timestep = TimeStep(stored, envs.timestep.age + 1, action, outcome.reward)

        figures = jnp.hstack([episode_return, timestep.age, *extras.values()])
        counts = done & ~broken & jnp.isfinite(figures)  # an extra that is NaN is not reported
        episodes = envs.tally.episodes.merge(counts, jnp.where(counts, figures, 0), 0.0)
        tally = Tally(envs.tally.steps + 1, dict(envs.tally.faults), episodes, envs.tally.broken + broken)
        tally.faults[ENDLESS] |= (episodes.count[0] + tally.broken == 0) & ~tally.playing()
        if self.mask:
            logits = self.branches.logits(jnp.zeros(self.num_outputs), envs.timestep.obs)
            tally.faults[STUCK] |= not_finite(logits.max(-1))
        return Envs(timestep, self.typed(state), episode_return, tally, params=envs.params), outcome

    def advance_if(self, wanted: Array, key: Array, envs: Envs, action: Array) -> tuple[Envs, Outcome]:
        """Rows that are not `wanted` may step too, so an episode stays as it was before its end."""
        stepped, outcome = self.advance(key, envs, action)
        stays = outcome.done & (not self.abilities.on_host)
        return optax.tree.where(stays, envs._replace(tally=stepped.tally), stepped), outcome

    def restart_if(self, done: Array, key: Array, envs: Envs) -> Envs:
        fresh = self.start(key, envs.state, envs.params)._replace(tally=envs.tally)
        return optax.tree.where(done, fresh, envs)

    def replace_rows(self, rows: Envs, fresh: Envs, source: Array) -> Envs:
        return jax.vmap(optax.tree.where)(source >= 0, jax.tree.map(lambda x: x[source], fresh), rows)

    def kernel_faults(self, state: Any, wait: bool) -> dict[str, bool]:
        return {}  # a fused environment compares its kernel with the methods above


class Craftax:  # or a subclass of it, as a gymnax environment
    def __init__(self, game: Any, params: Any):
        self.game = game
        self.world = getattr(game, "world", lambda state: state)  # inside a wrapper's state
        full = hasattr(game.static_env_params, "num_levels")
        self.constants = import_module(f"craftax.craftax{'' if full else '_classic'}.constants")
        usual: dict = {"steps_per_world": 160 if full else 96, "max_return": 226 if full else 22}
        size, tiles, facing = (8268, (9, 11, 83), 8248) if full else (1345, (7, 9, 21), 1339)
        if getattr(game.observation_space(params), "shape", None) == (size,):  # the symbolic view
            usual |= {"binary_observations": math.prod(tiles), "tile_map": tiles, "facing": facing}
        vars(self).update({name: getattr(game, name, x) for name, x in usual.items()})

    def __getattr__(self, name: str) -> Any:
        return getattr(self.game, name)

    def step_env(self, key: Array, state: Any, action: Array, params: Any) -> tuple:
        endless = params.replace(max_timesteps=2**31 - 1)  # Craftax calls a time limit death
        obs, state, reward, died, info = self.game.step_env(key, state, action, endless)
        for each in self.constants.Achievement:  # its own report is empty at a time limit
            name = f"Achievements/{each.name.lower()}"
            info[name] = jnp.maximum(info.get(name, 0), 100.0 * self.world(state).achievements[each.value])
        return obs, state, reward, died, info

    def is_truncated(self, state: Any, params: Any) -> Array:
        return self.world(state).timestep >= params.max_timesteps


def make_brax(name: str, max_steps_in_episode: int = 1000, **options: Any) -> tuple:
    from gymnax.environments import environment, spaces

    class Brax(environment.Environment):  # brax's own wrappers replay one start
        brax = import_module("brax.envs").get_environment(name, **{"backend": "positional"} | options)
        obs_shape = jax.eval_shape(brax.reset, jax.random.key(0)).obs.shape
        observation_space = lambda self, params: spaces.Box(-np.inf, np.inf, self.obs_shape)
        action_space = lambda self, params: spaces.Box(-1.0, 1.0, (self.brax.action_size,))
        is_truncated = lambda self, state, params: state[1] >= params.max_steps_in_episode

        def reset_env(self, key: Array, params: Any) -> tuple:
            state = self.brax.reset(key)
            return state.obs, (state, jnp.int32(0))

        def step_env(self, key: Array, state: Any, action: Array, params: Any) -> tuple:
            after = self.brax.step(jax.tree.map(lambda x: x, state[0]), action)  # on a copy
            return after.obs, (after, state[1] + 1), after.reward, after.done > 0, {}

    return Brax(), environment.EnvParams(max_steps_in_episode)


def find_factory(env_id: str) -> Callable:
    gymnax = import_module("gymnax")
    if ":" in env_id:
        return pkgutil.resolve_name(env_id)
    if env_id.startswith("brax/"):
        return partial(make_brax, env_id.removeprefix("brax/"))
    if env_id.startswith("Craftax-"):
        game = import_module("craftax.craftax_env").make_craftax_env_from_name(env_id, False)
        return lambda: (game, game.default_params)
    require(env_id in gymnax.registered_envs, f"--env-id {env_id} is unknown, or {NEEDS_PACKAGES}")
    return wraps(type(gymnax.make(env_id)[0]), updated=())(partial(gymnax.make, env_id))


def adapt_plain(env_id: str, options: dict[str, Any], revision: int, find: Callable) -> tuple:
    takes = inspect.signature(factory := find(env_id))
    given = {name: x for name, x in options.items() if name in takes.parameters or "**" in str(takes)}
    env, params = made if isinstance(made := factory(**given), tuple) else (None, None)
    homes = [getattr(type(env), name, type).__module__ for name in ("step", "is_terminal")]
    plain = all(home.startswith(("gymnax.environments", "craftax")) for home in homes)
    require(plain, f"{env_id} is a wrapper, or is not for gymnax 1.1, so it {NEEDS_PACKAGES}")
    obs, action = (getattr(space(params), "spaces", {}) for space in (env.observation_space, env.action_space))
    inner = [*obs.values(), *action] if isinstance(obs, dict) else [obs]
    require(all(hasattr(space, "n") or hasattr(space, "low") for space in inner), f"a nested space {NEEDS_PACKAGES}")
    inherited = getattr(params, "max_steps_in_episode", 0) == 1 != options.get("max_steps_in_episode")
    require(not inherited, "episodes would last one step. Give --env-kwargs max_steps_in_episode")
    return env_id, env, params.replace(**{name: x for name, x in options.items() if name not in given})


def make_env(env_id: str, env_kwargs: dict | None = None, revision: int = REVISION) -> Env:
    truth = {"true": True, "false": False}
    options = {name: truth.get(str(x).lower(), x) for name, x in (env_kwargs or {}).items()}
    sys.path += [os.getcwd()] if ":" in env_id and os.getcwd() not in sys.path else []
    with blaming(f"--env-id {env_id} cannot be used", " For more, run nnx-rl check_env"):
        adapt = import_module("extra_envs").adapt if find_spec("extra_envs") else adapt_plain
        env_id, env, params = adapt(ALIASES.get(env_id, env_id), options, revision, find_factory)
        if env_id.endswith("-MinAtar"):
            env.binary_observations = math.prod(env.obs_shape)
        is_craftax = hasattr(env, "static_env_params") and hasattr(params, "day_length")
        return Env(env_id, Craftax(env, params) if is_craftax else env, params, revision)


# ---- Evaluation and messages (repeated) ----


def play(env: Env, policy: Policy, key: Array, count: int, greedy: bool) -> Tally:
    def step(carry: tuple[Array, Any, Envs]) -> tuple[Array, Any, Envs]:
        key, memory, envs = carry
        keys = jax.random.split(key, count + 2)
        decision = policy.act(memory, envs.timestep, keys[1], greedy)
        stepped, _ = jax.vmap(env.advance_if)(envs.tally.playing(), keys[2:], envs, decision.action)
        tally = jax.vmap(optax.tree.where)(envs.tally.playing(), stepped.tally, envs.tally)
        return keys[0], decision.memory, stepped._replace(tally=tally)

    keys = jax.random.split(key, count + 2)
    start = keys[0], policy.begin(count, keys[1]), jax.vmap(env.start)(keys[2:])
    return jax.lax.while_loop(lambda carry: carry[2].tally.playing().any(), step, start)[2].tally


def evaluate(env: Env, policy: Policy, episodes: int, seed: int, greedy: bool) -> dict[str, float]:
    """Play whole episodes, at most 256 at a time, on a random stream that training never uses."""
    jitted = vars(env).setdefault("play", jax.jit(partial(play, env), static_argnums=(2, 3)))
    keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), 2**31), math.ceil(episodes / 256))
    tallies = [jitted(jax.device_get(policy), key, min(episodes, 256), greedy) for key in keys]
    tally = jax.tree.map(lambda *rows: np.concatenate(rows)[:episodes], *tallies)
    raise_faults(tally.faults | env.kernel_faults(policy, True), "in evaluation", tally.broken.sum(), episodes)
    metrics = jax.jit(partial(episode_metrics, env))(tally.episodes) | {"nan_episodes": tally.broken.sum()}
    return {f"eval/{name.removeprefix('charts/')}": float(x) for name, x in metrics.items() if np.isfinite(x)}


def open_run(run_dir: str | Path, name: str = "latest") -> tuple[Args, Env, Policy]:
    args = saved_args(run_dir)
    env = make_env(args.env_id, args.env_kwargs, read_config(run_dir).get("revision", 1))
    like = jax.eval_shape(partial(init, args, env), jax.random.key(0)).policy
    saved = read_arrays(Path(run_dir, "policies", f"{name}.npz").expanduser(), leaves_by_name(like))
    return args, env, with_leaves(like, jax.device_put(saved))


def load_policy(run_dir: str | Path, greedy: bool = True, seed: int = 0) -> Callable:
    """A run's policy as `act(obs, first=False, reward=None)`, for one observation or a batch."""
    args, env, policy = open_run(run_dir)
    keys: Any = np.zeros(0)
    last = None

    @jax.jit
    @partial(jax.vmap, in_axes=(None, 0, 0, 0, 0, 0))
    def step(policy: Policy, key: Array, last: Any, obs: Any, first: Any, reward: Array) -> tuple:
        key, begin_key, act_key = jax.random.split(key, 3)
        fresh = policy.begin(1, begin_key), jnp.asarray(env.no_action), jnp.int32(0)
        memory, action, age = last if first is None else optax.tree.where(first, fresh, last or fresh)
        timestep = TimeStep(env.encode(obs), age, action, jnp.where(age == 0, 0, reward))
        decision = policy.act(memory, jax.tree.map(lambda x: x[None], timestep), act_key, greedy)
        last = decision.memory, decision.action[0], age + 1
        return key, last, env.decode(decision.action[0]), jnp.isnan(optax.tree.sum(decision))

    def act(obs: Any, first: Any = False, reward: Any = None) -> Any:
        nonlocal keys, last
        obs = jax.tree.map(np.asarray, obs, is_leaf=lambda x: isinstance(x, list))
        batched = jax.tree.leaves(obs)[0].ndim > jax.tree.leaves(env.obs_types)[0].ndim
        obs = obs if batched else jax.tree.map(lambda x: x[None], obs)
        rows = len(jax.tree.leaves(obs)[0])
        if rows != len(keys):
            keys = jax.vmap(jax.random.key)(seed + np.arange(rows))
            last = None
        first = np.full(rows, first, bool) if last is None or np.any(first) else None
        keys, now, action, broken = step(policy, keys, last, obs, first, np.full(rows, reward, np.float32))
        require(not np.any(broken), "the policy gave NaN: it needs `reward`, or `obs` is NaN or allows no action")
        last = now
        return jax.tree.map(lambda x: np.asarray(x)[() if batched else 0], action)

    return import_module("nnx_rl.acting").adapted(act, args, env) if find_spec("nnx_rl") else act


class UsageError(ValueError):
    """Bad arguments: exit status 2."""


class RunError(RuntimeError):
    """A run that cannot go on: exit status 1."""


def show(text: str) -> None:
    try:
        print(text if jax.process_index() == 0 else "", end="", flush=True)
    except OSError:  # losing the screen never ends a run
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


SCREEN = SimpleNamespace(write=show)
say = partial(tqdm.write, file=SCREEN)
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


def raise_faults(faults: dict[str, Any], where: str, broken: int = 0, begun: int = 1) -> None:
    too_many = {f"{BROKEN} in {broken} of {begun} episodes": broken > max(8, begun / 100) or broken == begun}
    if found := [name for name, happened in (faults | too_many).items() if np.any(happened)]:
        raise RunError(f"{'; '.join(found)} {where}")
    if broken:
        notice(f"{BROKEN} has ended an episode. The metric nan_episodes counts those.")


@contextlib.contextmanager
def blaming(subject: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        _, file, line, *_ = inspect.trace(0)[-1]
        where = f" ({file}, line {line})" if advice and file != SCRIPT and "extra_envs" not in file else ""
        raise UsageError(f"{subject}: {type(error).__name__}: {error}{where}.{advice}") from error


# ---- Runs (repeated) ----

FORMAT_VERSION = 2
SCRIPT = inspect.getfile(make_env)  # a file, or a notebook's cell
linecache.checkcache(SCRIPT)
SOURCE = "".join(linecache.getlines(SCRIPT)).encode()
BUDGET = "total_timesteps" if hasattr(Args, "total_timesteps") else "total_generations"
PER_START = "stop_after_updates|distributed|coordinator_address|num_processes|process_id"
SAVING = "exp_name|run_dir|init_from|checkpoint_minutes|snapshot_interval|track|wandb_.*"
MAY_CHANGE = re.compile(f"{PER_START}|{SAVING}|preset|compute_dtype|fused_step|eval_(episodes|interval|greedy)")


def write_file(path: Path, content: bytes) -> None:
    if jax.process_index() == 0:  # all or nothing: a kill or a full disk leaves the old file
        path.parent.mkdir(parents=True, exist_ok=True)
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


def read_arrays(path: Path, wanted: dict[str, Any]) -> dict[str, np.ndarray]:
    with blaming(f"{path} is damaged or missing"), np.load(path) as file:
        require(file.zip.testzip() is None, f"{path} is damaged: it fails its checksum")
        saved = dict(file)
    for name in sorted(name for name in saved | wanted if not name.startswith("progress.")):
        found, needed = (getattr(tree.get(name), "shape", "absent") for tree in (saved, wanted))
        require(found == needed, f"{path} is another network: {name} is {found}, not {needed}")
    return saved


def read_config(run_dir: str | Path) -> dict[str, Any]:
    with blaming(f"{run_dir} holds no run, or its config.json is damaged"):
        config = json.loads(Path(run_dir, "config.json").expanduser().read_bytes())
        require(config["format_version"] <= FORMAT_VERSION, f"{run_dir} has newer format {config['format_version']}")
        in_order = {name: None for name in asdict(Args()) if name in config["args"]} | config["args"]
    sums = [None, *(zlib.crc32(json.dumps(args).encode()) for args in (config["args"], in_order))]
    require(config.get("checksum") in sums, f"the arguments in {run_dir}/config.json have been changed")
    return config


def saved_args(run_dir: str | Path) -> Args:
    saved = {name: tuple(x) if isinstance(x, list) else x for name, x in read_config(run_dir)["args"].items()}
    with blaming(f"{run_dir} is another script's run, so use its script.py"):
        return Args(**saved)  # type: ignore[arg-type]


def has_trained(run_dir: Path) -> bool:
    traces = itertools.chain(run_dir.rglob("metrics.jsonl"), run_dir.glob("*/*.npz"))
    return (run_dir / "config.json").is_file() and any(path.stat().st_size for path in traces)


def checkpoints(run_dir: Path) -> list[Path]:
    paths = [path for path in run_dir.glob("checkpoints/*") if re.fullmatch(r"\d+(\.npz)?", path.name)]
    return sorted(paths, key=lambda path: int(path.stem), reverse=True)


class Run:
    """A run's progress, logs and saves. nnx_rl.upkeep adds what a lone copy can do without."""

    def __init__(self, args: Args, env: Env):
        self.args = args
        self.env = env
        self.dir = Path(str(args.run_dir))
        self.progress = SimpleNamespace(updates=0, global_step=0, wall_time=0.0, episodes=0, nan_episodes=0)
        self.config: dict = read_config(self.dir) if has_trained(self.dir) else {"revision": REVISION}
        self.unread: Any = None
        covered = all(int(path.stem) <= num_updates(args) for path in checkpoints(self.dir))
        require(covered, f"{flag(BUDGET)} is less than what the run in {self.dir} has done")

    def result(self) -> dict[str, Any] | None:
        result = {"updates": -1}
        with contextlib.suppress(OSError, ValueError):
            result |= json.loads((self.dir / "result.json").read_bytes())
        if result["updates"] < num_updates(self.args):
            return None
        before, now = (ast.dump(ast.parse(code)) for code in ((self.dir / "script.py").read_bytes(), SOURCE))
        require(before == now, f"the script has changed since {self.dir} was finished. Name a new --run-dir")
        return result

    def lock(self) -> Any:
        with blaming(f"--run-dir {self.dir} cannot be written, or another process is writing there"):
            self.dir.mkdir(parents=True, exist_ok=True)
            file = (self.dir / f".lock{jax.process_index() or ''}").open("a")
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return file

    def compiled(self, jitted: Any, argument: Any) -> Any:  # in a thread, so that signals are heard
        return ThreadPoolExecutor().submit(jitted.lower(argument).compile).result()

    def storable(self, state: TrainState) -> dict[str, Array]:
        lost = r"^actors\." if self.env.abilities.on_host else r"\btally\."
        leaves = leaves_by_name(optax.tree.unwrap_random_key_data(state))
        return {name: x for name, x in leaves.items() if x.size and not re.search(lost, name)}

    def restore(self, state: TrainState, paths: list[Path]) -> TrainState:
        if not paths:
            require(not self.args.init_from, f"--init-from {NEEDS_PACKAGES}")
            require(not any(self.dir.glob("policies/latest.npz")), f"{self.dir} has lost its checkpoints")
            return state
        require(paths[0].is_file(), f"a run of format 1 {NEEDS_PACKAGES}")
        saved = read_arrays(paths[0], wanted := self.storable(state))
        for name in saved.keys() - wanted.keys():
            setattr(self.progress, name.removeprefix("progress."), saved.pop(name).item())
        leaves = leaves_by_name(state)
        for name, x in saved.items():
            x = x.view(jnp.bfloat16) if x.dtype.kind == "V" else x
            x = jax.device_put(x.astype(wanted[name].dtype), leaves[name].sharding)
            leaves[name] = x if x.dtype == leaves[name].dtype else jax.random.wrap_key_data(x, dtype=leaves[name].dtype)
        say(f"Resuming after update {self.progress.updates}.")
        return with_leaves(state, leaves)

    def begin(self) -> None:
        """Describe the run, and drop whatever is newer than the state that it goes on from."""
        args = asdict(self.args)
        self.config.setdefault("run_id", os.urandom(16).hex())
        self.config |= {"format_version": FORMAT_VERSION, "args": args, "fused": self.env.fused}
        self.config |= {"checksum": zlib.crc32(json.dumps(args).encode()), "compute_dtype": args["compute_dtype"]}
        write_file(self.dir / "config.json", json.dumps(self.config, indent=2).encode())
        write_file(self.dir / "script.py", SOURCE)
        (self.dir / "result.json").unlink(missing_ok=True)
        log = b"".join(path.read_bytes() for path in self.dir.glob("metrics.jsonl"))
        rows = re.finditer(rb'\{.*"global_step": *(\d+).*\}', log)
        kept = [row[0] + b"\n" for row in rows if int(row[1]) <= self.progress.global_step]
        write_file(self.dir / "metrics.jsonl", b"".join(kept[: self.progress.updates]))
        self.started = time.monotonic() - self.progress.wall_time

    def has_work(self) -> bool:
        stop = math.inf if self.args.stop_after_updates is None else self.args.stop_after_updates
        return self.progress.updates < min(num_updates(self.args), stop)

    def record(self, report: tuple[Metrics, Tally], state: TrainState) -> None:
        self.read_report()  # the last update's, while the device works on this one
        self.unread = report
        self.progress.updates += 1
        if self.args.eval_interval and self.progress.updates % self.args.eval_interval == 0:
            self.read_report(state)

    def read_report(self, evaluated: TrainState | None = None) -> None:
        if self.unread is None:
            return
        metrics, tally = jax.device_get(self.unread)
        self.unread = None
        progress = self.progress
        progress.global_step += int(tally.steps.sum(dtype=np.int64))
        progress.wall_time = time.monotonic() - self.started
        progress.episodes += int(tally.episodes.sum() + tally.broken.sum())
        progress.nan_episodes += int(tally.broken.sum())
        where = f"at update {progress.updates}, step {progress.global_step}. Earlier checkpoints are kept"
        raise_faults(tally.faults, where, progress.nan_episodes, progress.episodes + tally.steps.size)
        if evaluated:
            metrics |= self.evaluate(evaluated)
            self.started = time.monotonic() - progress.wall_time
        metrics["charts/SPS"] = progress.global_step / progress.wall_time
        values = {name: float(np.sum(x)) if np.size(x) == 1 else np.float64(x) for name, x in metrics.items()}
        self.row = {"global_step": progress.global_step} | {k: x for k, x in values.items() if np.isfinite(x).any()}
        with open(self.dir / "metrics.jsonl" if jax.process_index() == 0 else os.devnull, "a") as log:
            print(json.dumps({name: x for name, x in self.row.items() if np.ndim(x) == 0}), file=log)
        self.show(self.row)

    def evaluate(self, state: TrainState) -> dict[str, float]:
        episodes = self.args.eval_episodes
        return evaluate(self.env, state.policy, episodes, self.args.seed, self.args.eval_greedy) if episodes else {}

    def keep(self, state: Any, urgent: bool) -> None:  # a snapshot and a checkpoint, if due
        done = self.progress.updates
        quarter = 4 * done // num_updates(self.args) > 4 * (done - 1) // num_updates(self.args)
        snapshot = done % self.args.snapshot_interval == 0 if self.args.snapshot_interval else quarter
        saving = urgent or quarter or not self.has_work()
        raise_faults(self.env.kernel_faults(state, wait=saving or snapshot), f"by update {done}")
        if saving or snapshot:
            self.read_report()
        if snapshot:
            write_arrays(self.dir / f"policies/{self.progress.global_step}.npz", state.policy)
        if saving:
            arrays = multihost_utils.process_allgather(self.storable(state), tiled=True)
            write_arrays(self.dir / f"checkpoints/{done}.npz", arrays | {"progress": vars(self.progress)})
            write_arrays(self.dir / "policies/latest.npz", state.policy)
            for path in checkpoints(self.dir)[2:]:
                path.unlink(missing_ok=True)

    def ask(self, callback: Callable, state: TrainState) -> bool:
        self.read_report()
        try:  # with a copy, as the next update takes over the state's memory
            answer = callback(self.row, jax.device_put(state, may_alias=False))
        except BaseException:
            self.keep(state, urgent=True)
            raise
        return answer is True or (getattr(answer, "dtype", None) == np.bool and bool(answer))

    def finish(self, state: TrainState, watched: bool = False) -> dict[str, Any]:
        if self.progress.updates < num_updates(self.args):
            return vars(self.progress) | (self.evaluate(state) if watched else {})
        for name in (self.progress.global_step, "latest"):
            write_arrays(path := self.dir / f"policies/{name}.npz", state.policy)
        result = vars(self.progress) | self.evaluate(state)
        write_file(self.dir / "result.json", json.dumps(result, indent=2).encode())
        self.track(lambda _: self.wandb.summary.update(result))
        self.track(lambda _: self.wandb.log_artifact(path, f"policy-{self.wandb.id}", "model"))
        shown = [f"{name} {x:.4g}" for name, x in result.items() if re.search("return$|/success|/score", name)]
        say(", ".join([f"Trained for {result['global_step']:,} steps in {result['wall_time']:,.0f} s", *shown]))
        return result

    @contextlib.contextmanager
    def dashboards(self) -> Iterator[None]:
        writes = jax.process_index() == 0
        self.tracks = self.args.track and writes
        names = {"project": self.args.wandb_project_name, "entity": self.args.wandb_entity, "name": self.dir.name}
        names |= {"id": self.config["run_id"], "dir": str(self.dir), "resume": "allow"}
        self.wandb = self.track(lambda wandb: wandb.init(config=asdict(self.args), **names))
        self.board = SummaryWriter(str(self.dir), purge_step=self.progress.global_step + 1, write_to_disk=writes)
        style: dict = {"file": SCREEN, "leave": False, "mininterval": 0.1 if os.isatty(1) else 10}
        self.bar = tqdm(total=num_updates(self.args), initial=self.progress.updates, **style)
        with self.board, self.bar, contextlib.ExitStack() as stack:
            stack.push(lambda failure, *_: self.track(lambda _: self.wandb.finish(int(bool(failure)))))
            yield

    def track(self, call: Callable) -> Any:
        try:
            return self.tracks and call(import_module("wandb"))
        except Exception as error:
            say(f"Warning: W&B has failed, and the run goes on without it: {error!r}")
            self.tracks = False
            with contextlib.suppress(Exception, SystemExit):  # or it fails again at exit
                import_module("wandb").teardown()

    def show(self, row: Metrics) -> None:
        arrays = {name: x[np.isfinite(x)] for name, x in row.items() if np.ndim(x)}
        values = [summary.Summary.Value(tag=name, simple_value=x) for name, x in row.items() if name not in arrays]
        values += [summary.Summary.Value(tag=name, histo=summary.make_histogram(x, 64)) for name, x in arrays.items()]
        self.board.file_writer.add_summary(summary.Summary(value=values), row["global_step"])  # in one event
        self.track(lambda wandb: self.wandb.log(row | jax.tree.map(wandb.Histogram, arrays), row["global_step"]))
        if "charts/episodic_return" in row:
            self.bar.set_postfix_str(f"return={row['charts/episodic_return']:.3g}, SPS={row['charts/SPS']:,.0f}", False)
        self.bar.update()


def compute_dtype(args: Args) -> Any:
    automatic = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    return automatic if args.compute_dtype == "auto" else args.compute_dtype


def checked(args: Args) -> Args:
    for_json = lambda x: x.item() if hasattr(x, "item") else str(x) if isinstance(x, Path) else x
    values = jax.tree.map(for_json, asdict(args))
    for name, hint in get_type_hints(Args, include_extras=True).items():
        with blaming(f"{flag(name)} cannot be {(value := getattr(args, name))!r}"):
            typeguard.check_type(values.get(name, value), dict if name == "env_kwargs" else hint)
        for low, high in (x.__metadata__ for x in (hint, *get_args(hint)) if hasattr(x, "__metadata__")):
            valid = all(low <= x <= high for x in jax.tree.leaves(value))
            require(valid, f"{flag(name)} must be from {low:,} to {high:,}, not {value}")
    require(not args.preset, "in Python, take a preset with replace(preset(ID), env_id=...)")
    return replace(args, **values)


def set_up(args: Args) -> tuple[Args, Env]:
    """Start JAX, name the run's directory, make the environment and check the arguments."""
    args = checked(args)
    if args.distributed and not jax.distributed.is_initialized():
        require(args.run_dir, "--distributed needs a --run-dir that every process can reach")
        jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
        with blaming("outside SLURM, --distributed needs --coordinator-address, --num-processes and --process-id"):
            jax.distributed.initialize(args.coordinator_address, args.num_processes, args.process_id)
    if jax.config.values["jax_compilation_cache_dir"] is None:
        caches = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        jax.config.update("jax_compilation_cache_dir", f"{caches}/nnx-rl")

    name = re.sub(r"[^\w.-]+", "-", f"{args.env_id}__{args.exp_name}").encode()[:150].decode(errors="ignore")
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
    path = Path(args.run_dir or f"runs/{name}__{args.seed}__{stamp}").expanduser().resolve()
    occupied = path.is_file() or (any(path.glob("[!.]*")) and not (path / "config.json").exists())
    require(not occupied, f"--run-dir {path} holds other files and no run")
    config: dict = read_config(path) if has_trained(path) else {"revision": REVISION, "fused": None}
    env = make_env(args.env_id, args.env_kwargs, config.get("revision", 1))
    dtype: Any = config.get("compute_dtype") if args.compute_dtype == "auto" else None
    args = replace(args, env_id=env.id, run_dir=str(path), compute_dtype=dtype or compute_dtype(args))
    check(args, env)
    saved = asdict(saved_args(path) if has_trained(path) else args)
    fixed = {name: x for name, x in asdict(args).items() if name != BUDGET and not MAY_CHANGE.fullmatch(name)}
    changed = [f"{flag(name)} {saved[name]} (not {x})" for name, x in fixed.items() if x != saved[name]]
    require(not changed, f"the run in {path} has {', '.join(changed)}. Leave that out, or name a new --run-dir")

    if not find_spec("fused_step"):
        require(args.fused_step != "on", f"--fused-step on {NEEDS_PACKAGES}")
        notice(f"The fused step {NEEDS_PACKAGES}.")
        return args, env
    rows = (getattr(args, "num_envs", 0) or getattr(args, "pop_size", 1)) // jax.device_count()
    with blaming(f"--fused-step {args.fused_step} cannot be used"):
        was_fused = config.get("fused", saved["fused_step"] == "on")
        return args, import_module("fused_step").accelerate(env, args.fused_step, rows, say, path, was_fused)


def reported_update(args: Args, env: Env, state: TrainState) -> tuple[TrainState, Any]:
    """`update`, with the tally of all devices and whatever must end the run."""
    state, metrics = update(args, env, state)
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, Tally | Stats))
    tally: Any = next(node for node in nodes if isinstance(node, Tally))
    tally = over_devices(jax.lax.all_gather, tally._replace(episodes=tally.episodes.count[..., 0]))
    faults = {f"an overflow in {name}": abs(x) > 1e30 for name, x in metrics.items() if name.endswith("_loss")}
    faults["NaN or infinity in the weights"] = not_finite(state.policy)
    faults["NaN or infinity in the statistics"] = not_finite([x for x in nodes if isinstance(x, Stats)])
    metrics = {"charts/nan_episodes": tally.broken.sum()} | metrics
    return state, (metrics, tally._replace(faults=tally.faults | faults))


def build(args: Args, env: Env) -> tuple[Any, Any]:
    """Jitted `init` and `reported_update`. Devices split `state.actors`, and copy the rest."""
    mesh = jax.sharding.Mesh(jax.devices(), (AXIS,))
    specs: Any = TrainState._make(jax.P(AXIS) if x == "actors" else jax.P() for x in TrainState._fields)
    layout = jax.tree.map(partial(jax.NamedSharding, mesh), specs)

    def sharded(state: TrainState, **rates: Any) -> tuple[TrainState, Any]:
        # In jax 0.11.2 an empty array cannot enter shard_map: it is padded, or kept inside by the jit.
        pad = lambda x: x if x.size else jnp.zeros(np.maximum(x.shape, 1), x.dtype)
        trim = lambda x, whole: x if whole.size else x[tuple(map(slice, whole.shape))]
        local = jax.jit(lambda padded: reported_update(replace(args, **rates), env, jax.tree.map(trim, padded, state)))
        mapped = jax.shard_map(local, mesh=mesh, in_specs=(specs,), out_specs=(specs, jax.P()), check_vma=False)
        return mapped(jax.tree.map(pad, state))

    options = XLA_OPTIONS.get(jax.default_backend())
    jitted = jax.jit(sharded, out_shardings=(layout, None), donate_argnums=0, compiler_options=options)
    return jax.jit(partial(init, args, env), out_shardings=layout), jitted


@contextlib.contextmanager
def on_signals(handle: Callable[[int], Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP):
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if threading.current_thread() is threading.main_thread() and not under_nohup:
                stack.callback(signal.signal, number, signal.signal(number, lambda x, _: handle(x)))
        yield


def run_updates(run: Any, step: Callable, state: Any, callback: Callable | None = None) -> Any:
    """The training loop, of one run or of a sweep's many."""
    signals = [0]
    caught = enough = 0
    saved_at = time.monotonic()
    with on_signals(signals.append):
        while run.has_work() and not caught and not enough:
            state, report = step(state)
            run.record(report, state)
            enough = run.ask(callback, state) if callback else 0
            overdue = time.monotonic() - saved_at >= 60 * run.args.checkpoint_minutes
            wishes = multihost_utils.process_allgather(np.array([overdue, max(signals), enough], "int32"))
            overdue, caught, enough = wishes.max(0).tolist()  # so that all processes decide alike
            run.keep(state, urgent=overdue or caught or enough)
            saved_at = time.monotonic() if overdue else saved_at
    if caught or run.progress.updates < num_updates(run.args):
        say(f"Saved after update {run.progress.updates}. To carry on, pass --run-dir {shlex.quote(str(run.dir))}")
    if caught:
        raise SystemExit(128 + caught)
    return state


def train(args: Args, callback: Callable[[Metrics, TrainState], Any] | None = None) -> dict[str, Any]:
    """Train, resume or extend a run. `callback(row, state)` may return True to stop it early."""
    args, env = set_up(args)
    run = import_module("nnx_rl.upkeep").careful(Run)(args, env) if find_spec("nnx_rl") else Run(args, env)
    if result := run.result():
        say(f"The run in {run.dir} is finished. A larger {flag(BUDGET)} extends it.")
        return result
    try:
        with run.lock():
            say(f"Compiling {args.exp_name} on {env.id} for {run.dir}; the first time is slow...")
            jitted_init, jitted_update = build(args, env)
            key = jax.random.key(args.seed)
            state = run.restore(run.compiled(jitted_init, key)(key), checkpoints(run.dir))
            step = run.compiled(jitted_update, state)
            run.begin()
            with run.dashboards():
                return run.finish(run_updates(run, step, state, callback), watched=bool(callback))
    except RunError:
        if args.fused_step == "on" or not env.kernel_faults(None, wait=True):
            raise
    return train(replace(args, fused_step="off"), callback)  # from the last checkpoint


def with_flags(args: Args, flags: str) -> Args:
    args, unknown = tyro.cli(Args, args=flags.split(), default=args, return_unknown_args=True)
    require(not unknown, f"the preset of {args.env_id} sets {' '.join(unknown)}, which Args lacks")
    return args


def tuned_flags(env_id: str) -> str:
    plain = lambda name: re.sub("[-_]", "", name.lower()).removeprefix("gymnasium/")
    return " ".join(flags for ids, flags in PRESETS.items() if ":" not in env_id and fnmatch(plain(env_id), plain(ids)))


def parse_args(argv: list[str] | None = None) -> Args:
    """The command line, on top of the run that it names or else the preset that it selects."""
    words = sys.argv[1:] if argv is None else argv
    words = import_module("nnx_rl.flags").tidied(words, Args) if find_spec("nnx_rl") else words
    require(words.count("--env-kwargs") < 2, f"a second --env-kwargs {NEEDS_PACKAGES}")
    peek: Callable = partial(tyro.cli, add_help=False, return_unknown_args=True)
    typed, _ = peek(Args, args=words)
    run_dir = Path(typed.run_dir or os.devnull).expanduser()
    if has_trained(run_dir) or (len(words) <= 2 and (run_dir / "config.json").is_file()):
        defaults = replace(saved_args(run_dir), **{x: getattr(Args, x) for x in PER_START.split("|")})
    else:
        require(not typed.preset or tuned_flags(typed.preset), f"--preset matches none of: {', '.join(PRESETS)}")
        defaults, _ = peek(preset, args=[*words, "--env-id", typed.preset or typed.env_id])
    args = tyro.cli(Args, args=words, default=replace(defaults, env_kwargs={}))
    return replace(args, env_kwargs=defaults.env_kwargs | args.env_kwargs, preset=None)


def main(argv: list[str] | None = None) -> None:
    def leave(number: int) -> None:
        with contextlib.suppress(OSError):
            os.write(2, f"Stopped by {signal.Signals(number).name}, with nothing to save.\n".encode())
        os._exit(128 + number)  # without waiting for the compiler

    try:
        with on_signals(leave):
            train(parse_args(argv))
    except (UsageError, RunError, OSError, jax.errors.JaxRuntimeError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)


if __name__ == "__main__" and "__file__" in globals():  # and so not in a notebook
    main()
