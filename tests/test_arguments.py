"""The command line: what it accepts, what it refuses, and that every flag does something."""

import dataclasses
import os
import typing

import jax
import pytest
from helpers import CURRICULUM, ROOT, failure, kind, tiny, tiny_flags, train
from jax.extend.core import jaxprs_in_params
from nnx_rl.upkeep import differences

KEY = jax.random.key(0)


def refusal(script, capsys, flags):
    with pytest.raises(SystemExit) as stop:
        script.main(tiny_flags(script, flags))
    assert stop.value.code == 2 and not os.listdir(), "refused before a run directory is made"
    return capsys.readouterr().err


REFUSED = {
    "ppo": {"--num-envs 6 --num-steps 1 --num-minibatches 4": ["--num-envs 6", "--num-minibatches", "try 8"]},
    "trxl": {
        "--num-envs 6 --num-minibatches 4": ["--num-envs 6", "--num-minibatches", "try 8"],
        "--trxl-grad-window 3": ["--num-steps 8", "--trxl-grad-window", "try 9"],
        "--trxl-num-heads 3": ["--trxl-dim 8", "--trxl-num-heads", "try 9"],
        "--tile-dim 4": ["--tile-dim needs a map"],
        "--fourier-features 2": ["needs --tile-dim"],
        "--env-id toy_envs:mixed --tile-dim 4 --tile-radius 2": ["at most 1"],
        "--env-id toy_envs:mixed --tile-dim 4 --tile-radius 1 --egocentric": ["states `facing`"],
    },
    "impala": {
        "--num-envs 6 --num-minibatches 4": ["--num-envs 6", "--num-minibatches", "try 8"],
        "--env-id toy_envs:mixed --policy-obs-key x": ["--policy-obs-key x", "image, number"],
        "--actor-lag -1": ["--actor-lag", "from 0"],
    },
    "es": {"--pop-size 15": ["--pop-size 15", "try 16"], "--network rnn": ["--network rnn", "lstm"]},
}


def test_bad_values_are_refused_with_one_that_works(script, capsys):
    cases = REFUSED[kind(script)] | {"--learning-rate nan": ["--learning-rate"], "--seed -1": ["--seed", "from 0"]}
    cases |= {"--distributed": ["--run-dir"], "--init-from nowhere": ["no policy", "nowhere"]}
    if kind(script) != "es":
        cases["--total-timesteps 63"] = ["--total-timesteps", "at least 64"]
    for flags, words in cases.items():
        message = refusal(script, capsys, flags)
        assert all(word in message for word in words), message


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("CartPol-v1", "CartPole-v1"),
        ("crafax", "Craftax-Symbolic-v1"),
        ("ssl/Shot", "ssl/Shoot"),
        ("brax-ant", "brax/ant"),
    ],
)
def test_a_near_miss_names_the_nearest_id(one_script, capsys, typed, meant):
    assert f"The nearest are: {meant}" in refusal(one_script, capsys, f"--env-id {typed}")


def test_case_and_underscores_do_not_matter(gradient_script):
    script = gradient_script
    args, _ = script.set_up(script.parse_args(["--env_id", "cartpole_v1", "--total_timesteps", "1e6"]))
    assert (args.env_id, args.total_timesteps) == ("CartPole-v1", 1_000_000)
    args = script.parse_args(["--env-id=Craftax", "--total-timesteps", "2_000_000"])
    assert args == dataclasses.replace(script.preset("craftax"), env_id="Craftax", total_timesteps=2e6)


def test_a_flag_wins_over_the_preset_even_at_the_default_value(script):
    name = "pop_size" if kind(script) == "es" else "num_envs"
    default = getattr(script.Args(), name)
    assert getattr(script.parse_args(["--env-id", "brax/ant"]), name) != default
    assert getattr(script.parse_args(["--env-id", "brax/ant", script.flag(name), str(default)]), name) == default


@pytest.mark.parametrize("env_id", ["halfcheetah", "HalfCheta-v4"])
def test_a_mujoco_name_suggests_brax(one_script, capsys, env_id):
    assert "The nearest are: brax/halfcheetah" in refusal(one_script, capsys, f"--env-id {env_id}")


def test_sizes_that_cannot_fit_are_refused_against_a_limit(script, capsys):
    flags = {"es": "--pop-size 1000000000", "trxl": "--trxl-memory-length 1000000"}
    assert "must be from 1 to" in refusal(script, capsys, flags.get(kind(script), "--num-envs 100000000"))


