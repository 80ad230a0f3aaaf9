import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from medcls.data.files import InputError
from medcls.data.groups import assign_groups
from medcls.data.manifests import read_manifest
from medcls.data.splits import hold_out, split_by_patient
from medcls.studies.study import require_clean

CLEAN = "path,label,patient\nx/a.png,NA,007\nx/b.png,None,7\n"


def read(folder, text, encoding="utf-8"):
    (folder / "x").mkdir(exist_ok=True)
    for name in "ab":
        (folder / "x" / f"{name}.png").touch()
    (folder / "manifest.csv").write_bytes(text.encode(encoding))
    return read_manifest(folder)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("x/", "x\\"),
        CLEAN.replace("path,label,patient", "Path,LABEL,Patient"),
        CLEAN.replace("path,label,patient", "Image ID,Diagnosis,patient_id"),
        CLEAN.replace(".png", ""),
        CLEAN.replace("x/", ""),
        "My study, March\n\n" + CLEAN + ",,\n\n",
    ],
)
def test_as_people_save_it(text, tmp_path):
    table = read(tmp_path, text)
    assert list(table.path) == [tmp_path / "x/a.png", tmp_path / "x/b.png"]
    assert (list(table.label), list(table.patient)) == (["NA", "None"], ["007", "7"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("b.png", "c.png"), "missing file"),
        (CLEAN.replace("b.png", "a.png"), "twice"),
        (CLEAN.replace("None", ""), "line 3"),
        (CLEAN.replace("label", "result"), "--column label="),
        (CLEAN.replace("patient", "label"), "two columns"),
    ],
)
def test_ambiguity_is_named(text, cause, tmp_path):
    with pytest.raises(InputError, match=rf"manifest\.csv.*{cause}"):
        read(tmp_path, text)


@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from(["", *"pqrstuvw"])), min_size=30, max_size=60)
)
def test_no_patient_is_on_both_sides(rows):
    table = assign_groups(pd.DataFrame(rows, columns=["label", "patient"]))
    try:
        kept, held = hold_out(table, 0.25)
    except InputError:
        assert table.group.groupby(table.label).nunique().min() == 1
    else:
        assert not set(kept.group) & set(held.group)
        assert set(kept.label) == set(table.label) and len(kept) + len(held) == len(table)


def test_a_study_refuses_folds_that_split_a_patient(manifest):
    with pytest.raises(InputError, match="both inside and outside"):
        require_clean(split_by_patient(manifest.assign(fold=manifest.fold.mask(manifest.index == 143, 0)), 0))
