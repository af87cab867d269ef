"""Time a script: its environment alone (the limit), acting, whole updates, compilation and memory.

    python benchmark/speed.py ppo_trxl_nnx --env-id craftax
    python benchmark/speed.py ppo_nnx --env-id Breakout-MinAtar --peer rejax --peer-python rejax-env/bin/python
    python benchmark/speed.py ppo_nnx --env-id brax/ant --peer plain
    python benchmark/speed.py ppo_nnx --env-id brax/ant --step
    python benchmark/speed.py ppo_nnx --env-id brax/ant --start-up --against 7c55ad5
    JAX_PLATFORMS=cpu python benchmark/speed.py ppo_trxl_nnx --env-id craftax --fused-step on --kernels

Flags that this tool does not know go to the script. Rates leave compilation out.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import jax
from measuring import c_peers, kernels, start_up, step_speed
from nnx_rl import compiling
from nnx_rl.cli import new_parser, run_tool, user_path
from nnx_rl.machine import git_commit, hardware
from nnx_rl.places import ROOT
from nnx_rl.scripts import load_script

PEERS = ("plain", "rejax", "rejax-grid", "brax-ppo", "evorl-impala", "evosax", "brax-es", *c_peers.PEERS)


def peak_memory_gib() -> float:
    """Of the accelerator, or on a CPU of this whole process."""
    if stats := jax.local_devices()[0].memory_stats():
        return stats["peak_bytes_in_use"] / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)


def median_seconds(call: Callable[[], Any], repeats: int) -> float:
    jax.block_until_ready(call())
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def time_training(script: Any, args: Any, env: Any, repeats: int) -> tuple[Any, dict[str, float]]:
    started = time.perf_counter()
    init, update = script.build(args, env)
    key = jax.random.key(args.seed)
    state = compiling.compiled(init.trace(key), runs_once=True)(key)
    traced, rates = compiling.traced_update(script, args, env, update, state)
    compiled = compiling.compiled(traced, runs_once=False)
    compile_seconds = time.perf_counter() - started
    state, _ = jax.block_until_ready(compiled(state, **rates))
    steps, started = [], time.perf_counter()
    for _ in range(repeats):  # back to back, as in training
        state, (_, tally) = compiled(state, **rates)
        steps.append(tally.steps)
    jax.block_until_ready(state)
    seconds, memory = time.perf_counter() - started, compiled.memory_analysis()
    return state, {
        "training_steps_per_second": sum(int(count.sum()) for count in jax.device_get(steps)) / seconds,
        "update_seconds": seconds / repeats,
        "compile_seconds": compile_seconds,
        "compiled_memory_gib": (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 2**30,
        "peak_memory_gib": peak_memory_gib(),
    }


def time_environment(env: Any, state: Any, count: int, steps: int, repeats: int, options: Any) -> float:
    """Seconds for `steps` steps of `count` environments with random actions and no resets."""

    def step(carry: Any, key: jax.Array) -> tuple[Any, Any]:
        keys = jax.random.split(key, count + 1)
        action = step_speed.random_actions(env, keys[0], (count,))
        return jax.vmap(env.advance)(keys[1:], carry, action)

    keys = jax.random.split(jax.random.key(0), steps)
    run = jax.jit(lambda start: jax.lax.scan(step, start, keys), compiler_options=options)
    return median_seconds(lambda: run(state), repeats)


def time_parts(script: Any, args: Any, env: Any, state: Any, update_seconds: float, repeats: int) -> dict[str, float]:
    """The environment alone and, for the gradient scripts, how an update's time is split. On one device."""
    key, options = jax.random.key(0), script.XLA_OPTIONS.get(jax.default_backend())
    if not hasattr(script, "rollout"):
        start = jax.jit(jax.vmap(env.start))(jax.random.split(key, args.pop_size))
        seconds = time_environment(env, start, args.pop_size, 50, repeats, options)
        return {"environment_steps_per_second": args.pop_size * 50 / seconds}
    environment = time_environment(env, state.actors.envs, args.num_envs, args.num_steps, repeats, options)
    rollout = jax.jit(lambda state: script.rollout(args, env, state, key), compiler_options=options)
    rollout_seconds = median_seconds(lambda: rollout(state), repeats)
    return {
        "environment_steps_per_second": args.num_envs * args.num_steps / environment,
        "environment_seconds": environment,
        "acting_seconds": rollout_seconds - environment,  # the network, resets and storage
        "learning_seconds": update_seconds - rollout_seconds,
    }


def time_peer(peer: str, python: str, args: Any, repeats: int) -> dict[str, float]:
    """Run a peer on the same work, in a process of its own."""
    work = json.dumps(asdict(args) | {"repeats": repeats})
    done = subprocess.run([python, str(ROOT / "benchmark/measuring/peers.py"), peer, work], stdout=subprocess.PIPE)
    if done.returncode:
        raise ValueError(f"--peer {peer} failed under {python}; docs/benchmarks.md says how to install it")
    return json.loads(done.stdout.splitlines()[-1])