@pytest.mark.slow
def test_sizes_past_the_memory_are_refused_and_the_directory_takes_new_flags(one_gradient_script, capsys):
    script = one_gradient_script
    flags = tiny_flags(script, "--run-dir run --num-envs 65536 --num-steps 32764 --total-timesteps 1e12")
    assert "GiB" in failure(script, capsys, flags, 2)
    assert "2**31" in failure(script, capsys, [*flags, "--num-steps", "1048576"], 2)
    assert train(script, "run")["updates"] == 4


def test_normalised_advantages_need_two_steps_in_a_minibatch(ppo, capsys):
    flags = "--num-envs 16 --num-steps 1 --num-minibatches 16" + " --trxl-grad-window 1" * (kind(ppo) == "trxl")
    assert "--no-norm-adv" in refusal(ppo, capsys, flags)


def test_a_budget_past_two_billion_updates_traces(gradient_script):
    args, env = tiny(gradient_script, "--total-timesteps 2e12")
    init, update = gradient_script.build(args, env)
    assert "charts/learning_rate" in update.eval_shape(init.eval_shape(KEY))[1][0]


def test_env_kwargs_take_an_equals_sign_and_plain_truth_values(one_script):
    words = ["--env-kwargs", "size=4", "hard", "false", "name", "a=b", "shift=-1e-3", "--seed=3"]
    args = one_script.parse_args(words)
    assert args.env_kwargs == {"size": 4, "hard": "false", "name": "a=b", "shift": -1e-3} and args.seed == 3
    assert one_script.make_env("toy_envs:with_options", args.env_kwargs).source[0].options["hard"] is False


def test_help_shows_every_flag_in_both_forms_with_its_presets_value(script, capsys):
    with pytest.raises(SystemExit) as stop:
        script.main(["--env-id", "brax/ant", "--help"])
    output = " ".join(capsys.readouterr().out.replace("│", " ").split())
    assert stop.value.code == 0 and "(default: brax/ant)" in output and "--track, --no-track" in output
    assert "--norm-obs, --no-norm-obs normalise observations by running statistics (default: True)" in output
    assert all(script.flag(field.name) in output for field in dataclasses.fields(script.Args))


@pytest.mark.parametrize(("flags", "advice"), [("--capture_video", "--video"), ("--init-lr 1", "--learning-rate")])
def test_a_cleanrl_flag_gets_the_page_with_our_equivalent(one_script, capsys, flags, advice):
    assert "docs/cleanrl.md" in refusal(one_script, capsys, flags)
    lines = (ROOT / "docs/cleanrl.md").read_text().splitlines()
    assert any(flags.split()[0].replace("_", "-") in line and advice in line for line in lines)


def test_a_mistyped_flag_gets_the_nearest(one_script, capsys):
    assert "The nearest are: --learning-rate" in refusal(one_script, capsys, "--lerning-rate 1")


def test_a_recipe_is_named_flags_that_a_flag_still_overrides(trxl, capsys):
    args = trxl.parse_args(["--env-id", "craftax", "--recipe", "small", "--gamma", "0.9"])
    assert (args.num_envs, args.trxl_dim, args.gamma) == (32, 256, 0.9)
    assert trxl.parse_args(["--env-id", "craftax", "--recipe", "None"]) == trxl.preset("craftax")
    assert "There are: small, million" in refusal(trxl, capsys, "--recipe large")


@pytest.mark.slow
def test_craftax_alone_is_the_published_recipe(trxl):
    args, env = trxl.set_up(trxl.parse_args(["--env-id", "craftax"]))
    recipe = "num_envs num_steps total_timesteps update_epochs num_minibatches learning_rate gamma gae_lambda ent_coef"
    assert [getattr(args, name) for name in recipe.split()] == [1024, 128, 1e9, 4, 8, 2e-4, 0.999, 0.8, 0.002]
    agent = jax.eval_shape(lambda: trxl.Agent(args, env, trxl.nnx.Rngs(0)))
    if hasattr(agent.memory, "layers"):
        assert round(sum(x.size for x in jax.tree.leaves(agent)), -5) == 4_900_000


