"""Head files, state dicts, pickles and the fingerprints that guard them."""

import copy
import io
import json
import os
import pickle
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from fairtorch_avg import Backbone, DemographicParity, FairAveragingHead, fit_front
from fairtorch_avg.backbones import fingerprint
from fairtorch_avg.evidence.provenance import describe_head
from tests.fixtures.heads import OUTPUTS, corrector, fit, nets, rows, unfitted, with_every_member

pytestmark = pytest.mark.filterwarnings("ignore::fairtorch_avg.FairnessWarning")
VERSION_1 = Path(__file__).parent / "fixtures" / "head_version_1.json"
VERSION_2 = VERSION_1.with_name("head_version_2.json")
NAMES = ("a", "b", "c")


@pytest.fixture(scope="module")
def head():
    return fit(unfitted(dict(zip(NAMES, nets(), strict=True))), rows())


@pytest.fixture
def path(head, tmp_path):
    head.save(tmp_path / "head.json")
    return tmp_path / "head.json"


@pytest.mark.parametrize(("task", "output"), OUTPUTS)
@pytest.mark.parametrize("grouping", [None, "intersect", "separate", "membership"])
def test_every_copy_gives_the_same_outputs(task, output, grouping, tmp_path):
    correctors = [corrector(task, from_layer=grouping in (None, "separate"))]
    options = {"correctors": correctors, "group_aware": True}
    head = with_every_member(unfitted(nets(task), task, output, **options), rows(task, 0, grouping), grouping)
    inputs, _, groups = rows(task, 1, grouping)
    expected = head(inputs, groups)

    head.save(tmp_path / "head.json")
    checkpoint = io.BytesIO()
    torch.save(head.state_dict(), checkpoint)
    restored = unfitted(nets(task), task, output, **options)
    restored.load_state_dict(torch.load(io.BytesIO(checkpoint.getvalue()), weights_only=True))
    loaded = FairAveragingHead.load(tmp_path / "head.json", nets(task), correctors=correctors)
    for other in (loaded, restored, copy.deepcopy(head), pickle.loads(pickle.dumps(head))):
        assert torch.equal(other(inputs, groups), expected)
        assert other.members == head.members

    preds, (columns,) = [net(inputs) for net in nets(task)], head.predictions(inputs)[1]
    for combiner in (head.combiner(), FairAveragingHead.load(tmp_path / "head.json")):
        assert torch.equal(combiner(preds, groups, correctors=columns), expected)


def test_a_loaded_head_keeps_its_summary(head, path):
    assert str(FairAveragingHead.load(path).summary()) == str(head.summary())


def test_no_copy_grows_with_the_calibration_rows(tmp_path):
    def sizes(count):
        generator = np.random.default_rng(0)
        groups = generator.integers(2, size=count)
        target = generator.normal(size=count) + groups
        preds = target[:, None] + generator.normal(size=(count, 2))
        head = fit_front(preds, target, groups, DemographicParity(), task="regression").select(max_gap=0.5)
        head.save(tmp_path / "head.json")
        return np.array([(tmp_path / "head.json").stat().st_size, len(pickle.dumps(head))])

    assert (sizes(20_000) < sizes(200) + 300).all()


def test_a_version_1_file_still_gives_its_decisions():
    head = FairAveragingHead.load(VERSION_1)
    logits = torch.linspace(-3, 3, 60).reshape(2, 30).T
    female = torch.arange(30) % 2 == 0
    groups, proxy = ["female" if flag else "male" for flag in female], torch.linspace(0, 1, 30)
    # The meaning of version 1, written out: members in order, then the cut-off.
    saved, preds = json.loads(VERSION_1.read_text()), logits.double().sigmoid()
    one, mean = torch.ones(30), preds.mean(1)
    members = torch.stack([*preds.T, 0 * one, one, proxy, female, ~female, female * mean, ~female * mean], 1)
    scores = members @ torch.tensor(saved["weights"], dtype=torch.float64)
    torch.testing.assert_close(head.score(logits, groups, correctors=proxy), scores.float())
    assert head(logits, groups, correctors=proxy).tolist() == (scores > saved["cutoff"]).tolist()
    assert "female" in str(head.summary())


