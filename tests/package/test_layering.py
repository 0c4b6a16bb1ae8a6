"""Who may use what."""

import ast
import subprocess
import sys

import pytest

from tests.conftest import ROOT


def names_from_elsewhere(source):
    """Return the dotted names that a module imports, or reaches through an imported module."""
    tree, origins = ast.parse(source), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            origins |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            origins |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
    found = set(origins.values())
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            head, _, rest = ast.unparse(node).partition(".")
            if head in origins and "(" not in rest:
                found.add(f"{origins[head]}.{rest}")
    return found


def private(source, package):
    paths = [name.split(".") for name in names_from_elsewhere(source)]
    return sorted(
        ".".join(path)
        for path in paths
        if path[0] == package and any(p.startswith("_") and not p.endswith("__") for p in path)
    )


def test_the_search_finds_private_names():
    source = "import torch.nn as n\nfrom torch._C import a\nn.modules._b(n.__file__, n.c)"
    assert private(source, "torch") == ["torch._C.a", "torch.nn.modules._b"]


@pytest.mark.parametrize(
    ("package", "folders"),
    [("lbd_kernels", ["python_api"]), ("torch", ["python_api", "lbd_kernels"])],
    ids=["lbd goes through the op table", "one module has torch's private names"],
)
def test_private_names_stay_where_they_belong(package, folders):
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    found = {p.name: private(p.read_text(), package) for p in paths if p.name != "_torch.py"}
    assert len(found) > 50
    assert {name: names for name, names in found.items() if names} == {}


def test_a_torch_that_lacks_a_private_name_gets_a_clear_error():
    code = "import torch; del torch._C._len_torch_dispatch_stack; import lbd"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "_len_torch_dispatch_stack" in error.splitlines()[-1]
    assert error.endswith("Upgrade lbd-kernels, or install an earlier torch.\n")
