"""Play a Go1 run's greedy policy where it never trained: in EnvPool's port of the task, on C MuJoCo.

pip install envpool==1.2.5
python benchmark/go1_judge.py runs/go1
"""

from collections.abc import Callable

import envpool
import numpy as np
from nnx_rl.cli import new_parser, run_tool, user_path
from nnx_rl.scripts import script_of

EPISODES = 32
TRUE_SPEED = slice(57, 59)  # in privileged_state
COMMANDED_SPEED = slice(45, 47)  # in state


def judge(act: Callable, seed: int) -> tuple[float, float]:
    """The mean return, and the mean error of the speed in m/s."""
    envs = envpool.make("Go1JoystickFlatTerrain-v1", env_type="gymnasium", num_envs=EPISODES, seed=seed, num_threads=1)
    obs, _ = envs.reset()
    returns = np.zeros(EPISODES)
    playing = np.ones(EPISODES, bool)
    errors: list[float] = []
    while playing.any():
        obs, reward, terminated, truncated, _ = envs.step(act(np.float32(obs["state"])).astype(np.float64))
        returns += playing * reward
        gap = obs["privileged_state"][:, TRUE_SPEED] - obs["state"][:, COMMANDED_SPEED]
        errors.extend(np.linalg.norm(gap, axis=1)[playing])
        playing &= ~(terminated | truncated)
    return returns.mean(), float(np.mean(errors))


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("run_dir", type=user_path)
    parser.add_argument("--seed", type=int, default=1, help="of the episodes; default 1")
    options = parser.parse_args()
    mean_return, error = judge(script_of(options.run_dir).load_policy(options.run_dir), options.seed)
    print(f"Return {mean_return:.2f}, speed error {error:.3f} m/s")


if __name__ == "__main__":
    run_tool(main)
