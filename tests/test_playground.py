"""Playground's robots with no Menagerie on the machine, and the Go1 from a run to C MuJoCo."""

import json
import runpy
from pathlib import Path
from subprocess import CalledProcessError

import jax
import mujoco
import numpy as np
import onnxruntime
import pytest
from extra_envs import menagerie
from helpers import ROOT, finish, launch
from mujoco_playground._src import mjx_env
from nnx_rl.commands import export
from nnx_rl.video import Moment, painter
from test_export import make_run

import ppo_nnx

GO1 = "playground/Go1JoystickFlatTerrain"
TETRAHEDRON = b"v 0 0 0\nv .3 0 0\nv 0 .2 0\nv 0 0 .1\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"
MODEL = """<mujoco><asset><mesh file="far/shell.obj"/></asset><worldbody><body><freejoint/>
<geom type="mesh" mesh="shell" {}/><geom name="ball" size="0.1"/></body></worldbody></mujoco>"""
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    def clone(*_):
        raise CalledProcessError(128, "git")

    monkeypatch.delenv(menagerie.VARIABLE, raising=False)
    monkeypatch.setattr(mjx_env, "EXTERNAL_DEPS_PATH", tmp_path)
    monkeypatch.setattr(mjx_env, "MENAGERIE_PATH", tmp_path / "absent")
    monkeypatch.setattr(mjx_env, "_clone_with_progress", clone)


def test_a_mesh_that_is_only_seen_may_be_missing():
    xml = MODEL.format('contype="0" conaffinity="0" density="0"')
    whole = mujoco.MjModel.from_xml_string(xml, {"shell.obj": TETRAHEDRON})
    bare = menagerie.without_meshes(xml, {})
    assert bare.geom("ball").id == whole.geom("ball").id
    assert (bare.body_mass == whole.body_mass).all() and (bare.body_inertia == whole.body_inertia).all()


@pytest.mark.parametrize("attributes", ['density="0"', 'contype="0" conaffinity="0"'])
def test_one_that_collides_or_has_mass_may_not(attributes):
    with pytest.raises(menagerie.NeedsMenagerie):
        menagerie.without_meshes(MODEL.format(attributes), {})


@pytest.mark.parametrize(
    ("env_id", "options", "words"),
    [
        ("playground/PandaPickCube", {}, "cannot be downloaded. Clone .* set MUJOCO_MENAGERIE"),
        ("playground/CheetahRun", {"randomize": True}, "cannot randomize CheetahRun"),
        (GO1, {"randomize": "often"}, "True or False"),
    ],
)
def test_what_cannot_be_had_is_named(env_id, options, words):
    with pytest.raises(ppo_nnx.UsageError, match=words):
        ppo_nnx.make_env(env_id, options)


def test_the_exported_go1_is_given_in_c_mujoco_what_playground_would_show_it(capsys, monkeypatch):
    script, env, _ = make_run(Path("run"), "ppo_nnx", GO1, env_kwargs={"noise_config.level": 0.0})
    task = env.source[0]
    assert {"body_mass", "geom_friction"} <= set(env.state_types.model)
    monkeypatch.setattr(export, "open_policy", lambda *_: (script, *open_run))
    monkeypatch.setattr(script, "make_env", lambda *_: env)  # which takes seconds
    open_run = script.open_run("run")
    export.main(["run", "--output", "go1.onnx", "--scene", "go1.mjb"])
    session = onnxruntime.InferenceSession("go1.onnx")
    about = {name: json.loads(x) for name, x in session.get_modelmeta().custom_metadata_map.items()}
    assert (about["control_period"], about["action_scale"]) == (0.02, 0.5) and len(about["actuators"]) == 12
    assert about["default_pose"][:3] == pytest.approx([0.1, 0.9, -1.8])

    calls = []
    run = onnxruntime.InferenceSession.run

    def spy(session, names, inputs):
        calls.append((inputs["obs"][0], (outputs := run(session, names, inputs))[0][0]))
        return outputs

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", spy)
    runpy.run_path(str(ROOT / "benchmark/drive_go1.py"))["drive"]("go1.onnx", "go1.mjb", [1, 0.2, -0.5], 0.1)
    observations, actions = map(np.array, zip(*calls, strict=True))
    np.testing.assert_allclose(script.load_policy("run")(observations), actions, atol=1e-4)

    # Playground's own step, with C MuJoCo as its physics.
    def c_step(_, data, targets, substeps):
        data.ctrl = targets
        mujoco.mj_step(task.mj_model(), data, nstep=substeps)
        return data

    data = mujoco.MjData(task.mj_model())
    mujoco.mj_resetDataKeyframe(task.mj_model(), data, 0)
    monkeypatch.setattr(mjx_env, "step", c_step)
    monkeypatch.setattr(task.inner, "get_gravity", lambda data: -data.site("imu").xmat[6:])
    state = jax.tree.map(lambda x: jax.numpy.zeros(x.shape, x.dtype), env.state_types.inner.replace(data=None))
    state.info.update(command=np.array([1, 0.2, -0.5]), steps_until_next_cmd=99)
    state = state.replace(data=data)
    for action, expected in zip(actions, observations[1:], strict=False):
        state = task.inner.step(state, action)
        np.testing.assert_allclose(state.obs["state"], expected, atol=1e-3)

    capsys.readouterr()
    picture = painter(env)[0](Moment(None, env.state_types._replace(inner=state), 0.0))
    (line,) = capsys.readouterr().out.splitlines()
    assert "MUJOCO_MENAGERIE" in line and 0.01 < (picture[..., 0] > picture[..., 2]).mean() < 0.5

    output = finish(launch("-X", "importtime", ROOT / "benchmark/drive_go1.py", "go1.onnx", "go1.mjb"))
    assert "m/s forward" in output and "onnxruntime" in output and "jax" not in output
