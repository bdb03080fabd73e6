"""The `file.py:Name` of a plug-in that was passed as an object."""

import ast
import os
import re
import sys
from pathlib import Path
from typing import Any

from raybench.errors import InputError
from raybench.inputs.generated import save_generated
from raybench.inputs.notebook.module import Module
from raybench.plugins.base import PluginBase
from raybench.plugins.source import parse, read_source
from raybench.plugins.trainer import Trainer


def reference_to(plugin: Any) -> str:
    if not (isinstance(plugin, Trainer) or (isinstance(plugin, type) and issubclass(plugin, PluginBase))):
        raise InputError(f"{repr(plugin)[:80]} is not an idea, a track or a trainer.", _fix_for(plugin))
    home = sys.modules.get(plugin.module if isinstance(plugin, Trainer) else plugin.__module__)
    file = getattr(home, "__file__", None) or ""
    name = next((name for name, value in vars(home).items() if value is plugin), None) if home else None
    if home and name and home.__name__ != "__main__" and file.endswith(".py") and os.path.isfile(file):
        source = read_source(Path(file))
        if not any(isinstance(node, ast.ImportFrom) and node.level for node in ast.walk(parse(source))):
            return f"{os.path.abspath(file)}:{name}"
    folders = [Path(file).resolve().parent] if os.path.isfile(file) else []
    module = Module(plugin, name, [*folders, Path.cwd()], reference_to)
    stem = re.sub(r"\W", "_", Path(file).stem) if os.path.isfile(file) else "notebook"
    return f"{_save(module, f'{stem}.py')}:{module.root_name}"


def _fix_for(value: Any) -> str:
    if isinstance(value, PluginBase):
        return f"Pass the class itself, {type(value).__name__}, with no brackets."
    if callable(value) and not isinstance(value, type):
        return 'Put @rb.trainer(metric="...", lower_is_better=True) above the function.'
    return "Pass a name, a file, or a subclass of rb.Intervention or rb.Track."


def _save(module: Module, file: str) -> Path:
    files = {file: module.text.encode(), **module.files}
    # Deep enough for a link such as ../data.csv to stay inside the folder.
    depth = max(Path(os.path.normpath(name)).parts.count("..") for name in files)
    inner = Path(*["within"] * depth)
    placed = {os.path.normpath(inner / name): content for name, content in files.items()}
    return save_generated(placed) / inner / file
