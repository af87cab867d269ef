"""plot.py, on runs whose rows are written here so that every figure is known."""

import csv
import json

import numpy as np
import pytest
from matplotlib.colors import to_hex
from nnx_rl.commands import plot
from nnx_rl.references import read_references
from nnx_rl.runs import read_run
from PIL import Image

RETURN = "charts/episodic_return"
T_1 = 12.7062  # Student's t for 95% and one degree of freedom
FEW = "under 4 seeds, the IQM is the mean"


def write_run(path, returns, seed=1, episodes=None, finished=True, speed=50, extras=None, **args):
    """Updates of 100 steps. A return of None is an update in which no episode ended."""
    path.mkdir(parents=True)
    args = {"env_id": "CartPole-v1", "exp_name": "ppo", "seed": seed, "run_dir": str(path), "gamma": 0.99} | args
    (path / "config.json").write_text(json.dumps({"args": args}))
    with open(path / "metrics.jsonl", "w") as file:
        for index, value in enumerate(returns):
            row = {"global_step": 100 * (index + 1), "charts/SPS": speed, "charts/episodes": 0, "losses/entropy": index}
            if value is not None:
                row |= {"charts/episodes": episodes[index] if episodes else 1, RETURN: value, **(extras or {})}
            print(json.dumps(row), file=file)
    if finished:
        (path / "result.json").write_text("{}")
    return path


@pytest.fixture
def tables(tmp_path, monkeypatch):
    def call(*argv, pictures=False):
        if not pictures:  # drawing them is most of the time
            monkeypatch.setattr(plot.Figure, "savefig", lambda *_, **__: None)
        plot.main([*map(str, argv), "--output", str(tmp_path / "out")])
        return {x.stem: list(csv.DictReader(x.read_text().splitlines())) for x in (tmp_path / "out").glob("*.csv")}

    return call


def column(rows, name):
    return [float(row[name]) for row in rows]


def test_a_grid_on_two_environments_gives_ordered_evaluation_scores_and_comparisons(tmp_path, tables):
    for env_id, scale in {"A": 1, "B": 100}.items():
        for rate, score in {1e-3: 2, 1e-2: 1, 3e-4: 0}.items():
            for seed in (1, 2):
                run = write_run(tmp_path / f"runs/{env_id}/lr={rate}/seed-{seed}", [9], seed, env_id=env_id, lr=rate)
                (run / "result.json").write_text(json.dumps({"eval/episodic_return": scale * (score + seed - 1)}))
    found = tables(tmp_path / "runs", "--metric", "eval/episodic_return")
    assert column(found["table"], "IQM") == [0.5, 2.5, 1.5, 50, 250, 150]
    assert column(found["aggregate"], "normalised IQM") == pytest.approx([1 / 6, 5 / 6, 3 / 6])
    assert [list(row.values())[:3] for row in found["improvement"]][0] == ["ppo lr=0.001", "ppo lr=0.01", "0.875"]
    cells = ["A", "ppo lr=0.001", "100", "2", "2.5 [-3.853, 8.853]", FEW, "2.5 [-3.853, 8.853]"]
    assert f"| {' | '.join(cells)} |" in (tmp_path / "out/table.md").read_text()
    assert " & ".join(cells) + r" \\" in (tmp_path / "out/table.tex").read_text()


def test_the_recorded_baseline_is_drawn_behind_a_run(tmp_path):
    groups = plot.group_runs(plot.find_runs([write_run(tmp_path / "a", [1, 2])]))
    baseline, _ = plot.plot_curves(groups, RETURN, "steps", 10, "ppo_nnx")[0].axes[0].lines
    assert baseline.get_xdata()[-1] > 4e5 and baseline.get_ydata()[0] < 475 < baseline.get_ydata()[-1]


