"""The code in the docs runs, and their links lead somewhere."""

import re
import runpy
from pathlib import Path

import pytest

from tests.integrations.test_distributed import torchrun
from tests.package.test_compatibility import PROMISED

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}


def code_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S))


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if code_in(page)])
@pytest.mark.slow
def test_the_code_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text(code_in(PAGES[name]), encoding="utf-8")
    if name == "distributed.md":
        run = torchrun(script)
        assert run.returncode == 0, run.stderr
    else:
        runpy.run_path(str(script))


@pytest.mark.parametrize("name", PAGES)
def test_the_links(name):
    page = PAGES[name]
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_api_reference_is_up_to_date_and_whole():
    built = runpy.run_path(str(ROOT / "docs/build_api.py"))["build"]()
    assert built == PAGES["api.md"].read_text(encoding="utf-8"), "Run make api."
    for name, parameters in PROMISED.items():
        if parameters is not None and not parameters.startswith("self"):
            assert re.search(rf"`{re.escape(name)}\(.*`\n\n[^#]", built), f"{name} has no docstring"


@pytest.mark.parametrize("name", ["lbd-paper.md", "tuning.md"])
def test_tables_of_results_are_the_published_ones(name):
    results = "".join(path.read_text("utf-8") for path in ROOT.glob("bench/results/*.md"))
    tables = re.findall(r"^\|.*\n\|---.*\n(?:\|.*\n)+", PAGES[name].read_text("utf-8"), re.M)
    assert tables
    assert [table for table in tables if table not in results] == []
