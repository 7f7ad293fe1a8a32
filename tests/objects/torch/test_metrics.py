"""torchmetrics' metrics, whose state grows and is by default not in their `state_dict`."""

import pytest
import torch
import torchmetrics
from torch import nn
from torchmetrics import classification, regression

import hyperpar as hp

pytestmark = pytest.mark.filterwarnings("ignore:.*(``compute`` method|buffer)")
METRICS = {
    "sums": regression.MeanSquaredError,
    "scalars that become vectors": lambda: regression.ExplainedVariance(multioutput="raw_values"),
    "lists": lambda: regression.SpearmanCorrCoef(num_outputs=2),
    "running means": lambda: regression.PearsonCorrCoef(num_outputs=2),
    "collection": lambda: torchmetrics.MetricCollection([regression.R2Score(), regression.MeanAbsoluteError()]),
}
BATCHES = list(torch.rand(5, 2, 6, 2, generator=torch.Generator().manual_seed(0)))


def fed(make, batches):
    metric = make()
    metric.persistent(True)
    for batch in batches:
        metric(*batch)
    return metric


def load(path, state, **options):
    reports = []
    hp.load(path, state, on_report=reports.append, **options)
    return reports[0]


@pytest.mark.parametrize(("stop", "seen_by_target"), [(0, 0), (2, 0), (2, 1), (2, 4), (0, 2)])
@pytest.mark.parametrize(
    "wrap", [lambda metric: nn.ModuleDict({"metric": metric}), hp.PerRank], ids=["child", "per_rank"]
)
@pytest.mark.parametrize("make", METRICS.values(), ids=METRICS)
def test_a_persistent_metric_resumes_exactly(tmp_path, make, wrap, stop, seen_by_target):
    hp.save(tmp_path, {"state": wrap(fed(make, BATCHES[:stop]))})
    resumed = fed(make, BATCHES[:seen_by_target])
    notes = load(tmp_path, {"state": wrap(resumed)}).notes
    assert all("dropped" in note and seen_by_target > stop for note in notes)
    for batch in BATCHES[stop:]:
        resumed(*batch)
    torch.testing.assert_close(resumed.compute(), fed(make, BATCHES).compute(), rtol=0, atol=0)


@pytest.mark.parametrize("wrap", [lambda metric: metric, hp.PerRank], ids=["shared", "per_rank"])
def test_sums_that_have_taken_the_dtype_of_the_inputs_keep_it(tmp_path, wrap):
    batches = [batch[..., 0].double() / 3 for batch in BATCHES]
    hp.save(tmp_path, {"metric": wrap(fed(regression.ExplainedVariance, batches[:2]))})
    resumed = fed(regression.ExplainedVariance, [])
    assert load(tmp_path, {"metric": wrap(resumed)}).notes == ()
    for batch in batches[2:]:
        resumed(*batch)
    assert resumed.compute() == fed(regression.ExplainedVariance, batches).compute()


class Averaging(torchmetrics.Metric):
    full_state_update = False

    def __init__(self):
        super().__init__()
        self.add_state("mean", torch.zeros(()), dist_reduce_fx="mean", persistent=True)

    def update(self, value):
        self.mean = value

    def compute(self):
        return self.mean


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: torchmetrics.MinMaxMetric(torchmetrics.SumMetric()), "min_val"),
        (torchmetrics.RunningSum, "_num_vals_seen"),
        (Averaging, "_update_count"),
    ],
)
def test_state_that_a_metric_does_not_register_is_warned_of(tmp_path, make, name):
    hp.save(tmp_path, fed(make, [[torch.ones(())]]))
    assert any(name in note and "outside its registered state" in note for note in load(tmp_path, fed(make, [])).notes)


def test_a_metric_forgets_the_result_that_it_had_computed(tmp_path):
    saved, used = (fed(regression.MeanSquaredError, [batch]) for batch in BATCHES[:2])
    used.compute()
    hp.save(tmp_path, saved)
    assert hp.load(tmp_path, used).compute() == saved.compute()


@pytest.mark.parametrize("wrap", [lambda metric: metric, hp.PerRank], ids=["shared", "per_rank"])
def test_state_that_is_not_persistent_is_warned_of(tmp_path, wrap):
    hp.save(tmp_path, {"auroc": wrap(classification.BinaryAUROC())})
    report = load(tmp_path, {"auroc": wrap(classification.BinaryAUROC())})
    assert report.kept == ("auroc.preds", "auroc.target")
    assert report.notes[0].startswith("auroc.preds, auroc.target: this state of a metric is not in its state_dict")
    assert load(tmp_path, {"auroc": wrap(classification.BinaryAUROC())}, ignore="auroc").notes == ()