def test_a_sweep_expands_to_one_group(tmp_path, tables, capsys):
    sweep = write_run(tmp_path / "sweep", [])
    first = write_run(sweep / "seed-1", [0, 10, 20])
    write_run(sweep / "seed-2", [2, None, 30], seed=2, track=True, checkpoint_minutes=1)
    found = tables(sweep, first, pictures=True)
    assert column(found["curves"], "steps") == [100, 200, 300]
    assert column(found["curves"], RETURN) == [1, 13, 25]  # the missing row is bridged, not taken as zero
    radius = T_1 * np.array([1, 3, 5])  # the standard error of two seeds is half their distance
    np.testing.assert_allclose(column(found["curves"], "low"), [1, 13, 25] - radius, atol=1e-3)
    np.testing.assert_allclose(column(found["curves"], "high"), [1, 13, 25] + radius, atol=1e-3)
    (row,) = found["table"]
    interval = ["25", "-38.53102368", "88.53102368"]
    assert list(row.values()) == ["CartPole-v1", "ppo", "300", "2", *interval, FEW, *interval]
    assert capsys.readouterr().err == "" and "achievements" not in found
    assert (tmp_path / "out/curves.pdf").read_bytes().startswith(b"%PDF")
    with Image.open(tmp_path / "out/curves.png") as image:
        assert (np.array(image.convert("RGB")) == (31, 119, 180)).all(-1).sum() > 500  # the first colour's line


def test_episodes_weigh_on_returns_but_not_on_losses(tmp_path):
    (run,) = plot.find_runs([write_run(tmp_path / "a", [0, 8, 4, 4], episodes=[1, 3, 1, 1])])
    np.testing.assert_allclose(run.binned(RETURN, "steps", 2), [[175, 350], [6, 4]])
    np.testing.assert_allclose(run.binned("losses/entropy", "steps", 2), [[150, 350], [0.5, 2.5]])


def test_time_is_steps_over_speed_and_one_seed_has_no_interval(tmp_path, tables):
    rows = tables(write_run(tmp_path / "a", [1, 2, 3], speed=25), "--x", "time")["curves"]
    assert column(rows, "time") == [4, 8, 12]
    assert {row["low"] + row["high"] for row in rows} == {""}


def test_unfinished_and_mismatched_runs_are_flagged(tmp_path, tables, capsys):
    found = tables(
        write_run(tmp_path / "whole", [1, 1, 1, 1]),
        write_run(tmp_path / "cut", [3, 3], seed=2, finished=False),
        write_run(tmp_path / "other", [7, 7], gamma=0.9),
        write_run(tmp_path / "again", [7, 7], gamma=0.9),
        write_run(tmp_path / "empty", [None], seed=3, finished=False),
    )
    assert [(row["label"], row["notes"].removesuffix(f"; {FEW}")) for row in found["table"]] == [
        ("ppo gamma=0.9", "1 repeated and left out"),
        ("ppo gamma=0.99", "1 unfinished; lengths differ (2 to 4 updates)"),
    ]
    assert column(found["curves"], RETURN) == [7, 7, 2, 2]  # the second stops where its shorter seed does
    warnings = capsys.readouterr().err
    assert "cut is unfinished, at step 200" in warnings and "differ in gamma" in warnings
    assert f"empty has not logged {RETURN}" in warnings


def test_a_repeated_seed_counts_once_unless_it_starts_from_another_policy(tmp_path, capsys):
    runs = [write_run(tmp_path / "cut", [1], finished=False), write_run(tmp_path / "whole", [1, 2])]
    runs += [write_run(tmp_path / f"from-{start}", [5, 5], init_from=start) for start in "ab"]
    fresh, tuned = plot.group_runs(plot.find_runs(runs))
    assert [run.path.name for run in fresh.runs + tuned.runs] == ["whole", "from-a", "from-b"]
    assert plot.final(fresh.runs, RETURN) == pytest.approx([1, 2, np.nan, np.nan], nan_ok=True)
    assert "cut repeats the seed of" in capsys.readouterr().err


