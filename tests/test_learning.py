"""Real learning. The three-seed pass marks are benchmark/reproduce.py's."""

from pathlib import Path

import pytest
from helpers import kind
from nnx_rl.commands import sweep
from nnx_rl.runs import read_run

CHAIN = "--env-id MemoryChain-bsuite --env-kwargs memory_length 30"


def score(script, flags):
    script.train(script.parse_args(f"{flags} --eval-episodes 0 --run-dir run".split()))
    return read_run(Path("run")).final("charts/eval_return" if kind(script) == "es" else "charts/episodic_return")


def small(script, steps):
    if kind(script) == "es":
        return "--total-generations 60"
    return f"--total-timesteps {steps} --num-envs 16 --num-steps 32 --gamma 0.5"


@pytest.mark.slow
def test_cartpole(script, optimised):
    assert score(script, "--env-id CartPole-v1") >= 475


@pytest.mark.slow
def test_two_branches_learn_from_a_dict_of_an_image_and_an_integer(script):
    explore = "--ent-coef 0.05" * (kind(script) == "trxl")  # or it turns deterministic with a case still wrong
    assert score(script, f"--env-id toy_envs:mixed {small(script, 3e4)} {explore}") > 0.95  # chance is 0.42


@pytest.mark.slow
def test_continuous_actions_learn_within_uneven_bounds(script):
    # PPO's spread is one slow parameter, while large steps can strand IMPALA's mean beyond the tanh.
    rate = {"impala": "--learning-rate 5e-4", "es": ""}.get(kind(script), "--learning-rate 3e-3 --ent-coef 0")
    assert score(script, f"--env-id toy_envs:bounded {small(script, 5e4)} {rate}") > -1  # the middle gives -3.75


@pytest.mark.slow
def test_memory_chain(trxl, optimised):
    assert score(trxl, f"{CHAIN} --total-timesteps 2e5") >= 0.95


@pytest.mark.slow
def test_memory_chain_stays_at_chance_when_the_cue_is_out_of_reach(trxl, optimised):
    if not hasattr(trxl.Memory(trxl.Args(), trxl.nnx.Rngs(0)), "layers"):
        pytest.skip("this fork's memory is not the transformer")
    assert abs(score(trxl, f"{CHAIN} --total-timesteps 2e5 --trxl-memory-length 8")) < 0.15


@pytest.mark.slow
def test_an_unbounded_action_reaches_its_best_value(impala):
    assert score(impala, f"--env-id toy_envs:unbounded {small(impala, 5e4)}") > -2.5  # a tanh would give -10


@pytest.mark.slow
def test_the_previous_action_and_reward_solve_a_bandit_in_training_and_in_use(trxl, optimised):
    flags = "--env-id toy_envs:bandit --prev-action-reward --total-timesteps 1e5 --num-steps 32 --trxl-memory-length 4"
    result = trxl.train(trxl.parse_args(f"{flags} --no-bootstrap-timeouts --eval-episodes 512 --run-dir run".split()))
    trained = read_run(Path("run")).final()
    assert trained > 8.5 and result["eval/episodic_return"] == pytest.approx(trained, abs=0.25)

    act, returns = trxl.load_policy("run"), []
    for arm in range(3):
        rewards = [None]
        for step in range(10):
            rewards.append(float(act([0.0, 0.0], first=step == 0, reward=rewards[-1]) == arm))
        returns.append(sum(rewards[1:]))
    assert sorted(returns) == [8, 9, 10]
    with pytest.raises(ValueError, match="needs `reward`"):
        act([0.0, 0.0])


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["padding 6", "scale 10 reward_scale 0.01"])
def test_a_symmetric_cue_traps_none_of_16_seeds(impala, variant, optimised):
    flags = f"--env-id nnx_rl.small_tasks:cue --env-kwargs {variant} --total-timesteps 1e5 --eval-episodes 0"
    sweep.main([impala.__file__, *flags.split(), "--fused-step", "off", "--seeds", "16", "--run-dir", "runs"])
    rates = [read_run(path).final("charts/success_rate") for path in Path("runs").glob("seed-*")]
    assert len(rates) == 16 and min(rates) > 0.95


@pytest.mark.slow
def test_a_task_that_is_solved_early_stays_solved_in_16_seeds(trxl, optimised):
    """Once it is, the advantages are only the critic's noise. Normalised, that would overturn the policy."""
    flags = "--env-id rough_envs:cue --learning-rate 3e-3 --total-timesteps 4e4 --eval-episodes 0"
    sweep.main([trxl.__file__, *flags.split(), "--fused-step", "off", "--seeds", "16", "--run-dir", "runs"])
    returns = [read_run(path).final() for path in Path("runs").glob("seed-*")]
    assert len(returns) == 16 and min(returns) > 1.95
