"""Compiled, exported and ONNX graphs give what the head gives."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from fairtorch_avg import Backbone
from tests.fixtures.heads import OUTPUTS, corrector, nets, rows, unfitted, with_every_member

BATCH = torch.export.Dim("batch")
# Every task and output; between them, both kinds of corrector and every grouping.
EXTRAS = [
    ("inputs", "blind"),
    ("layer", None),
    (None, "intersect"),
    ("layer", "separate"),
    ("inputs", "membership"),
    (None, "blind"),
    ("layer", "blind"),
]
CASES = [(*kind, *extras) for kind, extras in zip(OUTPUTS, EXTRAS, strict=True)]


def build(task, output, source=None, grouping="blind"):
    """A head whose backbones were left in train mode, and the arguments for rows that it has not seen."""
    aware, grouping = grouping != "blind", None if grouping == "blind" else grouping
    correctors = [corrector(task, source == "layer")] if source else []
    head = unfitted([net.train() for net in nets(task)], task, output, correctors=correctors, group_aware=aware)
    with_every_member(head, rows(task, 0, grouping), grouping)
    inputs, _, groups = rows(task, 1, grouping)
    return head.eval(), (inputs, groups) if aware else (inputs,)


def first(arguments, count):
    return tuple(argument[:count].clone() for argument in arguments)


def exported(head, arguments):
    return torch.export.export(head, first(arguments, 5), dynamic_shapes=[{0: BATCH}] * len(arguments)).module()


def compiled(head, arguments):
    torch.compiler.reset()
    hooks_a_layer = head.models is not None and bool(head.models.layers)
    return torch.compile(head, backend="eager", fullgraph=not hooks_a_layer, dynamic=True)


def onnx(head, arguments):
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    shapes = [{0: BATCH}] * len(arguments)
    program = torch.onnx.export(head, first(arguments, 5), dynamic_shapes=shapes, dynamo=True, verbose=False)
    session = runtime.InferenceSession(program.model_proto.SerializeToString())

    def run(*given):
        feed = {entry.name: value.numpy() for entry, value in zip(session.get_inputs(), given, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return run


# Each conversion takes seconds, so the two slower ones share the cases out.
GRAPHS = [
    (convert, *case) for i, case in enumerate(CASES) for convert in (exported, onnx if i in (0, 3, 4) else compiled)
]


@pytest.mark.parametrize(("convert", "task", "output", "source", "grouping"), GRAPHS)
def test_a_graph_gives_the_same_outputs_and_marks_unusable_rows(convert, task, output, source, grouping):
    head, arguments = build(task, output, source, grouping)
    expected = head(*arguments)
    assert len(expected.unique()) > 1
    graph = convert(head, arguments)
    torch.testing.assert_close(graph(*arguments), expected)
    if convert is not compiled:  # where one row is a second compilation
        torch.testing.assert_close(graph(*first(arguments, 1)), expected[:1])

    spoiled = first(arguments, 9)
    spoiled[0][2] = torch.nan
    marked = expected[:9].clone()
    marked[2] = -1 if output == "decision" else torch.nan
    if len(spoiled) > 1:
        spoiled[1][4] = 7
        marked[4] = marked[2]
    torch.testing.assert_close(graph(*spoiled), marked, equal_nan=True)
    assert all(module.training for net in head.models.backbones.values() for module in net.model.modules())
    torch.testing.assert_close(head(*arguments), expected, rtol=0, atol=0)


@pytest.mark.parametrize("convert", [exported, compiled])
def test_a_combiner_graph_marks_values_that_are_no_probabilities(convert):
    backbones = [nn.Sequential(net, nn.Sigmoid()) for net in nets()]
    head = with_every_member(unfitted(backbones, from_logits=False), rows())
    inputs = rows(seed=1).inputs
    preds = torch.cat([net(inputs) for net in backbones], 1).detach()
    graph = convert(head.combiner(), (preds,))
    preds[3, 1] = 2.5
    expected = head(inputs)
    expected[3] = torch.nan
    torch.testing.assert_close(graph(preds), expected, equal_nan=True)


def test_unlike_backbones_keep_a_dynamic_batch():
    a, b, c = nets()
    backbones = [a, Backbone(nn.Sequential(b, nn.Sigmoid()), from_logits=False), nn.Sequential(c, nn.Flatten(0))]
    head, inputs = with_every_member(unfitted(backbones), rows()), rows(seed=1).inputs
    torch.testing.assert_close(exported(head, (inputs,))(inputs), head(inputs))


def test_compiling_survives_a_backbone_that_cannot_be_traced():
    linear_model = pytest.importorskip("sklearn.linear_model")
    data, backbones = rows(), [net.train() for net in nets()]
    estimator = linear_model.LogisticRegression().fit(data.inputs.numpy(), data.target.numpy())
    head = with_every_member(unfitted([backbones[0], estimator, *backbones[1:]]), data)
    torch.compiler.reset()
    graph = torch.compile(head, backend="eager")
    for _ in range(2):
        torch.testing.assert_close(graph(data.inputs), head(data.inputs))
    assert all(module.training for net in backbones for module in net.modules())


def test_a_head_that_knows_its_groups_by_name_says_why_it_cannot_be_exported():
    data = rows()
    head = unfitted(nets(), group_aware=True)
    with_every_member(head, data._replace(groups=["ab"[group] for group in data.groups]))
    with pytest.raises(ValueError, match="Fit it on integer codes"):
        exported(head, (data.inputs, data.groups))


def test_serving_needs_torch_alone(tmp_path):
    with_every_member(unfitted(nets(), group_aware=True), rows()).save(tmp_path / "head.json")
    script = (
        "import sys, torch, fairtorch_avg\n"
        "fairtorch_avg.FairAveragingHead.load(sys.argv[1])(torch.zeros(2, 3), [0, 1])\n"
        "print(*sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script, tmp_path / "head.json"], capture_output=True, check=True)
    loaded = set(result.stdout.decode().split())
    assert "fairtorch_avg.head" in loaded
    assert not loaded & {"lightning", "torchmetrics", "pandas", "scipy", "matplotlib"}
