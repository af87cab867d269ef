"""Time another library on the same work as one of our scripts. `speed.py --peer NAME` runs this file.

    python benchmark/speed.py es_nnx --env-id brax/ant --network mlp --peer evosax --peer brax-es
    python benchmark/speed.py ppo_nnx --env-id brax/ant --peer brax-ppo
    python benchmark/speed.py ppo_nnx --env-id Breakout-MinAtar --peer rejax --peer-python rejax-env/bin/python
    python benchmark/speed.py impala_nnx --env-id brax/ant --peer evorl-impala --peer-python evorl-env/bin/python

brax comes with this project, and `uv pip install evosax` fits beside it. rejax and EvoRL each get an environment of
their own. Give them the jax that you time us with, as in 'jax[cuda13]==0.11.2' on a GPU. rejax needs the older gymnax
interface, which stable-gymnax keeps; --no-deps stops gymnax from overwriting it.

    uv venv rejax-env
    uv pip install -p rejax-env jax==0.11.2 stable-gymnax==0.0.1 distrax brax==0.14.2 'mujoco<4' 'mujoco-mjx<4'
    uv pip install -p rejax-env --no-deps rejax==0.1.3

    uv venv evorl-env
    uv pip install -p evorl-env jax==0.11.2 evorl-jax==0.1.1 gymnax==1.1.0 brax==0.14.2 'mujoco<4' 'mujoco-mjx<4'

The arguments are a peer's name and a JSON object: the script's `Args` and "repeats", the number of updates to time.
The last line printed is a JSON object of figures, which leave out compilation and evaluation. Each peer's function
says where its work differs from ours. Compare on one device: not every peer uses more.
"""

import contextlib
import json
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax import Array

Work = SimpleNamespace  # a script's arguments, and `repeats`
Figures = dict[str, Any]


def require(condition: bool, needed: str) -> None:
    if not condition:
        sys.exit(f"error: this peer needs {needed}")


def peak_memory_gib() -> float:
    """Of the accelerator, or on a CPU of this whole process."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"] / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def figures(work: Work, steps: float, seconds: float) -> Figures:
    """From the steps and seconds of all the timed updates together."""
    rates = {"steps_per_second": steps / seconds, "update_seconds": seconds / work.repeats}
    return rates | {"peak_memory_gib": peak_memory_gib()}


def time_calls(function: Callable, state: Any, calls: int) -> tuple[list, float]:
    """Compile `state -> state, output` and warm it up. Gives the outputs and seconds of further calls, back to back."""
    later = jax.eval_shape(function, state)[0]
    state = jax.tree.map(lambda x, like: jnp.array(x, like.dtype), state, later)  # distinct buffers, settled types
    compiled = jax.jit(function, donate_argnums=0).lower(state).compile()
    state, _ = jax.block_until_ready(compiled(state))
    outputs, started = [], time.perf_counter()
    for _ in range(calls):
        state, output = compiled(state)
        outputs.append(output)
    jax.block_until_ready((state, outputs))
    return outputs, time.perf_counter() - started


def brax_options(work: Work) -> tuple[dict[str, Any], int]:
    """The environment's options, with our defaults, and its time limit."""
    options = {"backend": "positional"} | work.env_kwargs
    limit = options.pop("max_steps_in_episode", 1000)
    return options, limit


def brax_env(work: Work) -> tuple[Any, int]:
    """The bare environment, and its time limit."""
    require(work.env_id.startswith("brax/"), "a brax environment, as in --env-id brax/ant")
    from brax import envs

    options, limit = brax_options(work)
    return envs.get_environment(work.env_id.removeprefix("brax/"), **options), limit


def gymnax_env(work: Work) -> tuple[Any, Any]:
    """The environment and its parameters, for a peer that has only MLPs."""
    import gymnax

    require(work.env_id in gymnax.registered_envs, "a brax or gymnax id, spelled as in brax/ant or Breakout-MinAtar")
    env, params = gymnax.make(work.env_id)
    require(work.env_kwargs.keys() <= vars(params).keys(), f"--env-kwargs to be among {', '.join(vars(params))}")
    params = params.replace(**work.env_kwargs)
    require(not work.cnn or len(env.observation_space(params).shape) != 3, "--no-cnn")
    return env, params


# ---- evosax ----


def require_es(work: Work, *networks: str) -> None:
    require(hasattr(work, "pop_size"), "the script es_nnx")
    require(work.network in networks, f"--network {' or '.join(networks)}")
    require(work.action_repeat == 1 and not work.warmup_steps, "--action-repeat 1 and --warmup-steps 0")


