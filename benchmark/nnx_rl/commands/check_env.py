"""Play random episodes of an environment, and report what the scripts would see and what is wrong with it.

    python benchmark/check_env.py my_env:make
    python benchmark/check_env.py MemoryChain-bsuite --env-kwargs memory_length 30

Each fault comes with its remedy. The exit status is 1 if there is a fault.
"""

import sys
import time
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from extra_envs import UsageError
from extra_envs.spaces import channels_last

from nnx_rl.cli import new_parser
from nnx_rl.scripts import closing, load_script, parse_pairs

MAX_VALUES = 2**28  # observation values that are kept in memory


class Finding(NamedTuple):
    level: str  # "fault" would give a wrong result or end a run; "note" may be meant
    text: str
    remedy: str


class Episodes(NamedTuple):
    """One episode in each of B environments, padded to T steps."""

    first_obs: np.ndarray  # [B, size]
    obs: np.ndarray  # [T, B, size]
    reward: np.ndarray  # [T, B]
    terminated: np.ndarray
    done: np.ndarray
    live: np.ndarray  # whether the step belongs to the episode
    seconds: float


def random_action(env: Any, key: jax.Array, obs: jax.Array) -> jax.Array:
    """A legal one, as a policy would give it."""
    if env.choices:
        return jax.random.categorical(key, env.branches.logits(jnp.zeros(env.num_outputs), obs))
    return jax.random.uniform(key, env.no_action.shape, minval=-1)


def play(env: Any, count: int, steps: int, seed: int, action_seed: int) -> Episodes:
    def step_one(key: jax.Array, action_key: jax.Array, obs: jax.Array, state: Any) -> Any:
        next_obs, after, reward, terminated, done, _ = env.step(key, state, random_action(env, action_key, obs))
        broken = ~(jnp.isfinite(next_obs).all() & jnp.isfinite(reward))  # which ends an episode in the scripts too
        done |= broken
        carried = next_obs, optax.tree.cast_like(after, state)
        if not env.abilities.on_host:  # the batch goes on, so an ended episode stays as it was before its end
            carried = optax.tree.where(done, (obs, state), carried)
        return carried, (next_obs, reward, terminated | broken, done)

    @jax.jit
    def step(key: jax.Array, action_key: jax.Array, obs: jax.Array, state: Any) -> Any:
        return jax.vmap(step_one)(jax.random.split(key, count), jax.random.split(action_key, count), obs, state)

    key, reset_key = jax.random.split(jax.random.key(seed))
    first_obs, state = jax.jit(jax.vmap(env.reset))(jax.random.split(reset_key, count))
    compiled = step.lower(key, key, first_obs, state).compile()
    obs = first_obs
    live = np.ones(count, bool)
    rows: list[tuple] = []
    started = time.perf_counter()
    while live.any() and len(rows) < steps:
        keys = (jax.random.fold_in(stream, len(rows)) for stream in (key, jax.random.key(action_seed)))
        (obs, state), (next_obs, reward, terminated, done) = compiled(*keys, obs, state)
        rows.append(jax.device_get((next_obs, reward, terminated, done, live)))
        live = live & ~np.asarray(done)
    columns: Any = map(np.stack, zip(*rows, strict=True))
    return Episodes._make([np.asarray(first_obs), *columns, time.perf_counter() - started])


def seen(episodes: Episodes) -> np.ndarray:
    return np.concatenate([episodes.first_obs, episodes.obs[episodes.live]])


def entries(env: Any, episodes: Episodes) -> Iterator[tuple[str, Any, np.ndarray]]:
    """Each entry of the observation: its name, its space, and the values that the network was given."""
    for name, (start, shape) in env.entries.items():
        values = seen(episodes)[:, start : start + int(np.prod(shape))].reshape(-1, *shape)
        yield f"observation {name}".strip(), env.obs_space[name], values


def is_channels_first(x: np.ndarray) -> bool:
    return x.ndim > 2 and channels_last(x).shape != x.shape


def check_observations(env: Any, episodes: Episodes) -> Iterator[Finding]:
    for name, space, values in entries(env, episodes):
        pixels = space.dtype == np.uint8 and np.max(getattr(space, "high", 0)) == 255
        if not np.isfinite(values).all():
            yield Finding("fault", f"{name} has NaN or infinity", "Guard its divisions, roots and logarithms")
        elif hasattr(space, "n") and (values.sum(-1) != 1).any():
            yield Finding("fault", f"{name} leaves its Discrete({space.n})", "Enlarge the space, or set its start")
        elif hasattr(space, "low") and not pixels and ((values < space.low) | (values > space.high)).any():
            yield Finding("note", f"{name} leaves its bounds", "Widen the Box. The scripts do not clip observations")
        elif not env.abilities.on_host and "action_mask" not in name and is_channels_first(values[0]):
            text = f"{name} looks like a picture with its channels or frames first"
            yield Finding("fault", text, "Give it as [height, width, channels], with frames as channels")
        elif np.abs(values).max() > 2**24:
            text = f"{name} reaches {np.abs(values).max():.3g}, where float32 cannot tell whole numbers apart"
            yield Finding("note", text, "Subtract its offset, or scale it")
        elif np.abs(values).max() > 100:
            yield Finding("note", f"{name} reaches {np.abs(values).max():.3g}", "Scale it, or pass --norm-obs")
    if not np.isin(seen(episodes)[:, : env.abilities.binary_observations], (0, 1)).all():
        yield Finding("fault", "an observation that is said to be binary is not", "Lower its binary_observations")
    if not np.ptp(seen(episodes), axis=0).any():
        yield Finding("note", "the observation never changes", "Check that the step returns the new state's")
    if "action_mask" in env.parts and isinstance(actions := getattr(env.source[0], "own_actions", None), dict):
        text = f"the flat action_mask is read in the order of the action space: {', '.join(actions)}"
        yield Finding("note", text, "If it has another order, make it a Dict with the same names")
    if env.mask:
        acted_on = np.concatenate([episodes.first_obs, episodes.obs[episodes.live & ~episodes.done]])
        logits = env.branches.logits(np.zeros((len(acted_on), env.num_outputs)), acted_on)
        if not np.isfinite(logits.max(-1)).all():
            yield Finding("fault", "an action_mask allows nothing", "End the episode there, or allow a pass")


