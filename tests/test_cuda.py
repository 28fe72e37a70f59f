"""A GPU gives the result of the CPU, waits for nothing between batches, and keeps no model that was not there."""

import pytest
import torch
from lightning.pytorch import Callback
from lightning_kit import (
    DECISIONS,
    LIGHTNING_NOISE,
    SCORES,
    Stream,
    assert_same_front,
    loader,
    make_module,
    make_nets,
    make_rows,
    trainer,
)

from fairtorch_avg import EqualizedOdds, Kernel

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.filterwarnings(*LIGHTNING_NOISE, "ignore::fairtorch_avg.FairnessWarning", "ignore:GPU available"),
]
ROWS, FRESH = make_rows(2000), make_rows(3000, seed=1)
LAMBDAS = {"lambdas": [0.01, 1], "lam": 1}
KERNEL = EqualizedOdds(target_strata=Kernel(bandwidth=0.5, grid=(-1, 2)))


@pytest.mark.parametrize("precision", ["32-true", "16-mixed", "bf16-true"])
@pytest.mark.parametrize(
    ("head", "criterion", "options"),
    [
        (DECISIONS | {"group_aware": True}, None, {"max_gap": 0.05}),
        (SCORES, None, {"max_gap": 0.1, "confidence": 0.9}),
        (SCORES, None, {"solver": "gradient", "lam": 0.1}),
        ({"task": "regression"}, EqualizedOdds(), LAMBDAS),
        ({"task": "regression", "group_aware": True}, KERNEL, LAMBDAS | {"keep_rows": False}),
    ],
    ids=["decisions", "certified", "gradient", "kernel", "streamed"],
)
def test_a_gpu_gives_the_front_of_the_cpu(head, criterion, options, precision):
    cpu, gpu = (make_module(head, criterion, **options) for _ in range(2))
    trainer().fit(cpu, loader(*ROWS), loader(*FRESH))
    trainer(accelerator="cuda", precision=precision).fit(gpu, loader(*ROWS), loader(*FRESH))
    assert gpu.front.problem.sample.device.type == "cuda"
    assert_same_front(gpu.front, cpu.front, 1e-5)
    torch.testing.assert_close(gpu.head(FRESH[0], FRESH[2]), cpu.head(FRESH[0], FRESH[2]), rtol=0, atol=1e-5)


@pytest.mark.parametrize("accelerator", ["cpu", "cuda"])
def test_each_model_returns_to_its_device(accelerator):
    nets = make_nets()
    nets[0].cuda()
    trainer(accelerator=accelerator).fit(make_module(SCORES, nets=nets, **LAMBDAS), loader(*ROWS))
    assert [net.weight.device.type for net in nets] == ["cuda", "cpu", "cpu"]


def test_no_batch_makes_the_host_wait():
    class Strict(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            torch.cuda.set_sync_debug_mode("default" if trainer.is_last_batch else "error")

        def on_train_batch_end(self, *arguments):
            torch.cuda.set_sync_debug_mode("default")

    module = make_module(SCORES, **LAMBDAS)
    try:
        trainer(accelerator="cuda", callbacks=[Strict()]).fit(
            module, Stream(inputs=ROWS[0], target=ROWS[1], groups=ROWS[2])
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert module.front.facts["rows"] == 2000
