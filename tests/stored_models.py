"""Weights for stored models that are too large to commit, made from the names and shapes of their tensors."""

import hashlib
import json
import math

import numpy as np
from safetensors.numpy import save


def write_weights(folder, shapes):
    "Write `model.safetensors`, and put its checksum in the folder's `model.json`."
    generator = np.random.RandomState(0)  # this one never changes between NumPy's releases
    tensors = {}
    for name, shape in sorted(shapes.items()):
        if len(shape) > 1:
            values = generator.normal(size=shape) / math.sqrt(math.prod(shape[1:]))
        else:
            values = generator.uniform(0.5, 1.5, shape) - (0 if name.endswith(("weight", "var")) else 1)
        tensors[name] = np.asarray(values, np.float32 if shape else np.int64)
    weights = save(tensors)
    (folder / "model.safetensors").write_bytes(weights)
    fields = json.loads((folder / "model.json").read_text())
    fields["weights_sha256"] = hashlib.sha256(weights).hexdigest()
    (folder / "model.json").write_text(json.dumps(fields))
