"""Every form of batch, and the faults that users of other tools have met, through the module."""

import numpy as np
import pandas as pd
import pytest
import torch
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
    raw_preds,
    trainer,
)
from torch.utils.data import DataLoader

from fairtorch_avg import (
    Backbone,
    Buckets,
    DemographicParity,
    Discrete,
    EqualizedOdds,
    FairAveragingHead,
    FairAveragingModule,
    fit_front,
)
from fairtorch_avg.training import passes, rows

pytestmark = pytest.mark.filterwarnings(*LIGHTNING_NOISE, "ignore::fairtorch_avg.FairnessWarning")
INPUTS, TARGET, GROUPS = make_rows(386)  # batches of 128 end in two rows, as many as there are group columns
PREDS = raw_preds(make_nets(), INPUTS)
NAMES, OTHER = np.array(["b", "a"])[GROUPS], (INPUTS[:, 2] > 0).long()
FEW = {"lambdas": [0.01, 1]}


def fit(batches, head=SCORES, criterion=None, **options):
    module = make_module(head, criterion, **options)
    trainer().fit(module, batches)
    return module


def collated(row):
    return DataLoader([row(index) for index in range(len(TARGET))], batch_size=128)


@pytest.mark.parametrize(
    ("group_of", "groups", "grouping"),
    [
        (lambda i: str(NAMES[i]), NAMES, None),
        (lambda i: bool(GROUPS[i]), GROUPS.bool(), None),
        (lambda i: GROUPS[i, None], GROUPS, None),
        (lambda i: torch.stack([GROUPS[i], OTHER[i]]), torch.stack([GROUPS, OTHER], 1), "membership"),
        (lambda i: (str(NAMES[i]), int(OTHER[i])), {"0": NAMES, "1": OTHER}, "intersect"),
        (lambda i: {"race": str(NAMES[i]), "sex": OTHER[i]}, {"race": NAMES, "sex": OTHER}, "separate"),
    ],
    ids=["strings", "booleans", "column", "matrix", "tuples", "mapping"],
)
def test_groups_as_a_data_loader_collates_them(group_of, groups, grouping):
    head, criterion = SCORES | {"group_aware": True}, DemographicParity(grouping=grouping)
    batches = collated(lambda i: (INPUTS[i], TARGET[i], group_of(i)))
    module = fit(batches, head, criterion, lam=1, **FEW)
    assert_same_front(module.front, fit_front(PREDS, TARGET, groups, criterion, **head, **FEW))
    torch.testing.assert_close(torch.cat(trainer().predict(module, batches)), module.head(INPUTS, groups))


def test_covariates_and_sample_weights():
    criterion, weight = DemographicParity(given=[Buckets(3), Discrete()]), INPUTS[:, 0].abs()
    covariates = {"age": INPUTS[:, 1], "site": np.array(["x", "y"])[OTHER]}
    batches = collated(lambda i: (INPUTS[i], TARGET[i], GROUPS[i], (INPUTS[i, 1], str(covariates["site"][i]))))
    expected = fit_front(PREDS, TARGET, GROUPS, criterion, covariates=covariates, **SCORES, **FEW)
    assert_same_front(fit(batches, criterion=criterion, **FEW).front, expected)
    columns = {"target": TARGET, "groups": GROUPS, "covariates": covariates, "sample_weight": weight}
    expected = fit_front(PREDS, criterion=criterion, **columns, **SCORES, **FEW)
    assert_same_front(fit(Stream(inputs=INPUTS, **columns), criterion=criterion, **FEW).front, expected)


def test_unpack_batch_and_keyword_inputs():
    class Own(FairAveragingModule):
        def unpack_batch(self, batch):
            return {"x": batch["x"], "unused": batch["y"]}, batch["y"], batch["who"]

    head = FairAveragingHead([Backbone(net, inputs="x") for net in make_nets()], **SCORES)
    module = Own(head, DemographicParity(), lam=1, **FEW)
    batches = collated(lambda i: {"x": INPUTS[i], "y": TARGET[i], "who": GROUPS[i]})
    trainer().fit(module, batches)
    assert_same_front(module.front, fit_front(PREDS, TARGET, GROUPS, DemographicParity(), **SCORES, **FEW))
    torch.testing.assert_close(torch.cat(trainer().predict(module, batches)), head({"x": INPUTS}))


