"""Who may use what."""

import ast
import graphlib
import re
import subprocess
import sys

import pytest
import torch

from bench.audit import command as audit
from bench.gpu import ops
from lbd.__main__ import main
from lbd_kernels import _ops
from lbd_kernels._runtime.ops import every_op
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
    found = {str(p): private(p.read_text(), package) for p in paths if p.stem != "torch_private"}
    assert len(found) > 50
    assert {name: names for name, names in found.items() if names} == {}


def test_a_torch_that_lacks_a_private_name_gets_a_clear_error():
    code = "import torch; del torch._C._len_torch_dispatch_stack; import lbd"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "_len_torch_dispatch_stack" in error.splitlines()[-1]
    assert error.endswith("Upgrade lbd-kernels, or install an earlier torch.\n")


def kernel_modules():
    paths = (ROOT / "lbd_kernels").rglob("*.py")
    names = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in paths}
    return {name.removesuffix(".__init__"): path for name, path in names.items()}


def imports_among(modules):
    """Return the modules that each imports, at any depth of its code."""

    def module_of(name):
        return name if name in modules or not name else module_of(name.rpartition(".")[0])

    return {
        name: {module_of(own) for own in names_from_elsewhere(path.read_text())} - {"", name}
        for name, path in modules.items()
    }


def test_no_files_of_the_kernels_import_each_other_in_a_circle():
    graph = imports_among(kernel_modules())
    assert "lbd_kernels._runtime.cpu" in graph["lbd_kernels._runtime.choice"]  # In a function.
    graphlib.TopologicalSorter(graph).prepare()  # It raises on a circle.


def test_the_runtime_knows_no_op_and_only_the_dispatcher_falls_back():
    modules = kernel_modules()
    for name, imported in imports_among(modules).items():
        if name.startswith("lbd_kernels._runtime"):
            assert not [other for other in imported if other.startswith("lbd_kernels._ops.")]
    catching = [
        n for n, path in modules.items() if re.search(r"except .*Wrapped", path.read_text())
    ]
    assert catching == ["lbd_kernels._runtime.routes"]


NEW_OP = {
    "__init__.py": "",
    "op.py": """
from collections import namedtuple
from lbd_kernels._runtime.backend import Entry
from lbd_kernels._runtime.ops import Op, Sweep
from lbd_kernels._runtime.proof import Output, Trial

def operands(values, form, variant):
    return [x := values.nonzero(9), Output("double", x)]

ENTRY = Entry("doubling", "double", lambda form: form, operands)
Form = namedtuple("Form", "device dtype")
trials = lambda backend, *form: {"nine": [Trial(ENTRY, Form(*form), None)]}
OP = Op(trials, lambda: {"nine": Sweep(print, 9, 4, 4)}, lambda device: ["a contest"])
""",
    "reference.py": "double = lambda *bound: lambda x, y: y.copy_(2 * x)",
    "cpu.py": "double = lambda *bound: lambda x, y: y.copy_(3 * x)",
}


def test_the_check_the_audit_and_the_gpu_command_find_a_new_folder(tmp_path, monkeypatch, capsys):
    (tmp_path / "doubling").mkdir()
    for name, text in NEW_OP.items():
        (tmp_path / "doubling" / name).write_text(text)
    monkeypatch.setattr(_ops, "__path__", [str(tmp_path)])
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    every_op.cache_clear()
    try:
        assert main(["check"]) == 1
        assert "doubling, nine: the double is off" in capsys.readouterr().out
        assert list(audit._cases(False)) == ["doubling, nine"]
        names = [stage.name for stage in ops.stages(torch.device("cuda"), ["cpu"], tmp_path)]
        assert {"trials of doubling, cpu, float16", "entrants of a contest"} <= set(names)
    finally:
        every_op.cache_clear()
