"""Make every check and measurement that needs an NVIDIA GPU, the most telling first.

    python benchmark/on_a_gpu.py
    python benchmark/on_a_gpu.py --only speed --commands

Repeating the command skips the jobs that are done and resumes the one that was cut off. What a job prints is kept in
benchmark/results/gpu/, and the suites also record their rows. The exit status is 1 if a job has failed.
"""

import shlex
import subprocess
import sys
from pathlib import Path

from nnx_rl.cli import new_parser, run_tool, user_path
from nnx_rl.machine import git_commit
from nnx_rl.places import ROOT

CRAFTAX = "ppo_trxl_nnx --env-id craftax"
FUSED = "--fused-step on"
CHECKED = {"craftax": "craftax", "classic": "craftax-classic", "breakout": "Breakout-MinAtar", "shoot": "ssl/Shoot"}
CHECKED["ant"] = "brax/ant"
TIMED = {
    "craftax": CRAFTAX,
    "breakout": "ppo_nnx --env-id Breakout-MinAtar --repeats 50",
    "shoot": "ppo_nnx --env-id ssl/Shoot --repeats 50",
    "ant": "ppo_nnx --env-id brax/ant --repeats 50",
}
# The published recipe gains little in its first 20M steps. Each of these flags is a lead on why.
SEARCH_LENGTH = "--seeds 1 --total-timesteps 1e8 --anneal-steps 1e9"
SEARCH = f"""{SEARCH_LENGTH} --grid gamma=0.99,0.999 --grid clip-vloss=true,false
    --grid update-epochs=1,4 --grid prev-action-reward=true,false"""
# What earns its place in the CPU's recipes, as candidates for a billion steps. The first grid gives their baseline.
CANDIDATES = {
    "muon": "--optimizer muon --learning-rate 4e-4",
    "norm": "--head-norm",
    "clip": "--clip-coef-up 1",
    "discounts": "--gamma 0.95 --long-gamma 0.997 --no-clip-vloss",
    "tiles": "--tile-dim 16 --fourier-features 4",
    "view": "--tile-dim 16 --fourier-features 4 --tile-radius 4 --egocentric --mirror",
}
CANDIDATES["all"] = " ".join(flags for name, flags in CANDIDATES.items() if name != "tiles")
CANDIDATES["novelty"] = f"{CANDIDATES['all']} --novelty-coef 2e-3 --ent-anneal-power 6"
BILLION = "{runs}/ppo_trxl_nnx-craftax/seed-1"

JOBS = {  # by name: a tool of this folder, and its flags
    **{f"check-{name}": f"check_fused_step.py {env} --steps 1e6 --num-envs 1000" for name, env in CHECKED.items()},
    **{
        f"speed-{name}-{mode}": f"speed.py {flags} --training-only --fused-step {mode}"
        for name, flags in TIMED.items()
        for mode in ("on", "off")
    },
    "craftax-100m": f"reproduce.py craftax-100m {FUSED} --runs {{runs}} --record",
    "search": f"sweep.py {CRAFTAX} {FUSED} {SEARCH} --run-dir {{runs}}/search",
    **{
        f"search-{name}": f"sweep.py {CRAFTAX} {FUSED} {SEARCH_LENGTH} {flags} --run-dir {{runs}}/search/with={name}"
        for name, flags in CANDIDATES.items()
    },
    "search-plot": "plot.py {runs}/search --x time --output {results}/search",
    "billion": f"reproduce.py craftax-1b --only ppo_trxl_nnx --seeds 1 {FUSED} --runs {{runs}} --record",
    "billion-plot": f"plot.py {BILLION} --output {{results}}/billion",
    "billion-video": f"evaluate.py {BILLION} --video {{results}}/billion.mp4",
    "brax-es": "reproduce.py brax-es --seeds 1 --runs {runs} --record",
    "brax-es-plot": "plot.py {runs}/es_nnx-brax-humanoid --metric charts/eval_return --output {results}/brax-es",
}


def command(job: str, runs: Path, results: Path) -> list[str]:
    tool, *words = (word.format(runs=runs, results=results) for word in JOBS[job].split())
    return [f"benchmark/{tool}", *words]


def run(job: str, runs: Path, results: Path) -> int:
    """Show a job's output as it comes, and keep it -> the exit status."""
    lines = [f"python benchmark/{' '.join(JOBS[job].split())}\n", f"commit {git_commit()}\n"]
    words = [sys.executable, "-u", *command(job, runs, results)]
    with subprocess.Popen(words, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or []:
            print(line, end="", flush=True)
            lines.append(line.replace(str(runs), "{runs}").replace(str(results), "{results}"))
    kept = results / (f"{job}.failed.txt" if process.returncode else f"{job}.txt")
    (results / f"{job}.failed.txt").unlink(missing_ok=True)
    kept.write_text("".join(lines))
    return process.returncode


def require_gpu() -> None:
    """Asked in a process of its own, so that this one takes none of the GPU's memory."""
    probe = subprocess.run([sys.executable, "-c", "import jax; jax.devices('cuda')"], capture_output=True)
    if probe.returncode:
        raise ValueError("JAX finds no NVIDIA GPU. Where there is one: pip install -e '.[cuda13,benchmark]'")


def main(argv: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--only", default="", help="keep the jobs whose name holds this text")
    parser.add_argument("--runs", type=user_path, default=Path("runs/reproduce"), help="where the runs are kept")
    parser.add_argument(
        "--results", type=user_path, default=ROOT / "benchmark/results/gpu", help="for the jobs' output"
    )
    parser.add_argument("--commands", action="store_true", help="print the jobs that are left, and run nothing")
    options = parser.parse_args(argv)
    runs = options.runs.resolve()
    results = options.results.resolve()
    if not any(options.only in job for job in JOBS):
        raise ValueError(f"--only {options.only} matches none of: {', '.join(JOBS)}")
    jobs = [job for job in JOBS if options.only in job and not (results / f"{job}.txt").exists()]
    if not options.commands:
        require_gpu()
        results.mkdir(parents=True, exist_ok=True)
    failed = []
    for job in jobs:
        print(shlex.join(["python", *command(job, runs, results)]), flush=True)
        status = 0 if options.commands else run(job, runs, results)
        if status not in (0, 1, 2):  # it was told to stop, so stop too
            sys.exit(status if status > 0 else 128 - status)
        if status and job.startswith("check"):
            sys.exit(f"error: {job} has failed, and the jobs after it rely on the fused step")
        if status:
            failed.append(job)
    if failed:
        sys.exit(f"error: these jobs have failed or missed a mark: {', '.join(failed)}")


if __name__ == "__main__":
    run_tool(main)
