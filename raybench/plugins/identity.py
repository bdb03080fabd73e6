"""Hashes of what in a plug-in's source can affect its results, and of nothing that cannot.

Comments, docstrings and layout never count. Nor do grids, tags, probes, or other ideas in the same file,
where the source shows that training cannot reach them. On any doubt the code counts: a needless retraining
costs time, but a stale result is a wrong verdict.
"""

import ast
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from raybench.ids import digest
from raybench.plugins.description import Source
from raybench.plugins.source import parse
from raybench.plugins.syntax import dump

NEVER_TRAINED = frozenset({"space", "grid", "tags"})
CHECKS = frozenset({"predictions", "self_check"})
REFLECTION = frozenset(
    {
        "globals",
        "locals",
        "vars",
        "exec",
        "__dict__",
        "__globals__",
        "__subclasses__",
        "__main__",
        "f_globals",
    }
)
"""Code that names one of these can reach a definition without naming it."""
INERT_IMPORTS = sys.stdlib_module_names | {
    "torch",
    "numpy",
    "scipy",
    "raybench",
    "sklearn",
    "pandas",
    "polars",
    "statsmodels",
    "xgboost",
    "lightgbm",
}
INERT_CALLS = frozenset({"staticmethod", "classmethod", "property", "no_grad", "enable_grad"})


@dataclass(frozen=True)
class _Statement:
    node: ast.stmt
    hash: str
    binds: frozenset[str]
    """Empty unless the statement does nothing but bind these names."""
    mentions: frozenset[str]


class Identity:
    """The hashes of the plug-ins in one file."""

    def __init__(
        self,
        main: Source,
        modules: Mapping[str, Source],
        plugin_classes: Collection[str],
        imported_ideas: Collection[tuple[str, str]] = (),
    ) -> None:
        """`imported_ideas` holds the module and the class name of each idea that is defined in `modules`."""
        trees = [parse(source) for source in (main, *modules.values())]
        self.mentioned = frozenset(name for tree in trees for name in _mentions(tree))
        """Every name, attribute and short string that the code reads."""
        if "__doc__" not in self.mentioned:
            for tree in trees:
                _drop_docstrings(tree)
        self._reflects = any(map(_reflects, trees))
        if not (self._reflects or "tags" in self.mentioned):
            for name, tree in zip(modules, trees[1:], strict=True):
                _drop_tags(tree, {idea for module, idea in imported_ideas if module == name})
        self._modules = {name: digest(dump(tree)) for name, tree in zip(modules, trees[1:], strict=True)}
        self._module_trees = trees[1:]
        self._plugin_classes = plugin_classes
        self._training = self._statements(trees[0], NEVER_TRAINED | CHECKS)
        self._checks = self._statements(trees[0], NEVER_TRAINED)

    def training_hash(self, class_name: str) -> str:
        return self._hash(self._training, class_name)

    def checks_hash(self, class_name: str) -> str:
        return self._hash(self._checks, class_name)

    def training_code(self, class_name: str) -> list[ast.AST]:
        """Return the statements and the local modules that `training_hash` covers."""
        return [*(item.node for item in _needed(self._training, class_name)), *self._module_trees]

    def checks_code(self, class_name: str) -> list[ast.AST]:
        """Return the statements and the local modules that `checks_hash` covers."""
        return [*(item.node for item in _needed(self._checks, class_name)), *self._module_trees]

    def _statements(self, tree: ast.Module, declarations: frozenset[str]) -> list[_Statement]:
        unread = frozenset() if self._reflects else declarations - self.mentioned
        statements = []
        for node in tree.body:
            if isinstance(node, ast.ClassDef) and node.name in self._plugin_classes:
                kept = [item for item in node.body if not _only_binds(item, unread)]
                node = ast.ClassDef(**{**dict(ast.iter_fields(node)), "body": kept})
            elif declaration := self._trainer_declaration(node):
                kept_keywords = [keyword for keyword in declaration.keywords if keyword.arg not in unread]
                decorators = [ast.Call(declaration.func, declaration.args, kept_keywords)]
                node = ast.FunctionDef(**{**dict(ast.iter_fields(node)), "decorator_list": decorators})
            statements += [
                _Statement(part, digest(dump(part)), self._binds(part), frozenset(_mentions(part)))
                for part in _one_name_each(node)
            ]
        return statements

    def _trainer_declaration(self, node: ast.stmt) -> ast.Call | None:
        """The `rb.trainer(...)` of a trainer that has no other decorator."""
        match node:
            case ast.FunctionDef(
                name=name,
                decorator_list=[
                    ast.Call(func=ast.Attribute(attr="trainer") | ast.Name(id="trainer")) as declaration
                ],
            ) if name in self._plugin_classes:
                return declaration
        return None

    def _binds(self, node: ast.stmt) -> frozenset[str]:
        match node:
            case _ if self._reflects:
                return frozenset()
            case ast.Import(names=[alias]) if alias.name.partition(".")[0] in INERT_IMPORTS:
                return frozenset({alias.asname or alias.name.partition(".")[0]})
            case ast.ImportFrom(module=str(module), names=[alias], level=0) if (
                module.partition(".")[0] in INERT_IMPORTS - {"__future__"} and alias.name != "*"
            ):
                return frozenset({alias.asname or alias.name})
            case ast.FunctionDef() if declaration := self._trainer_declaration(node):
                arguments = (node.args, *declaration.args, *declaration.keywords)
                return frozenset(() if any(map(_calls, arguments)) else {node.name})
            case ast.ClassDef() if node.name in self._plugin_classes and not node.decorator_list:
                return frozenset({node.name} if all(map(_inert, node.body)) else ())
        return frozenset(_bound_names(node) if _inert(node) else ())

    def _hash(self, statements: list[_Statement], class_name: str) -> str:
        return digest(class_name, [item.hash for item in _needed(statements, class_name)], self._modules)


