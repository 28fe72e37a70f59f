"""The head as a module: what it takes, what it returns, and how it treats the user's models."""

import copy
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Event
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from fairtorch_avg import Backbone, DemographicParity, FairAveragingHead, fit_front
from tests.fixtures.heads import OUTPUTS, ROWS, corrector, fit, nets, rows, unfitted, with_every_member

pytestmark = pytest.mark.filterwarnings("ignore::fairtorch_avg.FairnessWarning")
INPUTS = rows(seed=1).inputs


def plain(backbones=None, **options):
    return with_every_member(unfitted(backbones or nets(), **options), rows())


class Wrapped(nn.Module):
    def __init__(self, net, call):
        super().__init__()
        self.net, self.call = net, call

    def forward(self, *arguments, **keywords):
        return self.call(self.net, *arguments, **keywords)


@pytest.mark.parametrize(("task", "output"), OUTPUTS)
@pytest.mark.parametrize("aware", [False, True])
def test_the_summary_describes_the_outputs(task, output, aware):
    inputs, _, groups = data = rows(task)
    head = fit(unfitted(nets(task), task, output, correctors=[corrector(task, True)], group_aware=aware), data)
    outputs = head(inputs, groups)
    assert outputs.dtype == (torch.int64 if output == "decision" else torch.float32)
    if output == "probability":
        assert outputs.min() >= 0
        assert (outputs.reshape(ROWS, -1).sum(1) <= 1 + 1e-6).all()
    values = nn.functional.one_hot(outputs) if (task, output) == ("multiclass", "decision") else outputs
    gap = (values[groups == 0].double().mean(0) - values[groups == 1].double().mean(0)).abs().max()
    assert gap == pytest.approx(head.summary().record["after"]["gap"], abs=1e-6)
    assert head.weights.sum() == pytest.approx(1)
    torch.testing.assert_close(head.contributions(inputs, groups).sum(1), head.score(inputs, groups), atol=1e-3, rtol=0)


def test_the_papers_head_is_the_weighted_sum_of_probabilities():
    head = plain(output="score", constants=False)
    expected = torch.cat([net(INPUTS) for net in nets()], 1).sigmoid() @ head.weights.float()
    torch.testing.assert_close(head(INPUTS), expected)


def two_logits(logit):
    return torch.cat([3 - logit / 2, 3 + logit / 2], 1)


@pytest.mark.parametrize(
    "adapt",
    [
        lambda net: Wrapped(net, lambda net, x: net(x)[:, 0]),
        lambda net: Wrapped(net, lambda net, x: net(x).squeeze()),
        lambda net: Wrapped(net, lambda net, x: two_logits(net(x))),
        lambda net: Wrapped(net, lambda net, x: SimpleNamespace(logits=net(x))),
        lambda net: Wrapped(net, lambda net, x: {"logits": net(x), "other": x}),
        lambda net: lambda x: net(x).numpy(),
        lambda net: Backbone(lambda x: two_logits(net(x)).softmax(1), from_logits=False),
        lambda net: Backbone(lambda x: net(x / 2), inputs=lambda x: 2 * x),
        lambda net: net.double(),
        lambda net: net.train().forward,
        lambda net: torch.jit.script(net.train()),
    ],
)
@pytest.mark.parametrize("adapted", [1, 3])
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_every_form_of_backbone_gives_the_same_outputs(adapt, adapted):
    head, expected = plain([*map(adapt, nets()[:adapted]), *nets()[adapted:]]), plain()(INPUTS)
    for count in (ROWS, 1):
        torch.testing.assert_close(head(INPUTS[:count]), expected[:count], check_dtype=False, atol=1e-5, rtol=0)


def test_every_form_of_input_gives_the_same_outputs():
    reference = plain()
    expected, left, right = reference(INPUTS), INPUTS[:, :1], INPUTS[:, 1:]

    def over(backbones):
        return FairAveragingHead.from_state(reference.state, backbones)

    array = INPUTS.double().numpy()
    array.flags.writeable = False
    for inputs in (array, pd.DataFrame(array), INPUTS.double(), (INPUTS,), {"input": INPUTS}):
        torch.testing.assert_close(reference(inputs), expected)
    halves = over([Wrapped(net, lambda net, left, right: net(torch.cat([left, right], 1))) for net in nets()])
    for inputs in ((left, right), [left, right], {"right": right, "left": left}):
        torch.testing.assert_close(halves(inputs), expected)
    keyed = over([Backbone(net, inputs="table") for net in nets()])
    torch.testing.assert_close(keyed({"text": ["unused"], "table": INPUTS}), expected)
    torch.testing.assert_close(over([Backbone(net, inputs=1) for net in nets()])((None, INPUTS)), expected)
    assert reference(INPUTS[:0]).shape == (0,)
    with pytest.raises(ValueError, match=r"`inputs='table'`.*no such entry"):
        keyed({"tabel": INPUTS})
    with pytest.raises(TypeError, match=r"`inputs=1`.*single array"):
        over([Backbone(net, inputs=1) for net in nets()])(INPUTS)