def check_rewards_and_endings(episodes: Episodes) -> Iterator[Finding]:
    rewards = episodes.reward[episodes.live]
    ended = (episodes.done & episodes.live).any(0)
    if not np.isfinite(rewards).all():
        yield Finding("fault", "a reward is NaN or infinite", "Guard its divisions, roots and logarithms")
    elif np.abs(rewards).max() > 100:
        yield Finding("note", f"a reward reaches {np.abs(rewards).max():.3g}", "Scale it, or pass --norm-reward")
    elif not rewards.any():
        yield Finding("note", "random play earns no reward", "Expect slow learning, or shape the reward")
    if not ended.all():
        text = f"{(~ended).sum()} episodes were not over after {len(episodes.live)} steps"
        remedy = "Give the state a `time` and set max_steps_in_episode, or raise --max-steps"
        yield Finding("note" if ended.any() else "fault", text, remedy)
    elif len(episodes.live) == 1:
        yield Finding("note", "every episode is one step long", "If that is not meant, set max_steps_in_episode")
    elif episodes.terminated[-1].all() and episodes.live.all():
        text = f"every episode terminates at step {len(episodes.live)}"
        yield Finding("note", text, "If that is a time limit, report it through is_truncated, so that it bootstraps")


def check_seeding(env: Any, episodes: Episodes, steps: int) -> Iterator[Finding]:
    def same(other: Episodes, field: str) -> bool:
        return np.array_equal(getattr(episodes, field)[:steps], getattr(other, field)[:steps], equal_nan=True)

    count = len(episodes.first_obs)
    if not all(same(play(env, count, steps, seed=0, action_seed=1), field) for field in ("obs", "reward")):
        yield Finding("fault", "the same seed gives other episodes", "Draw all randomness from the key or the seed")
    if count > 1 and not np.ptp(episodes.first_obs, axis=0).any():
        yield Finding("note", "every episode starts with the same observation", "If it should vary, use reset's key")
    other_actions = play(env, count, steps, seed=0, action_seed=2)
    if same(other_actions, "obs") and same(other_actions, "reward"):
        yield Finding("note", f"actions change nothing in {steps} steps", "Check that the step uses its action")


def describe(env: Any, episodes: Episodes) -> Iterator[str]:
    for name, space, values in entries(env, episodes):
        kind = "one-hot" if hasattr(space, "n") else np.dtype(space.dtype).name
        yield f"{name}: {kind} {list(values.shape[1:])}, seen from {values.min():.3g} to {values.max():.3g}"
    if env.choices:
        yield f"actions: discrete {list(env.choices)}" + (", with a mask" if env.mask else "")
    else:
        yield f"actions: {env.num_outputs} continuous, {sum(env.bounded)} of them with bounds"
    lengths = episodes.live.sum(0)
    returns = episodes.reward.sum(0, where=episodes.live)
    endings = episodes.done & episodes.live
    yield f"episodes: {lengths.min()} to {lengths.max()} steps, returns from {returns.min():.4g} to {returns.max():.4g}"
    yield f"endings: {(endings & episodes.terminated).sum()} terminated, {(endings & ~episodes.terminated).sum()} cut"
    yield f"logged at an episode's end: {', '.join(env.extras) or 'return and length only'}"
    yield f"speed: {episodes.live.size / episodes.seconds:,.0f} steps/s, called from Python; speed.py times training"


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("env_id")
    parser.add_argument("--env-kwargs", nargs="+", action="extend", default=[], metavar="KEY VALUE")
    parser.add_argument("--episodes", type=int, default=16, help="default 16")
    parser.add_argument("--max-steps", type=int, default=3000, help="cut an episode here; default 3000")
    options = parser.parse_args(argv)
    if not (1 <= options.episodes <= 4096 and options.max_steps >= 1):
        raise ValueError("--episodes must be from 1 to 4096, and --max-steps at least 1")
    script = load_script("ppo_nnx")
    try:
        env = script.make_env(options.env_id, parse_pairs(options.env_kwargs))
    except script.UsageError as error:
        if isinstance(error.__cause__, UsageError):
            raise error.__cause__ from None
        cause = error.__cause__ or error
        if error.__cause__ and not isinstance(cause, ChildProcessError):  # whose message has the host's frames
            traceback.print_exception(cause, file=sys.stdout)
        print(f"\nfault: {cause}\n  docs/environments.md lists what an environment must give.")
        sys.exit(1)
    steps = min(options.max_steps, max(1, MAX_VALUES // (options.episodes * env.obs_size)))
    with closing(env):
        episodes = play(env, options.episodes, steps, seed=0, action_seed=1)
        print(env.id, *describe(env, episodes), sep="\n  ")
        findings = [
            *check_observations(env, episodes),
            *check_rewards_and_endings(episodes),
            *check_seeding(env, episodes, min(len(episodes.live), 50)),
        ]
    for finding in findings:
        print(f"{finding.level}: {finding.text}.\n  {finding.remedy}.")
    if any(finding.level == "fault" for finding in findings):
        sys.exit(1)
    print("No fault was found.")
