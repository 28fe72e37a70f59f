"""An install, from a wheel or from a git URL, runs the README's main job outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = ("fairtorch_avg", "callbacks", "pyproject.toml", "README.md", "LICENSE")
CHECKS = """
import fairtorch_avg, pathlib, sys
assert all(pathlib.Path(module.__file__).is_relative_to(sys.argv[1])
           for name, module in sys.modules.items() if name.startswith("fairtorch_avg"))
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_main_job(source, tmp_path):
    copy, site, work = (tmp_path / name for name in ("copy", "site", "work"))
    copy.mkdir()
    work.mkdir()
    for name in SOURCES:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, copy / name)
    pip, offline = (sys.executable, "-m", "pip"), ("--no-deps", "--no-build-isolation", "--no-index")
    if source == "wheel":
        run(*pip, "wheel", *offline, "--wheel-dir", tmp_path, copy)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for step in (("init",), ("add", "."), (*identity, "commit", "-m", "Copy")):
            run("git", *step, cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    run(*pip, "install", *offline, "--target", site, requirement)

    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["fairtorch_avg"]
    installed = {path.relative_to(site) for path in site.rglob("*")}
    assert {
        path.relative_to(ROOT) for path in (ROOT / "fairtorch_avg").rglob("*.*") if path.suffix != ".pyc"
    } <= installed
    job = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    run(sys.executable, "-c", job + CHECKS, site, cwd=work, env=os.environ | {"PYTHONPATH": str(site)})
    assert (work / "head.json").exists()
    assert list(work.rglob("pareto_front.csv"))
