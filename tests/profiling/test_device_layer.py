"""Only `device/` may touch `torch.cuda`, so that its rules hold for the whole training side."""

import ast
from pathlib import Path

import pytest

import scalability_profiling

PACKAGE = Path(scalability_profiling.__file__).parent
DEVICE_MODULES = ("cuda", "accelerator")


def lines_that_touch_a_device(source):
    return [node.lineno for node in ast.walk(ast.parse(source)) if _touches_a_device(node)]


def _touches_a_device(node):
    match node:
        case ast.Attribute(attr=name, value=owner):  # `torch.version.cuda` is only a string.
            is_version = ast.unparse(owner).endswith("version")
            return (name in DEVICE_MODULES and not is_version) or name.startswith("_cuda")
        case ast.Call(func=ast.Name(id="getattr"), args=[owner, ast.Constant(value=name), *_]):
            return _touches_a_device(ast.Attribute(attr=name, value=owner))
        case ast.Import(names=names):
            return any(_is_device_module(alias.name) for alias in names)
        case ast.ImportFrom(module=module, names=names):
            return any(_is_device_module(f"{module}.{alias.name}") for alias in names)
        case ast.Constant(value=str(text)):
            return _is_device_module(text)
    return False


def _is_device_module(name):
    package, module, *_ = *name.split("."), None
    return package == "torch" and module in DEVICE_MODULES


def test_no_module_outside_the_device_layer_touches_torch_cuda():
    found = [
        f"{path.relative_to(PACKAGE)}:{line}"
        for path in PACKAGE.rglob("*.py")
        if path.parent != PACKAGE / "device"
        for line in lines_that_touch_a_device(path.read_text())
    ]
    assert found == []


@pytest.mark.parametrize(
    "source",
    [
        "self._torch.cuda.synchronize()",
        "sys.modules['torch.cuda']",
        "getattr(torch, 'cuda')",
        "import torch.cuda.nccl",
        "from torch import cuda",
        "torch._C._cuda_synchronize()",
        "torch.accelerator.synchronize()",
    ],
)
def test_each_way_to_reach_a_device_is_seen(source):
    assert lines_that_touch_a_device(source) == [1]
