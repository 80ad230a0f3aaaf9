"""No change to the code moves a method's predictions by accident."""

import numpy as np
import pandas as pd
import pytest
from seeded_runs import RECORD, RUNS, predictions

# Processors round differently and training compounds that: an AMD and an Intel one differ by up to 0.052.
TOLERANCE = 0.1


@pytest.mark.parametrize("run", RUNS)
def test_a_seeded_run_gives_the_recorded_predictions(run, tmp_path, monkeypatch):
    monkeypatch.setenv("MEDCLS_DEVICE", "cpu")
    monkeypatch.setenv("MEDCLS_PRECISION", "float32")
    recorded = pd.read_csv(RECORD).query("run == @run").drop(columns="run")
    np.testing.assert_allclose(predictions(run, tmp_path), recorded, atol=TOLERANCE)
