"""Python imports this as it starts, in every process of a script's run, because its folder is on PYTHONPATH.

The script's Python may be any version from 3.8, and need not have raybench. So this folder uses only the
standard library.
"""

import importlib

importlib.import_module("raybench_hooks").install()
