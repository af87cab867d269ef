"""The command `nnx-rl`: `nnx-rl sweep ...` is `python benchmark/sweep.py ...` without a clone."""

import argparse
import sys
from importlib import import_module

from nnx_rl.cli import run_tool

COMMANDS = {
    "sweep": "train many seeds at once, and a grid or a random search",
    "plot": "draw learning curves, and make tables with intervals",
    "evaluate": "play a saved policy, and film it",
    "export": "write a policy as an ONNX model",
    "fork": "write a baseline as a script: ppo_gru, ppo_rnd or pqn",
    "sync_scripts": "bring a fork's repeated part up to date",
    "reproduce": "run a suite, and compare its scores with the pass marks",
    "check_env": "look for faults in an environment",
    "check_fused_step": "compare an environment's fused step with its plain one",
}


def run(command: str) -> None:
    try:
        tool = import_module(f"nnx_rl.commands.{command}")
    except ModuleNotFoundError as error:
        print(f"error: {command} needs {error.name}, which nnx-rl's extra `benchmark` installs", file=sys.stderr)
        sys.exit(2)
    run_tool(tool.main)


def main() -> None:
    parser = argparse.ArgumentParser(
        "nnx-rl",
        usage="nnx-rl TOOL [flags]",
        description="The tools of nnx-rl. Each has its own --help.\n\n"
        + "\n".join(f"  {name:18}{summary}" for name, summary in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    spelled = lambda text: text.replace("-", "_")
    parser.add_argument("tool", choices=COMMANDS, type=spelled, metavar="TOOL", help=argparse.SUPPRESS)
    command = parser.parse_args(sys.argv[1:2] or ["--help"]).tool
    sys.argv[:2] = [f"nnx-rl {command}"]
    run(command)
