import numpy as np
import pandas as pd
import pytest
import torch
from lightning_kit import (
    LIGHTNING_NOISE,
    SCORES,
    assert_same_front,
    make_module,
    make_nets,
    make_rows,
    raw_preds,
    trainer,
)

from fairtorch_avg import CalibrationDataModule, DemographicParity, Discrete, fit_front

pytestmark = pytest.mark.filterwarnings("error", *LIGHTNING_NOISE, "ignore::fairtorch_avg.FairnessWarning")
INPUTS, TARGET, GROUPS = make_rows(1003)


def test_the_split_is_a_seeded_partition_with_each_groups_share():
    groups = {"site": np.array(["rare", None] * 20 + ["common"] * 963), "sex": GROUPS}
    first, again, other = (
        CalibrationDataModule(INPUTS, TARGET, groups, validation_size=0.3, test_size=0.2, seed=seed).rows
        for seed in (0, 0, 1)
    )
    assert torch.cat(list(first.values())).sort().values.tolist() == list(range(1003))
    assert torch.equal(first["test"], again["test"])
    assert not torch.equal(first["test"], other["test"])
    cells = pd.Series([f"{site} {sex}" for site, sex in zip(*groups.values(), strict=True)])
    for part, share in (("calibration", 0.5), ("validation", 0.3), ("test", 0.2)):
        assert (cells[first[part].numpy()].value_counts() - share * cells.value_counts()).abs().max(skipna=False) < 1.5


def test_rows_stay_together_in_every_kind_of_input():
    number = torch.arange(1003)
    inputs = {
        "pair": (number, number.numpy()),
        "text": list(map(str, range(1003))),
        "frame": pd.DataFrame({"n": number}),
    }
    data = CalibrationDataModule(inputs, number, number % 3, sample_weight=number, batch_size=100)
    batches = list(data.train_dataloader())
    assert len(batches) == len(data.train_dataloader()) == 8
    assert torch.equal(torch.cat([batch["target"] for batch in batches]), data.rows["calibration"])
    for batch in batches:
        own = batch["inputs"]
        for column in (*own["pair"], own["text"], own["frame"]["n"], batch["sample_weight"]):
            assert list(map(int, column)) == batch["target"].tolist()
        assert torch.equal(batch["groups"], batch["target"] % 3)


def test_a_frame_fits_as_its_calibration_rows_do():
    frame = pd.DataFrame(INPUTS.numpy(), columns=list("abcd"), index=np.arange(1003)[::-1])
    frame = frame.assign(y=TARGET.numpy(), sex=pd.Categorical(np.where(GROUPS, "F", "M")), old=frame["c"] > 0)
    data = CalibrationDataModule.from_frame(
        frame, inputs=list("abcd"), target="y", groups="sex", covariates="old", test_size=0.2
    )
    criterion = DemographicParity(given=Discrete())
    module, rows = make_module(SCORES, criterion, max_gap=0.1), data.rows["calibration"]
    trainer().fit(module, data)
    part = frame.iloc[rows.numpy()]
    expected = fit_front(
        raw_preds(make_nets(), INPUTS[rows]), part["y"], part["sex"], criterion, covariates=part["old"], **SCORES
    )
    assert_same_front(module.front, expected)
    assert module.validation_front.facts["rows"] == len(data.rows["validation"])
    torch.testing.assert_close(torch.cat(trainer().predict(module, data)), module.head(INPUTS[data.rows["test"]]))


def test_no_validation_rows():
    module, data = make_module(SCORES), CalibrationDataModule(INPUTS, TARGET, GROUPS, validation_size=0)
    trainer().fit(module, data)
    assert (module.front.facts["rows"], module.validation_front) == (1003, None)
    with pytest.raises(ValueError, match="Raise `test_size`"):
        trainer().test(module, data)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"groups": GROUPS[:9]}, "`groups` has 9 rows"),
        ({"inputs": (INPUTS, INPUTS[:9])}, "`inputs` has 9 rows"),
        ({"inputs": [INPUTS, INPUTS]}, "pass a tuple"),
        ({"groups": torch.arange(1003)}, "limit is 200"),
        ({"validation_size": 0.5, "test_size": 0.5}, "no calibration rows"),
        ({"validation_size": 200}, "`validation_size` must be"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        CalibrationDataModule(**{"inputs": INPUTS, "target": TARGET, "groups": GROUPS} | change)


def test_an_option_among_the_inputs_goes_to_every_batch():
    inputs = {"rows": torch.arange(100), "pooling": "mean", "scale": 2}
    data = CalibrationDataModule(inputs, torch.zeros(100), torch.arange(100) % 2, validation_size=0, batch_size=50)
    found = [batch["inputs"] for batch in data.train_dataloader()]
    assert [(part["pooling"], part["scale"]) for part in found] == [("mean", 2)] * 2
    assert torch.equal(torch.cat([part["rows"] for part in found]), inputs["rows"])
