"""The rules of docs/architecture.md that keep the code apart."""

import ast
import graphlib
import re
from pathlib import Path

import paddle_ext
from paddle_ext.builder.recipe import MODULE_SOURCE, includes
from paddle_ext.builder.target import SOURCES

PACKAGE = Path(paddle_ext.__file__).parent
LEVELS = [
    {"errors"},
    {"builder"},
    {"_runtime"},
    {"ops", "library", "builtin_kernels"},
    {"functional", "quant", "formats"},
    {"nn", "static"},
    {"models.layers", "models.io", "checkpoint"},
    {"models.patching", "models.quantization"},
    {"models.lora", "models"},
    {"models.serving"},
    {"check", "fastdeploy", "paddleformers"},
    {"cli", "__main__"},
]
LEVEL = {name: index for index, names in enumerate(LEVELS) for name in names}
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "__init__.py"  # It only names the others, and imports them on first use.
}
TREES = {name: ast.parse(path.read_text()) for name, path in MODULES.items()}


def imported_names(tree):
    """Those inside functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def longest_prefix(name, among):
    while name and name not in among:
        name = name.rpartition(".")[0]
    return name


def import_graph(among):
    """Each module counts as the longest of its prefixes that is `among` these."""
    graph = {name: set() for name in among}
    for module, tree in TREES.items():
        own = longest_prefix(module, among)
        ours = [n.partition(".")[2] for n in imported_names(tree) if n.startswith("paddle_ext.")]
        graph[own] |= {longest_prefix(name, among) for name in ours} - {own, ""}
    return graph


def test_a_module_imports_only_from_its_own_level_and_those_below():
    for name, used in import_graph(LEVEL).items():
        assert not [other for other in used if LEVEL[other] > LEVEL[name]], name


def test_neither_modules_nor_packages_import_in_a_cycle():
    for among in (MODULES, LEVEL):
        graphlib.TopologicalSorter(import_graph(among)).prepare()


def test_the_tools_do_not_know_paddleformers():
    for name, path in MODULES.items():
        if name.startswith(("models", "nn", "formats", "_runtime")):
            assert not re.search(r"paddleformers[.\s]|import_module", path.read_text()), name


def test_no_import_of_ours_brings_paddleformers():
    for path in PACKAGE.rglob("*.py"):
        top_level = [n for n in ast.parse(path.read_text()).body if "Import" in type(n).__name__]
        modules = [getattr(node, "module", None) or node.names[0].name for node in top_level]
        assert not [name for name in modules if name.startswith("paddleformers")], path


def private_names(tree):
    """The private attributes that a module uses, and those that it defines."""
    used, defined = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            is_own = isinstance(node.ctx, ast.Store) and getattr(node.value, "id", "") == "self"
            (defined if is_own else used).add(node.attr)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith("attr"):
            used |= {str(getattr(argument, "value", "")) for argument in node.args[1:2]}
        elif isinstance(node, ast.Subscript) and ast.unparse(node.value).startswith("vars("):
            used.add(str(getattr(node.slice, "value", "")))
        elif isinstance(node, ast.ClassDef):
            for member in node.body:
                targets = [member, getattr(member, "target", None), *getattr(member, "targets", [])]
                defined |= {getattr(each, "name", getattr(each, "id", "")) for each in targets}
    foreign = [name for name in imported_names(tree) if not name.startswith("paddle_ext")]
    used |= {part for name in foreign for part in name.split(".")}
    return {name for name in used if re.fullmatch(r"_[^_]\w*", name)}, defined


def test_only_compat_uses_private_names_of_other_libraries():
    outside = {name: tree for name, tree in TREES.items() if "compat" not in name.split(".")}
    names = {name: private_names(tree) for name, tree in outside.items()}
    ours = {"_asdict", "_replace", "_fields"}.union(*(defined for _, defined in names.values()))
    internals = re.compile(r"_C_ops|paddle\.(base|pir|framework|__version__\.)")
    for name, (used, _) in names.items():
        assert not used - ours and not internals.search(MODULES[name].read_text()), name
    assert {"_parameters", "_C_ops"} <= private_names(ast.parse("x._parameters, y._C_ops"))[0]


def test_each_folder_of_the_cpp_includes_only_those_below_it():
    below = {
        "common": set(),
        "op": {"common"},
        "quantized_gemm": {"common", "op"},
        "binding": {"common", "op", "paddle"},
        "builtin": {"common", "op", "paddle", "binding"},
    }
    for path in SOURCES.glob("*/*"):
        own = path.parent.name
        used = set(re.findall(r'^#include "(\w+)/', path.read_text(), re.MULTILINE)) - {own}
        if own not in below:
            assert not includes(path, "paddle/") and "binding" not in used, path
        elif path != MODULE_SOURCE:
            assert used <= below[own], path


def test_the_code_behind_enable_names_no_family():
    families = "|".join(path.parent.name for path in SOURCES.glob("*/builtin_op.cc"))
    for path in SOURCES.glob("builtin/*"):
        assert not re.search(families.replace("_", ".?"), path.read_text(), re.IGNORECASE), path
