"""The list of GPU jobs: its commands are valid, and it keeps, skips and stops as it says."""

import shlex
from pathlib import Path

import on_a_gpu
import pytest
from nnx_rl.commands import reproduce, sweep
from nnx_rl.suites import SUITES

QUICK = "fork.py pqn --output {runs}/pqn.py"
BROKEN = "fork.py no-such-baseline"


@pytest.fixture
def jobs(monkeypatch):
    monkeypatch.setattr(on_a_gpu, "require_gpu", lambda: None)
    monkeypatch.setattr(on_a_gpu, "JOBS", {})
    return on_a_gpu.JOBS


def test_the_search_is_a_grid_that_the_script_takes_and_the_plots_find_their_runs(capsys):
    tool, *flags = on_a_gpu.command("search", Path("my runs"), Path("out"))
    assert tool == "benchmark/sweep.py"
    sweep.main([*flags, "--commands"])
    printed = [shlex.split(line) for line in capsys.readouterr().out.splitlines()]
    assert len({words[-1] for words in printed}) == 16 and all(words[-1].startswith("my runs/") for words in printed)
    for name in on_a_gpu.CANDIDATES:
        sweep.main([*on_a_gpu.command(f"search-{name}", Path("runs"), Path("out"))[1:], "--commands"])
        assert capsys.readouterr().out.strip().endswith(f"runs/search/with={name}")
    for job, suite in (("billion-plot", "craftax-1b"), ("brax-es-plot", "brax-es")):
        folder = Path(on_a_gpu.command(job, Path("runs"), Path("out"))[1])
        assert folder.is_relative_to(reproduce.task_dir(SUITES[suite][0], Path("runs")))


def test_a_job_that_is_done_is_kept_and_skipped_and_a_failed_one_is_tried_again(jobs, capsys):
    jobs |= {"broken": BROKEN, "good": QUICK}
    with pytest.raises(SystemExit, match="missed a mark: broken"):
        on_a_gpu.main(["--results", "out", "--runs", "."])
    assert "Wrote {runs}/pqn.py" in Path("out/good.txt").read_text()
    capsys.readouterr()
    on_a_gpu.main(["--results", "out", "--commands"])
    assert capsys.readouterr().out == f"python benchmark/{BROKEN}\n"


def test_a_failed_check_stops_the_rest(jobs):
    jobs |= {"check-broken": BROKEN, "good": QUICK}
    with pytest.raises(SystemExit, match="check-broken has failed"):
        on_a_gpu.main(["--results", "out"])
    assert [path.name for path in Path("out").iterdir()] == ["check-broken.failed.txt"]


def test_it_refuses_a_machine_without_a_gpu(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    with pytest.raises(ValueError, match="no NVIDIA GPU"):
        on_a_gpu.main(["--results", "out"])
    assert not Path("out").exists()
