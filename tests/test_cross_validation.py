"""`--cv`, and one call for each patient."""

import shutil

import numpy as np
import pandas as pd
import pytest

from medcls import ImageClassifier
from medcls.data.files import InputError
from medcls.data.phantoms import tissue_phantom, write_phantoms
from medcls.own.comparing import compare_methods


@pytest.fixture(scope="module")
def tiles(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiles")
    write_phantoms(folder, tissue_phantom, ("a", "b", "c"), patients=6, images=2, shape=(32, 32))
    table = pd.read_csv(folder / "manifest.csv").drop(columns=["mask", "split", "subclass"])
    table.to_csv(folder / "manifest.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def quick(tiny_transformer):
    return tiny_transformer | {"method": "blend", "steps": 2}


@pytest.fixture(scope="module")
def folded(tiles, quick):
    return ImageClassifier(**quick).fit(tiles, cv=True)


def test_every_image_is_tested_once_and_the_model_learns_from_all(folded, tiles):
    given = pd.read_csv(tiles / "manifest.csv")
    assert list(folded.predictions_.image) == list(given.index)
    assert list(folded.predictions_.fold) == list(given.fold)
    assert len(folded.model_.seen.signatures) == len(given)
    assert folded.model_.classifier.config.temperature != 1
    assert folded.metrics_["accuracy"]["value"] > 60


def test_a_folds_labels_have_no_say_in_its_predictions(folded, tiles, quick):
    table = pd.read_csv(tiles / "manifest.csv")
    tested = table.fold == 0
    table.loc[tested, "label"] = table.label.map({"a": "b", "b": "c", "c": "a"})
    table.to_csv(tiles / "wrong.csv", index=False)
    misled = ImageClassifier(**quick).fit(tiles / "wrong.csv", cv=True)
    before, after = (each.predictions_.filter(regex="^p_") for each in (folded, misled))
    np.testing.assert_allclose(after[tested], before[tested], atol=1e-4)
    assert not np.allclose(after[~tested], before[~tested], atol=0.01)


def test_a_method_that_is_trained_whole_draws_its_own_folds(medcls, tiles, tiny, tmp_path, capsys):
    options = ["--backbone", tiny["backbone"], "--weights", tiny["weights"], "--size", 32, "--steps", 2]
    assert medcls("fit", tiles, "--cv", "--column", "fold=", *options, "--out", tmp_path / "m") is None
    calls = pd.read_csv(tmp_path / "m-details" / "predictions.csv")
    assert calls.fold.nunique() == 5
    assert calls.groupby("patient").fold.nunique().max() == 1
    assert "not both" in medcls("fit", tiles, "--cv", "--fold", 1, "--out", tmp_path / "other")


def test_a_comparison_pools_its_folds(tiles, tiny_transformer):
    report, predictions = compare_methods(tiles, ["probe", "attention"], cv=True, **tiny_transformer, steps=1)
    assert predictions.groupby("method").image.nunique().to_dict() == {"attention": 36, "probe": 36}
    assert any("best plain method" in finding for finding in report.findings)


def test_patients_are_scored_only_where_each_has_one_label(folded, tiles, quick):
    calls = folded.predictions_.groupby("patient")
    pooled = calls[["p_a", "p_b", "p_c"]].mean().idxmax(axis=1).str.removeprefix("p_")
    expected = 100 * (pooled == calls.label.first().astype(str)).mean()
    assert folded.metrics_["by patient"]["accuracy"]["value"] == pytest.approx(expected)

    table = pd.read_csv(tiles / "manifest.csv")
    table.assign(patient=table.patient.str[2:]).to_csv(tiles / "mixed.csv", index=False)
    assert "by patient" not in ImageClassifier(**quick).fit(tiles / "mixed.csv").metrics_


def test_predict_by_patient_is_the_mean_of_their_images(medcls, folded, tiles, tmp_path):
    folded.save(tmp_path / "model")
    table = pd.read_csv(tiles / "manifest.csv")
    for row in table.itertuples():
        (tmp_path / "new" / row.patient).mkdir(parents=True, exist_ok=True)
        shutil.copy(tiles / row.path, tmp_path / "new" / row.patient)
    expected = pd.DataFrame(folded.predict_proba(tiles / "manifest.csv")).groupby(table.patient).mean()

    for source in (tiles, tiles / "manifest.csv", tmp_path / "new"):
        out = tmp_path / "calls.csv"
        assert medcls("predict", tmp_path / "model", source, "--by", "patient", "--out", out) is None
        calls = pd.read_csv(out, index_col="patient").sort_index()
        assert list(calls.columns) == ["images", "label", "p_a", "p_b", "p_c"]
        np.testing.assert_allclose(calls.filter(regex="^p_"), expected, atol=0.02)
    assert list(folded.predict_patients(tmp_path / "new").label) == list(calls.label)
    with pytest.raises(InputError, match="Cannot tell the patient"):
        folded.predict_patients(tiles / "a")