def test_versions_of_a_script_are_kept_apart_and_comments_make_no_version(tmp_path):
    sources = ["loss = a + b\n", "# mine\n\nloss = (a +\n  b)\n", "loss = a - b\n", "loss = a - b\n", "loss = ("]
    for seed, source in enumerate(sources):
        (write_run(tmp_path / str(seed), [1], seed) / "script.py").write_text(source)
    (tmp_path / "3/script.until-1.py").write_text(sources[0])  # it was resumed on another version
    groups = plot.group_runs(plot.find_runs([tmp_path]))
    assert sorted([run.path.name for run in group.runs] for group in groups) == [["0", "1"], ["2"], ["3"], ["4"]]
    (tmp_path / "1/env_source.py").write_text("reward = 2")
    assert len(plot.group_runs(plot.find_runs([tmp_path]))) == 5
    assert len({group.label for group in groups}) == 4 and groups[0].label.startswith("ppo script=")


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text,
        lambda text: text + "\n \n",
        lambda text: text.rstrip(),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "".join(json.dumps(json.loads(line), sort_keys=True) + "\n" for line in text.splitlines()),
    ],
)
def test_files_that_an_editor_has_saved_again_are_the_same_run(tmp_path, resave):
    before = read_run(path := write_run(tmp_path / "a", [1, 2, 3]))
    for file in path.iterdir():
        file.write_bytes(resave(file.read_text()).encode())
    assert read_run(path) == before and len(before.rows) == 3


def test_a_half_written_last_row_is_passed_over(tmp_path):
    log = write_run(tmp_path / "a", [1, 2, 3]) / "metrics.jsonl"
    log.write_bytes(log.read_bytes()[:-3])
    assert [row[RETURN] for row in read_run(log.parent).rows] == [1, 2]


def test_names_environments_and_their_options_keep_runs_apart(tmp_path):
    variants = [{}, {"exp_name": "fork"}, {"env_id": "Acrobot-v1"}, {"env_kwargs": {"gravity": 5}}]
    groups = plot.group_runs(plot.find_runs([write_run(tmp_path / str(i), [1], **x) for i, x in enumerate(variants)]))
    assert [(group.env_id[0], group.label) for group in groups] == [
        ("C", "ppo"),
        ("C", "ppo env.gravity=5"),
        ("C", "fork"),
        ("A", "ppo"),
    ]


def test_seeds_with_no_common_range(tmp_path, tables, capsys):
    found = tables(write_run(tmp_path / "a", [1, None]), write_run(tmp_path / "b", [None, 5], seed=2))
    assert found["curves"] == [] and "no common range" in capsys.readouterr().err
    assert (found["table"][0]["seeds"], found["table"][0][f"final {RETURN}"]) == ("1", "5")


def test_achievements(tmp_path, tables):
    rates = lambda wood: {"Achievements/collect_diamond": 0, "Achievements/collect_wood": wood}
    runs = [write_run(tmp_path / str(wood), [1, 1], seed=wood, extras=rates(wood)) for wood in (60, 90)]
    assert [list(row.values())[2:] for row in tables(*runs, pictures=True)["achievements"]] == [
        ["collect_wood", "2", "75", "0", "100"],
        ["collect_diamond", "2", "0", "0", "0"],
    ]
    assert {path.suffix for path in (tmp_path / "out").glob("achievements.*")} == {".csv", ".pdf", ".png"}