def other_value(args, name, annotation):
    value = getattr(args, name)
    special = {"network": "gru", "policy_obs_key": "image", "value_obs_key": "image", "compute_dtype": "bfloat16"}
    special |= {f"{prefix}anneal_steps": 128 for prefix in ("", "lr_", "ent_", "clip_")} | {"trxl_attention_dim": 4}
    special |= {"tile_radius": 1, "curriculum_steps": (1, 2), "main_terms": ("style",)}
    special |= {"actor_sizes": (8, 4), "critic_sizes": (8, 4)}
    if name in special:
        return special[name]
    if typing.get_origin(annotation) is typing.Literal:
        return next(choice for choice in typing.get_args(annotation) if choice != value)
    if isinstance(value, bool):
        return not value
    if isinstance(value, tuple):
        return (*value, 4)
    return 2 * value or 2 if isinstance(value, int) else (value or 0.03) / 2


def fingerprint(jaxpr):
    """A traced program's operations, wiring, shapes and constants."""
    found, numbers = [], {}
    name = lambda x: str(x.val) if hasattr(x, "val") else numbers.setdefault(x, len(numbers))
    for eqn in jaxpr.eqns:
        found += [eqn.primitive.name, *map(name, eqn.invars), eqn.params.get("length")]
        found += [(name(x), x.aval.shape, x.aval.dtype) for x in eqn.outvars]
        found += [fingerprint(inner) for inner in jaxprs_in_params(eqn.params)]
    return [*found, *map(name, jaxpr.outvars)]


@pytest.mark.slow
def test_every_hyperparameter_changes_the_initial_state_or_the_update(script):
    """The seed has a test of its own, and the length of an ES run is no part of a generation."""

    def traced(args, env):
        program = jax.make_jaxpr(lambda key: script.update(args, env, script.init(args, env, key)))(KEY)
        return fingerprint(program.jaxpr), [x.tolist() for x in program.consts]

    schedules = " --final-ent-coef 0.002 --final-clip-coef 0.1" * (kind(script) == "trxl")
    base, env = tiny(script, f"--env-id toy_envs:mixed {schedules}")
    unchanged, idle, exempt = traced(base, env), [], ("env_id", "env_kwargs", "seed", "total_generations", "recipe")
    assert unchanged == traced(base, env)
    settings = {"init_std": "", "value_obs_key": "--env-id toy_envs:mixed --policy-obs-key image"}  # that a flag needs
    settings |= dict.fromkeys(["main_terms", "curriculum_steps"], CURRICULUM)
    settings["squash"] = "--env-id Pendulum-v1"
    transformer = kind(script) != "trxl" or hasattr(script.Memory(base, script.nnx.Rngs(0)), "layers")
    for name, annotation in typing.get_type_hints(script.Args).items():
        bookkeeping = script.MAY_CHANGE.fullmatch(name) and name != "compute_dtype"
        if not bookkeeping and name not in exempt and (transformer or not name.startswith("trxl_")):
            before, on, program = base, env, unchanged
            if name in getattr(script, "NEEDS", ()):
                before, on = tiny(script, "--env-id toy_envs:garden --tile-dim 2 --tile-radius 2 --egocentric")
                program = traced(before, on)
            if name in settings:
                before, on = tiny(script, settings[name])
                program = traced(before, on)
            changed = dataclasses.replace(before, **{name: other_value(before, name, annotation)})
            idle += [name] if traced(changed, on) == program else []
    assert not idle


def test_a_family_has_one_preset_however_its_id_is_spelled(script, capsys):
    same = lambda a, b: differences(script, a, b) == ["env_id"]
    for ours, family in {"BreakoutNoFrameskip-v4": "ALE/Breakout-v5", "gymnasium/Hopper-v5": "Hopper-v5"}.items():
        assert same(script.preset(ours), script.preset(family))
    assert same(script.parse_args(["--env-id", "my:ant", "--preset", "brax/ant"]), script.preset("brax/ant"))
    assert "matches none of" in refusal(script, capsys, "--preset brx/ant")


def test_a_switch_with_a_value_is_told_its_two_forms(one_script, capsys):
    assert "--norm-obs or --no-norm-obs" in refusal(one_script, capsys, "--norm-obs False")


def test_a_preset_that_sets_a_deleted_field_is_named(one_script, capsys, monkeypatch):
    monkeypatch.setitem(one_script.PRESETS, "Acrobot-v1", "--gone 3")
    assert "the preset of Acrobot-v1 sets --gone 3" in refusal(one_script, capsys, "--env-id Acrobot-v1")
