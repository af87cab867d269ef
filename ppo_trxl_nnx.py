"""PPO with a gated Transformer-XL memory, in Flax NNX.

Papers: PPO (arXiv 1707.06347), Transformer-XL (1901.02860), GTrXL (1910.06764), Craftax (2402.16801).

    python ppo_trxl_nnx.py --env-id craftax --recipe million --run-dir runs/mine
    python ppo_trxl_nnx.py --run-dir runs/mine    # resumes it

The algorithm is above the fold: the arguments, the memory, the encoders, the agent, PPO's loss, and one update.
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
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_type_hints

if __name__ == "__main__" and find_spec("nnx_rl"):
    import_module("nnx_rl.starting").begin()  # shows what the start is waiting for

import distrax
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
Steps = Annotated[float, 1, 1e18]
Weight = Annotated[float, 0, 1e30]
Positive = Annotated[float, 1e-9, 1e30]
Fraction = Annotated[float, 0, 1]


@dataclass(frozen=True)
class Args:
    """PPO with a gated Transformer-XL. The values shown are the preset of the given --env-id and --recipe."""

    # Task
    env_id: str = "CartPole-v1"  # craftax, a gymnax or gymnasium id, brax/ant, ssl/Shoot, module:factory
    env_kwargs: dict[str, int | float | bool | str] = field(default_factory=dict)  # as in: memory_length 30
    preset: str | None = None  # take the preset of this id, as for a factory that wraps brax/ant
    seed: Annotated[int, 0, 2**32 - 1] = 1  # seeds the weights, the environments and the actions
    total_timesteps: Steps = 500_000  # the budget, in environment steps
    recipe: str | None = None  # named flags on top of the preset: million and hour are for Craftax on a CPU

    # Rollouts
    num_envs: Size = 16  # parallel environments, over all devices
    num_steps: Size = 128  # steps per environment in a rollout
    gamma: Fraction = 0.99  # discount
    long_gamma: Fraction | None = None  # a second discount, with a value of its own; the advantages are averaged
    gae_lambda: Fraction = 0.95  # GAE's trace decay
    bootstrap_timeouts: bool = True  # at a time limit, bootstrap from the final observation
    norm_obs: bool = False  # normalise observations by running statistics
    norm_reward: bool = False  # scale rewards by the running spread of the discounted return

    # Learning
    num_minibatches: Size = 4  # minibatches per epoch; each is a set of environments
    update_epochs: Size = 4  # passes over a rollout
    norm_adv: bool = True  # normalise advantages in each minibatch
    clip_vloss: bool = False  # clip the value's change as well as the policy's
    vf_coef: Weight = 0.5  # weight of the value loss
    clip_coef_up: Weight | None = None  # the clip range above a ratio of 1; None is --clip-coef
    optimizer: Literal["adam", "muon"] = "adam"  # muon leaves all but the hidden matrices to Adam
    max_grad_norm: Positive | None = 0.5  # gradients are clipped to this norm; None does not clip
    weight_decay: Weight = 0.0  # decoupled weight decay
    target_kl: Weight | None = None  # skip the remaining epochs once one ends above this approximate KL

    # Schedules
    anneal_steps: Steps | None = None  # length of the schedules in steps; None is the whole budget
    anneal_power: Weight = 1.0  # power of their polynomials
    learning_rate: Weight = 1e-3  # the step size at the start
    anneal_lr: bool = True  # move the learning rate to its final value
    final_learning_rate: Weight = 0.0  # the learning rate at the end
    lr_anneal_steps: Steps | None = None  # its own length
    lr_anneal_power: Weight | None = None  # its own power
    ent_coef: Weight = 0.01  # weight of the entropy bonus at the start
    final_ent_coef: Weight | None = None  # the entropy weight at the end; None keeps it constant
    ent_anneal_steps: Steps | None = None  # its own length
    ent_anneal_power: Weight | None = None  # its own power
    clip_coef: Weight = 0.2  # PPO's clip range at the start
    final_clip_coef: Weight | None = None  # the clip range at the end; None keeps it constant
    clip_anneal_steps: Steps | None = None  # its own length
    clip_anneal_power: Weight | None = None  # its own power

    # Network
    trxl_dim: Size = 32  # width D of the residual stream
    trxl_num_layers: Size = 1  # transformer layers
    trxl_num_heads: Size = 2  # attention heads
    trxl_attention_dim: Size | None = None  # width of all heads together; None is --trxl-dim
    trxl_memory_length: Annotated[int, 1, 2**16] = 32  # M, the earlier steps that each layer attends to
    trxl_grad_window: Size = 32  # G, the steps that a gradient flows across
    trxl_positions: Literal["relative", "absolute", "none"] = "relative"  # how a step's place is encoded
    trxl_gating: bool = True  # GRU gates in place of residual sums
    trxl_gate_bias: float = 2.0  # initial bias of the gates towards passing their input on
    prev_action_reward: bool = False  # also give the memory the previous action and reward
    hidden_size: Size = 64  # width of the actor's and the critic's two hidden layers
    activation: Literal["relu", "tanh", "gelu", "silu"] = "relu"  # of those layers
    policy_obs_key: str | None = None  # the entry of a dict that the memory sees; None is all but privileged_state
    value_obs_key: str | None = None  # the entry that the critic sees beside the memory's output; None is all
    init_std: Positive = 1.0  # the deviation of continuous actions at the start
    head_norm: bool = False  # put a LayerNorm before the actor and the critic
    cnn: bool = True  # put a CNN on image observations, instead of flattening them

    # A map of tiles
    tile_dim: Count = 0  # width of one embedding for all tiles of the observation's map; 0 has none
    tile_radius: Count = 0  # keep the tiles within this distance of the map's centre; 0 keeps all
    fourier_features: Annotated[int, 0, 16] = 0  # frequencies at which the other values are also given
    egocentric: bool = False  # turn the map and the moves so that the agent always faces up
    mirror: bool = False  # learn from that view's mirror image in every second epoch
    novelty_coef: Weight | None = None  # weight of a bonus for rare values; the tile underfoot becomes an input too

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
    eval_greedy: bool = False  # evaluate the most likely action instead of a sampled one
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


CONTROL = """--total-timesteps 2e7 --num-envs 512 --num-steps 32 --num-minibatches 16 --ent-coef 0
    --norm-obs --norm-reward --trxl-dim 64 --hidden-size 128"""
PRESETS = {  # every row that matches --env-id applies, in this order
    "CartPole-v1": "--norm-reward",
    "*-MinAtar": "--total-timesteps 1e7 --num-envs 64 --trxl-dim 64",
    "brax/*": CONTROL,
    "ssl/*": CONTROL,
    "craftax*": """--total-timesteps 1e9 --num-envs 1024 --num-minibatches 8 --learning-rate 2e-4 --max-grad-norm 1
        --gamma 0.999 --gae-lambda 0.8 --no-bootstrap-timeouts --clip-vloss --ent-coef 0.002
        --trxl-dim 256 --trxl-num-layers 2 --trxl-num-heads 8 --trxl-memory-length 128 --trxl-grad-window 64
        --hidden-size 256""",  # the published recipe
}
OWN = "--norm-reward --no-norm-adv --head-norm"  # for a module:factory; docs/environments.md says why
RECIPES = {
    None: "",
    "small": """--total-timesteps 2e5 --num-envs 32 --num-minibatches 4 --update-epochs 2 --learning-rate 5e-4
        --gamma 0.99 --ent-coef 0.01 --eval-episodes 0""",
    "million": """--total-timesteps 1e6 --num-envs 48 --num-steps 64 --num-minibatches 4 --update-epochs 3
        --gamma 0.925 --gae-lambda 0.625 --norm-reward --no-clip-vloss --vf-coef 1 --max-grad-norm 0.5
        --optimizer muon --learning-rate 2e-3 --clip-coef-up 1 --ent-coef 0.01 --hidden-size 128 --head-norm
        --trxl-dim 128 --trxl-num-layers 1 --trxl-num-heads 4 --trxl-memory-length 4 --trxl-grad-window 32
        --no-trxl-gating --tile-dim 16 --tile-radius 3 --fourier-features 4 --egocentric --mirror""",
}
RECIPES["hour"] = f"""{RECIPES["million"]} --total-timesteps 6e7 --num-envs 128 --update-epochs 1 --no-mirror
    --gamma 0.95 --long-gamma 0.997 --gae-lambda 0.7 --learning-rate 1.5e-3 --final-ent-coef 3e-4 --ent-anneal-power 6
    --tile-radius 4 --novelty-coef 2e-3"""
NEEDS = {"tile_radius": "tile_dim", "fourier_features": "tile_dim", "novelty_coef": "tile_dim"}
NEEDS |= {"egocentric": "tile_radius", "mirror": "egocentric"}


def preset(env_id: str, recipe: str | None = None) -> Args:
    """The tuned arguments for an environment."""
    require(recipe in RECIPES, f"--recipe {recipe} is unknown. There are: {', '.join(filter(None, RECIPES))}")
    tuned = OWN if ":" in env_id else tuned_flags(env_id)
    return with_flags(Args(env_id=env_id, recipe=recipe), f"{tuned} {RECIPES[recipe]}")


def num_updates(args: Args) -> int:
    return int(args.total_timesteps) // (args.num_envs * args.num_steps)


def check(args: Args, env: Env) -> None:
    """Refuse arguments that do not fit together, before anything compiles."""
    batch_size = args.num_envs * args.num_steps
    require(batch_size < 2**31, "--num-envs times --num-steps must be less than 2**31")
    for name in ("total_timesteps", "anneal_steps", "lr_anneal_steps", "ent_anneal_steps", "clip_anneal_steps"):
        require((getattr(args, name) or math.inf) >= batch_size, f"{flag(name)} must be at least {batch_size}")
    shares = args.num_minibatches * jax.device_count()
    width = "trxl_attention_dim" if args.trxl_attention_dim else "trxl_dim"
    require_multiple(args, "num_envs", shares, "--num-minibatches times the device count")
    require_multiple(args, "num_steps", args.trxl_grad_window, "--trxl-grad-window")
    require_multiple(args, width, args.trxl_num_heads, "--trxl-num-heads")
    require(batch_size > args.num_minibatches or not args.norm_adv, "minibatches of one step need --no-norm-adv")
    for name, needed in NEEDS.items():
        require(getattr(args, needed) or not getattr(args, name), f"{flag(name)} needs {flag(needed)}")
    require(env.abilities.facing or not args.egocentric, "--egocentric needs an environment that states `facing`")
    nnx.eval_shape(lambda: Agent(args, env, nnx.Rngs(0)))  # it refuses keys and maps that the observation lacks
    if jax.default_backend() == "cpu" and batch_size * args.trxl_dim > 2**22:
        say("Note: on a CPU an update of this size takes minutes. --recipe million suits one.")


# ---- Memory ----
# Shapes: B environments, T rollout steps, G window steps, M remembered steps, L layers, D width, H heads.
# `age` is the number of steps since an episode began. It alone says how far back a step may look.


def sinusoid(position: Array, size: int) -> Array:
    """[...] -> [..., size] (Vaswani et al. 2017)."""
    angle = position[..., None] * 10_000 ** -(jnp.arange(0, size, 2) / size)
    return jnp.concatenate([jnp.sin(angle), jnp.cos(angle)], axis=-1, dtype=jnp.float32)[..., :size]


def skew(scores: Array) -> Array:
    """[..., G, M + 1] -> [..., G, M + G]: row i moves i places to the right, into a field of -inf."""
    *batch, rows, columns = scores.shape
    padded = jnp.pad(scores, [(0, 0)] * (scores.ndim - 1) + [(0, rows)], constant_values=-jnp.inf)
    return padded.reshape(*batch, -1)[..., :-rows].reshape(*batch, rows, columns + rows - 1)


class Gate(nnx.Module):
    """GTrXL's GRU gate: mixes a sublayer's output y into the float32 residual stream x."""

    def __init__(self, args: Args, rngs: nnx.Rngs):
        linear = partial(nnx.Linear, args.trxl_dim, use_bias=False, dtype=compute_dtype(args), rngs=rngs)
        self.from_y = linear(3 * args.trxl_dim)
        self.from_x = linear(2 * args.trxl_dim)
        self.from_reset = linear(args.trxl_dim)
        self.bias = nnx.Param(jnp.full(args.trxl_dim, args.trxl_gate_bias, jnp.float32))

    def __call__(self, x: Array, y: Array) -> Array:
        reset_y, mix_y, candidate_y = jnp.split(self.from_y(nnx.relu(y)).astype(x.dtype), 3, axis=-1)
        reset_x, mix_x = jnp.split(self.from_x(x), 2, axis=-1)
        candidate = jnp.tanh(candidate_y + self.from_reset(nnx.sigmoid(reset_y + reset_x) * x))
        return x + nnx.sigmoid(mix_y + mix_x - self.bias[...]) * (candidate - x)


class Layer(nnx.Module):
    """Attention over the last M steps and this one, then a feed-forward block."""

    def __init__(self, args: Args, rngs: nnx.Rngs):
        dim = args.trxl_dim
        width = args.trxl_attention_dim or dim
        linear = partial(nnx.Linear, dtype=compute_dtype(args), rngs=rngs)
        self.heads = args.trxl_num_heads
        self.norm1 = nnx.LayerNorm(dim, rngs=rngs)
        self.norm2 = nnx.LayerNorm(dim, rngs=rngs)
        self.query = linear(dim, width)
        self.key = linear(dim, width)
        self.value = linear(dim, width)
        self.position = linear(dim, width, use_bias=False) if args.trxl_positions == "relative" else None
        self.content_bias = nnx.Param(jnp.zeros((self.heads, 1, width // self.heads)))  # u in the paper
        self.position_bias = nnx.Param(jnp.zeros((self.heads, 1, width // self.heads)))  # v
        self.output = linear(width, dim)
        self.dense1 = linear(dim, dim)
        self.dense2 = linear(dim, dim)
        self.gate1 = Gate(args, rngs) if args.trxl_gating else jnp.add
        self.gate2 = Gate(args, rngs) if args.trxl_gating else jnp.add

    def split_heads(self, x: Array) -> Array:
        """[..., S, width] -> [..., H, S, width / H]."""
        return x.reshape(*x.shape[:-1], self.heads, -1).swapaxes(-2, -3)

    def keys_values(self, x: Array) -> tuple[Array, Array]:
        x = self.norm1(x)
        return self.split_heads(self.key(x)), self.split_heads(self.value(x))

    def __call__(self, x: Array, age: Array, keys: Array, values: Array, align: Callable) -> Array:
        """x [B, G, D], age [B, G]. `align` moves scores from oldest-first order to the order of the keys."""
        query = self.split_heads(self.query(self.norm1(x)))
        distance = jnp.arange(keys.shape[2] - x.shape[1], -1, -1)  # from M steps back to this one
        by_distance = jnp.where(distance <= age[:, None, :, None], 0.0, -jnp.inf).astype(keys.dtype)
        if self.position is not None:
            positions = self.split_heads(self.position(sinusoid(distance, x.shape[-1])))
            position_query = (query + self.position_bias[...]).astype(keys.dtype)
            by_distance += jnp.einsum("bhgd,hsd->bhgs", position_query, positions)
        content_query = (query + self.content_bias[...]).astype(keys.dtype)
        by_content = jnp.einsum("bhgd,bhsd->bhgs", content_query, keys, preferred_element_type=jnp.float32)
        weights = nnx.softmax((by_content + align(by_distance)) / math.sqrt(query.shape[-1])).astype(values.dtype)
        attended = jnp.einsum("bhgs,bhsd->bghd", weights, values).reshape(*age.shape, -1)
        x = self.gate1(x, self.output(attended))
        return self.gate2(x, self.dense2(nnx.gelu(self.dense1(self.norm2(x)))))


class Cache(NamedTuple):
    rings: list[tuple[Array, Array]]  # for each layer, M + 1 keys and values made with today's weights
    slot: Array  # where the next step's go


class Memory(nnx.Module):
    """A gated Transformer-XL. Any module with these four methods can take its place.

    Every step leaves a record: any pytree, and here the input of each layer. `past` [B, M, ...] is the last M
    records, oldest first. The rest of the script stores and slices records, and never looks inside one.
    """

    def __init__(self, args: Args, rngs: nnx.Rngs):
        self.layers = nnx.List(Layer(args, rngs) for _ in range(args.trxl_num_layers))
        self.past_shape = (args.trxl_memory_length, args.trxl_num_layers, args.trxl_dim)

    def initial(self, num_envs: int) -> Array:
        """The past before any step."""
        return jnp.zeros((num_envs, *self.past_shape))

    def begin(self, past: Array) -> Cache:
        """The cache to act with."""
        past = jnp.pad(past, [(0, 0), (1, 0), (0, 0), (0, 0)])  # slot 0 is free for the first step
        rings = [layer.keys_values(past[:, :, i]) for i, layer in enumerate(self.layers)]
        return Cache(rings, slot=jnp.int32(0))

    def step(self, cache: Cache, x: Array, age: Array) -> tuple[Cache, Array, Array]:
        """Act: x [B, D], age [B] -> the next cache, this step's record, the output [B, D]."""
        x = x[:, None]
        write = partial(jax.lax.dynamic_update_slice_in_dim, start_index=cache.slot, axis=2)
        inputs = []
        rings = []
        for layer, ring in zip(self.layers, cache.rings, strict=True):
            keys, values = jax.tree.map(write, ring, layer.keys_values(x))
            inputs.append(x)
            rings.append((keys, values))
            x = layer(x, age[:, None], keys, values, align=partial(jnp.roll, shift=cache.slot + 1, axis=-1))
        cache = Cache(rings, slot=(cache.slot + 1) % keys.shape[2])
        return cache, jnp.concatenate(inputs, axis=1), x[:, 0]

    def window(self, past: Array, x: Array, age: Array) -> Array:
        """Learn: x [B, G, D], age [B, G] -> the outputs [B, G, D] of G steps at once."""
        for i, layer in enumerate(self.layers):
            keys, values = layer.keys_values(jnp.concatenate([past[:, :, i], x], axis=1))
            x = layer(x, age, keys, values, align=skew)
        return x


