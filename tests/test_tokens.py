"""The methods on stored tokens: attention, tuning the top, and their blend."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from medcls import ImageClassifier
from medcls.data.files import InputError


def fit_table(table, scans, tmp_path, **settings):
    located = {name: [each and scans / each for each in table[name]] for name in ("path", "mask")}
    table.assign(**located).to_csv(tmp_path / "data.csv", index=False)
    return ImageClassifier(**settings).fit(tmp_path / "data.csv")


@pytest.fixture
def table(scans):
    return pd.read_csv(scans / "manifest.csv")


@pytest.mark.parametrize(("method", "steps"), [("attention", 1), ("tune-top", 8), ("blend", 14)])
def test_the_saved_model_is_the_one_that_was_scored(method, steps, table, scans, tiny_transformer, tmp_path):
    fitted = fit_table(table, scans, tmp_path, method=method, steps=steps, **tiny_transformer)
    fitted.save(tmp_path / "model")
    loaded = ImageClassifier.load(tmp_path / "model")
    scored = fitted.predictions_
    np.testing.assert_allclose(loaded.predict_proba(scored.path), scored.filter(regex="^p_"), atol=0.05)
    assert loaded.explain(scored.path[:2]).shape == (2, 64, 64)
    assert loaded.get_params()["method"] == method


def test_a_few_masks_teach_it_where_to_look_and_none_is_needed_to_predict(table, scans, tmp_path):
    outlined = table.patient.isin(["ring-2", "solid-3", "striped-4"]) | (table.split == "test")
    table = table.assign(mask=table["mask"].where(outlined, ""))[::2]
    fitted = fit_table(table, scans, tmp_path, method="attention", size=70, steps=4)
    assert fitted.metrics_["pointing"]["value"] > 70

    tested = table[table.split == "test"]
    heat = fitted.explain([np.asarray(Image.open(scans / path)) for path in tested.path])
    masks = [np.asarray(Image.open(scans / path).resize((70, 70))) for path in tested["mask"]]
    assert np.mean([mask.flat[each.argmax()] > 0 for mask, each in zip(masks, heat, strict=True)]) > 0.7


def test_the_masks_of_test_images_teach_nothing(table, scans, tiny_transformer, tmp_path):
    settings = {"method": "attention", "steps": 1, **tiny_transformer}
    only_tested = table.assign(mask=table["mask"].where(table.split == "test", ""))
    with_them = fit_table(only_tested, scans, tmp_path, **settings).predictions_
    without = fit_table(table.assign(mask=""), scans, tmp_path, **settings).predictions_
    np.testing.assert_allclose(with_them.p_ring, without.p_ring, atol=1e-5)


def test_empty_masks_leave_the_labels_to_teach(table, scans, tiny_transformer, tmp_path):
    Image.new("L", (96, 96)).save(tmp_path / "empty.png")
    table = table.assign(mask=str(tmp_path / "empty.png"))
    fitted = fit_table(table, scans, tmp_path, method="attention", steps=1, **tiny_transformer)
    assert fitted.model_.classifier.config.encoder.readers == ("attention",)
    assert "pointing" not in fitted.metrics_
    assert "144 masks of 144 outlined nothing." in fitted.report_.findings


def test_a_mask_that_cannot_be_used_is_named(table, scans, tiny_transformer, tmp_path):
    Image.new("L", (200, 96), 255).save(tmp_path / "wide.png")
    (tmp_path / "cut.png").write_bytes((scans / table["mask"][0]).read_bytes()[:-60])
    for name, cause in {"wide.png": "not its image's shape", "cut.png": "That is a mask"}.items():
        table.loc[0, "mask"] = str(tmp_path / name)
        with pytest.raises(InputError, match=f"{name}.*{cause}"):
            fit_table(table, scans, tmp_path, method="attention", steps=1, **tiny_transformer)


def test_a_convolutional_backbone_is_refused(scans, tiny):
    with pytest.raises(InputError, match="plain vision transformer"):
        ImageClassifier("attention", **tiny, size=32, steps=1).fit(scans)
