"""Models of phantoms that earlier releases saved. They are never regenerated: every release must agree."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from stored_models import write_weights

from medcls import ImageClassifier
from medcls.data.files import InputError

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def _float32(monkeypatch):
    monkeypatch.setenv("MEDCLS_PRECISION", "float32")


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_model_opens_and_can_be_saved_again(version, tmp_path):
    folder = HERE / f"model_format_{version}"
    expected = pd.read_csv(folder / "expected.csv")
    before = (folder / "model.json").read_bytes()
    migrated = ImageClassifier.load(folder)
    migrated.save(tmp_path)
    for model in (migrated, ImageClassifier.load(tmp_path)):
        table = model.evaluate(folder / "expected.csv").predictions
        assert np.allclose(table.filter(like="p_"), expected.filter(like="p_"), atol=1e-3)
        assert list(table.seen) == [False, True, True]  # new, a training image, a training patient
        assert model.model_.provenance == json.loads(before)["provenance"]
    assert (folder / "model.json").read_bytes() == before


@pytest.mark.parametrize("kind", ["hybrid", "convolutional_probe", "subclasses"])
def test_every_kind_of_model_of_format_2_opens(kind, tmp_path):
    stored = json.loads((HERE / "model_format_2" / f"{kind}.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps(stored["model.json"]))
    write_weights(tmp_path, stored["tensors"])
    files = sorted((HERE / "model_format_2").glob("*.png"))
    assert np.allclose(ImageClassifier.load(tmp_path).predict_proba(files), stored["expected"], atol=1e-3)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format": 99}, "newer medcls"),
        ({"size": 0}, "size is 1 to"),
        ({"size": 2000}, "edited"),
        ({"architecture": "vit_giant_patch14_224"}, "Cannot build"),
        ({"architecture": "resnet18"}, "Cannot build"),
    ],
)
def test_a_description_that_does_not_fit_is_named(changes, cause, tmp_path):
    file = shutil.copytree(HERE / "model_format_1", tmp_path / "model") / "model.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    with pytest.raises(InputError, match=cause):
        ImageClassifier.load(file.parent)
