"""sweep.py for a fork of a script of format 1, which keeps one orbax checkpoint for all its seeds."""

import contextlib
import json
import math
import time
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp


def one(tree: Any, index: int) -> Any:
    return jax.tree.map(lambda x: x[index], tree)


def open_log(run_dir: Path, updates: int) -> Any:
    """A seed's metrics.jsonl, cut back to the checkpoint."""
    file = (run_dir / "metrics.jsonl").open("a+b", buffering=0)
    file.seek(0)
    file.truncate(sum(len(row) for row in file.read().splitlines(keepends=True)[:updates] if row.endswith(b"\n")))
    return file


def sweep(script: Any, args: Any, count: int) -> None:
    args, env = script.set_up(args)
    seeds, total = range(args.seed, args.seed + count), script.num_updates(args)
    stop = total if args.stop_after_updates is None else min(total, args.stop_after_updates)

    with script.claim_run_dir(args) as root, contextlib.ExitStack() as stack:
        run_dirs, existing = [root / f"seed-{seed}" for seed in seeds], set(root.glob("seed-*"))
        if (root / "checkpoints").exists() and existing != set(run_dirs):
            raise ValueError(f"{root} was started with {len(existing)} seeds of a sweep, not --seeds {count}")
        if all((run_dir / "result.json").exists() for run_dir in run_dirs):
            print(f"The sweep in {root} is finished.")
            return
        script.describe_run(args, root)
        config = script.read_config(root)
        for seed, run_dir in zip(seeds, run_dirs, strict=True):
            own = config | {"args": asdict(replace(args, seed=seed, run_dir=str(run_dir))), "sweep": count}
            script.write_file(run_dir / "config.json", json.dumps(own, indent=2).encode())
            script.write_file(run_dir / "script.py", (root / "script.py").read_bytes())

        print(f"Compiling {count} seeds for {root}...", flush=True)
        init = jax.jit(jax.vmap(partial(script.init, args, env)))
        keys = jnp.stack([jax.random.key(seed) for seed in seeds])
        options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
        checkpoints = stack.enter_context(ocp.CheckpointManager(root / "checkpoints", options=options))
        state, shared = script.restore(checkpoints, init(keys))
        update = jax.jit(jax.vmap(partial(script.update, args, env)), donate_argnums=0)
        step = update.lower(state).compile()
        logs, progress = [stack.enter_context(open_log(run_dir, shared.updates)) for run_dir in run_dirs], []
        for run_dir in run_dirs:  # ES takes a different number of steps for each seed
            rows = (run_dir / "metrics.jsonl").read_text().splitlines()
            progress.append(replace(shared, global_step=json.loads(rows[-1])["global_step"] if rows else 0))

        def record(metrics: Any) -> None:
            metrics, wall_time = jax.device_get(metrics), time.monotonic() - started
            for index, (log, own) in enumerate(zip(logs, progress, strict=True)):
                try:
                    row = script.make_row({name: x[index] for name, x in metrics.items()}, own)
                except script.RunError as error:
                    raise SystemExit(f"error: seed {seeds[index]}: {error}") from error
                own.wall_time = wall_time
                log.write(json.dumps(row | {"charts/SPS": own.global_step / wall_time}).encode() + b"\n")

        with script.caught_signals() as caught:
            saved_at, waiting = time.monotonic(), None
            started = saved_at - shared.wall_time
            for done in range(shared.updates + 1, stop + 1):
                state, metrics = step(state)
                if waiting:
                    record(waiting)
                waiting, leave = metrics, bool(caught) or done == stop
                if leave or time.monotonic() - saved_at >= 60 * args.checkpoint_minutes:
                    record(waiting)
                    policies = jax.device_get(state.policy)
                    for index, run_dir in enumerate(run_dirs):
                        script.write_policy(run_dir / "policies" / "latest.npz", one(policies, index))
                    script.save(checkpoints, state, progress[0])
                    saved_at, waiting = time.monotonic(), None
                if leave or done % math.ceil(total / 10) == 0:
                    rate = sum(own.global_step for own in progress) / (time.monotonic() - started)
                    print(f"update {done}/{total}: {rate:,.0f} steps/s over all seeds", flush=True)
                if leave:
                    break
            checkpoints.wait_until_finished()
        if caught:
            raise SystemExit(128 + caught[0])
        for index, run_dir in enumerate(run_dirs if progress[0].updates == total else []):
            result = asdict(progress[index])
            if args.eval_episodes:
                policy = one(state.policy, index)
                result |= script.evaluate(env, policy, args.eval_episodes, seeds[index], args.eval_greedy)
            script.write_file(run_dir / "result.json", json.dumps(result, indent=2).encode())