def test_a_version_1_head_is_saved_as_version_2_and_keeps_the_fingerprint_of_its_audits(tmp_path):
    old = FairAveragingHead.load(VERSION_1)
    old.save(tmp_path / "head.json")
    assert json.loads((tmp_path / "head.json").read_text())["version"] == 2
    for head in (old, FairAveragingHead.load(tmp_path / "head.json")):
        assert describe_head(head)["fingerprint"] == "21e034c14e83bfdf1d5d0329b359cc62631d9273a130df8a2c2f42006d3aebb5"


def test_a_version_2_file_still_gives_its_scores():
    preds, groups = np.linspace(-9, 30, 400)[:, None] + [0, 0.3], np.arange(400) % 2
    # The meaning of version 2, written out: the members of version 1, then each group's line and ramps.
    saved = json.loads(VERSION_2.read_text())
    low, high, ramps = (saved["layout"]["members"][key] for key in ("low", "high", "ramps"))
    inside = [groups == 0, groups == 1]
    members = [*preds.T, np.full(400, low), np.full(400, high)]
    members += [np.where(own, value, low) for value in (high, preds.mean(1)) for own in inside]
    base = np.dot(ramps["base"], members)
    for own, knots in zip(inside, ramps["knots"], strict=True):
        line = low + (high - low) * (base - knots[0]) / (knots[-1] - knots[0])
        steps = [np.interp(base, ends, [low, high]) for ends in pairwise(knots)]
        members += [np.where(own, values, low) for values in (line, *steps)]
    np.testing.assert_allclose(FairAveragingHead.load(VERSION_2)(preds, groups), np.dot(saved["weights"], members))


def test_knots_out_of_order_are_refused():
    head = FairAveragingHead.load(VERSION_2)
    state = head.state_dict()
    ramps = state["_extra_state"]["layout"]["members"]["ramps"]
    ramps["knots"] = [knots[::-1] for knots in ramps["knots"]]
    with pytest.raises(ValueError, match="rising knots"):
        head.load_state_dict(state)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def disk_full(_):
        raise OSError("No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        with_every_member(unfitted(nets()), rows()).save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data | {"version": 3}, "format version 3.*Upgrade"),
        (lambda data: data | {"cutoff": 0.4}, "damaged or edited"),
        (lambda data: data | {"weights": data["weights"][::-1]}, "damaged or edited"),
        (lambda data: {key: data[key] for key in data if key != "layout"}, "damaged or edited"),
        (lambda data: {"weights": [1.0]}, "not a fairtorch_avg head"),
        (lambda data: [], "not a fairtorch_avg head"),
    ],
)
def test_a_changed_file_is_refused(path, change, message):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    with pytest.raises(ValueError, match=rf"head\.json.*{message}"):
        FairAveragingHead.load(path)


@pytest.mark.parametrize("content", [lambda whole: whole[:200], lambda whole: b"", pickle.dumps])
def test_a_cut_or_foreign_file_is_refused(path, content):
    path.write_bytes(content(path.read_bytes()))
    with pytest.raises(ValueError, match="damaged or not JSON"):
        FairAveragingHead.load(path)


@pytest.mark.parametrize(
    "numbers",
    [{"parse_int": float}, {"parse_float": lambda text: int(text[:-2]) if text.endswith(".0") else float(text)}],
)
def test_a_reformatted_file_loads(head, path, numbers):
    data = json.loads(path.read_text(), **numbers)
    path.write_text(json.dumps(data, sort_keys=True, indent=4), encoding="utf-8-sig", newline="\r\n")
    inputs = rows().inputs
    assert torch.equal(FairAveragingHead.load(path, nets())(inputs), head(inputs))


def retrained():
    models = nets()
    models[1][0].weight.data[0, 0] += 1e-6
    return models


