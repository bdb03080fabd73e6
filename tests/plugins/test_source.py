import gc
import time
from concurrent.futures import ThreadPoolExecutor

from raybench.plugins.description import Source
from raybench.plugins.source import parse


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