def test_an_estimator_gives_probabilities_beside_nets_that_give_logits():
    linear_model = pytest.importorskip("sklearn.linear_model")
    inputs, target, _ = (column.numpy() for column in rows())
    estimator = linear_model.LogisticRegression().fit(inputs, target)
    head = plain([estimator, *nets()])
    np.testing.assert_allclose(head.predictions(INPUTS)[0][:, 0, 0], estimator.predict_proba(INPUTS.numpy())[:, 1])
    torch.testing.assert_close(head(INPUTS.bfloat16()), head(INPUTS.bfloat16().float()))
    with pytest.raises(ValueError, match="labels 'bad', 'good'"):
        unfitted([linear_model.LogisticRegression().fit(inputs, np.array(["good", "bad"])[target])])


def test_a_combiner_takes_any_table_and_finds_columns_by_name():
    combiner = plain(dict(zip("abc", nets(), strict=True))).combiner()
    preds = torch.cat([net(INPUTS) for net in nets()], 1).detach().half()
    expected, frame = combiner(preds.double()), pd.DataFrame(preds.float().numpy(), columns=list("abc"))
    for table in (preds, preds.tolist(), frame[list("cab")], frame.astype("Float64"), dict(frame[list("bca")])):
        torch.testing.assert_close(combiner(table), expected, check_dtype=False, atol=1e-6, rtol=0)
    with pytest.raises(ValueError, match="needs 'a', 'b', 'c'"):
        combiner(frame.rename(columns={"a": "z"}))
    with pytest.raises(ValueError, match=r"2 backbones.*expected 3"):
        combiner(preds[:, :2])


def test_backbones_in_train_mode_give_the_same_fit_and_are_left_as_they_were():
    models, calls = [net.train() for net in nets()], []
    models[0][2].eval()
    models[1][0].weight.requires_grad_(False)
    models[1].register_forward_pre_hook(lambda net, x: calls.append((net.training, torch.is_grad_enabled(), len(x[0]))))

    def flags():
        return [[m.training for m in net.modules()] + [p.requires_grad for p in net.parameters()] for net in models]

    before, correctors = flags(), [corrector("binary", True)]
    head = fit(unfitted(models, correctors=correctors), rows())
    assert calls == [(False, False, ROWS)]
    assert torch.equal(head.weights, fit(unfitted(nets(), correctors=correctors), rows()).weights)
    head.train().requires_grad_(True).eval().half()
    head(INPUTS.clone().requires_grad_()).sum().backward()
    with pytest.raises(RuntimeError, match="shapes"):
        head(INPUTS[:, :2].clone().requires_grad_())
    assert flags() == before
    for net, fresh in zip(models, nets(), strict=True):
        torch.testing.assert_close(net.state_dict(), fresh.state_dict(), rtol=0, atol=0)
        assert all(parameter.grad is None for parameter in net.parameters())
        assert not net[1]._forward_hooks


def test_a_call_that_ends_does_not_thaw_the_models_under_another_thread():
    models = [net.train() for net in nets()]
    head = plain(models, correctors=[corrector("binary", True)])
    batches = {size: INPUTS[size : 2 * size] for size in (10, 20)}
    expected = {size: head(batch) for size, batch in batches.items()}
    entered, go = ({size: Event() for size in batches} for _ in range(2))

    def pause(net, arguments):
        entered[len(arguments[0])].set()
        assert go[len(arguments[0])].wait(30)

    models[0].register_forward_pre_hook(pause)
    with ThreadPoolExecutor(2) as pool:
        running = {}
        for size, batch in batches.items():
            running[size] = pool.submit(head, batch)
            assert entered[size].wait(30)
        for size in batches:
            go[size].set()
            assert torch.equal(running[size].result(), expected[size])
    assert all(module.training for net in models for module in net.modules())


def test_a_blind_head_does_not_read_groups():
    class Untouchable:
        def __getattribute__(self, name):
            raise AssertionError(f"read {name}")

    head = plain(correctors=[corrector("binary", False)])
    for call in (head, head.score, head.contributions):
        assert torch.equal(call(INPUTS, Untouchable()), call(INPUTS))


def test_nothing_is_guessed_from_values():
    with pytest.raises(ValueError, match="from_logits=True"):
        plain(from_logits=False)(INPUTS)
    with pytest.raises(ValueError, match="`output` is required"):
        FairAveragingHead(nets(), task="binary")
    # Logits that happen to lie in [0, 1] are still logits.
    single = plain(nets(count=1), constants=False).combiner()
    assert single([[0.25]]).item() == pytest.approx(torch.tensor(0.25).sigmoid().item())
    with pytest.raises(ValueError, match="do not sum to one"):
        plain(nets(count=1), from_logits=False).combiner()([[[0.3, 0.3]]])