def _needed(statements: list[_Statement], class_name: str) -> list[_Statement]:
    needed = {class_name}
    while True:
        kept = [item for item in statements if not item.binds or not item.binds.isdisjoint(needed)]
        mentioned = needed.union(*(item.mentions for item in kept))
        if mentioned == needed:
            return kept
        needed = mentioned


def _mentions(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Name(id=name, ctx=ast.Load()) | ast.Attribute(attr=name):
                names.add(name)
            case ast.Constant(value=str(name)) if name.isidentifier():
                names.add(name)
            case ast.AugAssign(target=ast.Name(id=name)):
                names.add(name)
    return names


def _reflects(tree: ast.Module) -> bool:
    for node in ast.walk(tree):
        match node:
            case ast.Name(id="eval") | ast.Attribute(value=ast.Name(id="sys"), attr="modules"):
                return True
            case ast.Name(id=name) | ast.Attribute(attr=name) if name in REFLECTION:
                return True
    return False


def _drop_docstrings(tree: ast.Module) -> None:
    for node in ast.walk(tree):
        body = getattr(node, "body", None)
        if isinstance(body, list):
            body[:] = [item for item in body if not _does_nothing(item)]


def _drop_tags(tree: ast.Module, ideas: Collection[str]) -> None:
    for node in tree.body:
        if isinstance(node, ast.ClassDef) and node.name in ideas:
            node.body = [item for item in node.body if not _only_binds(item, frozenset({"tags"}))]


def _does_nothing(node: ast.AST) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _one_name_each(node: ast.stmt) -> list[ast.stmt]:
    if isinstance(node, ast.Import):
        return [ast.Import([alias]) for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [ast.ImportFrom(node.module, [alias], node.level) for alias in node.names]
    return [node]


def _bound_names(node: ast.stmt) -> set[str]:
    match node:
        case ast.FunctionDef(name=name) | ast.AnnAssign(target=ast.Name(id=name)):
            return {name}
        case ast.Assign(targets=[ast.Name(id=name)]):
            return {name}
    return set()


def _only_binds(node: ast.stmt, names: frozenset[str]) -> bool:
    bound = _bound_names(node)
    return bool(bound) and bound <= names


def _inert(node: ast.stmt) -> bool:
    """Whether running the statement does nothing but bind a name."""
    if isinstance(node, ast.FunctionDef):
        decorators = {ast.unparse(item).removesuffix("()").rpartition(".")[2] for item in node.decorator_list}
        return decorators <= INERT_CALLS and not _calls(node.args)
    return bool(_bound_names(node)) and not _calls(node)


def _calls(tree: ast.AST) -> bool:
    return any(isinstance(node, ast.Call | ast.NamedExpr) for node in ast.walk(tree))
