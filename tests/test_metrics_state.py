"""The metric classes as torchmetrics objects: state, collections, casts, devices and processes."""

import copy
import pickle
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import lightning as L
import pytest
import torch
from matplotlib.figure import Figure
from torchmetrics import MetricCollection

from fairtorch_avg.criteria import Buckets, DemographicParity, EqualizedOdds, PredictiveParity, Sufficiency
from fairtorch_avg.metrics import (
    DisparateImpact,
    DisparateMistreatmentRate,
    DistributionGap,
    FairnessGap,
    FairnessRatio,
    MeanLpFairness,
    functional,
)

GENERATOR = torch.Generator().manual_seed(0)
PREDS, Z = torch.rand(2, 1001, generator=GENERATOR)
TARGET, GROUPS = torch.randint(2, (2, 1001), generator=GENERATOR)
ROWS = PREDS, TARGET, GROUPS, Z
ADDITIVE = [
    DisparateImpact,
    lambda: DisparateMistreatmentRate(pair=(1, 0)),
    lambda: MeanLpFairness(task="binary"),
    lambda: FairnessGap(PredictiveParity() + Sufficiency(task="binary")),
    lambda: FairnessRatio(DemographicParity(), favorable_label=0),
]
ALL = [*ADDITIVE, lambda: DisparateImpact(given=Buckets(2)), lambda: DistributionGap("ks")]


def part(rows):
    return [column[rows] for column in ROWS]


@pytest.mark.parametrize("build", ALL)
def test_calling_gives_the_batchs_value_and_keeps_the_total(build):
    metric = build()
    metric.update(*part(slice(500)))
    assert metric(*part(slice(500, None))) == build()(*part(slice(500, None)))
    torch.testing.assert_close(metric.compute(), build()(*ROWS))
    metric.reset()
    metric.update(*part(slice(300)))
    torch.testing.assert_close(metric.compute(), build()(*part(slice(300))))


@pytest.mark.parametrize("build", ALL)
def test_a_bad_batch_never_loses_the_state(build):
    metric = build()
    metric.update(*part(GROUPS == 1))
    with pytest.raises(ValueError, match="`groups` has 3 rows"):
        metric(PREDS, TARGET, GROUPS[:3], Z)
    assert metric(*part(GROUPS == 0)).isnan()
    torch.testing.assert_close(metric.compute(), build()(*ROWS))
    assert metric(PREDS, TARGET, GROUPS + 2, Z).isnan()
    metric.update(*ROWS)
    with pytest.raises(ValueError, match="`groups` has 1001 value"):
        metric.compute()


@pytest.mark.parametrize("build", ALL)
def test_no_rows_give_nan(build):
    with pytest.warns(UserWarning, match="before the ``update``"):
        assert build().compute().isnan()


@pytest.mark.parametrize("build", ADDITIVE)
def test_additive_state_has_a_fixed_size_and_counts_in_int64(build):
    metric = build()
    shapes = {name: state.shape for name, state in metric.metric_state.items()}
    metric.update(*ROWS)
    assert shapes == {name: state.shape for name, state in metric.metric_state.items()}
    assert metric.counts_0.dtype == torch.int64
    assert metric.counts_0.sum() == 1001


@pytest.mark.parametrize("build", ALL)
def test_casts_copies_and_inference_mode_leave_the_value(build):
    metric = build()
    with torch.inference_mode():
        metric.reset()
        metric.update(*part(slice(500)))
    torch.nn.Sequential(metric).half().to(torch.bfloat16).type(torch.float16)
    metric = pickle.loads(pickle.dumps(copy.deepcopy(metric)))
    with torch.autocast("cpu", torch.bfloat16):
        metric.update(*part(slice(500, None)))
        torch.testing.assert_close(metric.compute(), build()(*ROWS), rtol=1e-12, atol=0)


