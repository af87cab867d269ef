"""What the releases offered: their run directories, flags, presets, metric names and numbers.

released/ has an archive from each release, with each script's run and a sweep, `half` way and `whole`. Those of
format 2 also have a run with --fused-step on, and the last has runs on two of the project's own factories.
"""

import json
import shutil
import sys
import tarfile
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import ModuleType

import jax
import numpy as np
import pytest
from helpers import ROOT, SCRIPTS, assert_trees_close, rows, slow, weights
from nnx_rl.commands import evaluate, export, plot, sweep, sync_scripts
from nnx_rl.scripts import closing, load_script, open_policy, script_of

NAMES = [path.stem for path in SCRIPTS]
FIRST_ONLY = [NAMES[0], *slow(*NAMES[1:])]
CORRECTED = {"impala_nnx": {"toy_envs:clock"}}  # the default, under which some seeds diverged
RETUNED = {
    ("ppo_nnx", "brax/ant"): {"hidden_size": 64},
    ("ppo_nnx", "toy_envs:clock"): {"activation": "relu", "norm_reward": True, "norm_adv": False},
    ("ppo_trxl_nnx", "CartPole-v1"): {"norm_reward": True},
    ("ppo_trxl_nnx", "toy_envs:clock"): {"norm_reward": True, "norm_adv": False, "head_norm": True},
    ("impala_nnx", "brax/ant"): {
        "num_envs": 1024,
        "num_minibatches": 32,
        "update_epochs": 4,
        "learning_rate": 5e-4,
        "ent_coef": 0,
        "max_grad_norm": 0.5,
        "adv_mode": "acme",
        "actor_sizes": (64, 64),
        "critic_sizes": (64, 64),
    },
    ("es_nnx", "toy_envs:clock"): {"weight_decay": 0.5},
}
ARCHIVES = {"5955ded": "format-1", "4ffde19": "format-2", "7c55ad5": "7c55ad5"}


@pytest.fixture(scope="module")
def releases(tmp_path_factory):
    """Each release's folder, by its commit. A test copies what it changes."""
    root = tmp_path_factory.mktemp("released")
    for commit, name in ARCHIVES.items():
        with tarfile.open(ROOT / f"tests/released/{name}.tar.xz") as archive:
            archive.extractall(root / commit, filter="data")
    return {commit: root / commit for commit in ARCHIVES}


@pytest.fixture(params=["5955ded", *slow("4ffde19"), "7c55ad5"])
def released(request, releases):
    return releases[request.param]


def assert_released_numbers(ours, theirs):
    results = [json.loads(Path(path, "result.json").read_text()) | {"wall_time": 0} for path in (ours, theirs)]
    for our_row, their_row in zip([*rows(ours), results[0]], [*rows(theirs), results[1]], strict=True):
        assert {name: our_row[name] for name in their_row} == pytest.approx(their_row, rel=1e-3, abs=1e-4)
    assert weights(ours).keys() == weights(theirs).keys()
    assert_trees_close(weights(ours), weights(theirs), 1e-4)


def as_typed(name, value):
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    return [f"--{name}", *map(str, value if isinstance(value, tuple) else [value])]


def command_of(run_dir):
    return json.loads((run_dir / "config.json").read_text())["command"][1:-2]


@pytest.mark.parametrize("name", FIRST_ONLY)
def test_a_released_run_resumes_and_a_released_command_gives_its_numbers(released, name):
    script, whole = load_script(name), released / name / "whole"
    shutil.copytree(released / name / "half", "lr[1]")
    script.main([*command_of(whole), "--run-dir", "lr[1]"])
    assert_released_numbers("lr[1]", whole)
    assert script.read_config("lr[1]")["format_version"] == 2
    assert script.read_config("lr[1]")["fused"] is False
    old_preset = ["--no-norm-reward"] * (name == "ppo_trxl_nnx" and not script.saved_args(whole).norm_reward)
    script.main([*command_of(whole), *old_preset, "--run-dir", "anew"])
    assert_released_numbers("anew", whole)


