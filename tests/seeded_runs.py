"""Small seeded fits of every method on phantoms, through the documented interface alone.

`seeded_runs.csv` holds their predictions. After a deliberate change to a method, record them again with
`python tests/seeded_runs.py`.
"""

import os
import tempfile
from pathlib import Path

import pandas as pd
import torch

from medcls import ImageClassifier
from medcls.data.phantoms import mri_phantom, tissue_phantom, write_phantoms

RECORD = Path(__file__).with_suffix(".csv")

PHANTOMS = {
    "scans": (mri_phantom, (96, 96)),
    "tiles": (tissue_phantom, (48, 48)),
    "photographs": (tissue_phantom, (128, 170)),  # large enough to be cut into patches
}

# The name of a run: its phantoms and its settings.
RUNS = {
    "auto": ("scans", {"size": 56, "steps": 4}),
    "attention": ("scans", {"method": "attention", "size": 42, "steps": 2}),
    "tune-top": ("tiles", {"method": "tune-top", "size": 42, "steps": 5}),
    "probe": ("tiles", {"method": "probe", "size": 56, "steps": 1}),
    "finetune": ("photographs", {"method": "finetune", "size": 32, "steps": 16}),
    "transfer": ("tiles", {"method": "transfer", "size": 48, "steps": 6}),
    "baseline": ("scans", {"method": "baseline", "size": 64, "steps": 10}),
    "detrac": ("scans", {"method": "detrac", "size": 64, "steps": 10, "seed": 1}),
    "4s-dt": ("scans", {"method": "4s-dt", "size": 64, "steps": 10}),
    "xdecompo": ("scans", {"method": "xdecompo", "size": 64, "steps": 10}),
    "hybrid": ("photographs", {"method": "hybrid", "size": 32, "steps": 20}),
    "hybrid-transfer": ("tiles", {"method": "hybrid-transfer", "size": 32, "steps": 24}),
}


def predictions(run, folder):
    "The probabilities that `run` gives to its test images."
    phantoms, settings = RUNS[run]
    paint, shape = PHANTOMS[phantoms]
    patients = 6 if phantoms == "photographs" else 12
    data = write_phantoms(folder / "data", paint, ("a", "b", "c"), patients, 2, shape)
    if run.endswith("transfer"):
        source = write_phantoms(folder / "source", paint, ("x", "y"), 6, 2, shape, seed=1)
        settings = settings | {"source": source}
    table = ImageClassifier(**settings).fit(data).predictions_
    return table[["image", "p_a", "p_b", "p_c"]]


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"MEDCLS_CACHE": scratch, "MEDCLS_PRECISION": "float32"}
        tables = [predictions(run, Path(scratch, run)).assign(run=run) for run in RUNS]
    pd.concat(tables).round(5).to_csv(RECORD, index=False)
