"""check_env.py names each fault, with its remedy."""

import pytest
from nnx_rl.commands import check_env


def test_a_sound_environment_is_described(capsys):
    check_env.main(["toy_envs:mixed", "--env-kwargs", "max_steps_in_episode=7"])
    output = capsys.readouterr().out
    assert "observation image: uint8 [4, 4, 3]" in output and "actions: discrete [2, 3]" in output
    assert "7 to 7 steps" in output and "0 terminated, 16 cut" in output and "No fault" in output


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("toy_envs:clock --env-kwargs nan_at 2", "fault: a reward is NaN"),
        ("toy_envs:blinded", "fault: observation has NaN"),
        ("toy_envs:endless --max-steps 20", "fault: 16 episodes were not over after 20 steps"),
        ("toy_envs:not_binary", "Lower its binary_observations"),
        ("toy_envs:masked --env-kwargs nan_at 2", "fault: an action_mask allows nothing"),
        ("toy_envs:stacked", "with its channels or frames first"),
        ("toy_envs:untraceable", 'toy_envs.py", line'),
    ],
)
def test_a_fault_gives_status_1(capsys, flags, words):
    with pytest.raises(SystemExit) as stop:
        check_env.main(flags.split())
    assert stop.value.code == 1 and words in capsys.readouterr().out


def test_what_may_be_meant_is_only_a_note(capsys):
    check_env.main(["toy_envs:clock", "--env-kwargs", "die_at", "3", "offset", "1000"])
    output = capsys.readouterr().out
    assert all(words in output for words in ("--norm-obs", "terminates at step 3", "actions change nothing"))


def test_the_order_of_a_flat_mask_over_a_dict_is_shown(capsys):
    check_env.main(["toy_envs:named"])
    assert "order of the action space: turn, fire" in capsys.readouterr().out


def test_an_ended_episode_is_never_stepped(capsys):
    check_env.main(["toy_envs:filling"])
    assert "episodes: 1 to 4 steps" in capsys.readouterr().out


def test_an_unknown_id_is_bad_input_and_no_fault():
    with pytest.raises(ValueError, match="nearest are: CartPole-v1"):
        check_env.main(["CartPol-v1"])
