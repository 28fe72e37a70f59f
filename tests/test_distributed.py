"""Two CPU processes on loopback give the result of one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import ddp_jobs
import numpy as np
import pandas as pd
import pytest
import torch
from lightning_kit import DECISIONS, LIGHTNING_NOISE, assert_same_front, decision_gap, loader, make_module, trainer

pytestmark = [
    pytest.mark.filterwarnings(*LIGHTNING_NOISE, "ignore::fairtorch_avg.FairnessWarning"),
]
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def test_launched_processes_equal_one(tmp_path):
    script = Path(ddp_jobs.__file__)
    environment = os.environ | LOOPBACK | {"PYTHONPATH": str(script.parents[1]), "OMP_NUM_THREADS": "1"}
    run = subprocess.run(
        [sys.executable, script, tmp_path], env=environment, capture_output=True, text=True, timeout=300
    )
    assert run.returncode == 0, run.stderr[-4000:]
    expected = ddp_jobs.results(trainer, tmp_path / "alone")
    assert expected["five rows"]["rows"] == [5, 5]
    for rank in (0, 1):
        found = json.loads((tmp_path / f"rank{rank}.json").read_text())
        for job, figures in expected.items():
            assert found[job]["rows"] == figures["rows"], job
            np.testing.assert_allclose(found[job]["numbers"], figures["numbers"], rtol=1e-9, atol=1e-9, err_msg=job)
        assert "same 641 rows" in found["refusals"]["iterable"]
        assert "same 641 rows" in found["refusals"]["no sampler"]
        assert "another order in each process" in found["refusals"]["random sampler"]
    for name in ("pareto_front.csv", "metrics.csv"):
        tables = (pd.read_csv(folder / "lightning_logs/version_0" / name) for folder in (tmp_path, tmp_path / "alone"))
        pd.testing.assert_frame_equal(*(table.drop(columns="step", errors="ignore") for table in tables))


def test_spawned_processes_hand_the_fit_to_their_parent(monkeypatch):
    for name, value in (LOOPBACK | {"MASTER_PORT": ""}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("MASTER_PORT")  # set first, so that the port Lightning picks is forgotten afterwards
    rows, modules = ddp_jobs.ROWS, []
    for options in ({}, {"devices": 2, "strategy": "ddp_spawn"}):
        modules.append(make_module(DECISIONS | ddp_jobs.AWARE, max_gap=0.05))
        trainer(**options).fit(modules[-1], loader(*rows, shuffle=True), loader(*ddp_jobs.FRESH))
    alone, spawned = modules
    assert_same_front(spawned.front, alone.front)
    assert_same_front(spawned.validation_front, alone.validation_front)
    assert torch.equal(spawned.head(rows[0], rows[2]), alone.head(rows[0], rows[2]))
    assert decision_gap(spawned.select(max_gap=0.02)(rows[0], rows[2]), rows[2]) <= 0.02
