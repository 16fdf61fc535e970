"""The rules of docs/architecture.md that keep the code apart."""

import ast
import re
from pathlib import Path

import paddle_ext
from paddle_ext.builder.target import SOURCES

PACKAGE = Path(paddle_ext.__file__).parent
LEVELS = [
    {"errors"},
    {"builder"},
    {"_runtime"},
    {"ops", "report", "builtin_kernels"},
    {"functional", "quant", "formats"},
    {"nn", "static"},
    {"models", "checkpoint"},
    {"check", "fastdeploy", "paddleformers"},
    {"cli", "quantize_command", "running", "__init__", "__main__"},
]


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_a_module_imports_only_from_its_own_level_and_those_below():
    level = {name: index for index, names in enumerate(LEVELS) for name in names}
    for path in PACKAGE.rglob("*.py"):
        own = level[path.relative_to(PACKAGE).parts[0].removesuffix(".py")]
        used = [name.split(".")[1] for name in imported_by(path) if name.startswith("paddle_ext.")]
        assert not [name for name in used if level[name] > own], path


def test_no_import_of_ours_brings_paddleformers():
    for path in PACKAGE.rglob("*.py"):
        top_level = [n for n in ast.parse(path.read_text()).body if "Import" in type(n).__name__]
        modules = [getattr(node, "module", None) or node.names[0].name for node in top_level]
        assert not [name for name in modules if name.startswith("paddleformers")], path


def test_only_compat_reaches_into_paddle():
    private = re.compile(
        r"paddle\.(base|pir|framework|_C_ops|__version__\.)|\._(parameters|buffers|sub_layers)"
    )
    found = [path.name for path in PACKAGE.rglob("*.py") if private.search(path.read_text())]
    assert found == ["compat.py"]


def test_only_the_binding_includes_paddle_and_the_quantized_gemm_knows_no_format():
    for path in SOURCES.glob("*/*"):
        included = set(re.findall(r'^#include "(\w+)/', path.read_text(), re.MULTILINE))
        assert "paddle" not in included or path.parent.name == "binding", path
        if path.parent.name in ("common", "quantized_gemm"):
            assert included <= {"common", "binding", path.parent.name}, path