def test_batch_size_order_and_reused_buffers_change_nothing(monkeypatch):
    monkeypatch.setattr(passes, "_CHUNK_ROWS", 20)
    monkeypatch.setattr(rows, "_BLOCK_BYTES", 1000)

    columns = (INPUTS, TARGET, GROUPS)
    buffers = [torch.empty_like(column[:2]) for column in columns]

    def into_buffers(index):
        return [into.copy_(column[index]) for into, column in zip(buffers, columns, strict=True)]

    one_group_at_a_time = DataLoader(GROUPS.argsort().tolist(), batch_size=2, collate_fn=into_buffers)
    expected = fit_front(PREDS, TARGET, GROUPS, EqualizedOdds(), **SCORES, **FEW)
    assert_same_front(fit(one_group_at_a_time, criterion=EqualizedOdds(), **FEW).front, expected)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((INPUTS, TARGET), "got 2 item.*unpack_batch"),
        (INPUTS, "got a Tensor"),
        ({"inputs": INPUTS, "target": TARGET, "groups": GROUPS, "weight": TARGET}, "keys .*'weight'"),
        ((INPUTS, TARGET, None), "`groups` is None"),
        ((INPUTS, TARGET[:9], GROUPS), "`target` has 9 rows"),
        ((INPUTS, TARGET, GROUPS, INPUTS), "does not condition"),
        ((INPUTS, TARGET, GROUPS * 0), "only the group 0"),
        ((INPUTS, TARGET * 2, GROUPS), "got 0, 2"),
        ((INPUTS, ["bad", "good"] * 193, GROUPS), "'bad', 'good'"),
        ((INPUTS.index_fill(0, torch.tensor([7]), torch.nan), TARGET, GROUPS), "NaN.*position 7"),
        ((INPUTS, pd.Series(TARGET), pd.Series(GROUPS)[::-1]), "different orders"),
    ],
)
def test_a_bad_batch_is_named(batch, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(iter([batch]))


def test_columns_that_come_and_go_are_refused():
    batch = {"inputs": INPUTS, "target": TARGET, "groups": GROUPS}
    with pytest.raises(ValueError, match="`sample_weight` has other columns"):
        fit(iter([batch, batch | {"sample_weight": TARGET}]))


@pytest.mark.parametrize("position", [0, 1])
def test_several_loaders_are_refused(position):
    loaders = [loader(INPUTS, TARGET, GROUPS)] * 2
    loaders[position] = [loaders[0]] * 3
    with pytest.raises(ValueError, match=r"3 \w+ loaders|Several"):
        trainer().fit(make_module(), *loaders)


def test_logits_passed_as_probabilities_are_refused():
    with pytest.raises(ValueError, match="from_logits=True"):
        fit(loader(INPUTS, TARGET, GROUPS), DECISIONS | {"from_logits": False})


@pytest.mark.parametrize("missing", [None, float("nan"), pd.NA])
@pytest.mark.parametrize("container", [list, lambda values: np.array(values, dtype=object), pd.Series])
def test_a_missing_group_is_counted_and_located_in_the_whole_pass(missing, container):
    names = [*NAMES[:200].tolist(), missing, *NAMES[201:].tolist()]
    batches = [
        (INPUTS[part], TARGET[part], container(names[part])) for part in (slice(200), slice(200, 201), slice(201, None))
    ]
    with pytest.raises(ValueError, match=r"1 of 386 rows \(first at position 200\)"):
        fit(iter(batches))


def on_predictions(preds, target, groups, criterion=None, *, head, weight=None, batch_size=2, **options):
    """A module whose backbones hand on the columns of `preds`."""
    preds = torch.as_tensor(preds).reshape(len(target), -1)
    nets = [lambda x, column=column: x[:, column] for column in range(preds.shape[1])]
    columns = {"inputs": preds, "target": target, "groups": groups} | (
        {} if weight is None else {"sample_weight": weight}
    )
    return fit(Stream(batch_size, **columns), head, criterion, nets=nets, min_group_size=1, **options)


REGRESSION, GIVEN = {"task": "regression"}, {"task": "binary", "output": "decision"}


def test_regression_outputs_are_taken_as_given():
    module = on_predictions([0.1, 0.2, 10.1, 10.2], [0, 0, 10, 10], list("aabb"), head=REGRESSION)
    assert module.front.backbones["gap"][0] == pytest.approx(10.0)


def test_opposite_gaps_do_not_cancel():
    decisions = torch.cat([(torch.arange(10) < ones).double() for ones in (8, 2, 6, 4)])
    target, groups = ([1] * 10 + [0] * 10) * 2, [0] * 20 + [1] * 20
    module = on_predictions(decisions, target, groups, EqualizedOdds(), head=GIVEN, batch_size=10)
    assert module.front.backbones["gap"][0] == pytest.approx(0.2)


@pytest.mark.parametrize(("grouping", "gap"), [("separate", 0), ("intersect", 0.6)])
def test_two_attributes_alone_and_together(grouping, gap):
    decisions = torch.cat([(torch.arange(10) < ones).double() for ones in (8, 2, 2, 8)])
    groups = {"first": torch.arange(40) // 20, "second": torch.arange(40) // 10 % 2}
    module = on_predictions(
        decisions, decisions, groups, DemographicParity(grouping=grouping), head=GIVEN, batch_size=10
    )
    assert module.front.backbones["gap"][0] == pytest.approx(gap)


def test_a_group_without_positives_is_named_under_equalized_odds():
    with pytest.raises(ValueError, match="'1, target=1' \\(0 rows\\)"):
        fit(loader(INPUTS, TARGET * (1 - GROUPS), GROUPS), criterion=EqualizedOdds())


def test_the_ratio_is_of_the_favourable_outcome():
    module = fit(loader(INPUTS, TARGET, GROUPS), DECISIONS | {"group_aware": True}, min_ratio=0.8, favorable_label=0)
    approvals = [1 - float(module.head(INPUTS, GROUPS)[group == GROUPS].double().mean()) for group in (0, 1)]
    assert 0.8 <= min(approvals) / max(approvals) < 0.9
    for unknown in ([2], ["0"]):
        with pytest.raises(ValueError, match="knows 0, 1"):
            module.head(INPUTS[:1], unknown)


def test_whole_weights_repeat_rows():
    weight = torch.arange(386) % 3
    weighted = fit(Stream(inputs=INPUTS, target=TARGET, groups=GROUPS, sample_weight=weight), **FEW)
    repeated = fit(loader(*(column.repeat_interleave(weight, 0) for column in (INPUTS, TARGET, GROUPS))), **FEW)
    torch.testing.assert_close(weighted.front.weights, repeated.front.weights)


def test_awkward_containers_give_the_plain_result():
    read_only = TARGET.numpy()[:, None].astype(bool)
    read_only.flags.writeable = False
    plain = fit(loader(INPUTS, TARGET, GROUPS), **FEW).front
    for target, groups in [
        (read_only, pd.Series(GROUPS, dtype="Int64")),
        (pd.Series(TARGET, dtype="boolean"), pd.Categorical(GROUPS.numpy())),
    ]:
        assert_same_front(fit(Stream(inputs=INPUTS.numpy(), target=target, groups=groups), **FEW).front, plain)


@pytest.mark.parametrize("keep_rows", [True, False])
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1, 1e9), (1e-9, 0)])
def test_twin_and_constant_backbones_and_extreme_targets(scale, offset, keep_rows):
    signal, target = INPUTS[:, 0], INPUTS[:, :2].sum(1)
    preds = torch.stack([signal, signal, torch.ones_like(signal)], 1) * scale + offset
    options = {"lam": float("inf"), "lambdas": [float("inf")], "keep_rows": keep_rows, "batch_size": 128}
    module = on_predictions(preds, target * scale + offset, GROUPS, head=REGRESSION, **options)
    best = np.polyval(np.polyfit(signal, target, 1), signal.numpy())
    np.testing.assert_allclose((module.head(preds) - offset) / scale, best, atol=1e-5)
