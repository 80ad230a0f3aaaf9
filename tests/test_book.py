"""The book, as a reader meets it: its copy, its chapters and its tutorial."""

import re

import nbformat
import numpy as np
import papermill
import pytest
from PIL import Image

from medcls import ImageClassifier
from medcls.compute.entries import shipped_folder

NOTEBOOKS = shipped_folder("notebooks")
CHAPTERS = sorted(NOTEBOOKS.glob("[1-4]?_*.ipynb"))


def prose(notebook):
    return "\n".join(cell.source for cell in nbformat.read(notebook, 4).cells if cell.cell_type == "markdown")


def test_the_links_of_a_copy_lead_somewhere(medcls, tmp_path, capsys):
    book = tmp_path / "mine"
    assert medcls("notebooks", book) is None and str(book / "index.ipynb") in capsys.readouterr().out
    assert "exists already" in medcls("notebooks", book)
    texts = {page: prose(page) for page in book.rglob("*.ipynb")}
    texts |= {page: page.read_text() for page in book.rglob("*.md")}
    links = [
        (page, link) for page, text in texts.items() for link in re.findall(r"\]\((?!http|#)([^)#]+)", text)
    ]
    assert len(links) > 100
    assert not [(page.name, link) for page, link in links if not (page.parent / link).exists()]


def test_the_first_page_leads_to_every_chapter():
    linked = set(re.findall(r"\d\d_\w+\.ipynb", (NOTEBOOKS / "index.ipynb").read_text()))
    assert linked == {path.name for path in NOTEBOOKS.glob("[0-9]*.ipynb")}


@pytest.mark.parametrize("chapter", CHAPTERS, ids=lambda path: path.stem)
def test_a_chapter_shows_all_its_pictures_before_any_check(chapter):
    cells = [cell for cell in nbformat.read(chapter, 4).cells if cell.cell_type == "code"]
    checks = [
        n for n, cell in enumerate(cells) if re.search(r"^ *(assert |test_\w+\()", cell.source, re.MULTILINE)
    ]
    pictures = [n for n, cell in enumerate(cells) if "image/png" in str(cell.outputs)]
    assert max(pictures) < min(checks)


@pytest.mark.parametrize("name", ["93_benchmarks", "tutorial"])
def test_papermill_can_set_a_notebooks_settings(name):
    assert papermill.inspect_notebook(str(NOTEBOOKS / f"{name}.ipynb"))


def test_the_tutorial_runs_twice_on_a_folder_of_photographs(tmp_path):
    data = tmp_path / "my photos"
    rng = np.random.default_rng(0)
    for label, colour in {"Mole": (120, 70, 40), "not a mole": (220, 180, 160)}.items():
        (data / label).mkdir(parents=True)
        for number in range(8):
            blotches = rng.normal(colour, 30, (6, 8, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(blotches).resize((80, 60 + number)).save(data / label / f"IMG {number}.JPG")
    before = {path: path.stat().st_mtime_ns for path in data.rglob("*")}
    beside = tmp_path / "book"
    beside.mkdir()

    twice = nbformat.read(NOTEBOOKS / "tutorial.ipynb", 4)
    [settings] = [cell for cell in twice.cells if "parameters" in cell.metadata.get("tags", [])]
    settings.source = f"data = {str(data)!r}\nminutes = 0.02"
    twice.cells = [
        nbformat.v4.new_code_cell(cell.source) for cell in 2 * twice.cells if cell.cell_type == "code"
    ]
    executed = papermill.execute_notebook(twice, None, cwd=beside)
    assert {path: path.stat().st_mtime_ns for path in data.rglob("*")} == before
    assert list(ImageClassifier.load(beside / "tutorial-my photos").classes_) == ["Mole", "not a mole"]
    assert (beside / "tutorial-my photos-details" / "report.html").exists()
    outputs = [output for cell in executed.cells for output in cell.get("outputs", [])]
    assert 'href="tutorial-my%20photos-details/report.html"' in str(outputs)
    assert not [output.text for output in outputs if output.get("name") == "stderr"]
