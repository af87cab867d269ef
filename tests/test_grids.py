"""How --grid reads its values."""

from dataclasses import asdict

import pytest
from nnx_rl.grids import settings
from nnx_rl.scripts import load_script


def values(script_name, flag, *grid):
    """That a flag takes in each setting, once the script has parsed it."""
    script = load_script(script_name)
    return [asdict(script.parse_args(flags))[flag] for flags in settings(script, list(grid), [], 1, 0).values()]


@pytest.mark.parametrize(
    ("axis", "expected"),
    [
        ("exp-name=my run,(a, b)", ["my run", "(a, b)"]),
        ('exp-name="a,b",it\'s,"(",1,1.0', ["a,b", "it's", "(", "1", "1.0"]),
        ("actor-sizes=8 8,[16, 4],(32,)", [(8, 8), (16, 4), (32,)]),
        ("learning-rate=1e-3, 3e-3 ,0.001,1e-3", [1e-3, 3e-3]),
        ("cnn=true,False,TRUE", [True, False]),
        ("env-kwargs=span (0.5, 2),span=[1,3] n 2", [{"span": "(0.5, 2)"}, {"span": "[1,3]", "n": 2}]),
        ('env-kwargs=file "my robot.xml"', [{"file": "my robot.xml"}]),
    ],
)
def test_brackets_and_quotes_keep_a_value_whole_and_a_repeat_is_tried_once(axis, expected):
    assert values("impala_nnx", axis.partition("=")[0].replace("-", "_"), axis) == expected


def test_two_axes_of_env_kwargs_are_combined():
    found = values("ppo_nnx", "env_kwargs", "env-kwargs=size 5,size 8", "env-kwargs=noise 0,noise 0.1")
    assert found == [{"size": size, "noise": noise} for size in (5, 8) for noise in (0, 0.1)]


def test_a_folder_has_the_name_that_stored_sweeps_have_and_one_that_fits():
    script = load_script("impala_nnx")
    assert [*settings(script, ["actor-sizes=8 8", "gamma=0.9"], [], 1, 0)] == ["actor-sizes=8%208,gamma=0.9"]
    long = settings(script, [f"exp-name={'x' * 300}a,{'x' * 300}b"], [], 1, 0)
    assert [len(name) for name in long] == [255, 255]


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        (["gamma=0.9,,0.99"], "gamma has an empty value"),
        (["env-kwargs=span (1, 2"], r"closing \) is missing"),
        (["env-kwargs=size 5,8"], "a key and a value in each"),
        (["env-kwargs=size 5", "env-kwargs=n 1 size 8"], "varies env-kwargs size again"),
        (["gamma=0.9", "gamma=0.99"], "varies gamma again"),
    ],
)
def test_an_axis_that_cannot_be_meant_is_refused(grid, message):
    with pytest.raises(ValueError, match=message):
        settings(load_script("ppo_nnx"), grid, [], 1, 0)
