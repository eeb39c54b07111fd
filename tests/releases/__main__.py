"""Records the interface and the checkpoints of the jax_cudnn that is imported."""

import importlib
import json
from pathlib import Path

import numpy as np

import jax_cudnn
from tests.releases import checkpoints, interface

modules = {
    name: interface.describe_module(importlib.import_module(name))
    for name in interface.public_modules()
}
programs = {
    name: interface.describe_parser(interface.parser_of(interface.ROOT / name))
    for name in interface.programs()
}
arrays = {}
for framework, build in checkpoints.FRAMEWORKS.items():
    for layer in checkpoints.LAYERS:
        model = build(layer, seed=0)
        arrays[f"{framework}/{layer}/file"] = np.frombuffer(model.save(), np.uint8)
        arrays[f"{framework}/{layer}/results"] = checkpoints.results_of(model)

folder = Path(__file__).with_name(jax_cudnn.__version__)
folder.mkdir()
text = json.dumps({"modules": modules, "programs": programs}, indent=1)
(folder / "interface.json").write_text(text + "\n", "utf-8")
np.savez_compressed(folder / "checkpoints.npz", **arrays)
