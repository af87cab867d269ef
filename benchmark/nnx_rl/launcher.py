"""The command `nnx-rl`: `nnx-rl sweep ...` is `python benchmark/sweep.py ...` without a clone."""

import argparse
import sys
from importlib import import_module

from nnx_rl.cli import run_tool

COMMANDS = ("sweep", "plot", "evaluate", "export", "check_env", "check_fused_step", "fork", "sync_scripts", "reproduce")


def run(command: str) -> None:
    try:
        tool = import_module(f"nnx_rl.commands.{command}")
    except ModuleNotFoundError as error:
        print(f"error: {command} needs {error.name}, which the extra `benchmark` installs", file=sys.stderr)
        sys.exit(2)
    run_tool(tool.main)


def main() -> None:
    parser = argparse.ArgumentParser("nnx-rl", description="The tools of nnx-rl. Each has its own --help.")
    parser.add_argument("command", choices=COMMANDS, type=lambda text: text.replace("-", "_"))
    command = parser.parse_args(sys.argv[1:2]).command
    sys.argv[:2] = [f"nnx-rl {command}"]
    run(command)
