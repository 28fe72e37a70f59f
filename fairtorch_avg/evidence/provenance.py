"""What identifies the head, the data and the software of an audit."""

from __future__ import annotations

import hashlib
import json
import platform
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import torch

from .. import __version__
from ..head import FairAveragingHead
from ..solvers.problem import Problem


def describe_head(head: FairAveragingHead) -> dict[str, Any]:
    state = head.state
    layout, members = state.layout, state.layout.members
    fitted = layout.fingerprints
    running = fitted if head.models is None else head.models.fingerprints()
    names = members.backbones if head.models is None else (*head.models.backbones, *head.models.correctors)
    names = (*names, *(f"corrector {index}" for index in range(len(running) - len(names))))
    defining = json.dumps([layout.to_dict(), state.weights, state.cutoff], sort_keys=True)
    return {
        "options": asdict(layout.options),
        "cutoff": state.cutoff,
        "weights": dict(zip(members.names, state.weights, strict=True)),
        "reads": "group" if layout.options.group_aware else "proxy" if members.correctors else "neither",
        "fingerprint": hashlib.sha256(defining.encode()).hexdigest(),
        "models": dict(zip(names, running, strict=False)),
        "models_changed": bool(fitted) and running != fitted,
    }


def fingerprint_rows(problem: Problem) -> str:
    """SHA-256 of all that the audit read, in row order. Of the inputs, it covers the models' outputs on them."""
    sample, digest = problem.sample, hashlib.sha256()
    assert problem.inputs is not None
    tables = [problem.inputs.preds, problem.inputs.correctors, sample.target, sample.weight]
    for part in problem.parts:
        digest.update(repr(part.attribute.labels).encode())
        tables += [part.attribute.codes, part.cells.placement.index, part.cells.placement.share]
    for table in tables:
        digest.update(b"none" if table is None else table.detach().to("cpu", torch.float64).numpy().tobytes())
    return digest.hexdigest()


def versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("torch", "numpy", "scipy")}
    return {"fairtorch_avg": __version__, **libraries, "python": platform.python_version()}
