"""Write a baseline as a script that stands alone: PPO with a GRU, RND or PQN.

    python benchmark/fork.py pqn             # writes pqn_nnx.py
    python benchmark/fork.py my.patch --output mine.py

A baseline is a unified diff in benchmark/forks/, whose first header names the script that it changes.
"""

from pathlib import Path

from nnx_rl.cli import new_parser, replacing, user_path
from nnx_rl.patches import FORKS, forked


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("name", help=f"one of {', '.join(FORKS)}, or the path of a patch")
    parser.add_argument("--output", type=user_path, metavar="FILE", help="default: NAME_nnx.py")
    options = parser.parse_args(argv)
    patch = FORKS.get(options.name.lower().replace("-", "_")) or user_path(options.name)
    if not patch.is_file():
        raise ValueError(f"there is no fork {options.name}. There are: {', '.join(FORKS)}")
    source = forked(patch)
    output = options.output or Path(f"{patch.stem}_nnx.py")
    if output.is_file() and output.read_bytes() != source.encode():
        raise ValueError(f"{output} holds another script, and is left alone. Name a new --output")
    with replacing(output) as file:
        file.write_text(source, "utf-8")
    print(f"Wrote {output}")
