"""What a report's page holds, and in what order."""

import re
from html import unescape

import pandas as pd

from medcls import ImageClassifier
from medcls.data.phantoms import write_phantoms
from medcls.reporting.pages import save_report
from medcls.reporting.report import Report, Section


def test_a_page_has_the_answer_then_contents_then_the_papers_order(tmp_path):
    report = Report("A study", "Invented numbers", answer="No.")
    for name in ("ablations", "table_11", "table_2", "table_9"):
        Section(report, "none").table(name, pd.DataFrame({"method": ["SAE + AP"]}), "A table.")
    page = save_report(report, tmp_path, "a study", {}, {}).read_text()

    headings = re.findall(r'<h3 id="tables-(\w+)"', page)
    assert headings == ["table_2", "table_9", "table_11", "ablations"]
    assert page.index(">No.<") < page.index("<nav>") < page.index("<h3")
    assert set(re.findall(r'href="#([^"]+)"', page)) == set(re.findall(r'<h. id="([^"]+)"', page))
    assert re.findall(r"<dt>(.+?)</dt>", page) == ["AP", "SAE"]


def test_a_model_saved_from_python_names_all_its_mistakes_in_private(tiny, tmp_path):
    data = write_phantoms(tmp_path / "scans", hard=True, images=2, shape=(48, 48))
    model = ImageClassifier("finetune", size=32, steps=1, **tiny).fit(data)
    model.save(tmp_path / "model")
    wrong = set(model.predictions_.query("label != predicted").path.map(str))
    assert len(wrong) > 6  # more than are pictured

    details = unescape((tmp_path / "model-details" / "report.html").read_text())
    assert all(path in details for path in wrong) and 'id="figures-mistakes"' in details
    assert set(pd.read_csv(tmp_path / "model-details" / "tables" / "mistakes.csv").path) == wrong
    shared = (tmp_path / "model" / "report.html").read_text()
    assert "mistakes" not in shared and ".png" not in shared
    assert re.search(r'<p class="answer">Accuracy', shared)