def test_a_fork_keeps_its_own_dependencies_and_is_told_of_a_helper_that_is_gone(releases):
    old = (releases["7c55ad5"] / "ppo_nnx/whole/script.py").read_text().replace('"tqdm', '"einops>=0.8", "tqdm', 1)
    Path("fork.py").write_text(old.replace("num_updates(args))", "num_updates(args)) + len(CRAFTAX_IDS)", 1))
    with pytest.raises(ValueError, match="uses CRAFTAX_IDS, which the repeated part no longer has"):
        sync_scripts.main(["ppo_nnx", "fork.py"])
    Path("fork.py").write_text(old)
    sync_scripts.main(["ppo_nnx", "fork.py"])
    ours, theirs = (sync_scripts.HEADER.search(path.read_text())[0] for path in (SCRIPTS[0], Path("fork.py")))
    assert theirs == ours.replace("# ]", '#   "einops>=0.8",\n# ]')


def test_a_released_config_may_be_saved_again_but_not_changed(released):
    run = shutil.copytree(released / "ppo_trxl_nnx/whole", Path("run"))
    script = script_of(run)
    config = script.read_config(run)
    (run / "config.json").write_text(json.dumps(config, sort_keys=True), "utf-8-sig")
    assert script.read_config(run) == config
    if "checksum" in config:
        config["args"]["gamma"] = 0.5
        (run / "config.json").write_text(json.dumps(config))
        with pytest.raises(ValueError, match="have been changed"):
            script.read_config(run)


@pytest.mark.slow
@pytest.mark.parametrize("released", ["4ffde19", "7c55ad5"], indirect=True)
@pytest.mark.parametrize("env_id", ["gymnasium/CartPole-v1", "pgx/2048", "ssl/GoToPose"])
def test_a_released_script_still_plays_the_environments_of_the_packages(released, env_id):
    script = script_of(released / "ppo_nnx/whole")
    env = script.make_env(env_id)
    policy = jax.jit(partial(script.init, script.Args(hidden_size=4), env))(jax.random.key(0)).policy
    with closing(env):
        assert script.evaluate(env, policy, 2, 0, False)["eval/episodic_length"] > 5


def test_a_fork_of_format_1_is_told_what_to_do(releases):
    old = (releases["5955ded"] / "ppo_nnx/whole/script.py").read_text()
    Path("fork.py").write_text(old)
    with pytest.raises(ValueError, match="format 1, which has no fold. Make your edits again"):
        sync_scripts.main(["ppo_nnx", "fork.py"])
    assert [path.read_text() for path in Path().iterdir()] == [old]


@pytest.mark.slow
@pytest.mark.parametrize("released", ["4ffde19", "7c55ad5"], indirect=True)
@pytest.mark.parametrize("name", NAMES)
def test_a_fork_of_a_release_is_brought_up_to_date_and_its_run_goes_on(released, name):
    whole = released / name / "whole"
    old = (whole / "script.py").read_text().replace("    seed: ", "    mine: int = 3\n    seed: ", 1)
    Path("fork.py").write_text(old)
    sync_scripts.main(["es_nnx" if name == "ppo_nnx" else "ppo_nnx", "fork.py"])
    new = Path("fork.py").read_text()
    assert Path("fork.py.orig").read_text() == old
    assert new.endswith("# ---- Episodes" + SCRIPTS[0].read_text().partition("# ---- Episodes")[2])
    shutil.copytree(released / name / "half", "run")
    script = load_script("fork.py")
    script.main([*command_of(whole), "--run-dir", "run"])
    assert_released_numbers("run", whole)
    assert script.saved_args("run").mine == 3
    sync_scripts.main(["ppo_nnx", "fork.py"])
    assert Path("fork.py").read_text() == new