# ---- Features and heads (repeated) ----

# Channels, kernel size and stride of each convolution.
LARGE_CNN = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]  # from 36 pixels up (Mnih et al. 2015)
SMALL_CNN = [(16, 3, 1)]


def convolve(images: Array, kernel: Array, strides: tuple[int, int], padding: Any, **options: Any) -> Array:
    """On a CPU, as a matrix product: there the gradient of XLA's convolution is ten times slower inside a `scan`."""
    rows = np.arange(0, images.shape[1] - kernel.shape[0] + 1, strides[0])[:, None] + np.arange(kernel.shape[0])
    columns = np.arange(0, images.shape[2] - kernel.shape[1] + 1, strides[1])[:, None] + np.arange(kernel.shape[1])
    product = lambda: jnp.tensordot(images[:, rows[:, None, :, None], columns[:, None]], kernel, axes=3)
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


def parts_of(args: Args, env: Env, option: str) -> list[Part]:
    """The entry that policy_obs_key or value_obs_key names. None is all, but only a critic gets `privileged_state`."""
    if (key := getattr(args, option)) is None:
        return list((env.entries if option == "value_obs_key" else env.parts).values())
    parts = [part for name, part in env.entries.items() if f"{name}/".startswith(f"{key}/")]
    require(parts, f"{flag(option)} {key} is not in the observation. Its keys are: {', '.join(env.entries) or 'none'}")
    return parts