def with_new_statistics():
    models = nets()
    models[2].train()(rows().inputs)
    return models


@pytest.mark.parametrize(
    ("backbones", "message"),
    [
        (lambda: nets()[:2], "fitted on 3 `backbones`"),
        (lambda: nets()[::-1], "'backbone 0', 'backbone 2' .in another order"),
        (lambda: dict(zip("cba", nets()[::-1], strict=True)), "expected 'a', 'b', 'c'"),
        (retrained, "'backbone 1' .missing, retrained"),
        (with_new_statistics, "'backbone 2' .missing, retrained"),
        (lambda: [net.forward for net in retrained()], "'backbone 1' .missing, retrained"),
        (lambda: [Backbone(net, from_logits=False) for net in nets()], "from_logits"),
    ],
)
def test_other_backbones_are_refused(head, path, backbones, message):
    with pytest.raises(ValueError, match=message):
        FairAveragingHead.load(path, backbones())
    with pytest.raises(ValueError, match=message):
        unfitted(backbones()).load_state_dict(head.state_dict())


def test_the_check_can_be_overridden(head, path):
    inputs = rows().inputs
    torch.testing.assert_close(FairAveragingHead.load(path, retrained(), verify=False)(inputs), head(inputs))


def test_missing_or_other_correctors_are_refused(tmp_path):
    with_every_member(unfitted(nets(), correctors=[corrector("binary", False)]), rows()).save(tmp_path / "head.json")
    for correctors, message in (([], "some `correctors`"), ([corrector("binary", True)], "'corrector 0'")):
        with pytest.raises(ValueError, match=message):
            FairAveragingHead.load(tmp_path / "head.json", nets(), correctors=correctors)


def test_a_state_dict_for_other_options_is_refused(head):
    with pytest.raises(ValueError, match="output='probability'"):
        unfitted(nets(), output="decision").load_state_dict(head.state_dict())


def test_a_head_inside_a_model_travels_in_its_state_dict(head):
    model, inputs = nn.Sequential(unfitted(nets())), rows().inputs
    model.load_state_dict(nn.Sequential(head).state_dict())
    assert torch.equal(model(inputs), head(inputs))


def estimators(seed):
    pytest.importorskip("sklearn")
    from sklearn import calibration, ensemble, linear_model, neighbors, neural_network, pipeline, preprocessing
    from sklearn.feature_extraction.text import TfidfVectorizer

    inputs, target, _ = (column.numpy() for column in rows(seed=seed))
    texts = [" ".join(f"word{value:.0f}" for value in row) for row in inputs]
    made = [
        pipeline.make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression()),
        ensemble.RandomForestClassifier(3, random_state=0),
        ensemble.GradientBoostingClassifier(n_estimators=3, random_state=0),
        ensemble.HistGradientBoostingClassifier(max_iter=3, random_state=0),
        neighbors.KNeighborsClassifier(),
        neural_network.MLPClassifier((4,), tol=1, random_state=0),
        calibration.CalibratedClassifierCV(linear_model.LogisticRegression(), method="isotonic", cv=2),
    ]
    text_model = pipeline.make_pipeline(TfidfVectorizer(), linear_model.LogisticRegression())
    return [*((model.fit(inputs, target), inputs) for model in made), (text_model.fit(texts, target), texts)]


def test_estimator_fingerprints_follow_what_was_learned_and_nothing_else():
    fitted = estimators(0)
    expected = [fingerprint(model) for model, _ in fitted]
    assert not set(expected) & {fingerprint(model) for model, _ in estimators(1)}
    assert expected == [fingerprint(model) for model, _ in estimators(0)]
    fitted[1][0].set_params(n_jobs=2)
    script = (
        "import pickle, sys; from fairtorch_avg.backbones import fingerprint\n"
        "for model, inputs in pickle.load(sys.stdin.buffer): model.predict_proba(inputs); print(fingerprint(model))"
    )
    result = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(fitted), capture_output=True, check=True)
    assert result.stdout.decode().split() == expected
