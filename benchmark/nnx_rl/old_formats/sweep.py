"""sweep.py for a fork of a script of format 1, which keeps one orbax checkpoint for all its seeds."""

import json
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax

from nnx_rl.seeds import Seed, one, seed_dirs, stacked, train_seeds, write_result


def resumed_seed(number: int, run_dir: Path, shared: Any) -> Seed:
    """With its log cut back to the checkpoint. ES takes a different number of steps for each seed."""
    log = run_dir / "metrics.jsonl"
    log.touch()
    rows = [row for row in log.read_bytes().splitlines(keepends=True)[: shared.updates] if row.endswith(b"\n")]
    with log.open("r+b") as file:
        file.truncate(sum(map(len, rows)))
    return Seed(number, run_dir, replace(shared, global_step=json.loads(rows[-1])["global_step"] if rows else 0))


def sweep_format_1(script: Any, args: Any, count: int) -> Path:
    """It writes format 1, so that the fork can read its own runs."""
    args, env = script.set_up(args)
    with script.claim_run_dir(args) as root:
        run_dirs = {number: root / f"seed-{number}" for number in range(args.seed, args.seed + count)}
        if (root / "checkpoints").exists() and seed_dirs(root) != run_dirs:
            raise ValueError(f"{root} was started with {len(seed_dirs(root))} seeds of a sweep, not --seeds {count}")
        if all((run_dir / "result.json").exists() for run_dir in run_dirs.values()):
            script.say(f"The sweep in {root} is finished.")
            return root
        script.describe_run(args, root)
        config = script.read_config(root)
        for number, run_dir in run_dirs.items():
            own = config | {"args": asdict(replace(args, seed=number, run_dir=str(run_dir))), "sweep": count}
            script.write_file(run_dir / "config.json", json.dumps(own, indent=2).encode())
            script.write_file(run_dir / "script.py", (root / "script.py").read_bytes())

        script.say(f"Compiling {count} seeds for {root}...")
        init = jax.jit(partial(script.init, args, env))
        like = stacked([init(jax.random.key(number)) for number in run_dirs])
        options = script.ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
        with script.ocp.CheckpointManager(root / "checkpoints", options=options) as checkpoints:

            def save(states: Any, due: dict[int, Seed]) -> None:
                for index, seed in due.items():
                    script.write_policy(seed.run_dir / "policies" / "latest.npz", one(states.policy, index))
                script.save(checkpoints, states, seed.progress)

            states, shared = script.restore(checkpoints, like)
            seeds = [resumed_seed(number, run_dir, shared) for number, run_dir in run_dirs.items()]
            step = jax.jit(jax.vmap(partial(script.update, args, env)), donate_argnums=0).lower(states).compile()
            policy = jax.device_get(one(states.policy, 0))
            train_seeds(script, args, step, states, seeds, save)
        for seed in seeds:
            if not seed.failed and seed.progress.updates == script.num_updates(args):
                write_result(script, args, env, seed, script.read_policy(seed.run_dir, policy))
    return root
