import gc
import importlib.util
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from raybench.plugins.description import Source
from raybench.plugins.source import local_modules, parse


def test_files_can_be_parsed_by_several_threads_at_once():
    def let_another_thread_run(*_):
        time.sleep(0.0005)

    def statements(depth):
        nested = "x = " + "[" * depth + "0, " * 300 + "]" * depth + "\n"
        return len(parse(Source("idea.py", nested * 5)).body)

    gc.callbacks.append(let_another_thread_run)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(statements, range(1, 21))) == {5}
    finally:
        gc.callbacks.remove(let_another_thread_run)


@pytest.mark.parametrize(("place", "local"), [("site-packages", []), (".", ["lazy", "lazy.part"])])
def test_a_package_may_list_its_folder_as_a_path_as_transformers_does(tmp_path, monkeypatch, place, local):
    folder = tmp_path / place / "lazy"
    folder.mkdir(parents=True)
    for name in ("__init__.py", "part.py"):
        (folder / name).touch()
    spec = importlib.util.spec_from_file_location(
        "lazy", folder / "__init__.py", submodule_search_locations=[folder]
    )
    monkeypatch.setitem(sys.modules, "lazy", importlib.util.module_from_spec(spec))
    main = Source(str(tmp_path / "idea.py"), "from lazy import Model, part")
    assert list(local_modules(main, [])) == local


def test_what_pip_put_into_any_folder_is_installed_and_the_users_files_beside_it_are_not(
    tmp_path, monkeypatch
):
    files = ["huge/__init__.py", "huge/part.py", "single.py", "huge-1.0.dist-info/RECORD"]
    for name in (*files, "mine.py"):
        (tmp_path / "deps" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "deps" / name).touch()
    (tmp_path / "deps" / files[-1]).write_text(
        "".join(f"{name},,\r\n" for name in (*files, "../../bin/huge"))
    )
    monkeypatch.syspath_prepend(tmp_path / "deps")
    main = Source(str(tmp_path / "idea.py"), "import huge.part, single, mine")
    assert list(local_modules(main, [])) == ["mine"]