def time_plain(options: argparse.Namespace, flags: list[str]) -> dict[str, float]:
    """The same script with --fused-step off, in a process of its own."""
    with tempfile.NamedTemporaryFile("r") as file:
        own = ["--fused-step", "off", "--training-only", "--repeats", str(options.peer_repeats), "--json", file.name]
        if subprocess.run([sys.executable, __file__, options.script, *flags, *own], stdout=subprocess.PIPE).returncode:
            raise ValueError("--peer plain failed")
        figures = json.load(file)
    kept = ("update_seconds", "compile_seconds", "compiled_memory_gib", "peak_memory_gib")
    return {"steps_per_second": figures["training_steps_per_second"]} | {name: figures[name] for name in kept}


def beside(peers: dict[str, dict[str, float]], ours: str, rate: float) -> dict[str, float]:
    figures: dict[str, float] = {}
    for peer, theirs in peers.items():
        figures |= {f"{peer}_{name}": value for name, value in theirs.items()}
        figures[f"{ours}_over_{peer}"] = rate / theirs["steps_per_second"]
    return figures


def measure(script: Any, args: Any, options: argparse.Namespace, flags: list[str]) -> dict[str, Any]:
    if options.kernels:
        return kernels.count(script, args)
    if options.start_up:
        return start_up.start_up_figures(Path(script.__file__), args, flags, options.against, options.repeats)
    if options.short_run:
        return start_up.short_run_figures(Path(script.__file__), args, flags)

    peers = {}  # they go first, before this process takes the accelerator's memory
    for peer in options.peer:
        if peer in c_peers.PEERS:
            peers[peer] = {"steps_per_second": c_peers.PEERS[peer](options.peer_program, args)}
        elif peer == "plain":
            peers[peer] = time_plain(options, flags)
        else:
            peers[peer] = time_peer(peer, options.peer_python, args, options.peer_repeats)
    if options.step:
        args, env = script.set_up(replace(args, fused_step="off"))
        rows = getattr(args, "num_envs", 0) or args.pop_size
        figures = step_speed.step_figures(env, rows, options.repeats, plain=not options.fused_only)
        return figures | beside(peers, "fused", figures["fused_steps_per_second"])
    started = time.perf_counter()
    args, env = script.set_up(args)
    figures = {"set_up_seconds": time.perf_counter() - started}  # with the fused step's building and comparison
    state, training = time_training(script, args, env, options.repeats)
    figures |= training
    rate = figures["training_steps_per_second"]
    if not options.training_only:
        figures |= time_parts(script, args, env, state, figures["update_seconds"], options.repeats)
        figures["training_over_environment"] = rate / figures["environment_steps_per_second"]
    return figures | beside(peers, "training", rate)


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.allow_abbrev = False  # other flags are the script's
    parser.add_argument("script", help="one of the scripts by name, or the path of a fork")
    parser.add_argument("--repeats", type=int, default=5, help="updates to time")
    parser.add_argument("--training-only", action="store_true", help="skip the parts, which compile separately")
    parser.add_argument(
        "--peer", choices=PEERS, action="append", default=[], help="also time this library, or plain: us unfused"
    )
    parser.add_argument("--peer-python", default=sys.executable, help="the Python that has the peer")
    parser.add_argument("--peer-program", type=user_path, help="the benchmark of rltools or craftax-c, as built")
    parser.add_argument("--peer-repeats", type=int, help="updates of a peer to time; default --repeats")
    parser.add_argument("--step", action="store_true", help="time only the environment's step, fused and plain")
    parser.add_argument("--fused-only", action="store_true", help="with --step, leave the plain step out")
    parser.add_argument("--start-up", action="store_true", help="time a run's start, cold and warm, and its steps/s")
    parser.add_argument("--against", metavar="COMMIT", help="with --start-up, time that commit too")
    parser.add_argument("--short-run", action="store_true", help="time a whole run of two updates, cold and warm")
    parser.add_argument("--kernels", action="store_true", help="time nothing, but count the kernels for an H100")
    parser.add_argument("--json", type=user_path, help="also write the figures to this file")
    options, flags = parser.parse_known_args(argv)
    options.peer_repeats = options.repeats if options.peer_repeats is None else options.peer_repeats
    if min(options.repeats, options.peer_repeats) < 1:
        raise ValueError("--repeats and --peer-repeats must be at least 1")
    if options.against and not options.start_up:
        raise ValueError("--against needs --start-up")
    if c_peers.PEERS.keys() & set(options.peer) and not options.peer_program:
        raise ValueError("a peer in C needs --peer-program; docs/benchmarks.md says which")
    if options.step and set(options.peer) - {"craftax-c"} or not options.step and "craftax-c" in options.peer:
        raise ValueError("--step goes with --peer craftax-c, and the other peers are for training")
    script = load_script(options.script)
    args = script.parse_args(flags)
    figures = measure(script, args, options, flags)
    machine = hardware([device.device_kind for device in jax.devices()])
    print(f"{options.script} on {args.env_id}, {machine}, jax {jax.__version__}")
    for name, value in figures.items():
        digits = "" if isinstance(value, list) else f">14,.{0 if value >= 1000 else 3 if value >= 0.1 else 4}f"
        print(f"  {name.replace('_', ' '):42}{value:{digits}}")
    if options.json:
        record = {"command": sys.argv, "commit": git_commit(), "hardware": machine, "jax": jax.__version__}
        options.json.write_text(json.dumps(record | figures, indent=2) + "\n")


if __name__ == "__main__":
    run_tool(main)