@pytest.mark.parametrize(
    ("build", "columns"),
    [
        *((build, 1) for build in ALL),
        *(
            (lambda g=g, n=n: FairnessGap(EqualizedOdds(task="binary", grouping=g), num_groups=n), 2)
            for g, n in [("intersect", (2, 3)), ("separate", (2, 3)), ("membership", 2)]
        ),
    ],
)
def test_update_stays_on_the_device_and_reads_no_value(build, columns):
    # Meta tensors have no values, so anything that would make a GPU wait raises.
    metric = build().to("meta")
    preds, target, groups, z = (column.to("meta") for column in ROWS)
    for weight in (None, z):
        metric.update(preds, target, groups[:, None].expand(-1, columns), z, weight)
    assert all(state.is_meta for state in metric.metric_state.values() if isinstance(state, torch.Tensor))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("build", ALL)
def test_cuda(build):
    metric, rows = build().cuda(), [column.cuda() for column in ROWS]
    torch.cuda.set_sync_debug_mode("error")
    try:
        metric.update(*rows)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(metric.compute().cpu(), build()(*ROWS))


def test_a_collection_keeps_apart_metrics_whose_first_batch_looks_the_same():
    def build():
        return {"one": DisparateImpact(1), "two": DisparateImpact(2), "local": DisparateImpact(given=Buckets(2))}

    collection, alone = MetricCollection(build()), build()
    for preds in (PREDS.round(), PREDS):
        for metric in (collection, *alone.values()):
            metric.update(preds, TARGET, GROUPS, covariates=Z)
    assert collection.compute() == {name: metric.compute() for name, metric in alone.items()}
    assert len({float(value) for value in collection.compute().values()}) == 3


def test_covariates_must_keep_their_columns():
    metric = DisparateImpact(given=Buckets(2))
    metric.update(*ROWS)
    metric.update(PREDS, TARGET, GROUPS, torch.stack([Z, Z], 1))
    with pytest.raises(ValueError, match="different numbers of columns"):
        metric.compute()


def test_the_value_is_a_scalar_that_plots():
    metric = DisparateImpact()
    assert metric(*ROWS).shape == ()
    _, axes = metric.plot(ax=Figure().subplots())
    assert axes.lines[0].get_ydata() == pytest.approx(float(metric.compute()))


@pytest.mark.filterwarnings("ignore:.*(num_workers|GPU available|LeafSpec)")
def test_lightning_logs_the_value_of_all_rows_under_true_half_precision():
    class Logs(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.metrics = torch.nn.ModuleList(build() for build in ALL)

        def validation_step(self, batch, index):
            for position, metric in enumerate(self.metrics):
                metric(*batch)
                self.log(str(position), metric)

    rows = [column.bfloat16() if column.is_floating_point() else column for column in ROWS]
    trainer = L.Trainer(accelerator="cpu", precision="bf16-true", logger=False, enable_progress_bar=False)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*rows), batch_size=300)
    (logged,) = trainer.validate(Logs(), loader, verbose=False)
    assert list(logged.values()) == pytest.approx([float(build()(*rows)) for build in ALL], rel=1e-6)


def measure_a_shard(rank, store):
    torch.distributed.init_process_group("gloo", store, timedelta(seconds=60), world_size=2, rank=rank)
    for build in ALL:
        # Unequal shards that each hold one group; then one process without any rows.
        for shards in ([GROUPS == 0, GROUPS == 1], [slice(None), None]):
            metric = build()
            if shards[rank] is not None:
                metric.update(*part(shards[rank]))
            torch.testing.assert_close(metric.compute(), build()(*ROWS))
    torch.distributed.destroy_process_group()


@pytest.mark.skipif(sys.platform != "linux", reason="forks, to save importing torch twice")
@pytest.mark.filterwarnings("ignore:The ``compute`` method")
def test_two_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # a forked thread pool hangs
    try:
        torch.multiprocessing.start_processes(measure_a_shard, (f"file://{tmp_path}/store",), 2, start_method="fork")
    finally:
        torch.set_num_threads(threads)


def test_the_functions_need_no_torchmetrics():
    code = (
        "import sys; sys.modules['torchmetrics'] = None; from fairtorch_avg.metrics import functional;"
        "print(float(functional.disparate_impact([1, 2], None, [0, 1])))"
    )
    root = Path(functional.__file__).parents[2]
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, cwd=root, check=True).stdout.strip() == b"0.5"
    )
