"""The code in the docs runs, and their links lead somewhere. `make site` checks the rest."""

import ast
import importlib
import pkgutil
import re
import runpy
from pathlib import Path

import pytest

import lbd
from tests.integrations.test_distributed import torchrun

ROOT = Path(__file__).parents[2]
PAGES = {
    path.relative_to(ROOT).as_posix(): path
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}


def code_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S))


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if code_in(page)])
@pytest.mark.slow
def test_the_code_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / "page.py"
    script.write_text(code_in(PAGES[name]), encoding="utf-8")
    if name == "docs/distributed.md":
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


def test_no_block_of_code_escapes_being_run():
    """.ci/torch runs the README's shell commands. Braces mark Sphinx's own directives."""
    kinds = [
        (name, kind)
        for name, page in PAGES.items()
        for kind in re.findall(r"^ *```(.*)", page.read_text("utf-8"), re.M)[::2]
    ]
    assert [pair for pair in kinds if not re.fullmatch(r"python|{.*}", pair[1])] == [
        ("README.md", "sh")
    ]


def test_every_public_name_has_a_docstring_and_a_place_in_the_api_reference():
    modules = re.findall(r"automodule:: (.*)", PAGES["docs/api.md"].read_text("utf-8"))
    public = [m.name for m in pkgutil.iter_modules(lbd.__path__, "lbd.") if "._" not in m.name]
    assert {"lbd", "lbd.integrations.huggingface", "lbd_kernels.reference", *public} == {*modules}
    values = [getattr(m, name) for m in map(importlib.import_module, modules) for name in m.__all__]
    assert [value for value in values if callable(value) and not value.__doc__] == []


def test_the_page_of_errors_quotes_real_messages():
    texts = [
        node.value
        for folder in ("python_api", "lbd_kernels")
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    quotes = re.findall(r"^\| `(.*?)` \|", PAGES["docs/errors.md"].read_text("utf-8"), re.M)
    assert len(quotes) > 20
    assert [quote for quote in quotes if not any(quote in text for text in texts)] == []
