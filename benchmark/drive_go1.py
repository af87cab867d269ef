"""Drive an exported Go1 policy in C MuJoCo, with no JAX. On a real robot, its sensors and motors take MuJoCo's place.

python benchmark/export.py runs/go1 --output go1.onnx --scene go1.mjb
python benchmark/drive_go1.py go1.onnx go1.mjb --command 1 0 0
"""

import argparse
import json

import mujoco
import numpy as np
import onnxruntime


def drive(policy_file: str, scene_file: str, command: list[float], seconds: float) -> np.ndarray:
    """The speeds [steps, 3] that the robot reaches: forward, left, and turning left."""
    policy = onnxruntime.InferenceSession(policy_file)
    about = {name: json.loads(text) for name, text in policy.get_modelmeta().custom_metadata_map.items()}
    default_pose = np.array(about["default_pose"])
    model = mujoco.MjModel.from_binary_path(scene_file)
    data = mujoco.MjData(model)
    mujoco.mj_resetDataKeyframe(model, data, model.key("home").id)
    mujoco.mj_forward(model, data)

    last_action = action_before_last = np.zeros(model.nu)
    speeds = []
    for _ in range(round(seconds / about["control_period"])):
        sensed = {
            "linear_velocity": data.sensor("local_linvel").data,
            "angular_velocity": data.sensor("gyro").data,
            "gravity": data.site("imu").xmat.reshape(3, 3).T @ [0, 0, -1],
            "joint_angles_from_default": data.qpos[7:] - default_pose,
            "joint_velocities": data.qvel[6:],
            "action_before_last": action_before_last,
            "command": command,
        }
        obs = np.concatenate([sensed[name] for name in about["observation"]], dtype=np.float32)
        action_before_last = last_action
        last_action = policy.run(["action"], {"obs": obs[None]})[0][0]
        data.ctrl = default_pose + about["action_scale"] * last_action
        mujoco.mj_step(model, data, nstep=round(about["control_period"] / model.opt.timestep))
        speeds.append([*data.sensor("local_linvel").data[:2], data.sensor("gyro").data[2]])
    return np.array(speeds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("policy", help="the .onnx file")
    parser.add_argument("scene", help="the .mjb file")
    parser.add_argument("--command", type=float, nargs=3, default=[1, 0, 0], metavar=("FORWARD", "LEFT", "TURN"))
    options = parser.parse_args()
    forward, left, turn = drive(options.policy, options.scene, options.command, seconds=10).mean(axis=0)
    print(f"In 10 s it made {forward:.2f} m/s forward, {left:.2f} m/s to the left and {turn:.2f} rad/s of turn.")
