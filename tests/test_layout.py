"""The shape of the project: its layers, its notebooks, and the two recipes of the contributors' guide."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from medcls import ImageClassifier
from medcls.methods.registry import METHODS, Registered
from medcls.models.encoders import ENCODERS

ROOT = Path(__file__).parents[1]

# A package imports only from the rows above its own.
LAYERS = [
    ["data"],
    ["compute"],
    ["models"],
    ["training"],
    ["stats"],
    ["explain"],
    ["reporting"],
    ["xdecompo", "breast"],
    ["methods"],
    ["own", "studies", "book"],
    ["cli", "benchmarks", "__init__"],
]
LEVEL = {package: level for level, row in enumerate(LAYERS) for package in row}
MODULES = [
    path for path in sorted((ROOT / "medcls").rglob("*.py")) if path.stat().st_size and path.stem != "_modidx"
]


def imported_packages(path):
    "Of medcls: in imports anywhere in the file, and in the `module:class` lines of a registry."
    here = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            base = here[: len(here) + 1 - node.level] if node.level else ()
            names = [".".join([*base, *filter(None, [node.module]), alias.name]) for alias in node.names]
        elif isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+:\w+", str(node.value)):
            names = [node.value]
        else:
            continue
        yield from (name.split(".")[1] for name in names if name.startswith("medcls."))


def test_no_import_runs_upward_or_sideways():
    imports = {
        (path.relative_to(ROOT / "medcls").parts[0].removesuffix(".py"), imported, path.name)
        for path in MODULES
        for imported in imported_packages(path)
    }
    assert ("methods", "xdecompo", "xdecompo.py") in imports
    assert not [each for each in imports if each[0] != each[1] and LEVEL[each[1]] >= LEVEL[each[0]]]


def test_each_module_has_one_notebook_in_its_place():
    exported = []
    for notebook in (ROOT / "notebooks").glob("**/[!.]*.ipynb"):
        found = re.search(r"#\| default_exp ([\w.]+)", notebook.read_text())
        if found and ".ipynb_checkpoints" not in notebook.parts:
            exported.append(ROOT / "medcls" / f"{found[1].replace('.', '/')}.py")
            is_chapter = notebook.parent.name == "notebooks" and re.match(r"[1-4]\d_", notebook.name)
            in_library = ".".join(notebook.with_suffix("").parts).endswith(f"library.{found[1]}")
            assert is_chapter or in_library or "." not in found[1], notebook
    assert sorted(exported) == MODULES


def test_links_between_pages_lead_somewhere():
    texts = {page: page.read_text() for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}
    for notebook in [*ROOT.glob("notebooks/*.ipynb"), *ROOT.glob("notebooks/library/**/*.ipynb")]:
        cells = json.loads(notebook.read_text())["cells"]
        if ".ipynb_checkpoints" not in notebook.parts:
            texts[notebook] = "".join(
                "".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown"
            )
    links = [
        (page, link) for page, text in texts.items() for link in re.findall(r"\]\((?!http|#)([^)#]+)", text)
    ]
    assert links
    assert not [(page.name, link) for page, link in links if not (page.parent / link).exists()]


def test_the_library_changes_no_setting_of_its_process(scans, tiny):
    code = f"""
import os, torch
from medcls import ImageClassifier
def settings():
    backends = torch.backends.cudnn.deterministic, torch.backends.cuda.flash_sdp_enabled()
    ours = [item for item in os.environ.items() if item[0].startswith(("MALLOC", "OMP", "MEDCLS"))]
    return ours, torch.get_num_threads(), backends
torch.set_num_threads(2)
before = settings()
model = ImageClassifier("finetune", {tiny["backbone"]!r}, {str(tiny["weights"])!r}, size=32, steps=1)
model.fit({str(scans)!r}).explain({str(scans / "ring")!r})
assert settings() == before
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.fixture
def guide(tmp_path, monkeypatch):
    "`guide(heading)` makes that section's first example a module, and returns its registry line as a dict."
    monkeypatch.syspath_prepend(tmp_path)

    def install(heading):
        section = (ROOT / "docs" / "contributing.md").read_text().split(f"## {heading}\n")[1]
        source, line = re.findall(r"```python\n(.*?)```", section, re.DOTALL)[:2]
        module = re.search(r'"medcls\.\w+\.(\w+):', line)[1]
        (tmp_path / f"{module}.py").write_text(source)
        return eval("{" + re.sub(r'"medcls\.\w+\.', '"', line) + "}", {"Registered": Registered})

    return install


def test_a_method_is_one_file_and_one_line(guide, medcls, scans, tmp_path, monkeypatch):
    [(name, registered)] = guide("Adding a method").items()
    monkeypatch.setitem(METHODS, name, registered)
    assert medcls("fit", scans, "--method", name, "--size", 64, "--out", tmp_path / "model") is None
    assert (ImageClassifier.load(tmp_path / "model").predict(scans / "ring") == "ring").mean() > 0.6
    both = ["--methods", "baseline", name, "--size", 64, "--steps", 2]
    assert medcls("compare", scans, *both, "--out", tmp_path / "race") is None
    assert list(pd.read_csv(tmp_path / "race" / "tables" / "accuracy.csv").method) == ["baseline", name]


@pytest.mark.parametrize("method", ["finetune", "probe", "xdecompo"])
def test_an_encoder_is_one_file_and_one_line(method, guide, scans, tmp_path, monkeypatch):
    [(name, path)] = guide("Adding an encoder").items()
    monkeypatch.setitem(ENCODERS, name, path)
    fitted = ImageClassifier(method, backbone=name, size=48, steps=4).fit(scans)
    fitted.save(tmp_path / "model")
    loaded = ImageClassifier.load(tmp_path / "model")
    files = list(fitted.predictions_.path)
    assert np.allclose(loaded.predict_proba(files), fitted.predictions_.filter(like="p_"), atol=0.02)
    assert loaded.explain(files[:2]).shape == (2, 48, 48)