def test_user_text_stays_text(tmp_path, tables):
    name = r"=1+1 $\nonsense{$"  # a formula, and mathtext that would not parse
    (row,) = tables(write_run(tmp_path / "a", [-5, -5], exp_name=name), pictures=True)["table"]
    assert (row["label"], row[f"final {RETURN}"]) == (f"'{name}", "-5")
    assert r"=1+1 \$\textbackslash{}nonsense\{\$" in (tmp_path / "out/table.tex").read_text()
    assert r"=1+1 \$\\nonsense{\$" in (tmp_path / "out/table.md").read_text()
    figure, _ = plot.plot_curves(
        plot.group_runs(plot.find_runs([write_run(tmp_path / "b", [1], exp_name="_hidden")])), RETURN, "steps", 10
    )
    assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()] == ["_hidden (1 seed)"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("a --metric charts/episodic_retrun", f"The nearest are: {RETURN}"),
        ("a --points 0", "--points must be at least 2"),
        ("a missing", "missing holds no run"),
        ("a --output plots/table.csv", "cannot be written"),
    ],
)
def test_bad_input_changes_no_file(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    write_run(tmp_path / "a", [1])
    (tmp_path / "plots").mkdir()
    (tmp_path / "plots/table.csv").write_text("old")
    with pytest.raises(ValueError, match=message):
        plot.main(flags.split())
    assert {path.name: path.read_text() for path in (tmp_path / "plots").iterdir()} == {"table.csv": "old"}


def test_the_table_says_that_a_seed_failed_and_that_an_iqm_of_three_is_a_mean(tmp_path, tables):
    for seed, value in enumerate([1, 2, 6, 1000]):
        run = write_run(tmp_path / f"runs/seed-{seed}", [value], seed, finished=value < 1000)
    (run / "failure.txt").write_text("NaN")
    (row,) = tables(tmp_path / "runs")["table"]
    assert (row["seeds"], row["IQM"], row["notes"]) == (
        "3",
        "3",
        "1 failed and left out; under 4 seeds, the IQM is the mean",
    )


def test_many_groups_can_be_told_apart(tmp_path):
    runs = plot.find_runs([write_run(tmp_path / str(i), [1, 2], gamma=i) for i in range(45)])
    lines = plot.plot_curves(plot.group_runs(runs), RETURN, "steps", 10)[0].axes[0].lines
    assert len({(to_hex(line.get_color()), line.get_linestyle(), line.get_marker()) for line in lines}) == 45


@pytest.mark.parametrize("row", [b'{"global_step": 1, "charts/episodic_return": null}\n', b"\xff\xfe{\n", b"3\n"])
def test_a_log_that_is_not_numbers_in_utf_8_is_named(tmp_path, row):
    (write_run(tmp_path / "a", [1]) / "metrics.jsonl").write_bytes(row)
    with pytest.raises(ValueError, match="metrics.jsonl is a damaged file"):
        plot.main([str(tmp_path / "a")])


def test_reference_scores_scale_the_aggregate_whatever_the_other_runs(tmp_path, tables):
    for env_id, score in {"A": 30, "B": -150}.items():
        write_run(tmp_path / "runs" / env_id, [score], env_id=env_id)
    (tmp_path / "humans.csv").write_text("env_id,low,high\r\nunused,0,0\r\na, 10, 20\r\nB,-200,-100\r\n", "utf-8-sig")
    found = tables(tmp_path / "runs", "--reference", tmp_path / "humans.csv")
    assert column(found["aggregate"], "normalised IQM") == [(2 + 0.5) / 2]
    assert column(tables(tmp_path / "runs/B", "--reference", "humans.csv")["aggregate"], "normalised IQM") == [0.5]


@pytest.mark.parametrize(
    "text",
    [
        "env_id;low;high\nA;-1.5;20\n",
        "env_id;low;high\nA;-1,5;20\n",
        "env_id\tlow\thigh\nA\t-1.5\t20\n",
        " Env ID ,LOW,High,,\n A ,\N{MINUS SIGN}1.5, 2e1,,\n,,,,\n",
        'Scores, by game\n\n"high";"note";"env_id";"low"\n"20";"a, b; c";"A";"-1.5"',
    ],
)
def test_a_reference_is_read_as_spreadsheets_save_it(tmp_path, text):
    (tmp_path / "humans.csv").write_text(text, "utf-8")
    assert read_references(tmp_path / "humans.csv", ["A"]) == {"A": (-1.5, 20)}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"env,random,human\n", "must start with"),
        (b"env_id,low,high\nB,0,1", "one row for A, and has 0"),
        (b"env_id,low,high\nA,0,1\nA,0,2", "has 2"),
        (b"env_id,low,high\nA,1,1", "two different numbers"),
        (b"env_id,low,high\nA,1", "'' as high in line 2"),
        (b"env_id,low,high\nB,0,1\nA,227.8,7,127.7", "4 cells in line 3, and 3 in its header"),
        (b"env_id;low;high\nA;0;7,127", "'7,127' as high in line 2"),
        (b"env_id;low;high\nA;0,5;7.127", "'7.127' as high in line 2"),
        (b"env_id,low,high,Low\nA,0,1,2", "two columns named low"),
        (b"\xff\xfe", "cannot be read"),
    ],
)
def test_a_bad_reference_is_named_and_nothing_is_written(tmp_path, tables, content, message):
    (tmp_path / "bad.csv").write_bytes(content)
    with pytest.raises(ValueError, match=f"bad.csv .*{message}"):
        tables(write_run(tmp_path / "run", [1], env_id="A"), "--reference", "bad.csv")
    assert not (tmp_path / "out").exists()
