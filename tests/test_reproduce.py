"""`medcls reproduce`, through papermill."""

import json
import signal
import sys
import time
from collections import Counter

import nbformat
import pandas as pd
import psutil
import pytest

from medcls.compute.entries import shipped_folder
from medcls.data.files import InputError
from medcls.data.outputs import read_contents
from medcls.studies.answers import CLAIM_COLUMNS
from medcls.studies.parameters import STUDIES
from medcls.studies.publishing import publish
from medcls.studies.runner import execute_notebook


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["brain", "-p", "epoch", "3"], "takes: profile, data, out"),
        (["brain", "-p", "epochs", "many"], "valid integer"),
        (["breast", "-p", "features", "backbone"], "takes:"),
        (["all", "-p", "size", "-3"], "greater than"),
        (["brain", "--publish"], "never published"),
        (["brain", "--data", "."], "phantoms"),
    ],
)
def test_bad_parameters_are_refused(medcls, arguments, message):
    assert message in medcls("reproduce", *arguments)


@pytest.mark.parametrize("study", STUDIES)
def test_each_notebook_has_its_parameters_and_defaults(study):
    [path] = shipped_folder("notebooks").glob(f"9?_{study}.ipynb")
    [cell] = [c for c in nbformat.read(path, 4).cells if "parameters" in c.metadata.get("tags", [])]
    exec(cell.source, {}, values := {})
    assert values == STUDIES[study]().model_dump()


def test_missing_data_says_how_to_get_it(medcls, tmp_path):
    message = medcls(
        "reproduce", "brain", "--profile", "cpu", "--data", tmp_path, "--out", tmp_path / "{a} 'b\""
    )
    assert "medcls fetch brain" in message and len(message.splitlines()) == 2
    assert (tmp_path / "{a} 'b\"" / "executed.ipynb").exists()


def test_a_failing_cell_is_a_few_lines(tmp_path):
    cells = [nbformat.v4.new_code_cell(source) for source in ("x = 0", "1 / x")]
    nbformat.write(
        nbformat.v4.new_notebook(cells=cells, metadata={"language_info": {"name": "python"}}),
        tmp_path / "a.ipynb",
    )
    with pytest.raises(InputError, match=r"^ZeroDivisionError: division by zero\nCell 2 failed.*b\.ipynb$"):
        execute_notebook(tmp_path / "a.ipynb", tmp_path / "b.ipynb", {})


def test_a_notebook_runs_in_this_python_whatever_kernels_are_installed(tmp_path, monkeypatch):
    other = tmp_path / "kernels" / "python3"
    other.mkdir(parents=True)
    (other / "kernel.json").write_text(
        json.dumps({"argv": ["false"], "display_name": "x", "language": "python"})
    )
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    cells = [nbformat.v4.new_code_cell("import sys; print(sys.executable, end='')")]
    notebook = nbformat.v4.new_notebook(cells=cells, metadata={"language_info": {"name": "python"}})
    nbformat.write(notebook, tmp_path / "a.ipynb")
    execute_notebook(tmp_path / "a.ipynb", tmp_path / "b.ipynb", {})
    assert nbformat.read(tmp_path / "b.ipynb", 4).cells[-1].outputs[0].text == sys.executable


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def finished_trainings(cache):
    return [seal for seal in cache.glob("training/*/seal.json") if seal.stat().st_size]


def test_killed_twice_then_finished_then_published(spawn, medcls, tmp_path, fresh_cache):
    command, out = ["reproduce", "breast", "-p", "seeds", "1", "-p", "epochs", "1", "--out"], tmp_path / "run"
    for how, done in [(signal.SIGINT, 1), (signal.SIGKILL, 3)]:
        # A background job inherits an ignored SIGINT.
        run = spawn(*command, out, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
        wait_until(lambda done=done: len(finished_trainings(fresh_cache)) >= done)
        kernels = psutil.Process(run.pid).children(recursive=True)
        run.send_signal(how)
        assert run.wait(60) != 0 and kernels
        wait_until(lambda left=kernels: all(not k.is_running() or k.status() == "zombie" for k in left))
        assert not (out / "report.html").exists()
    sealed = {path: path.stat().st_mtime_ns for path in finished_trainings(fresh_cache)}
    assert medcls(*command, out) is None
    assert all(path.stat().st_mtime_ns == when for path, when in sealed.items())

    page = (out / "report.html").read_text()
    assert "Synthetic phantoms" in page and "Synthetic phantoms cannot tell" in page
    assert 'src="http' not in page and "<script" not in page
    assert json.loads((out / "provenance.json").read_text())["settings"]["schedule.epochs"] == 1

    publish(out, "breast", reports := tmp_path / "reports")
    public = set(read_contents(reports / "breast").files)
    assert {"tables/table_4.csv", "tables/table_4.tex", "figures/forest.pdf", "executed.ipynb"} <= public
    assert (
        not {"predictions.csv", "report.html", "figures/BACH_votes.png", "figures/BACH_patches.png"} & public
    )
    assert not any(str(tmp_path).encode() in (reports / "breast" / name).read_bytes() for name in public)
    claims = pd.read_csv(reports / "claims.csv")
    assert list(claims) == CLAIM_COLUMNS and claims.verdict.isna().all() and not claims.primary.any()

    def pictures(folder):
        outputs = [
            each
            for cell in nbformat.read(folder / "executed.ipynb", 4).cells
            for each in cell.get("outputs", [])
        ]
        return Counter(
            kind for output in outputs for kind in output.get("data", {}) if kind.startswith("image")
        )

    tissue = pictures(out) - pictures(reports / "breast")
    assert tissue == {"image/jpeg": 4} and "image/jpeg" not in pictures(reports / "breast")
