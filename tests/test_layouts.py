"""Data as people keep it is understood, or the cause of the doubt is named."""

import os
import unicodedata
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from formats import picture, save, write_dicom
from pydicom import uid

from medcls.data.files import InputError
from medcls.data.layout import Hints
from medcls.data.manifests import read_layout, read_manifest
from medcls.methods.options import Options
from medcls.own.preparing import prepare_data

LABELS = ["benign", "malignant"]


def touch(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def tree(root, template):
    "Two images of each of six patients in each class."
    cases = product(enumerate(LABELS), range(6), range(2))
    words = ["Ada", "Bo", "Cy", "Di", "Ed", "Flo"]
    return touch(
        root,
        [
            template.format(
                label=label,
                id=10 * k + n,
                name=words[n] + label[0],
                n=n,
                i=i,
                split=["train", "Test Set"][n > 3],
            )
            for (k, label), n, i in cases
        ],
    )


@pytest.mark.parametrize(
    ("template", "patients", "has_split"),
    [
        ("{label}/{id}_{i}.png", 0, False),
        ("{label}/images/{id}_{i}.png", 0, False),
        ("archive/{label}/{id}_{i}.png", 0, False),
        ("{label}/{split}/{id}_{i}.png", 0, True),
        ("{label}/P{id}/{i}.png", 12, False),
        ("{label}/{id}/{i}.png", 12, False),
        ("{label}/{name}/{i}.png", 12, False),
        ("{label}/P{id}/series{i}/0.png", 12, False),
        ("{label}/SOB/type{label}/14-{id}/{i}00X/0.png", 12, False),
        ("{label}/patient{n}/{i}.png", 6, False),
        ("P{id}/{label}/{i}.png", 12, False),
        ("900{n}/{label}/{i}.png", 6, False),
        ("data/{split}/{label}/P{id}/{i}.png", 12, True),
    ],
)
def test_folders(template, patients, has_split, tmp_path):
    rows = read_manifest(tree(tmp_path, template))
    assert rows.label.value_counts().to_dict() == dict.fromkeys(LABELS, 12)
    assert (len(set(rows.patient) - {""}), "split" in rows) == (patients, has_split)


@pytest.mark.parametrize(
    "template",
    ["{label}/view_{i}/{id}.png", "{name}/{label}/{i}.png", "P{id}/{i}.png", "{label}_{id}_{i}.png"],
)
def test_ambiguous_folders_name_the_option(template, tmp_path):
    with pytest.raises(InputError, match="--pattern"):
        read_manifest(tree(tmp_path, template))


def test_a_pattern_settles_it(tmp_path):
    touch(tree(tmp_path, "{split}/{label}_{id}_{i}.png"), ["plot.png"])
    layout = read_layout(tmp_path, Hints(pattern=r"(?P<split>.+)/(?P<label>[a-z]+)_(?P<patient>\d+)"))
    assert [layout.rows[role].nunique() for role in ("split", "label", "patient")] == [2, 2, 12]
    assert "plot.png" in layout.ignored[0]


def test_a_third_folder_is_no_class(tmp_path):
    touch(tree(tmp_path, "{split}/{label}/{id}_{i}.png"), ["figures/roc.png"])
    assert set(read_manifest(tmp_path).label) == set(LABELS)
    with pytest.raises(InputError, match="external"):
        read_manifest(touch(tmp_path, ["external/benign/1.png"]))


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}/{}.png", "{}/{}_mask.png"),
        ("{}/{}.jpg", "{}/{}_tumor.png"),
        ("{}/{}.jpg", "{}/{}.png"),
        ("{}/{}.png", "{}/{}m.png"),
        ("{}/image_{}.png", "{}/mask_{}.png"),
        ("{}/images/{}.png", "{}/masks/{}.png"),
        ("images/{}/{}.png", "Ground Truth/{}/{}.png"),
    ],
)
def test_masks_are_paired(image, mask, tmp_path):
    expected = {}
    for label, n in product(LABELS, range(3)):
        outline = save(tmp_path / mask.format(label, n), picture(n) > 150)
        expected[save(tmp_path / image.format(label, n), picture(n))] = outline
    rows = read_manifest(tmp_path)
    assert dict(zip(rows.path, rows["mask"], strict=True)) == expected and set(rows.label) == set(LABELS)


