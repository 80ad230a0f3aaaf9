"""The commands on a user's own images, end to end."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from formats import write_dicom
from PIL import Image
from sklearn.base import clone

from medcls import ImageClassifier
from medcls.data.files import InputError
from medcls.data.groups import describe_grouping
from medcls.data.intensity import Intensity
from medcls.data.manifests import read_manifest
from medcls.data.phantoms import mri_phantom, tissue_phantom, write_phantoms
from medcls.data.preprocessing import Preprocessing
from medcls.methods.options import Options
from medcls.methods.registry import EXTRAS, method_names, users_of
from medcls.own.preparing import prepare_data


@pytest.fixture(scope="module")
def model(scans, tiny, tmp_path_factory):
    ImageClassifier(**tiny, size=64, steps=160).fit(scans).save(folder := tmp_path_factory.mktemp("model"))
    return folder


@pytest.fixture
def quick(tiny):
    return ["--backbone", tiny["backbone"], "--weights", tiny["weights"], "--size", 64, "--steps", 4]


def test_audit(medcls, scans, tmp_path):
    data = shutil.copytree(scans, tmp_path / "data")
    shutil.copy(data / "ring/0-0.png", data / "ring/0-1.png")
    Image.open(data / "ring/1-0.png").resize((150, 150)).save(data / "solid/2-0.png", "jpeg", quality=80)
    Image.new("L", (9, 9), 200).save(data / "ring/4-0.png")
    (data / "ring/5-0.png").write_bytes(b"\x89PNG")
    table = pd.read_csv(data / "manifest.csv")
    table.loc[table.path == "striped/2-3.png", "split"] = "test"
    table.drop(columns="fold").to_csv(data / "manifest.csv", index=False)
    assert medcls("audit", data, "--out", tmp_path / "out") is None
    found = pd.read_csv(tmp_path / "out" / "audit.csv")
    assert {(Path(row.path).relative_to(data).as_posix(), row.problem) for row in found.itertuples()} == {
        ("ring/0-1.png", "exact duplicate"),
        ("solid/2-0.png", "near duplicate"),
        ("solid/2-0.png", "duplicate with another label"),
        ("solid/2-0.png", "duplicate crosses splits"),
        ("ring/4-0.png", "blank"),
        ("ring/5-0.png", "unreadable"),
        ("striped/2-3.png", "patient crosses splits"),
    }
    assert (tmp_path / "out" / "contact_sheet.png").exists()
    assert "5-0.png" in medcls("fit", data, "--out", tmp_path / "model")


def test_dicom_patients_and_copies_stay_together(tmp_path):
    rng = np.random.default_rng(0)
    for kind, patient, number in np.ndindex(2, 6, 3):
        pixels = mri_phantom(kind, 0, rng)[0]
        for top in ("dicom", "copies"):
            (tmp_path / top / str(kind)).mkdir(parents=True, exist_ok=True)
        write_dicom(tmp_path / f"dicom/{kind}/IM{patient}{number}", pixels, PatientID=f"{kind}-{patient}")
        for suffix in ("png", "jpg"):
            Image.fromarray(pixels).save(tmp_path / f"copies/{kind}/{patient}{number}.{suffix}")
    split = prepare_data(tmp_path / "dicom", [Options()]).split
    assert describe_grouping(split.train) == "by patient"
    assert not set(split.train.patient) & set(split.val.patient)
    split = prepare_data(tmp_path / "copies", [Options()]).split
    assert "no patients are named" in describe_grouping(split.train)
    assert not {p.with_suffix("") for p in split.train.path} & {p.with_suffix("") for p in split.val.path}


@pytest.mark.parametrize(
    ("rows", "cause"),
    [("label == 'ring'", "one class only"), ("patient.str.endswith('-2')", "Too few patients")],
)
def test_too_little_data(medcls, scans, rows, cause, tmp_path):
    table = pd.read_csv(scans / "manifest.csv").query(rows)
    table.assign(path=[scans / p for p in table.path]).to_csv(tmp_path / "few.csv", index=False)
    assert cause in medcls("fit", tmp_path / "few.csv", "--out", tmp_path / "model")


def test_fit_keeps_text_as_text_and_patients_private(medcls, quick, tmp_path):
    data = write_phantoms(tmp_path / "da ta", classes=("=1+1", "<i>глиома $x_{$", "NA"), patients=6, images=2)
    before = {path: path.stat().st_mtime_ns for path in data.rglob("*")}
    out = tmp_path / "model"
    assert medcls("fit", data, "--out", out, *quick) is None
    assert {path: path.stat().st_mtime_ns for path in data.rglob("*")} == before
    assert not any(b"NA-0" in p.read_bytes() or b"NA-2" in p.read_bytes() for p in out.rglob("*.*"))
    assert "research use only" in (out / "MODEL_CARD.md").read_text()
    page = (tmp_path / "model-details" / "report.html").read_text()
    assert "NA-0" in page and "<i>" not in page
    assert "\n'=1+1," in (out / "tables" / "split.csv").read_text()
    assert "holds a model already" in medcls("fit", data, "--out", out, *quick)
    assert medcls("fit", data, "--out", out, "--overwrite", *quick) is None


@pytest.mark.parametrize("method", ["finetune", "probe"])
def test_test_images_influence_no_model(method, scans, tiny, tmp_path):
    data = shutil.copytree(scans, tmp_path / "data")
    for i, path in enumerate(read_manifest(data).query("split == 'test'").path):
        Image.fromarray(tissue_phantom(1, 0, np.random.default_rng(i), (300, 300))[0]).save(path)
    first, second = (
        ImageClassifier(method, **tiny, size=64, steps=4).fit(folder) for folder in (scans, data)
    )
    assert np.array_equal(first.predict_proba(scans / "ring"), second.predict_proba(scans / "ring"))


def test_a_probe_never_learns_from_a_given_val_split_and_reports_the_saved_model(scans, tiny, tmp_path):
    table = pd.read_csv(scans / "manifest.csv")
    table = table.assign(path=[scans / p for p in table.path], split=table.split.replace("test", "val"))

    def probe(rows):
        rows.to_csv(tmp_path / "data.csv", index=False)
        return ImageClassifier("probe", **tiny, size=64, steps=5).fit(tmp_path / "data.csv")

    mislabelled = table.assign(label=table.label.where(table.split == "train", "ring"))
    assert probe(table).model_.classifier.head.weight.equal(probe(mislabelled).model_.classifier.head.weight)

    fitted = probe(table.drop(columns="split"))
    reported = fitted.predictions_
    assert np.allclose(fitted.predict_proba(reported.path), reported.filter(like="p_"), atol=0.02)


def test_a_time_budget_becomes_steps_that_repeat_the_run(scans, tiny, tmp_path, monkeypatch):
    timed = ImageClassifier(**tiny, size=64, minutes=0.01).fit(scans)
    steps = timed.model_.provenance["settings"]["steps"]
    monkeypatch.setenv("MEDCLS_CACHE", str(tmp_path))
    again = clone(timed).set_params(steps=steps, minutes=99).fit(scans)
    assert again.predictions_.equals(timed.predictions_)


@pytest.mark.parametrize("method", method_names())
def test_every_method_fits_saves_and_explains(method, tiny, tiny_transformer, tmp_path):
    large = method in ("finetune", "hybrid")  # these are cut into patches
    data = write_phantoms(tmp_path / "d", tissue_phantom, ("a", "b"), 6, 2, (192, 256) if large else (48, 48))
    other = write_phantoms(tmp_path / "o", tissue_phantom, ("x", "y", "z"), 4, 2, (48, 48), seed=1)
    shutil.copy(data / "a/0-0.png", other / "x/0-0.png")  # a test image
    extra = {option: other for option in EXTRAS if method in users_of(option)}
    backbone = tiny_transformer if method in ("blend", "attention", "tune-top") else tiny
    fitted = ImageClassifier(method, **backbone | {"size": 48}, **extra, steps=4).fit(data)
    assert bool(extra) == any("1 extra images were left out" in note for note in fitted.report_.findings)
    fitted.save(tmp_path / "model")
    loaded, files = ImageClassifier.load(tmp_path / "model"), list(fitted.predictions_.path)
    assert np.allclose(loaded.predict_proba(files), fitted.predictions_.filter(like="p_"), atol=1e-3)
    heat = loaded.explain(files[:2])
    assert heat.shape == ((2, 144, 192) if large else (2, 48, 48)) and np.isfinite(heat).all()


def test_the_preprocessing_is_chosen_printed_overridden_and_saved(medcls, quick, tmp_path, capsys):
    data = write_phantoms(tmp_path / "d", tissue_phantom, ("a", "b"), 6, 1, (256, 340))
    assert medcls("fit", data, "--out", tmp_path / "chosen", *quick) is None
    assert (
        "histology, intensities as saved, resized and padded to 256 × 192 px, cut into 12"
        in capsys.readouterr().out
    )
    assert ImageClassifier.load(tmp_path / "chosen").preprocessing_ == Preprocessing(
        64, (3, 4), "histology", aspect="pad"
    )

    told = ["--modality", "scan", "--no-flip", "--aspect", "stretch", "--intensity", "-160,240"]
    assert medcls("fit", data, "--out", tmp_path / "told", *told, *quick) is None
    told = ImageClassifier.load(tmp_path / "told")
    assert told.preprocessing_ == Preprocessing(
        64, modality="scan", flips=False, intensity=Intensity("shared", -160, 240)
    )
    assert not told.model_.classifier.config.mirror


def test_left_and_right_can_be_learned(tiny, tmp_path):
    rng = np.random.default_rng(0)
    for side, number in np.ndindex(2, 30):
        pixels = rng.integers(60, size=(32, 32), dtype=np.uint8)
        pixels[:, :16] += 150
        (tmp_path / str(side)).mkdir(exist_ok=True)
        Image.fromarray(pixels[:, ::-1] if side else pixels).save(tmp_path / f"{side}/{number}.png")
    fitted = ImageClassifier("finetune", **tiny, size=32, steps=40).fit(tmp_path)
    assert fitted.metrics_["accuracy"]["value"] == 100


def test_predict_finishes_the_other_files(medcls, model, scans, tmp_path):
    (tmp_path / "cut.png").write_bytes((scans / "ring/0-0.png").read_bytes()[:500])
    paths, out = [scans / "ring", tmp_path / "cut.png", tmp_path / "absent.png"], tmp_path / "p.csv"
    message = medcls("predict", model, *paths, "--out", out)
    assert "cut.png" in message and "absent.png" in message
    table = pd.read_csv(out)
    assert list(table) == ["path", "label", "p_ring", "p_solid", "p_striped"] and len(table) == 48
    assert (table.label == "ring").mean() > 0.7
    assert "would be lost" in medcls("predict", model, scans / "ring", "--out", scans / "manifest.csv")
    assert medcls("predict", model, scans / "ring", "--out", tmp_path / "e.csv", "--embeddings") is None
    assert pd.read_csv(tmp_path / "e.csv").filter(regex="^e_").shape == (48, 256)
    assert "cut.png" in medcls("explain", model, *paths, "--out", tmp_path / "heat")
    assert len(list((tmp_path / "heat").glob("*.png"))) == 48


def test_predict_needs_no_plotting_or_statistics_library(model, scans, tmp_path):
    code = (
        "import sys, medcls.cli; medcls.cli.main(); assert not {'matplotlib', 'sklearn'} & set(sys.modules)"
    )
    command = [sys.executable, "-c", code, "predict", model, scans / "ring", "--out", tmp_path / "p.csv"]
    assert subprocess.run(command).returncode == 0 and len(pd.read_csv(tmp_path / "p.csv")) == 48


def test_predicting_keeps_the_order_and_the_threads(model, scans):
    loaded, files = ImageClassifier.load(model), list(read_manifest(scans).path)
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        together = loaded.predict_proba(files)
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
    assert np.allclose(together[::29], [loaded.predict_proba(file)[0] for file in files[::29]], atol=0.02)


def test_evaluate_leaves_out_what_the_model_has_seen(medcls, model, scans, tmp_path):
    assert medcls("evaluate", model, scans, "--out", tmp_path / "all") is None
    metrics = json.loads((tmp_path / "all" / "metrics.json").read_text())
    assert (metrics["images"], metrics["seen images left out"]) == (48, 96)
    assert "holds a model" in medcls("evaluate", model, scans, "--out", model)

    # A renamed JPEG of a training image, a new image of a training patient, and a new patient.
    Image.open(scans / "ring/2-0.png").save(tmp_path / "a.jpg", quality=85)
    for seed, name in enumerate("bc", 10):
        Image.fromarray(mri_phantom(2, 0, np.random.default_rng(seed))[0]).save(tmp_path / f"{name}.png")
    (tmp_path / "new.csv").write_text(
        "path,label,patient\na.jpg,ring,\nb.png,Striped,striped-3\nc.png,Striped,9"
    )
    loaded = ImageClassifier.load(model)
    _, metrics, table = loaded.evaluate(tmp_path / "new.csv")
    assert list(table.seen) == [True, True, False] and list(table.label) == ["ring", "striped", "striped"]
    (tmp_path / "new.csv").write_text("path,label\nc.png,cyst")
    with pytest.raises(InputError, match="cyst"):
        loaded.evaluate(tmp_path / "new.csv")


def test_compare(medcls, scans, quick, tmp_path):
    assert (
        medcls("compare", scans, "--out", tmp_path, "--fold", 1, "--methods", "baseline", "DeTraC", *quick)
        is None
    )
    [row] = pd.read_csv(tmp_path / "tables" / "comparisons.csv").to_dict("records")
    assert (row["first"], row["second"]) == ("detrac", "baseline") and row["low"] <= row["gain"] <= row[
        "high"
    ]


@pytest.mark.parametrize(
    ("method", "shape"),
    [("detrac", (48, 48)), ("finetune", (192, 256)), ("hybrid", (192, 256)), ("auto", (48, 48))],
)
def test_onnx_agrees_with_pytorch(medcls, method, shape, tiny, tmp_path, monkeypatch):
    data = write_phantoms(tmp_path / "d", tissue_phantom, ("a", "b"), 6, 2, shape)
    fitted, files = (
        ImageClassifier(method, **({} if method == "auto" else tiny), size=48, steps=4).fit(data),
        list(read_manifest(data).path[::5]),
    )
    fitted.save(tmp_path / "model")
    assert medcls("export", tmp_path / "model", "--out", tmp_path / "m.onnx") is None
    images = np.stack([fitted.preprocessing_.read(file) for file in files]).transpose(0, 3, 1, 2)
    [p] = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"images": images})
    monkeypatch.setenv("MEDCLS_PRECISION", "float32")
    assert np.allclose(p, fitted.predict_proba(files), atol=1e-3)
    assert not re.search(rb"site-packages|classifier\.py|medcls/", (tmp_path / "m.onnx").read_bytes())
    assert "exists already" in medcls("export", tmp_path / "model", "--out", tmp_path / "m.onnx")


def test_without_a_network_missing_weights_name_the_remedy(spawn, scans, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    run = spawn(
        "fit", scans, "--out", tmp_path / "model", "--backbone", "resnet34.a1_in1k", stderr=-1, text=True
    )
    assert "give a local file as `weights`" in run.communicate()[1] and run.returncode == 1
