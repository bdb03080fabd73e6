"""Rules about the source that no linter holds."""

import ast
import inspect
import re
from collections import defaultdict
from graphlib import TopologicalSorter

import grimp

import raybench as rb
from raybench.api.sweeping import SweepKeywords
from raybench.builtin_files import PACKAGE
from raybench.inputs.options import Options

SOURCES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text("utf-8"))
    for path in PACKAGE.rglob("*.py")
    if "templates" not in path.parts
}
PRIVATE_RAY = re.compile(r"^ray(\.\w+)*\.(_[a-z]\w*|execution)\b")


def dotted_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def test_one_file_holds_every_private_name_of_ray():
    users = {file for file, tree in SOURCES.items() if any(map(PRIVATE_RAY.match, dotted_names(tree)))}
    assert users == {"execution/ray/compat.py"}


def test_no_modules_import_each_other_in_a_cycle():
    graph = grimp.build_graph("raybench", exclude_type_checking_imports=True, cache_dir=None)
    # The package itself only hands out the public names, which generated plug-ins import as users do.
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules - {"raybench"}}
    assert len(list(TopologicalSorter(imports).static_order())) >= len(imports) > 100


def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for file, tree in SOURCES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(file)
    assert {name: files for name, files in homes.items() if len(files) > 1} == {}


def test_every_public_name_has_a_docstring():
    named = {name: getattr(rb, name) for name in rb.__all__ if name != "__version__"}
    assert [name for name, value in named.items() if not (inspect.getdoc(value) or "").strip()] == []


def test_the_keywords_of_sweep_are_its_options():
    assert {*SweepKeywords.__annotations__, "dry_run"} == set(Options.model_fields)