def es_weights(work: Work, inputs: int, outputs: int, key: Array) -> list[tuple[Array, Array]]:
    """The kernels and biases of es_nnx's MLP or LSTM."""
    size = work.hidden_size
    shapes = [(inputs + size, 4 * size) if work.network == "lstm" else (inputs, size), (size, outputs)]
    keyed = zip(jax.random.split(key), shapes, strict=True)
    return [(jax.random.normal(key, shape) / shape[0] ** 0.5, jnp.zeros(shape[1])) for key, shape in keyed]


def es_forward(weights: list, memory: tuple, x: Array) -> tuple[tuple, Array]:
    """One member's step. The memory is an LSTM's (cell, hidden), and empty for an MLP."""
    (kernel, bias), (readout, readout_bias) = weights
    if not memory:
        return memory, jnp.tanh(x @ kernel + bias) @ readout + readout_bias
    write, keep, read, candidate = jnp.split(jnp.concatenate([x, memory[1]]) @ kernel + bias, 4)
    cell = jax.nn.sigmoid(keep + 1) * memory[0] + jax.nn.sigmoid(write) * jnp.tanh(candidate)
    hidden = jax.nn.sigmoid(read) * jnp.tanh(cell)
    return (cell, hidden), hidden @ readout + readout_bias


def es_episodes(work: Work, env: Any, limit: int, population: list, moments: Array, key: Array) -> tuple:
    """One episode for each member -> returns, live steps, and the live observations' sums of powers 0, 1 and 2."""
    mean, square = moments[1:] / jnp.maximum(moments[0], 1)
    std = jnp.sqrt(jnp.where(moments[0] > 0, jnp.maximum(square - mean**2, 0), 1) + 1e-8)

    def step(loop: tuple) -> tuple:
        age, live, state, memory, returns, steps, sums = loop
        obs = state.obs
        if work.norm_obs:
            powers = jnp.stack([jnp.ones_like(obs), obs, obs**2], axis=1)
            sums += jnp.where(live[:, None, None], powers, 0)
            obs = jnp.clip((obs - mean) / std, -10, 10)
        memory, action = jax.vmap(es_forward)(population, memory, obs)
        state = jax.vmap(env.step)(state, jnp.clip(action, -1, 1))
        returns += jnp.where(live, state.reward, 0)
        still = live & (state.done == 0) & jnp.isfinite(returns) & jnp.isfinite(state.obs).all(-1)
        return age + 1, still, state, memory, returns, steps + live, sums

    size, keys = work.pop_size, jax.random.split(key, work.pop_size // 2)
    state = jax.vmap(env.reset)(jnp.concatenate([keys, keys]))  # mirrored members share a start, as ours do
    memory = (jnp.zeros((size, work.hidden_size)),) * 2 if work.network == "lstm" else ()
    totals = jnp.zeros(size), jnp.zeros(size, int), jnp.zeros((size, *moments.shape))
    start = 0, jnp.ones(size, bool), state, memory, *totals
    returns, steps, sums = jax.lax.while_loop(lambda loop: (loop[0] < limit) & loop[1].any(), step, start)[-3:]
    return returns, steps.sum(), sums.sum(0, where=jnp.isfinite(returns)[:, None, None])


def evosax(work: Work) -> Figures:
    """evosax's Open_ES, with a generation as one jitted call. Only the steps of live members count, as in ours.

    Its noise is always full-rank and float32, whatever --noise-rank and --compute-dtype say, and it perturbs every
    member, where ours keeps --eval-size at the centre. evosax leaves episodes to its user: these are written here.
    """
    require_es(work, "mlp", "lstm")
    env, limit = brax_env(work)
    import optax
    from evosax.algorithms import Open_ES

    key, weights_key, init_key = jax.random.split(jax.random.key(work.seed), 3)
    weights = es_weights(work, env.observation_size, env.action_size, weights_key)
    optimizer = optax.adamw(work.learning_rate, weight_decay=work.weight_decay)
    strategy = Open_ES(work.pop_size, weights, optimizer=optimizer, std_schedule=lambda _: jnp.float32(work.sigma))
    params = strategy.default_params

    def generation(carry: tuple) -> tuple[tuple, tuple]:
        key, state, moments = carry
        key, ask_key, episode_key, tell_key = jax.random.split(key, 4)
        population, state = strategy.ask(ask_key, state, params)
        returns, steps, sums = es_episodes(work, env, limit, population, moments, episode_key)
        healthy = jnp.isfinite(returns)
        state, _ = strategy.tell(tell_key, population, jnp.where(healthy, -returns, jnp.inf), state, params)
        return (key, state, moments + sums), (steps, returns.mean(where=healthy))

    start = key, strategy.init(init_key, weights, params), jnp.zeros((3, env.observation_size))
    outputs, seconds = time_calls(generation, start, work.repeats)
    returns = {"final_return": float(outputs[-1][1]), "returns": [round(float(mean), 1) for _, mean in outputs]}
    return figures(work, sum(int(steps) for steps, _ in outputs), seconds) | returns


# ---- brax ----


def brax_reports(train: Callable, count: int) -> list[tuple[int, float]]:
    """Run a brax trainer, without evaluations, for `count` reports of its steps and training seconds so far."""
    reports = []

    class Enough(Exception):
        pass

    def note(steps: int, metrics: dict) -> None:
        if "training/walltime" in metrics:
            reports.append((steps, float(metrics["training/walltime"])))
        if len(reports) == count:
            raise Enough

    idle = SimpleNamespace(run_evaluation=lambda params, training_metrics: training_metrics)
    with mock.patch("brax.training.acting.Evaluator", return_value=idle), contextlib.suppress(Enough):
        train(progress_fn=note)
    return reports


def brax_es(work: Work) -> Figures:
    """brax's ES, which takes no recurrent network. Compare `update_seconds`.

    It simulates every member to the time limit, where ours stops once all are done. `steps_per_second` counts live
    steps, as ours does, and `simulated_steps_per_second` all. Its policy samples, so its readout is twice as wide and
    its episodes differ in length from ours. Its noise is full-rank float32 on every member; it has Adam, not AdamW.
    """
    require_es(work, "mlp")
    env, limit = brax_env(work)
    from brax.training.agents.es import networks, train

    endless = 2**60  # with an evaluation due after every step, it reports every generation
    trainer = partial(
        train.train,
        env,
        num_timesteps=endless,
        num_evals=endless + 1,
        episode_length=limit,
        population_size=work.pop_size // 2,  # it counts pairs
        perturbation_std=work.sigma,
        learning_rate=work.learning_rate,
        fitness_shaping=train.FitnessShaping.CENTERED_RANK,
        normalize_observations=work.norm_obs,
        network_factory=partial(networks.make_es_networks, hidden_layer_sizes=[work.hidden_size], activation=jnp.tanh),
        seed=work.seed,
    )
    reports = brax_reports(trainer, 2 + work.repeats)  # the second generation compiles again, for sharded inputs
    steps, seconds = (last - warm for warm, last in zip(reports[1], reports[-1], strict=True))
    simulated = work.repeats * work.pop_size * limit
    return figures(work, steps, seconds) | {"simulated_steps_per_second": simulated / seconds}


def require_ppo(work: Work) -> None:
    require(hasattr(work, "clip_coef") and hasattr(work, "cnn") and hasattr(work, "num_layers"), "the script ppo_nnx")
    require(work.target_kl is None, "--target-kl None")


def replicate(tree: Any, devices: list) -> Any:
    """Stands in for `jax.device_put_replicated`, which brax calls and JAX has removed."""
    layout = jax.NamedSharding(jax.sharding.Mesh(devices, ("devices",)), jax.P("devices"))
    return jax.device_put(jax.tree.map(lambda x: jnp.broadcast_to(x, (len(devices), *jnp.shape(x))), tree), layout)


def brax_ppo(work: Work) -> Figures:
    """brax's PPO, with the timed updates in one call, as it runs them.

    It does less than ours: a finished episode restarts from a stored state instead of a fresh one, and it neither
    normalises rewards, bootstraps at time limits nor anneals. It does more in recomputing advantages for each
    minibatch, which is a set of whole trajectories. It is always float32.
    """
    require_ppo(work)
    require(work.num_envs % work.num_minibatches == 0, "--num-envs to be a multiple of --num-minibatches")
    env, limit = brax_env(work)
    from brax.training.agents.ppo import networks, train

    sizes, steps = [work.hidden_size] * work.num_layers, work.repeats * work.num_envs * work.num_steps
    network = partial(
        networks.make_ppo_networks,
        policy_hidden_layer_sizes=sizes,
        value_hidden_layer_sizes=sizes,
        activation=getattr(jax.nn, work.activation),
    )
    trainer = partial(
        train.train,
        env,
        num_timesteps=3 * steps,
        num_evals=4,  # one before training, then one after each of three calls
        episode_length=limit,
        num_envs=work.num_envs,
        unroll_length=work.num_steps,
        batch_size=work.num_envs // work.num_minibatches,
        num_minibatches=work.num_minibatches,
        num_updates_per_batch=work.update_epochs,
        learning_rate=work.learning_rate,
        discounting=work.gamma,
        gae_lambda=work.gae_lambda,
        normalize_observations=work.norm_obs,
        normalize_advantage=work.norm_adv,
        clipping_epsilon=work.clip_coef,
        clipping_epsilon_value=work.clip_coef if work.clip_vloss else None,
        entropy_cost=work.ent_coef,
        vf_loss_coefficient=work.vf_coef,
        max_grad_norm=work.max_grad_norm,
        network_factory=network,
        seed=work.seed,
    )
    with mock.patch.object(jax, "device_put_replicated", replicate, create=True):
        _, warm, last = brax_reports(trainer, 3)  # the second call may compile again
    return figures(work, last[0] - warm[0], last[1] - warm[1])


# ---- rejax ----

GRID_RATES = (3e-4, 1e-3, 3e-3, 1e-2)
GRID_ENTROPY_WEIGHTS = (0, 0.003, 0.01, 0.03)


def rejax_ppo(work: Work, steps: int) -> Any:
    """rejax's PPO, with all its updates in one call of `train`.

    It does less than ours: it neither bootstraps at time limits, anneals nor gathers metrics. It clips gradients by
    element, not by norm, and moves its running statistics at every step. It is always float32, and its gymnax tasks
    are stable-gymnax's versions.
    """
    require_ppo(work)
    require(work.norm_adv and work.clip_vloss, "--norm-adv and --clip-vloss")
    from rejax import PPO

    if work.env_id.startswith("brax/"):
        options, limit = brax_options(work)
        # rejax restarts episodes from fresh states itself, so brax's own restart would be wasted work.
        env, env_params = work.env_id, options | {"episode_length": limit, "auto_reset": False}
    else:
        env, env_params = gymnax_env(work)
    return PPO.create(
        env=env,
        env_params=env_params,
        agent_kwargs={"hidden_layer_sizes": [work.hidden_size] * work.num_layers, "activation": work.activation},
        total_timesteps=steps,
        eval_freq=steps,
        num_envs=work.num_envs,
        num_steps=work.num_steps,
        num_minibatches=work.num_minibatches,
        num_epochs=work.update_epochs,
        learning_rate=work.learning_rate,
        gamma=work.gamma,
        gae_lambda=work.gae_lambda,
        normalize_observations=work.norm_obs,
        normalize_rewards=work.norm_reward,
        reward_normalization_discount=work.gamma,
        clip_eps=work.clip_coef,
        ent_coef=work.ent_coef,
        vf_coef=work.vf_coef,
        max_grad_norm=work.max_grad_norm,
    ).replace(eval_callback=lambda ppo, state, key: ())


def rejax(work: Work) -> Figures:
    steps = work.repeats * work.num_envs * work.num_steps
    ppo = rejax_ppo(work, steps)
    start = ppo.init_state(jax.random.key(work.seed))
    _, seconds = time_calls(lambda state: ppo.train(train_state=state), start, 1)
    return figures(work, steps, seconds)


def rejax_grid(work: Work) -> Figures:
    """The whole budget for 16 settings x 4 seeds under one vmap, with compilation. Nothing is evaluated or saved."""
    started = time.perf_counter()
    batch_size = work.num_envs * work.num_steps
    steps = int(work.total_timesteps) // batch_size * batch_size
    ppo = rejax_ppo(work, steps)
    rates, weights, seeds = jnp.meshgrid(jnp.array(GRID_RATES), jnp.array(GRID_ENTROPY_WEIGHTS), jnp.arange(4))

    def train(rate: Array, weight: Array, start: Any) -> Any:
        return ppo.replace(learning_rate=rate, ent_coef=weight).train(train_state=start)

    starts = jax.lax.map(ppo.init_state, jax.vmap(jax.random.key)(seeds.ravel()))  # one by one, as ours are
    jax.block_until_ready(jax.jit(jax.vmap(train))(rates.ravel(), weights.ravel(), starts))
    seconds = time.perf_counter() - started
    return {"steps_per_second": seeds.size * steps / seconds, "seconds": seconds}


# ---- EvoRL ----


def evorl_impala(work: Work) -> Figures:
    """EvoRL's IMPALA workflow, with an update as one jitted call of `step`, as it runs them, but with no recording.

    It spends a step on each restart and masks it in the loss; those steps count here. In return it needs no second
    pass of the critic, which ours makes in a minibatch that holds a time limit. It neither normalises rewards nor
    anneals, and is always float32. With --norm-obs, version 0.1.1 gives the policy raw observations in the loss and
    normalised ones in acting, so it learns differently, and its episodes differ in length from ours.
    """
    require(hasattr(work, "vtrace"), "the script impala_nnx")
    require(work.vtrace and not work.actor_lag, "--vtrace and --actor-lag 0")
    require(not work.policy_obs_key and not work.value_obs_key, "--policy-obs-key None and --value-obs-key None")
    require(work.num_envs % work.num_minibatches == 0, "--num-envs to be a multiple of --num-minibatches")
    from evorl.algorithms.impala import IMPALAWorkflow
    from evorl.envs import AutoresetMode, create_env
    from evorl.networks import make_policy_network, make_v_network
    from omegaconf import OmegaConf

    if work.env_id.startswith("brax/"):
        library, (options, limit) = "brax", brax_options(work)
    else:
        library, options, limit = "gymnax", work.env_kwargs, gymnax_env(work)[1].max_steps_in_episode
    config = {
        "env": {"env_type": library, "env_name": work.env_id.removeprefix("brax/"), "max_episode_steps": limit},
        "num_envs": work.num_envs,
        "rollout_length": work.num_steps,
        "minibatch_size": work.num_envs // work.num_minibatches,
        "reuse_rollout_epochs": work.update_epochs,
        "discount": work.gamma,
        "vtrace_lambda": work.vtrace_lambda,
        "clip_rho_threshold": work.rho_clip,
        "clip_c_threshold": work.c_clip,
        "clip_pg_rho_threshold": work.pg_rho_clip,
        "adv_mode": work.adv_mode,
        "normalize_obs": work.norm_obs,
        "optimizer": {"lr": work.learning_rate, "grad_clip_norm": work.max_grad_norm},
        "loss_weights": {"actor_loss": 1.0, "critic_loss": work.vf_coef, "actor_entropy": -work.ent_coef},
        "agent_network": {
            "actor_hidden_layer_sizes": work.actor_sizes,
            "critic_hidden_layer_sizes": work.critic_sizes,
            "policy_obs_key": "",
            "value_obs_key": "",
        },
        "num_eval_envs": 1,
        "checkpoint": {"enable": False},
    }
    workflow = IMPALAWorkflow.build_from_config(OmegaConf.create(config))

    # Its configuration has no entry for an environment's options, such as brax's backend, or for the activation.
    batching = {"episode_length": limit, "parallel": work.num_envs, "autoreset_mode": AutoresetMode.ENVPOOL}
    workflow.env = create_env(workflow.config.env, **batching, **options)
    space, activation = workflow.env.action_space, getattr(jax.nn, work.activation)
    outputs = 2 * space.shape[0] if workflow.agent.continuous_action else space.n
    workflow.agent = workflow.agent.replace(
        policy_network=make_policy_network(outputs, work.actor_sizes, activation=activation),
        value_network=make_v_network(work.critic_sizes, activation=activation),
    )

    start = workflow.init(jax.random.PRNGKey(work.seed))
    with mock.patch("chex.Array", Array):  # its running statistics assert this type, a union that tracers fail
        metrics, seconds = time_calls(lambda state: workflow.step(state)[::-1], start, work.repeats)
    steps = work.repeats * work.num_envs * work.num_steps
    return figures(work, steps, seconds) | {"final_loss": float(metrics[-1].loss)}


PEERS = {
    "evosax": evosax,
    "brax-es": brax_es,
    "brax-ppo": brax_ppo,
    "rejax": rejax,
    "rejax-grid": rejax_grid,
    "evorl-impala": evorl_impala,
}


def main() -> None:
    if len(sys.argv) != 3 or sys.argv[1] not in PEERS:
        sys.exit(f"usage: peers.py {{{','.join(PEERS)}}} JSON, or through speed.py --peer")
    try:
        print(json.dumps(PEERS[sys.argv[1]](Work(**json.loads(sys.argv[2])))))
    except ModuleNotFoundError as error:
        sys.exit(f"error: {error} in {sys.executable}. The top of {__file__} says how to install the peers")


if __name__ == "__main__":
    main()
