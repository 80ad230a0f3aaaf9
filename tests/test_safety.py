"""Nothing is lost or leaked, and no figure is false."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from formats import picture, save
from PIL import Image

from medcls import ImageClassifier
from medcls.data.files import InputError
from medcls.data.phantoms import write_phantoms
from medcls.data.preprocessing import Preprocessing
from medcls.own.assessment import assess, patient_results
from medcls.stats.predictions import prediction_table


def numbered(folder, seed, first=1):
    "Phantoms whose patients are numbered from `first`."
    table = pd.read_csv(write_phantoms(folder, patients=4, images=2, seed=seed) / "manifest.csv")
    table = table[["path", "label"]].assign(patient=first + pd.factorize(table.patient)[0])
    table.to_csv(folder / "manifest.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def fitted(tiny, tmp_path_factory):
    return ImageClassifier(**tiny, size=32, steps=2).fit(numbered(tmp_path_factory.mktemp("data"), seed=1))


@pytest.fixture
def model(fitted, tmp_path):
    fitted.save(tmp_path / "model")
    return tmp_path / "model"


def test_a_shared_model_holds_nothing_of_the_ids(fitted, model, tiny, tmp_path):
    renumbered = numbered(tmp_path / "data", seed=1, first=1)
    table = pd.read_csv(renumbered / "manifest.csv")
    table.assign(patient="48" + table.patient.astype(str)).to_csv(renumbered / "manifest.csv", index=False)
    ImageClassifier(**tiny, size=32, steps=2).fit(renumbered).save(tmp_path / "other")
    first, second = (
        json.loads((folder / "model.json").read_text()) for folder in (model, tmp_path / "other")
    )
    for fields in (first, second):
        fields["provenance"] = fields["provenance"]["data hash"]
    assert first == second  # the weights' checksum included

    shutil.rmtree(tmp_path / "model-details")
    report = ImageClassifier.load(model).evaluate(numbered(tmp_path / "new", seed=2, first=5)).report
    assert any("Could not check for training patients" in finding for finding in report.findings)


def test_two_collections_may_both_number_from_one(medcls, model, tmp_path):
    other = numbered(tmp_path / "other", seed=2)
    assert ImageClassifier.load(model).evaluate(other).metrics["images"] == 24
    assert (
        ImageClassifier.load(model).evaluate(numbered(tmp_path / "gaps", 3, first=3)).metrics["images"] == 24
    )
    assert "every image or patient" in medcls(
        "evaluate", model, other, "--same-patients", "--out", tmp_path / "e"
    )


def test_evaluate_recognises_moved_copies(fitted, model, tmp_path):
    source = Image.open(fitted.data_.manifest.path[0])
    copies = [source.transpose(Image.Transpose.ROTATE_90), source.rotate(9, Image.Resampling.BILINEAR)]
    copies += [source.crop((6, 4, 92, 90)), Image.fromarray(picture(0))]
    for number, copy in enumerate(copies):
        save(tmp_path / f"new/ring/{number}.png", np.array(copy))
    assert list(ImageClassifier.load(model).evaluate(tmp_path / "new").predictions.seen) == [1, 1, 1, 0]


@pytest.mark.parametrize(("command", "out"), [("predict", "calls.csv"), ("explain", "heat")])
def test_a_mistyped_path_keeps_earlier_results(command, out, medcls, model, scans, tmp_path):
    def results():
        return {path: path.read_bytes() for path in tmp_path.rglob("*.csv")}

    image = scans / "ring/0-0.png"
    assert medcls(command, model, image, scans / "ring/0-1.png", "--out", tmp_path / out) is None
    before = results()
    (tmp_path / "bad.png").write_text("no picture")
    for paths in ([tmp_path / "rnig"], [image, tmp_path / "rnig"], [tmp_path / "bad.png"]):
        assert paths[-1].name in medcls(command, model, *paths, "--out", tmp_path / out)
    assert results() == before


@pytest.mark.parametrize("renames", range(8))
def test_a_kill_while_overwriting_leaves_a_model(renames, model, scans, tmp_path, monkeypatch):
    other = ImageClassifier.load(Path(__file__).parent / "model_format_1")
    allowed = iter(range(renames))

    def dying(move):
        def moved(*arguments):
            if next(allowed, None) is None:
                raise KeyboardInterrupt
            move(*arguments)

        return moved

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(os, "rename", dying(os.rename))
        patched.setattr(os, "replace", dying(os.replace))
        other.save(model, overwrite=True)
    assert ImageClassifier.load(model).predict_proba(scans / "ring/0-0.png").shape == (1, 3)
    other.save(model, overwrite=True)
    assert not list(model.glob(".*"))


def test_saving_a_loaded_model_keeps_its_reports(model, tmp_path):
    def files(folder):
        paths = [*folder.rglob("*.*"), *folder.with_name(f"{folder.name}-details").rglob("*.*")]
        return sorted((path.name, path.stat().st_size) for path in paths if path.name != "contents.json")

    before = files(model)
    ImageClassifier.load(model).save(tmp_path / "copy")
    ImageClassifier.load(model).save(model, overwrite=True)
    assert files(model) == files(tmp_path / "copy") == before


def test_nothing_else_is_written_into_a_model(medcls, model, scans):
    assert "for sharing" in medcls("predict", model, scans, "--out", model / "calls.csv")
    assert "for sharing" in medcls("evaluate", model, scans, "--out", model / "results")
    assert "another result" in medcls("export", model, "--out", model / "model.safetensors", "--overwrite")


def test_a_bad_output_is_refused_before_any_work(medcls, model, scans, tmp_path, monkeypatch):
    monkeypatch.setattr("medcls.own.preparing.scan_files", None)
    (tmp_path / "file").touch()
    for command in ("fit", "compare"):
        assert "Cannot write" in medcls(command, scans, "--out", tmp_path / "file" / "out")
        assert "outside your images" in medcls(command, scans / "manifest.csv", "--out", scans / "out")
    assert "outside your images" in medcls("predict", model, scans, "--out", scans / "ring" / "calls.csv")


@pytest.mark.parametrize(
    "edit",
    [
        {"preprocessing": {"size": 2000, "grid": [60, 60]}},
        {"preprocessing": {"size": 64}},
        {"classes": ["solid", "ring", "striped"]},
        {"encoder": "vit_giant_patch14_224"},
        {"format": 2},
    ],
)
def test_an_edited_description_is_named(edit, model):
    file = model / "model.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | edit))
    with pytest.raises(InputError, match=r"model\.json"):
        ImageClassifier.load(model)


def test_mistakes_get_messages(medcls, model, scans, tmp_path, fresh_cache, monkeypatch):
    with pytest.raises(InputError, match="no model yet"):
        ImageClassifier().predict(scans)
    with monkeypatch.context() as patched:
        patched.setenv("MEDCLS_DEVICE", "gpu")
        assert "MEDCLS_DEVICE" in medcls("predict", model, scans, "--out", tmp_path / "calls.csv")

    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("medcls.compute.entries.pickle.dumps", full)
    assert "MEDCLS_CACHE" in medcls("audit", scans, "--out", tmp_path / "audit")


def predictions(labels, probabilities, patients):
    rows = pd.DataFrame({"path": "", "label": labels, "patient": patients, "group": patients})
    return prediction_table(rows, np.array(probabilities))


@pytest.fixture
def metrics(monkeypatch):
    monkeypatch.setattr("medcls.own.assessment.stored_picture", lambda *_: np.zeros((8, 8, 3)))
    return lambda table, positive=None: (
        assess("", table, "by patient", [], Preprocessing(8), positive).metrics
    )


def test_binary_figures_are_the_positive_classs(metrics):
    labels = pd.Categorical(["cancer", "normal"]).repeat(11)
    table = predictions(labels, [[0.9, 0.1]] * 7 + [[0.2, 0.8]] * 15, list(map(str, range(22))))
    found = metrics(table)
    assert [round(found[name]["value"], 1) for name in ("sensitivity", "specificity")] == [63.6, 100]
    assert (found["positive class"], found["patients"], found["majority baseline"]) == ("cancer", 22, 50)
    assert found["specificity"]["low"] < 75 and found["balanced accuracy"]["of"] == "macro average"
    assert metrics(table[11:], "Normal")["balanced accuracy"]["value"] is None


def test_five_hundred_classes_get_a_report(metrics):
    rng = np.random.default_rng(0)
    table = predictions(pd.Categorical(range(500)).rename_categories(str), rng.dirichlet([1] * 500, 500), "")
    assert metrics(table.assign(group=range(500)))["accuracy"]["high"] < 3


def test_a_pooled_call_knows_neither_the_label_nor_the_group():
    table = predictions(
        pd.Categorical(list("abb")), [[0.6, 0.4], [0.1, 0.9], [0.2, 0.8]], ["Ann", "Ann", "Bo"]
    )
    found = patient_results(table.assign(group="patient Bo"))
    assert found[["patient", "label", "predicted"]].to_numpy().tolist() == [
        ["Ann", "a, b", "b"],
        ["Bo", "b", "b"],
    ]


def test_auto_and_finetune_are_two_rows(medcls, scans, tiny, tmp_path):
    settings = ["--backbone", tiny["backbone"], "--weights", tiny["weights"], "--size", 32, "--steps", 1]
    assert medcls("compare", scans, "--methods", "auto", "finetune", *settings, "--out", tmp_path) is None
    assert list(pd.read_csv(tmp_path / "tables" / "accuracy.csv").method) == ["auto", "finetune"]
