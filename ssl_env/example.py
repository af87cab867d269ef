"""From a tracked frame to a command, with a model exported by `export.py --raw`. Copy this file: it needs no JAX."""

import json

import numpy as np
import onnxruntime

MAX_AGE = 0.1  # seconds; an older frame stops the robot


class Skill:
    def __init__(self, path: str, attacks_negative_x: bool = False):
        self.model = onnxruntime.InferenceSession(path)
        about = {name: json.loads(text) for name, text in self.model.get_modelmeta().custom_metadata_map.items()}
        self.fields = about["inputs"]
        self.stop = dict.fromkeys(about["command"], 0.0)
        self.side = -1.0 if attacks_negative_x else 1.0
        self.shapes = {x.name: (1, *x.shape[1:]) for x in self.model.get_inputs()}
        self.reset()

    def reset(self) -> None:
        """Call this when the skill takes over a robot."""
        self.kept = {
            x: np.zeros(shape, np.float32) for x, shape in self.shapes.items() if x in ("recent_commands", "memory")
        }

    def seen(self, field: str, value: float) -> float:
        """The other team's view is the field turned by half a turn."""
        if field == "heading":
            return value + np.pi * (self.side < 0)
        return value * self.side if field in ("x", "y", "vx", "vy") else value

    def command(self, frame: dict[str, dict[str, float]], age: float) -> dict[str, float]:
        """Call this every 25 ms. A frame is like {"ball": {"x": 1.0, ...}, ...}, and was taken `age` seconds ago."""
        inputs = dict(self.kept)
        for name in self.shapes.keys() - self.kept.keys():
            values = [self.seen(field, frame.get(name, {}).get(field, np.nan)) for field in self.fields[name]]
            inputs[name] = np.array([values], np.float32)
        command, *kept = self.model.run(["command", *(f"next_{name}" for name in self.kept)], inputs)
        if not (0 <= age <= MAX_AGE and all(np.isfinite(x).all() for x in [command, *inputs.values()])):
            self.reset()
            return dict(self.stop)
        self.kept = dict(zip(self.kept, kept, strict=True))
        return dict(zip(self.stop, command[0].tolist(), strict=True))
