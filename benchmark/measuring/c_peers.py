"""Run the benchmark of a peer that is written in C, and read its steps a second. speed.py --peer-program calls this."""

import re
import subprocess
from pathlib import Path
from typing import Any

RLTOOLS_WORK = {"env_id": "Pendulum-v1", "num_envs": 4, "num_steps": 1024, "update_epochs": 2, "num_minibatches": 16}
RLTOOLS_WORK |= {"hidden_size": 64, "num_layers": 2, "activation": "relu", "norm_obs": True}
RUNS = 3


def printed(command: list[Any], *patterns: str) -> list[float]:
    output = subprocess.run(command, capture_output=True, text=True).stdout
    found = [re.search(pattern + r"\s*([\d.]+)", output) for pattern in patterns]
    if not all(found):
        raise ValueError(f"--peer-program {command[0]} does not print {' and '.join(patterns)}")
    return [float(each[1]) for each in found if each]


def rltools(program: Path, args: Any) -> float:
    """Its PPO benchmark on Pendulum, whose settings are compiled in. The time leaves its evaluation out."""
    if wrong := [f"{name}={x}" for name, x in RLTOOLS_WORK.items() if getattr(args, name, None) != x]:
        raise ValueError(f"--peer rltools needs ppo_nnx with {', '.join(wrong)}")
    runs = [printed([program], "PPO steps:", "Time:") for _ in range(RUNS)]
    return max(updates * args.num_envs * args.num_steps / seconds for updates, seconds in runs)


def craftax_c(program: Path, args: Any) -> float:
    """The full game of craftax.cu's C back end, on one thread. Unlike ours, its time includes resets."""
    if args.env_id not in ("craftax", "Craftax-Symbolic-v1"):
        raise ValueError("--peer craftax-c needs --env-id craftax")
    command = [program, "bench", "--envs", str(args.num_envs), "--iters", "1000", "--threads", "1"]
    return max(printed(command, "SPS=")[0] for _ in range(RUNS))


PEERS = {"rltools": rltools, "craftax-c": craftax_c}
