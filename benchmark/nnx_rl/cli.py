"""What every command does alike: its help, its paths and files, and its errors."""

import argparse
import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from nnx_rl.places import tool_words


def new_parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def command_of(tool: str) -> list[str]:
    """How to start a tool in the way that this one was started."""
    return ["nnx-rl", tool] if sys.argv[0].startswith("nnx-rl ") else ["python", *tool_words(tool)]


def user_path(text: str) -> Path:
    """A path from the command line, where a quoted ~ still means the home directory."""
    return Path(os.path.expanduser(text))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary file that becomes `path` only if the block succeeds. A bad path fails before the block."""
    if path.is_dir():
        raise ValueError(f"{path} is a directory")
    try:
        folder = tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-")
    except OSError as error:
        raise ValueError(f"{path} cannot be written: {error.strerror}") from error
    with folder:
        yield (temporary := Path(folder.name, path.name))
        temporary.replace(path)


def run_tool(main: Callable[[], None]) -> None:
    """Bad input ends a tool with one message and exit status 2; a failed run or file, with status 1."""
    try:
        main()
    except (ValueError, RuntimeError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ValueError) else 1)
    except KeyboardInterrupt:
        print("Stopped by SIGINT.", file=sys.stderr)
        sys.exit(130)
