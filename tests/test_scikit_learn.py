"""`ImageClassifier` among scikit-learn's tools."""

import pickle

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from sklearn.base import is_classifier
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from medcls import ImageClassifier
from medcls.data.files import InputError
from medcls.data.phantoms import phantom_manifest, tissue_phantom


@pytest.fixture(scope="module")
def rows():
    return phantom_manifest(tissue_phantom, classes=("a", "b"), patients=6, images=2, shape=(32, 32))


@pytest.fixture
def model(tiny_transformer):
    return ImageClassifier("probe", **tiny_transformer, steps=1)


def test_paths_tables_arrays_and_pictures_give_one_model(model, rows, tmp_path):
    pictures = [Image.open(path) for path in rows.path]
    forms = [list(rows.path), rows[["path"]], np.stack(pictures), pictures]
    found = [model.fit(X, rows.label, groups=rows.patient).predict_proba(X) for X in forms]
    for other in found[1:]:
        np.testing.assert_allclose(other, found[0], atol=1e-5)
    assert model.metrics_["patients"] == model.metrics_["groups"]
    model.save(tmp_path / "model")  # after the pictures' files are gone
    assert list(ImageClassifier.load(tmp_path / "model").predict(pictures)) == list(model.predict(pictures))


def test_classes_keep_their_type_and_order(model, rows, tmp_path):
    y = np.where(rows.label == "a", 10, 2)
    model.fit(rows.path, y)
    assert is_classifier(model)
    assert list(model.classes_) == [2, 10]
    assert model.score(rows.path, y) > 0.8
    assert pickle.loads(pickle.dumps(model)).score(rows.path, y) > 0.8
    model.save(tmp_path / "model")
    assert ImageClassifier.load(tmp_path / "model").score(rows.path, y) > 0.8


def test_it_works_in_a_search_over_a_pipeline(model, rows):
    pipeline = make_pipeline(FunctionTransformer(lambda table: table[["path", "patient"]]), model)
    grid = {"imageclassifier__seed": [0, 1]}
    folds = GroupKFold(2)
    search = GridSearchCV(pipeline, grid, cv=folds, scoring="roc_auc", error_score="raise")
    assert search.fit(rows, rows.label, groups=rows.patient).best_score_ > 0.7
    scores = cross_val_score(model, rows.path, rows.label, groups=rows.patient, cv=folds, error_score="raise")
    assert scores.mean() > 0.6


def test_a_number_after_a_folder_is_still_its_fold(model, scans):
    tested = model.fit(scans, 1).predictions_
    assert set(pd.read_csv(scans / "manifest.csv").fold[tested.image]) == {1}


def test_what_does_not_fit_together_is_named(model, rows, scans):
    with pytest.raises(InputError, match="X has 24 images, but `y`"):
        model.fit(rows.path, rows.label[:5])
    with pytest.raises(InputError, match="needs a label"):
        model.fit(rows.path)
    with pytest.raises(InputError, match="its own labels"):
        model.fit(scans, rows.label)
    with pytest.raises(InputError, match="no column 'path'"):
        model.fit(rows[["patient", "fold"]], rows.label)