def mlp(args: Args, sizes: list[int], gain: float, rngs: nnx.Rngs) -> nnx.Sequential:
    """Layers of these sizes, from input to output. The last has the given gain and computes in float32."""
    orthogonal = nnx.initializers.orthogonal
    layers: list[Callable] = []
    for inputs, outputs in itertools.pairwise(sizes[:-1]):
        layers.append(nnx.Linear(inputs, outputs, kernel_init=orthogonal(2**0.5), dtype=compute_dtype(args), rngs=rngs))
        layers.append(getattr(nnx, args.activation))
    return nnx.Sequential(*layers, nnx.Linear(sizes[-2], sizes[-1], kernel_init=orthogonal(gain), rngs=rngs))


def running_returns(start: Array, reward: Array, done: Array, gamma: float) -> tuple[Array, Array]:
    """The discounted return so far: to carry on [B], and at each step [T, B]."""

    def accumulate(total: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        reward, done = step
        total = gamma * total + reward
        return jnp.where(done, 0.0, total), total

    return jax.lax.scan(accumulate, start, (reward, done))


# ---- A map of tiles ----
# Directions are in the order left, right, up, down: in the observation's `facing`, and as the actions 1 to 4.


class Tiles(nnx.Module):
    """One embedding for every tile of the map, beside one layer for the observation's other values."""

    def __init__(self, args: Args, env: Env, parts: list[Part], rngs: nnx.Rngs):
        maps = [part for part in (Part(0, env.abilities.tile_map), *parts) if len(part.shape) == 3]
        require(maps, "--tile-dim needs a map [height, width, channels] in the observation")
        start, shape = maps[0]
        most = (min(shape[:2]) - 1) // 2
        require(args.tile_radius <= most, f"--tile-radius must be at most {most} on this map")
        where = start + np.arange(math.prod(shape)).reshape(shape)  # the place of each of the map's values
        self.facing = env.abilities.facing if args.egocentric else None
        taken = np.append(where, self.facing + np.arange(4)) if self.facing else where
        seen = np.concatenate([part.start + np.arange(math.prod(part.shape)) for part in parts])
        self.others = tuple(np.setdiff1d(seen, taken).tolist())
        self.centre = tuple(int(where[shape[0] // 2, shape[1] // 2, 0]) + x for x in (0, shape[2]))  # its span
        if radius := args.tile_radius:
            where = where[shape[0] // 2 - radius :, shape[1] // 2 - radius :][: 2 * radius + 1, : 2 * radius + 1]
        self.rows = tuple((int(row.min()), int(row.max()) + 1) for row in where)
        self.frequencies = tuple(math.pi * 2**i for i in range(args.fourier_features))
        embedding = partial(nnx.Linear, shape[2], kernel_init=nnx.initializers.normal(0.5), rngs=rngs)
        self.tile = embedding(args.tile_dim)
        self.ahead = embedding(args.trxl_dim) if self.facing else None
        self.underfoot = None if args.novelty_coef is None else embedding(args.trxl_dim)
        self.values = nnx.Linear(max(len(self.others), 1) * (1 + 2 * args.fourier_features), args.trxl_dim, rngs=rngs)
        self.norm = nnx.LayerNorm(args.trxl_dim, rngs=rngs)
        self.size = where[..., 0].size * args.tile_dim + args.trxl_dim

    def __call__(self, obs: Array, mirrored: Array | bool = False) -> Array:
        flat = obs.reshape(-1, obs.shape[-1])  # [N, size]
        rows = [flat[:, start:end] for start, end in self.rows]  # on a CPU, faster than one slice of the map
        tiles = jnp.stack(rows, axis=1).reshape(len(flat), -1, self.tile.in_features)  # [N, tiles, channels]
        embedded = self.tile(tiles)
        values = flat[:, np.array(self.others)] if self.others else jnp.zeros((len(flat), 1))
        waves = [wave for f in self.frequencies for wave in (jnp.sin(f * values), jnp.cos(f * values) - 1)]
        summary = self.norm(self.values(jnp.concatenate([values, *waves], axis=-1)))
        summary += self.underfoot(flat[:, slice(*self.centre)]) if self.underfoot else 0
        if self.facing and self.ahead:
            facing = flat[:, self.facing : self.facing + 4].argmax(-1)
            numbers = np.arange(tiles.shape[1]).reshape(len(rows), -1)  # of the tiles, as a map
            views = np.stack([np.rot90(numbers, turns) for turns in (-1, 1, 0, 2)])  # with each direction at the top
            places = jnp.where(mirrored, views[..., ::-1], views)[facing]
            embedded = embedded[np.arange(len(flat))[:, None, None], places]
            neighbours = self.ahead(tiles[:, views[:, len(rows) // 2 - 1, len(rows) // 2]])
            summary += (nnx.one_hot(facing, 4)[..., None] * neighbours).sum(1)  # most actions work on the tile ahead
        features = [nnx.relu(embedded).reshape(len(flat), -1), 2 * nnx.relu(summary)]
        return jnp.concatenate(features, axis=-1).reshape(*obs.shape[:-1], -1)

    def novelty(self, obs: Array) -> Array:
        """[T, B, size] -> a bonus [T, B] of mean 0, for what is seldom underfoot or seldom above 0 in this rollout."""
        present = jnp.concatenate([obs[..., slice(*self.centre)], obs[..., np.array(self.others, int)]], axis=-1) > 0
        share = over_devices(jax.lax.pmean, present.mean((0, 1)))
        return jnp.where(share > 0, (present - share) / share**0.75, 0).sum(-1)


def turn_moves(outputs: Array, facing: Array, mirrored: Array | bool) -> Array:
    """Logits whose moves are those of the turned view -> logits whose moves are the environment's."""
    seen_as = np.eye(4, dtype="float32")[[[2, 3, 1, 0], [3, 2, 0, 1], [0, 1, 2, 3], [1, 0, 3, 2]]]  # [facing, move]
    moves = jnp.where(mirrored, outputs[..., np.array([2, 1, 3, 4])], outputs[..., 1:5])
    moves = (facing[..., :, None, None] * seen_as * moves[..., None, None, :]).sum((-3, -1))
    return jnp.concatenate([outputs[..., :1], moves, outputs[..., 5:]], axis=-1)


# ---- Agent ----


class Agent(nnx.Module):
    """Observation -> encoder -> memory -> actor and critic. What only the critic sees goes past the memory."""

    def __init__(self, args: Args, env: Env, rngs: nnx.Rngs):
        seen = parts_of(args, env, "policy_obs_key")
        features = Tiles(args, env, seen, rngs) if args.tile_dim else Features(args, seen, rngs)
        linear = nnx.Linear(features.size, args.trxl_dim, dtype=compute_dtype(args), rngs=rngs)
        self.encoder = nnx.Sequential(features, linear, jnp.float32)
        self.memory = Memory(args, rngs)
        self.unseen = Features(args, [x for x in parts_of(args, env, "value_obs_key") if x not in seen], rngs)
        critic_inputs = args.trxl_dim + self.unseen.size
        self.actor = mlp(args, [args.trxl_dim, args.hidden_size, args.hidden_size, env.num_outputs], 0.01, rngs)
        discounts = 1 if args.long_gamma is None else 2
        self.critic = mlp(args, [critic_inputs, args.hidden_size, args.hidden_size, discounts], 1.0, rngs)
        if args.head_norm:
            self.actor = nnx.Sequential(nnx.LayerNorm(args.trxl_dim, rngs=rngs), self.actor)
            self.critic = nnx.Sequential(nnx.LayerNorm(critic_inputs, rngs=rngs), self.critic)
        self.feedback = nnx.Linear(env.num_outputs + 1, args.trxl_dim, rngs=rngs) if args.prev_action_reward else None
        self.log_std = None if env.choices else nnx.Param(jnp.log(jnp.full(env.num_outputs, args.init_std, float)))
        self.absolute = args.trxl_positions == "absolute"
        self.branches = env.branches
        self.facing = env.abilities.facing if args.egocentric else None

    def embed(self, obs: Array, timestep: TimeStep, mirrored: Array | bool = False) -> Array:
        """The memory's input [..., D]."""
        x = self.encoder(obs, mirrored) if self.facing else self.encoder(obs)
        x = x + sinusoid(timestep.age, x.shape[-1]) if self.absolute else x
        if self.feedback is None:
            return x
        action = timestep.prev_action
        if self.branches.sizes:
            action = jax.lax.collapse(nnx.one_hot(action, max(self.branches.sizes)), -2)
        reward = jnp.sign(timestep.prev_reward) * jnp.log1p(jnp.abs(timestep.prev_reward))  # tames any scale
        previous = jnp.concatenate([action, reward[..., None]], axis=-1) * (timestep.age[..., None] > 0)
        return x + self.feedback(previous)

    def distribution(self, hidden: Array, obs: Array, mirrored: Array | bool = False) -> distrax.Distribution:
        outputs = self.actor(hidden)
        if self.facing:
            outputs = turn_moves(outputs, obs[..., self.facing : self.facing + 4] > 0, mirrored)
        if self.log_std is None:
            return distrax.Independent(distrax.Categorical(self.branches.logits(outputs, obs)), 1)
        return distrax.Independent(distrax.Normal(outputs, jnp.exp(self.log_std[...])), 1)

    def value(self, hidden: Array, obs: Array) -> Array:
        values = self.critic(jnp.concatenate([hidden, self.unseen(obs)], -1) if self.unseen.parts else hidden)
        return values[..., 0] if values.shape[-1] == 1 else values  # with --long-gamma, one for each discount


class Decision(NamedTuple):
    memory: Any  # the next cache
    action: Array
    log_prob: Array
    value: Array
    record: Any


class Policy(NamedTuple):
    """All that acting needs. Training, evaluation, video and `load_policy` all act through it."""

    agent: Agent
    obs_stats: Stats | None

    def begin(self, num_envs: int, key: Array) -> Any:
        return self.agent.memory.begin(self.agent.memory.initial(num_envs))

    def observe(self, timestep: TimeStep) -> Array:
        """What the encoder is given."""
        return normalize(self.obs_stats, timestep.obs)

    def act(self, cache: Any, timestep: TimeStep, key: Array, greedy: bool) -> Decision:
        obs = self.observe(timestep)
        cache, record, hidden = self.agent.memory.step(cache, self.agent.embed(obs, timestep), timestep.age)
        distribution = self.agent.distribution(hidden, obs)
        action = distribution.mode() if greedy else distribution.sample(seed=key)
        return Decision(cache, action, distribution.log_prob(action), self.agent.value(hidden, obs), record)


# ---- PPO ----


class Transition(NamedTuple):
    timestep: TimeStep
    action: Array
    log_prob: Array
    value: Array
    reward: Array
    terminated: Array  # the task ended, so there is nothing to bootstrap from
    done: Array  # the episode ended, by termination or at a time limit


class Batch(NamedTuple):
    steps: Transition
    advantage: Array
    past: Any  # the memory's records from before the steps


def gae(
    reward: Array, value: Array, next_value: Array, terminated: Array, done: Array, gamma: float, gae_lambda: float
) -> Array:
    """Advantages (Schulman et al. 2016). All arrays are [T, B], and next_value[t] is V of the state step t led to."""
    # A time limit ends the episode but not the task: it cuts the trace and keeps the bootstrap.
    td_error = reward + gamma * next_value * ~terminated - value
    decay = gamma * gae_lambda * ~done

    def accumulate(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        td_error, decay = step
        advantage = td_error + decay * later
        return advantage, advantage

    return jax.lax.scan(accumulate, jnp.zeros_like(td_error[0]), (td_error, decay), reverse=True)[1]


def anneal(args: Args, name: str, start: float, end: float | None, updates: Array) -> Array:
    """The schedule lr, ent or clip: a polynomial from start to end, stepped once an update. No end, no change."""
    steps = getattr(args, f"{name}_anneal_steps") or args.anneal_steps or args.total_timesteps
    own_power = getattr(args, f"{name}_anneal_power")
    power = args.anneal_power if own_power is None else own_power
    remaining = 1 - jnp.minimum(updates / float(steps // (args.num_envs * args.num_steps)), 1)
    return jnp.asarray(start) if end is None else end + (start - end) * remaining**power


def ppo_loss(agent: Agent, args: Args, state: TrainState, batch: Batch, mirrored: Any = False) -> tuple[Array, Metrics]:
    """The clipped loss of windows [B, G] on this device."""
    steps, advantage, past = batch
    obs = state.policy.observe(steps.timestep)
    hidden = agent.memory.window(past, agent.embed(obs, steps.timestep, mirrored), steps.timestep.age)
    distribution = agent.distribution(hidden, obs, mirrored)
    value = agent.value(hidden, obs)
    clip_coef = anneal(args, "clip", args.clip_coef, args.final_clip_coef, state.updates)
    clip_coef_up = clip_coef if args.clip_coef_up is None else args.clip_coef_up
    ent_coef = anneal(args, "ent", args.ent_coef, args.final_ent_coef, state.updates)

    target = steps.value + advantage
    value_error = (value - target) ** 2
    if args.clip_vloss:
        clipped_value = steps.value + jnp.clip(value - steps.value, -clip_coef, clip_coef)
        value_error = jnp.maximum(value_error, (clipped_value - target) ** 2)
    value_loss = 0.5 * value_error.mean()

    advantage = advantage if args.long_gamma is None else advantage.mean(-1)  # over the two discounts
    if args.norm_adv:
        mean, variance = moments(advantage)
        advantage = (advantage - mean) / (jnp.sqrt(variance) + 1e-8)
    log_ratio = distribution.log_prob(steps.action) - steps.log_prob
    ratio = jnp.exp(log_ratio)
    clipped_ratio = jnp.clip(ratio, 1 - clip_coef, 1 + clip_coef_up)
    policy_loss = -jnp.minimum(ratio * advantage, clipped_ratio * advantage).mean()

    entropy = distribution.entropy().mean()
    loss = policy_loss + args.vf_coef * value_loss - ent_coef * entropy
    return loss, {
        "losses/total_loss": loss,
        "losses/policy_loss": policy_loss,
        "losses/value_loss": value_loss,
        "losses/entropy": entropy,
        "losses/approx_kl": (ratio - 1 - log_ratio).mean(),
        "losses/clipfrac": (ratio != clipped_ratio).mean(),
        "largest_log_ratio": over_devices(jax.lax.pmax, jax.lax.stop_gradient(jnp.abs(log_ratio).max())),
    }


def gradients(agent: Agent, args: Args, state: TrainState, batch: Batch, **view: Any) -> tuple[Agent, Metrics]:
    """The loss's gradient and metrics over all devices."""
    grads, metrics = jax.grad(ppo_loss, has_aux=True)(agent, args, state, batch, **view)
    grads, metrics = over_devices(jax.lax.pmean, (grads, metrics))
    norms = {f"grad_norm/{name}": optax.tree.norm(module) for name, module in nnx.state(grads).items()}
    return grads, metrics | norms


def optimizer(args: Args, learning_rate: Array | float) -> optax.GradientTransformation:
    clip = optax.clip_by_global_norm(math.inf if args.max_grad_norm is None else args.max_grad_norm)
    if args.optimizer == "muon":  # with its steps scaled to the size of Adam's (arXiv 2502.16982)
        muon = optax.contrib.muon(learning_rate, weight_decay=args.weight_decay, consistent_rms=0.2)
        rules = {"hidden": muon, "other": optax.nadamw(learning_rate, weight_decay=args.weight_decay)}
        label = lambda weight: "hidden" if weight.ndim == 2 and min(weight.shape) >= 64 else "other"
        return optax.chain(clip, optax.partition(rules, partial(jax.tree.map, label)))
    return optax.chain(clip, optax.adamw(learning_rate, eps=1e-5, weight_decay=args.weight_decay))


# ---- One update ----

# By backend. Without XLA's YNNPACK kernels, a Craftax update on x86 takes up to a tenth less time.
XLA_OPTIONS: dict[str, Any] = {"cpu": {"xla_cpu_experimental_ynn_fusion_type": ""}}


class Actors(NamedTuple):
    """The state with a row per environment, which is split over the devices."""

    envs: Envs
    past: Any
    discounted_return: Array


class TrainState(NamedTuple):
    policy: Policy
    opt_state: optax.OptState
    return_stats: Stats
    actors: Actors
    key: Array
    updates: Array


class Rollout(NamedTuple):
    envs: Envs
    steps: Transition  # [T, B]
    next_value: Array  # [T, B], of what each step led to
    records: Any  # [B, M + T, ...], the memory's from before the rollout and in it
    metrics: Metrics


class Learner(NamedTuple):
    agent: Agent
    opt_state: optax.OptState
    stopped: Array  # by --target-kl
    mirrored: Array  # whether this epoch sees mirror images


def init(args: Args, env: Env, key: Array) -> TrainState:
    key, agent_key, env_key = jax.random.split(key, 3)
    agent = Agent(args, env, nnx.Rngs(agent_key))
    obs_stats = Stats.initial(env.obs_size, exempt=env.mask) if args.norm_obs else None
    envs = jax.vmap(env.start)(jax.random.split(env_key, args.num_envs))
    return TrainState(
        policy=Policy(agent, obs_stats),
        opt_state=optimizer(args, 0.0).init(agent),
        return_stats=Stats.initial(),
        actors=Actors(envs, agent.memory.initial(args.num_envs), discounted_return=jnp.zeros(args.num_envs)),
        key=key,
        updates=jnp.int32(0),
    )


def rollout(args: Args, env: Env, state: TrainState, key: Array) -> Rollout:
    policy = state.policy
    begin_key, key = jax.random.split(key)

    def value_of(cache: Any, timestep: TimeStep) -> Array:
        return policy.act(cache, timestep, key, greedy=True).value  # the new cache is dropped: no step is remembered

    def step(carry: tuple[Envs, Any], keys: Array) -> tuple[tuple[Envs, Any], Any]:
        envs, cache = carry
        action_key, env_key = keys
        decision = policy.act(cache, envs.timestep, action_key, greedy=False)
        next_envs, outcome = step_envs(env, envs, decision.action, env_key)
        terminated = outcome.terminated if args.bootstrap_timeouts else outcome.done
        final_value = decision.value
        if args.bootstrap_timeouts:  # time limits are rare, so the critic sees final observations only at one
            timed_out = (outcome.done & ~terminated).any()
            final_value = jax.lax.cond(timed_out, value_of, lambda *_: decision.value, decision.memory, outcome.final)
        transition = Transition(
            timestep=envs.timestep,
            action=decision.action,
            log_prob=decision.log_prob,
            value=decision.value,
            reward=outcome.reward,
            terminated=terminated,
            done=outcome.done,
        )
        return (next_envs, decision.memory), (transition, decision.record, final_value)

    envs = begin_rollout(env, state.actors.envs, args.num_steps, begin_key)
    cache = policy.agent.memory.begin(state.actors.past)
    step_keys = jax.random.split(key, (args.num_steps, 2))
    (envs, cache), (steps, records, final_value) = jax.lax.scan(step, (envs, cache), step_keys)
    envs, metrics = end_rollout(env, envs)

    later_value = jnp.concatenate([steps.value[1:], value_of(cache, envs.timestep)[None]])
    next_value = jnp.where(steps.done.T, final_value.T, later_value.T).T  # transposed, as values may be [T, B, 2]
    records = jax.tree.map(lambda old, new: jnp.hstack([old, new.swapaxes(0, 1)]), state.actors.past, records)
    return Rollout(envs, steps, next_value, records, metrics)


def minibatch(args: Args, batch: Batch, rows: Array) -> Batch:
    """Cut the rollouts of some environments into windows of G steps, each with the records before it."""
    starts = jnp.arange(0, args.num_steps, args.trxl_grad_window)[:, None]
    times = starts + jnp.arange(args.trxl_grad_window)
    rows = rows[:, None, None]
    steps = jax.tree.map(lambda x: x[times, rows], batch.steps)
    past = jax.tree.map(lambda x: x[rows, starts + jnp.arange(x.shape[1] - args.num_steps)], batch.past)
    windows = Batch(steps, batch.advantage[times, rows], past)
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), windows)


def learn(args: Args, state: TrainState, batch: Batch, key: Array) -> tuple[Learner, Metrics]:
    """Epochs of minibatch gradient steps on one rollout."""
    final_rate = args.final_learning_rate if args.anneal_lr else None
    learning_rate = anneal(args, "lr", args.learning_rate, final_rate, state.updates)

    def train_step(learner: Learner, rows: Array) -> tuple[Learner, Metrics]:
        grads, metrics = gradients(learner.agent, args, state, minibatch(args, batch, rows), mirrored=learner.mirrored)
        changes, opt_state = optimizer(args, learning_rate).update(grads, learner.opt_state, learner.agent)
        return learner._replace(agent=optax.apply_updates(learner.agent, changes), opt_state=opt_state), metrics

    def train_epoch(learner: Learner, key: Array) -> tuple[Learner, Metrics]:
        order = jax.random.permutation(key, batch.advantage.shape[1])
        learner, metrics = jax.lax.scan(train_step, learner, order.reshape(args.num_minibatches, -1))
        return learner._replace(mirrored=learner.mirrored ^ args.mirror), metrics

    def train_until_target_kl(learner: Learner, key: Array) -> tuple[Learner, Metrics]:
        skipped = optax.tree.full_like(jax.eval_shape(train_epoch, learner, key)[1], jnp.nan)
        learner, metrics = jax.lax.cond(learner.stopped, lambda *_: (learner, skipped), train_epoch, learner, key)
        return learner._replace(stopped=learner.stopped | (metrics["losses/approx_kl"][-1] > args.target_kl)), metrics

    learner = Learner(state.policy.agent, state.opt_state, stopped=jnp.bool(False), mirrored=jnp.bool(False))
    epoch = train_epoch if args.target_kl is None else train_until_target_kl
    learner, history = jax.lax.scan(epoch, learner, jax.random.split(key, args.update_epochs))
    # No weight has changed at the first minibatch, so its log-ratio is the gap between acting and learning.
    metrics = {"losses/first_log_ratio": history.pop("largest_log_ratio")[0, 0], "charts/learning_rate": learning_rate}
    return learner, metrics | jax.tree.map(jnp.nanmean, history)


def update(args: Args, env: Env, state: TrainState) -> tuple[TrainState, Metrics]:
    """Act, then learn. Every entry of the metrics is logged."""
    key, device_key = jax.random.split(state.key)
    act_key, learn_key = jax.random.split(jax.random.fold_in(device_key, device_index()))
    envs, steps, next_value, records, metrics = rollout(args, env, state, act_key)

    if args.novelty_coef is not None:  # it falls to 0 on the entropy weight's schedule
        bonus = state.policy.agent.encoder.layers[0].novelty(steps.timestep.obs)  # type: ignore[attr-defined]
        steps = steps._replace(reward=steps.reward + anneal(args, "ent", args.novelty_coef, 0, state.updates) * bonus)
    discounted_return, returns = running_returns(state.actors.discounted_return, steps.reward, steps.done, args.gamma)
    return_stats = state.return_stats.update(returns)
    if args.norm_reward:
        steps = steps._replace(reward=steps.reward / jnp.sqrt(return_stats.variance + 1e-8))
    gamma: Any = args.gamma if args.long_gamma is None else jnp.array([args.gamma, args.long_gamma])
    estimate = gae if args.long_gamma is None else jax.vmap(gae, in_axes=(None, 2, 2, None, None, 0, None), out_axes=2)
    advantage = estimate(steps.reward, steps.value, next_value, steps.terminated, steps.done, gamma, args.gae_lambda)
    learner, losses = learn(args, state, Batch(steps, advantage, records), learn_key)

    # The statistics move only now, so acting and learning saw the same inputs.
    obs_stats = state.policy.obs_stats.update(steps.timestep.obs) if state.policy.obs_stats else None
    metrics |= losses
    metrics["charts/value_mean"] = moments(steps.value)[0]
    metrics["charts/advantage_mean"] = moments(advantage)[0]
    metrics["losses/explained_variance"] = 1 - moments(advantage)[1] / moments(steps.value + advantage)[1]
    state = state._replace(
        policy=Policy(learner.agent, obs_stats),
        opt_state=learner.opt_state,
        return_stats=return_stats,
        actors=Actors(envs, jax.tree.map(lambda x: x[:, args.num_steps :], records), discounted_return),
        key=key,
        updates=state.updates + 1,
    )
    return state, metrics


# ==== The fold ====
# The rest is the same in every script, and a fork does not edit it. See docs/forking.md.

# ---- Rollouts (repeated) ----


def begin_rollout(env: Env, envs: Envs, num_steps: int, key: Array) -> Envs:
    envs = envs._replace(tally=optax.tree.zeros_like(envs.tally))
    if not env.abilities.steps_per_world or envs.params:  # a pool's worlds would not have those
        return envs
    size = len(envs.episode_return) * num_steps // env.abilities.steps_per_world + 8
    worlds = jax.vmap(env.start)(jax.random.split(key, size))
    return envs._replace(pool=(worlds._replace(tally=None), jnp.int32(0)))


def step_envs(env: Env, envs: Envs, action: Array, key: Array) -> tuple[Envs, Outcome]:
    step_keys, reset_keys = jax.random.split(key, (2, len(action)))
    stepped, outcome = jax.vmap(env.advance)(step_keys, envs._replace(pool=None), action)
    if pool := envs.pool:
        worlds, used = pool
        turn = (used + jnp.cumsum(outcome.done) - 1) % len(worlds.episode_return)
        rows = env.replace_rows(stepped._replace(tally=None), worlds, jnp.where(outcome.done, turn, -1))
        pool = worlds, used + outcome.done.sum(dtype=jnp.int32)
    else:  # A CPU skips the resets if no episode has ended. A GPU would have to wait for the host
        restart = partial(jax.vmap(env.restart_if), outcome.done, reset_keys)
        only_if_any = partial(jax.lax.cond, outcome.done.any(), restart, lambda rows: rows)
        rows = jax.lax.platform_dependent(stepped, cpu=only_if_any, default=restart)
    return rows._replace(tally=stepped.tally, pool=pool), outcome._replace(final=stepped.timestep)


def end_rollout(env: Env, envs: Envs) -> tuple[Envs, Metrics]:
    metrics = episode_metrics(env, envs.tally.episodes)
    if envs.pool:
        worlds, used = envs.pool
        metrics["charts/reused_worlds"] = over_devices(jax.lax.psum, jnp.maximum(used - len(worlds.episode_return), 0))
    return envs._replace(pool=None), metrics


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
