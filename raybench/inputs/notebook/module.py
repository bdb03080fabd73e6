"""A module that defines one plug-in, and just what it reads, with the values that those have now.

So a changed value retrains as an edit to a file does, and a change to anything else in the notebook does not.
"""

import ast
import builtins
import hashlib
import inspect
import keyword
import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import raybench
from raybench.errors import InputError
from raybench.inputs.notebook import functions
from raybench.inputs.notebook.classes import class_text
from raybench.plugins import pickles
from raybench.plugins.base import PluginBase
from raybench.plugins.trainer import Trainer

LONGEST_LITERAL = 2_000
"""In items or bytes. Anything larger goes in a file."""
FILES = "FILES_OF_THE_PLUGIN"
"""Stands in the text for the plug-in's `files`, which are known last."""
IMMUTABLE = (bool, int, float, str, bytes, tuple, frozenset, type(None))
REAPPLIED = ("staticmethod", "classmethod", "property", "cached_property", "trainer")
"""Decorators that are written from what they made."""


class Module:
    def __init__(
        self, plugin: Any, name: str | None, folders: Sequence[Path], reference_to: Callable[[Any], str]
    ) -> None:
        """Relative paths are looked for in `folders`. `reference_to` names a track that an idea holds."""
        self.files: dict[str, bytes | Path] = {}
        """What must lie beside the module: saved values, and links to the user's files."""
        self._plugin, self._folders, self._reference_to = plugin, folders, reference_to
        self._home = plugin.module if isinstance(plugin, Trainer) else plugin.__module__
        self._imports: set[str] = set()
        self._statements: list[str] = []
        self._values: dict[str, Any] = {}
        self._unwritten: dict[str, None] = {}
        self._writing: set[str] = set()
        self._declared: set[str] = set()
        function = plugin.function if isinstance(plugin, Trainer) else plugin
        wanted = name or getattr(function, "__name__", "trainer")
        self.root_name = self._name(plugin, wanted.lstrip("_"))
        while self._unwritten:
            self._write(next(iter(self._unwritten)))
        text = "\n\n\n".join(["\n".join(sorted(self._imports)), *self._statements])
        self.text = text.replace(FILES, repr(sorted(self._declared))) + "\n"

    def expression(self, value: Any) -> str:
        """Source that gives the value. Whatever it names is written first."""
        kind = type(value)
        if isinstance(value, str | Path):
            self._notice_file(os.fspath(value))
        if value is None or kind in (bool, int) or (kind in (str, bytes) and len(value) <= LONGEST_LITERAL):
            return repr(value)
        if kind is float:
            return repr(value) if math.isfinite(value) else f"float({str(value)!r})"
        if self._needs_a_name(value):
            name = self._name(value, getattr(value, "__name__", "value").rpartition(".")[2])
            self._write(name)
            return name
        if kind is dict and len(value) <= LONGEST_LITERAL:
            return f"{{{', '.join(f'{self.expression(k)}: {self.expression(v)}' for k, v in value.items())}}}"
        if kind in (list, tuple, set, frozenset) and len(value) <= LONGEST_LITERAL:
            items = [self.expression(item) for item in value]
            if kind in (set, frozenset):
                return f"{kind.__name__}([{', '.join(sorted(items))}])"
            return f"[{', '.join(items)}]" if kind is list else f"({''.join(f'{item}, ' for item in items)})"
        return self._pickled(value)

    def is_own_function(self, value: Any) -> bool:
        wraps = callable(value) and not isinstance(value, type) and hasattr(value, "__wrapped__")
        inner = inspect.unwrap(value) if wraps else value
        return isinstance(inner, FunctionType) and not (inspect.ismethod(value) or self._is_importable(value))

    def function_text(self, function: Any, name: str, owner: type | None) -> str:
        # A library's wrapper, as of torch.no_grad, is made again from the decorators in the source.
        wrapped = hasattr(function, "__wrapped__") and self._is_foreign_wrapper(function)
        inner = inspect.unwrap(function) if wrapped else function
        node = functions.definition(inner)
        if wrapped and not node.decorator_list:
            raise InputError(
                f"{inner.__qualname__} is wrapped by a call, which cannot be repeated on a worker.",
                "Write the wrapper as a decorator above its `def`.",
            )
        decorators, node.decorator_list = node.decorator_list if wrapped else [], []
        outside = functions.outside_values(inner)
        in_its_class = owner is not None and outside.get("__class__", owner) is owner
        if in_its_class:
            outside.pop("__class__", None)
        functions.lift(node, inner, in_its_class=in_its_class)
        functions.set_defaults(node, inner, lambda _: "None")
        self._connect(node, outside)
        functions.set_defaults(node, inner, self.expression)
        for decorator in decorators:
            if ast.unparse(decorator).partition("(")[0].rpartition(".")[2] not in REAPPLIED:
                names = {item.id for item in ast.walk(decorator) if isinstance(item, ast.Name)}
                scope = {**inner.__globals__, **outside}
                for needed in self._connect(decorator, {n: scope[n] for n in sorted(names & scope.keys())}):
                    self._write(needed)
                node.decorator_list.append(decorator)
        node.name = name
        return _indentable(node)

    def _connect(self, tree: ast.AST, values: dict[str, Any]) -> list[str]:
        """Give each of the values a name in the module, and make the code use it."""
        for root, path in functions.dotted_names(tree):
            if isinstance(values.get(root), ModuleType):
                submodule = f"{values[root].__name__}.{path}"
                if getattr(sys.modules.get(submodule), "__name__", "") == submodule:
                    self._imports.add(f"import {submodule} as _")
        for node in ast.walk(tree):
            if isinstance(node, ast.Constant) and isinstance(node.value, str):
                self._notice_file(node.value)
        names = {name: self._name(value, name) for name, value in values.items()}
        functions.rename(tree, names)
        return list(names.values())

    def _name(self, value: Any, wanted: str) -> str:
        """Two closures, or a name's old and new meanings, may want one name for different values."""
        if self._needs_a_name(value) or not isinstance(value, IMMUTABLE):
            for name, known in self._values.items():
                if known is value and (name == wanted or not isinstance(value, ModuleType)):
                    return name
        stem = re.sub(r"\W|^(?=\d)", "_", wanted.strip("<>")) or "value"
        stem = f"{stem.strip('_')}_" if _is_reserved(stem) else stem
        name = next(
            name
            for name in (f"{stem}_{n}" if n > 1 else stem for n in count(1))
            if self._values.get(name, value) is value
        )
        if name not in self._values:
            self._values[name], self._unwritten[name] = value, None
        return name

    def _write(self, name: str) -> None:
        if name in self._writing:
            raise InputError(
                f"{name} contains itself, so it cannot be written out for the workers.",
                "Move it into a .py file, and import it from there.",
            )
        if name not in self._unwritten:
            return
        self._writing.add(name)
        value = self._values[name]
        if isinstance(value, ModuleType):
            self._imports.add(f"import {value.__name__} as {name}")
        elif self._is_importable(value):
            self._imports.add(f"from {value.__module__} import {value.__qualname__} as {name}")
        else:
            self._statements.append(self._definition(name, value))
        self._writing.remove(name)
        del self._unwritten[name]

    def _definition(self, name: str, value: Any) -> str:
        if isinstance(value, Trainer):
            return self._trainer_text(name, value)
        if self.is_own_function(value):
            return self.function_text(value, name, None)
        if isinstance(value, type):
            return self._class_text(name, value)
        try:
            return f"{name} = {self.expression(value)}"
        except RecursionError:
            return f"{name} = {self._pickled(value)}"

    def _class_text(self, name: str, cls: type) -> str:
        members = dict(vars(cls))
        if issubclass(cls, PluginBase):
            self._declare(members.get("files", ()))
            if isinstance(members.get("track"), type):
                members["track"] = self._reference_to(members["track"])
            elif isinstance(track := members.get("track"), str) and ".py" in track:
                members["track"] = str(
                    self._find(track.rpartition(".py")[0] + ".py").parent / Path(track).name
                )
        if cls is not self._plugin:
            return class_text(cls, name, members, self)
        members.pop("files", None)
        return f"{class_text(cls, name, members, self)}\n    files = {FILES}"

    def _trainer_text(self, name: str, trainer: Trainer) -> str:
        self._declare(trainer.files)
        own = self.is_own_function(trainer.function)
        body = self.function_text(trainer.function, name, None) if own else self.expression(trainer.function)
        keys = (
            "metric",
            "lower_is_better",
            "sampling",
            "name",
            "track",
            "space",
            *["device"] * bool(trainer.device),
            *["tags"] * bool(trainer.tags),
        )
        settings = ", ".join(f"{key}={self.expression(getattr(trainer, key))}" for key in keys)
        declaration = f"{self.expression(raybench)}.trainer({settings}, files={FILES})"
        return f"@{declaration}\n{body}" if own else f"{name} = {declaration}({body})"

    def _pickled(self, value: Any) -> str:
        try:
            content, referred = pickles.dump(value, self._is_written_out)
        except Exception as error:
            holder = next((name for name in self._writing if self._values[name] is value), self.root_name)
            raise InputError(
                f"{holder} holds a {type(value).__name__}, which cannot be sent to the workers: {error}.",
                "Make it inside a hook, or move the class into a .py file.",
            ) from error
        load, names = self.expression(pickles.load), self.expression(referred)
        if len(content) <= LONGEST_LITERAL:
            return f"{load}({content!r}, {names})"
        file = f"{hashlib.sha256(content).hexdigest()[:24]}.pickle"
        self.files[file] = content
        self._declared.add(file)
        return f"{load}({file!r}, {names}, __file__)"

    def _needs_a_name(self, value: Any) -> bool:
        return self._is_written_out(value) or self._is_importable(value)

    def _is_written_out(self, value: Any) -> bool:
        """Whether pickle could not find it again in another process."""
        if isinstance(value, type):
            return not self._is_importable(value) and (
                self._is_own(value) or "<locals>" in value.__qualname__
            )
        return isinstance(value, ModuleType | Trainer) or self.is_own_function(value)

    def _is_own(self, value: Any) -> bool:
        module = getattr(value, "__module__", None)
        return module in ("__main__", self._home) or module not in sys.modules

    def _is_importable(self, value: Any) -> bool:
        if not callable(value) or isinstance(value, partial) or self._is_own(value):
            return False
        name = getattr(value, "__qualname__", None)
        return isinstance(name, str) and vars(sys.modules[value.__module__]).get(name) is value

    def _is_foreign_wrapper(self, function: Any) -> bool:
        scope = getattr(function, "__globals__", None)
        return scope is None or scope.get("__name__") not in ("__main__", self._home)

    def _declare(self, files: Any) -> None:
        if isinstance(files, str):
            raise InputError(f"{self.root_name}.files is not a list.", f"Write files = [{files!r}].")
        for file in map(os.fspath, files):
            if not (found := self._find(file)).exists():
                raise InputError(
                    f"{self.root_name} lists {file} in `files`, but there is no {found}.", "Check the path."
                )
            self._declared.add(file)
            # A file in a folder that is linked needs no link of its own, and could not have one.
            if not os.path.isabs(file) and not any(map(Path(file).is_relative_to, self.files)):
                self.files = {
                    name: to for name, to in self.files.items() if not Path(name).is_relative_to(file)
                }
                self.files[file] = found

    def _notice_file(self, text: str) -> None:
        """A string that names a file is taken to be read, so that editing the file retrains."""
        is_name = 0 < len(text) < 1000 and text.isprintable() and not text.endswith(".py")
        if is_name and os.path.isfile(self._find(text)):
            self._declare([text])

    def _find(self, file: str) -> Path:
        paths = [folder / file for folder in self._folders]
        return next(filter(os.path.exists, paths), paths[0])


def _is_reserved(name: str) -> bool:
    return keyword.iskeyword(name) or hasattr(builtins, name) or name.startswith("__") or name == "_"


def _indentable(node: ast.FunctionDef) -> str:
    """Source in which no string spans lines, as a docstring would."""
    for inner in ast.walk(node):
        if isinstance(inner, ast.FunctionDef | ast.ClassDef) and (doc := ast.get_docstring(inner)):
            inner.body[0] = ast.Expr(ast.Constant(" ".join(doc.split("\n\n")[0].split())))
    return ast.unparse(ast.fix_missing_locations(node))