def test_a_row_gets_the_same_output_in_any_batch():
    head = plain([net.train() for net in nets()], correctors=[corrector("binary", True)])
    expected, order = head(INPUTS), torch.arange(ROWS).flip(0)
    assert torch.equal(head(INPUTS), expected)
    torch.testing.assert_close(head(INPUTS[order]), expected[order])
    torch.testing.assert_close(torch.cat([head(row[None]) for row in INPUTS[:20]]), expected[:20])


@pytest.mark.parametrize("label", [2, "0", None, float("nan"), pd.NA])
def test_an_unknown_or_missing_group_is_named(label):
    with pytest.raises(ValueError, match=rf"label {label!r} at position 1 \(1 such rows\). The head knows 0, 1"):
        plain(group_aware=True)(INPUTS[:3], [0, label, 1])


def test_groups_come_in_any_container_and_columns_are_found_by_name():
    def named(codes):
        return pd.DataFrame({"sex": np.array(["f", "m"])[codes[:, 0]], "old": codes[:, 1].bool()})

    data = rows(grouping="intersect")
    coded = with_every_member(unfitted(nets(), group_aware=True), data, "intersect")
    head = with_every_member(unfitted(nets(), group_aware=True), data._replace(groups=named(data.groups)), "intersect")
    frame, expected = named(data.groups), coded(INPUTS, data.groups)
    for groups in (frame, frame[["old", "sex"]], frame.astype("category"), frame.to_dict("list"), frame.to_numpy()):
        assert torch.equal(head(INPUTS, groups), expected)
    with pytest.raises(ValueError, match="fitted on 'sex', 'old'"):
        head(INPUTS, frame.rename(columns={"old": "age"}))
    with pytest.raises(ValueError, match="`groups` is required"):
        head(INPUTS)
    with pytest.raises(ValueError, match="`groups` has 1 rows"):
        head(INPUTS, frame[:1])


def test_pandas_rows_in_different_orders_are_refused():
    frame = pd.DataFrame(INPUTS.numpy())
    with pytest.raises(ValueError, match="same pandas index in different orders"):
        plain(group_aware=True)(frame, pd.Series(rows().groups)[::-1])


def test_an_unfitted_head_and_missing_values_are_errors():
    with pytest.raises(RuntimeError, match="no weights yet"):
        unfitted(nets())(INPUTS)
    spoiled = INPUTS.clone()
    spoiled[7, 0] = torch.nan
    with pytest.raises(ValueError, match=r"NaN.*first at position 7"):
        plain(output="decision")(spoiled)


def test_casts_and_autocast_change_nothing():
    head = plain(correctors=[corrector("binary", True)])
    expected, weights = head(INPUTS), head.weights
    for cast in (nn.Module.half, nn.Module.double, nn.Module.share_memory, lambda m: m.to("cpu", torch.bfloat16)):
        for other in (copy.deepcopy(head), copy.deepcopy(head).unfreeze()):
            cast(nn.Sequential(other))
            torch.testing.assert_close(other.weights, weights, rtol=0, atol=1e-15)
            torch.testing.assert_close(other(INPUTS), expected, rtol=0, atol=1e-7)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(head(INPUTS), expected)
        assert torch.equal(head(INPUTS.numpy()), expected)
        assert torch.is_autocast_enabled("cpu")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_models_follow_the_head_between_devices():
    head = plain(correctors=[corrector("binary", True)])
    outputs = copy.deepcopy(head).cuda()(INPUTS.cuda())
    assert outputs.is_cuda
    torch.testing.assert_close(outputs.cpu(), head(INPUTS), atol=1e-4, rtol=0)


@pytest.mark.parametrize("scale", [1e-9, 1.0, 1e9])
def test_duplicate_and_constant_backbones_at_any_scale(scale):
    _, target, groups = rows("regression")
    target = target.double() * scale
    preds = torch.stack([target, target, torch.full_like(target, scale)], 1)
    head = fit_front(preds, target, groups, DemographicParity(), task="regression").select(max_gap=10 * scale)
    torch.testing.assert_close(head(preds), target, atol=1e-6 * scale, rtol=0)


@pytest.mark.parametrize(
    "adapt",
    [
        lambda net: Backbone(net[-1], inputs=net[:-1]),
        lambda net: Backbone(net[-1], inputs=net[:-1].forward),
        partial,
    ],
    ids=["prepares the inputs", "its method does", "partial"],
)
def test_a_module_that_is_not_the_model_itself_is_frozen_too(adapt):
    data, training = rows(), [net.train() for net in nets()]
    found, _ = unfitted([adapt(net) for net in training]).predictions(data.inputs)
    assert torch.equal(found, unfitted(nets()).predictions(data.inputs)[0])
    assert all(net[1].training and net[1].num_batches_tracked == 0 for net in training)


def test_a_corrector_finds_its_layer_in_a_backbone_given_as_a_method():
    def columns(backbones):
        return unfitted(backbones, correctors=[corrector("binary", True)]).predictions(rows().inputs)[1][0]

    assert torch.equal(columns([net.forward for net in nets()]), columns(nets()))