@pytest.mark.slow
@pytest.mark.parametrize("released", ["4ffde19", "7c55ad5"], indirect=True)
def test_a_released_run_stays_on_the_step_that_it_began_with(released):
    folder, script = shutil.copytree(released, Path("copy")), load_script("ppo_nnx")
    assert not script.set_up(script.parse_args(["--run-dir", str(folder / "ppo_nnx/half")]))[1].fused
    script.main(["--run-dir", str(folder / "fused/half"), "--fused-step", "auto"])
    assert script.read_config(folder / "fused/half")["fused"] is True
    assert_released_numbers(folder / "fused/half", folder / "fused/whole")


@pytest.mark.parametrize("name", FIRST_ONLY)
def test_a_released_run_loads_evaluates_exports_and_plots(released, name, capsys):
    run = shutil.copytree(released / name / "whole", Path("run"))
    obs = np.linspace(-0.1, 0.1, 3 if name == "impala_nnx" else 4)
    ours, theirs = (script.load_policy(run) for script in (load_script(name), load_script(run / "script.py")))
    for step in range(3):
        np.testing.assert_allclose(ours(step * obs, first=step == 0), theirs(step * obs, first=step == 0), atol=1e-6)
    video = ["--video", "run.gif", "--video-steps", "2"]
    evaluate.main(["run", "--episodes", "4", *video, *["--greedy"] * (name == "impala_nnx")])
    expected = json.loads((run / "result.json").read_text())["eval/episodic_return"]
    assert float(capsys.readouterr().out.split("eval/episodic_return |")[1].split()[0]) == pytest.approx(expected, 1e-4)
    export.main(["run", "--output", "policy.onnx"])
    plot.main(["run"])
    assert Path("policy.onnx").exists() and Path("plots/curves.png").exists() and Path("run.gif").exists()


@pytest.mark.slow
def test_a_released_sweep_resumes(released):
    shutil.copytree(released / "sweep/half", "sweep")
    sweep.main(["ppo_nnx", *command_of(released / "sweep/whole")[1:], "--run-dir", "sweep"])
    for seed in ("seed-1", "seed-2"):
        assert_released_numbers(Path("sweep", seed), released / "sweep/whole" / seed)


@pytest.mark.parametrize("name", ["cue", "corridor"])
def test_a_released_run_of_our_own_factory_opens_in_any_folder(releases, name, monkeypatch):
    monkeypatch.setitem(sys.modules, "benchmark", ModuleType("benchmark"))  # a user's, which has neither
    run = releases["7c55ad5"] / name
    module = json.loads((run / "config.json").read_text())["args"]["env_id"].partition(":")[0]
    monkeypatch.delitem(sys.modules, module, raising=False)
    assert open_policy(run, "latest")[2].choices == {"cue": (2, 5), "corridor": (2,)}[name]


@pytest.mark.parametrize("name", NAMES)
def test_every_released_flag_preset_and_name_is_still_there(released, name):
    script, old = load_script(name), load_script(released / name / "whole/script.py")
    assert set(old.__all__) <= set(script.__all__)
    ids = "CartPole-v1 Pendulum-v1 Acrobot-v1 Asterix-MinAtar breakout_minatar brax/ant ssl/Shoot ssl/Intercept craftax"
    networks = [{"network": network} for network in getattr(old, "NETWORKS", [])]
    for env_id in {*ids.split(), "Craftax-Classic-Pixels-v1", "toy_envs:clock"} - CORRECTED.get(name, set()):
        for options in [{}, *networks]:
            expected = asdict(old.preset(env_id, **options)) | {"exp_name": name} | RETUNED.get((name, env_id), {})
            assert expected.items() <= asdict(script.preset(env_id, **options)).items(), env_id
    fields = expected.keys() - {"env_kwargs", "recipe"}  # whose defaults were never typed
    typed = [word for field in fields for word in as_typed(field, getattr(old.Args(), field))]
    assert asdict(old.Args()).items() <= asdict(script.parse_args(typed)).items()
