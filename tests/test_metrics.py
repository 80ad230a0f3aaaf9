import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from medcls.stats.coverage import POPULATIONS, simulate_coverage
from medcls.stats.metrics import model_metrics


@given(st.integers(0, 2**32 - 1), st.integers(3, 6))
def test_metrics_agree_with_scikit_learn(seed, classes):
    rng = np.random.default_rng(seed)
    truth = np.r_[np.arange(classes), rng.integers(classes, size=40)]
    counts = rng.integers(1, 4, (len(truth), classes))  # many ties
    p = counts / counts.sum(1, keepdims=True)
    weights = rng.integers(1, 4, len(truth))
    ours = model_metrics(truth, p, weights[None].astype(float))
    called = p.argmax(1)
    w = {"sample_weight": weights}
    tables = metrics.multilabel_confusion_matrix(truth, called, **w)
    theirs = {
        "accuracy": metrics.accuracy_score(truth, called, **w),
        "balanced accuracy": metrics.balanced_accuracy_score(truth, called, **w),
        "sensitivity": metrics.recall_score(truth, called, average="macro", **w),
        "specificity": np.mean(tables[:, 0, 0] / tables[:, 0].sum(1)),
        "F1": metrics.f1_score(truth, called, average="macro", **w),
        "AUC": metrics.roc_auc_score(truth, p, multi_class="ovr", **w),
        "Brier score": metrics.brier_score_loss(truth, p, **w),
    }
    assert {name: ours[name][0] for name in theirs} == pytest.approx(theirs)


@pytest.mark.parametrize(("population", "groups"), list(zip(POPULATIONS, [5, 40, 2, 10], strict=True)))
def test_every_interval_covers_and_none_collapses(population, groups):
    found = simulate_coverage(POPULATIONS[population], groups, studies=20)
    assert len(found) == 14 and found.covered.min() >= 0.85 and found.covered.mean() >= 0.95
    assert found.width.min() > 0.005
