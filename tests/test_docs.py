"""The Python blocks of each page run, in order, in one namespace."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch, recwarn):
    module = ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    monkeypatch.chdir(tmp_path)
    for block in BLOCK.findall(page.read_text()):
        exec(compile(block, page.name, "exec"), vars(module))
    if page.name == "README.md":
        # Lightning's advice on workers and its use of deprecated torch names depend on the machine and the versions.
        ours = [w for w in recwarn if not re.search("many workers|LeafSpec|GPU available", str(w.message))]
        assert [str(warning.message) for warning in ours] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", BLOCK.sub("", page.read_text()))
    assert [target for target in targets if not (page.parent / target).exists()] == []