TABLE = pd.DataFrame(
    {"image_id": [f"IMG_{n}" for n in range(12)], "lesion_id": np.arange(12) // 2, "dx": np.repeat(LABELS, 6)}
).assign(subset=["train"] * 10 + ["test"] * 2, age=50)


@pytest.mark.parametrize("place", ["{}.jpg", "part_{part}/{}.JPG", "{label}/{}.jpg"])
@pytest.mark.parametrize("form", ["csv", "xlsx", "one-hot", "two tables"])
def test_a_table_lying_in_the_folder(form, place, tmp_path):
    touch(
        tmp_path, [place.format(row.image_id, part=row.Index % 2, label=row.dx) for row in TABLE.itertuples()]
    )
    (tmp_path / "calls.csv").write_text("path,label,p_benign\nIMG_0.jpg,malignant,0")
    if form == "xlsx":
        TABLE.to_excel(tmp_path / "labels.xlsx", index=False, startrow=2)
    elif form == "two tables":
        for name, part in TABLE.groupby("subset"):
            part.drop(columns="subset").to_csv(tmp_path / f"{name}_labels.csv", index=False)
    else:
        encoded = pd.get_dummies(TABLE, "", "", columns=["dx"], dtype=float)
        (encoded if form == "one-hot" else TABLE).to_csv(tmp_path / "labels.csv", index=False)
    layout = read_layout(tmp_path)
    rows = layout.rows.set_index(layout.rows.path.map(lambda path: path.stem)).loc[TABLE.image_id]
    assert (list(rows.label), list(rows.split)) == (list(TABLE.dx), list(TABLE.subset))
    assert list(rows.patient) == list(TABLE.lesion_id.astype(str)) and "the column age" in layout.ignored


def write_table(file, table):
    file.parent.mkdir(exist_ok=True)
    table.to_csv(file, index=False)


PLAIN = TABLE[["image_id", "dx"]]
VARIANTS = {
    "a flag": {"t.csv": TABLE.drop(columns="subset").assign(is_train=TABLE.subset == "train")},
    "paths of another machine": {"t.csv": TABLE.assign(image_id="D:\\scans\\" + TABLE.image_id + ".dcm")},
    "a folder of its own": {"csv/t.csv": TABLE},
    "ids in a second table": {"t.csv": PLAIN, "metadata.csv": TABLE[["image_id", "lesion_id"]]},
    "a row for each box": {"t.csv": pd.concat([TABLE, TABLE.assign(age=1)])},
    "only the folders know": {
        "t.csv": PLAIN.assign(specimen="biopsy"),
        "log.csv": pd.DataFrame({"epoch": [1], "y": 1}),
    },
    "a row for each patient": {
        "t.csv": TABLE[["dx"]].assign(subject="case" + TABLE.lesion_id.astype(str))[::2]
    },
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_patients_and_splits_survive_any_table(variant, tmp_path):
    touch(tmp_path, [f"{row.subset}/case{row.lesion_id}/{row.image_id}.jpg" for row in TABLE.itertuples()])
    for name, table in VARIANTS[variant].items():
        write_table(tmp_path / name, table)
    rows = read_manifest(tmp_path)
    rows = rows.set_index(rows.path.map(lambda path: path.stem)).loc[TABLE.image_id]
    assert (list(rows.label), list(rows.split)) == (list(TABLE.dx), list(TABLE.subset))
    assert list(pd.factorize(rows.patient)[0]) == list(TABLE.lesion_id)


def test_storage_folders_never_become_the_classes(tmp_path):
    touch(tmp_path, [f"images_part_{row.Index // 6}/{row.image_id}.jpg" for row in TABLE.itertuples()])
    write_table(tmp_path / "t.csv", TABLE.rename(columns={"dx": "Befund"}))
    with pytest.raises(InputError, match=r"--column label=.*Befund"):
        read_manifest(tmp_path)
    assert set(read_manifest(tmp_path, Hints({"label": "Befund"})).label) == set(LABELS)


def test_columns_can_be_named(medcls, tmp_path, capsys):
    for number, name in enumerate(TABLE.image_id):
        save(tmp_path / "data" / f"{name}.png", picture(number))
    TABLE.rename(columns={"lesion_id": "mouse_id", "dx": "Befund"}).to_csv(
        tmp_path / "data/t.csv", index=False
    )
    command = ["audit", tmp_path / "data/t.csv", "--out", tmp_path / "audit", "--column", "label=befund"]
    assert "--column 'patient=mouse_id'" in medcls(*command)
    assert medcls(*command, "--column", "patient=mouse_id") is None
    assert "6 patients from the column mouse_id" in capsys.readouterr().out


def test_audit_lists_every_problem(medcls, tmp_path):
    for number in range(4):
        save(tmp_path / f"data/{number}.png", picture(number))
    (tmp_path / "data/3.png").write_text("cut")
    rows = ["0.png,in situ,NA,train", "1.png,In  Situ,unknown,later", "2.png,,,test", "3.png,a,,test"]
    rows += ["0.png,a,,test", "8.png,a,,test", "9.png,a,,test"]
    (tmp_path / "data/manifest.csv").write_text("\n".join(["path,label,patient,split", *rows]))
    assert "lists all 5" in medcls("audit", tmp_path / "data", "--out", tmp_path / "audit")
    problems = pd.read_csv(tmp_path / "audit/audit.csv").problem
    assert len(problems) == 7 and {"no label", "listed twice", "unreadable", "class too small"} < set(
        problems
    )


def test_awkward_names_survive_the_audits_manifest(medcls, tmp_path):
    data = tmp_path / "data"
    folders = [unicodedata.normalize(form, "bénin") for form in ("NFC", "NFD")] + [
        "in situ",
        "in  situ ",
        "=1",
    ]
    for number, (folder, name) in enumerate(product(folders, [b"caf\xe9.png", b"plain.png"])):
        save(data / folder / os.fsdecode(name), picture(number))
    (data / "in situ" / "loop").symlink_to(data)
    write_dicom(data / "=1" / "report", picture(0), SOPClassUID=uid.BasicTextSRStorage)
    assert medcls("audit", data, "--out", tmp_path / "audit") is None
    first, again = read_manifest(data), read_manifest(tmp_path / "audit" / "manifest.csv")
    assert first.label.value_counts().to_dict() == {"bénin": 4, "in situ": 4, "=1": 2}
    assert first[["path", "label"]].equals(again[["path", "label"]])

    with (tmp_path / "audit" / "manifest.csv").open("a") as file:
        file.write("\n")
    assert "has been edited" in medcls("audit", data, "--out", tmp_path / "audit")


@pytest.mark.parametrize("placeholder", ["ANONYMOUS", "", "000000", "12345"])
def test_a_placeholder_is_no_patient(placeholder, tmp_path):
    for n in range(24):
        tags = {"PatientID": placeholder, "StudyInstanceUID": f"2.25.{n // 2}"}
        write_dicom(tmp_path / LABELS[n // 12] / f"{n}.dcm", picture(n), **tags)
    rows = prepare_data(tmp_path, [Options()]).manifest
    studies = rows.path.map(lambda path: int(Path(path).stem) // 2)
    assert rows.group.nunique() == 12 and rows.group.groupby(studies).nunique().max() == 1


def test_a_fold_never_trains_on_the_test_split(scans):
    split = prepare_data(scans, [Options()], fold=1).split
    assert set(split.test.fold) == {1} and set(split.train.split) | set(split.val.split) == {"train"}
