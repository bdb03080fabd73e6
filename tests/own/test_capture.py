"""A notebook's classes as modules. Cells are run as IPython runs them; test_jupyter has a real kernel."""

import itertools
import linecache
import sys
import textwrap
import threading
from pathlib import Path
from types import ModuleType

import pytest
import torch

import raybench as rb
from raybench.inputs.notebook.reference import reference_to
from raybench.plugins.identity import Identity
from raybench.plugins.loading import import_file
from raybench.plugins.source import read_source

numbers = itertools.count()


class Notebook:
    def __init__(self):
        self.module = ModuleType("__main__")
        self.run("import torch\nfrom torch import nn\nimport raybench as rb")

    def run(self, cell):
        name, cell = f"<cell {next(numbers)}>", textwrap.dedent(cell)
        linecache.cache[name] = (len(cell), None, cell.splitlines(True), name)
        exec(compile(cell, name, "exec"), vars(self.module))

    def source(self, name="Idea"):
        file, _, member = reference_to(getattr(self.module, name)).rpartition(":")
        return read_source(Path(file)), member

    def loaded(self, name="Idea"):
        source, member = self.source(name)
        return getattr(import_file(source), member)

    def hash(self, name="Idea"):
        source, member = self.source(name)
        return Identity(source, {}, [member]).training_hash(member)


@pytest.fixture
def notebook(monkeypatch, save):
    notebook = Notebook()
    monkeypatch.setitem(sys.modules, "__main__", notebook.module)
    return notebook


CELLS = {
    "globals and helpers": """
        import math, collections.abc
        SCALE, NAMES = 3, {"a": [1.5, float("inf")], "b": {2, 1}}
        def twice(x, by=SCALE): return by * x + other(x)
        def other(x): return 0 if x < 1 else other(x - 1) + 1
        SCALE = 4
        class Idea(rb.Intervention):
            def value(self):
                return twice(SCALE), NAMES, math.pi, collections.abc.Sized.__name__, '''a
                b'''
    """,
    "closures that share a name": """
        def adder(max):
            return lambda x: x + max
        one, two, three = adder(1), adder(2), [lambda: 5, lambda: (lambda: 6)()]
        def make(size):
            class Made(rb.Intervention):
                kept = size * 2
                def value(self):
                    return one(size), two(size), max(1, 2), self.kept, three[0](), three[1]()
            return Made
        Idea = make(7)
    """,
    "a base since redefined, and an attribute set later": """
        class Idea(rb.Intervention):
            def value(self): return [1]
        class Idea(Idea):
            def value(self): return [*super().value(), self.extra]
        Idea.extra = 2
    """,
    "decorators": """
        import functools, contextlib
        def doubled(function):
            @functools.wraps(function)
            def wrapper(*arguments): return 2 * function(*arguments)
            return wrapper
        @functools.lru_cache(maxsize=2)
        def three(): return 3
        @contextlib.contextmanager
        def four(): yield 4
        class Base(rb.Intervention):
            def number(self): return 1
        class Idea(Base):
            @doubled
            def number(self): return super().number()
            @staticmethod
            @torch.no_grad()
            def mode(): return torch.is_grad_enabled()
            @classmethod
            def title(cls): return cls.name
            @property
            def five(self): return 5
            @functools.cached_property
            def six(self): return 6
            def value(self):
                with four() as n:
                    return self.number(), self.mode(), self.title(), three(), n, self.five, self.six
    """,
    "dataclasses, enums and named tuples": """
        import dataclasses, enum, typing, abc
        class Mode(enum.Enum):
            FAST = 1
            def word(self): return self.name.lower()
        class Pair(typing.NamedTuple):
            a: int
            b: int = 2
            def total(self): return self.a + self.b
        class Shape(abc.ABC):
            def sides(self): return 3
        @dataclasses.dataclass(frozen=True)
        class Settings(Shape):
            mode: Mode = Mode.FAST
            sizes: list = dataclasses.field(default_factory=lambda: [1])
        settings, pair = Settings(sizes=[4]), Pair(1)
        class Idea(rb.Intervention):
            def value(self):
                return settings.mode.word(), settings.sizes, Settings().sizes, pair.total(), settings.sides()
    """,
    "tensors, arrays and a teacher": """
        import numpy as np, functools
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(40, 40)
            @torch.no_grad()
            def forward(self, x): return self.layer(x).sum()
        teacher, x, array, half = Net().eval(), torch.randn(2, 40), np.arange(3), torch.ones(()).bfloat16()
        predict, relu, cube = teacher.forward, torch.relu, functools.partial(pow, exp=3)
        class Idea(rb.Intervention):
            def value(self):
                return predict(relu(x)).item(), teacher.training, array.tolist(), half.dtype, cube(2)
    """,
    "a counter": """
        def counter():
            n = 10
            def count():
                nonlocal n
                n += 1
                return n
            return count
        count = counter()
        class Idea(rb.Intervention):
            def value(self): return count()
    """,
}


@pytest.mark.parametrize("case", CELLS)
def test_the_module_behaves_as_the_cell_does(notebook, case):
    notebook.run(CELLS[case])
    assert notebook.loaded()().value() == notebook.module.Idea().value()


IDEA = """
    scale, weights, unused = 2.0, torch.arange(3.0), 1
    def helper(x): return x * scale
    class Idea(rb.Intervention):
        space = {"k": [1, 2]}
        def loss(self, run, batch): return helper(super().loss(run, batch)) * weights.sum()
"""


@pytest.mark.parametrize(
    ("cell", "retrains"),
    [
        (IDEA, False),
        ("unused = 2\ndef stranger(): pass", False),
        ("weights = weights.clone()", False),
        ("Idea.space = {'k': rb.LogRange(1, 9)}", False),
        ("Idea.predictions = [rb.Bound('b', lambda run: helper(1), at_most=1.0)]", False),
        ("scale = 3.0", True),
        ("weights[0] = 5", True),
        ("def helper(x): return x + scale", True),
        (IDEA.replace("weights.sum()", "weights.mean()"), True),
    ],
)
def test_what_retrains(notebook, cell, retrains):
    notebook.run(IDEA)
    before = notebook.hash()
    notebook.run(cell)
    assert (notebook.hash() != before) == retrains


def test_files_that_it_names_are_declared_and_linked(notebook, save, monkeypatch):
    for name in ("table.csv", "work/shards/0.txt", "work/note.txt"):
        save(name, name)
    monkeypatch.chdir("work")
    notebook.run("""
        TABLE = "../table.csv"
        class Idea(rb.Intervention):
            files = ["shards"]
            def value(self):
                return [self.path(name).read_text() for name in (TABLE, "shards/0.txt", "note.txt")]
    """)
    assert notebook.loaded()().value() == ["table.csv", "work/shards/0.txt", "work/note.txt"]


def test_a_trainer_keeps_its_declaration(notebook):
    notebook.run("""
        OFFSET = 2
        @rb.trainer(metric="error", lower_is_better=True, space={"a": [1, 2]}, device="cpu")
        def fit(config, seed): return config["a"] + OFFSET, seed
    """)
    fit, before = notebook.loaded("fit"), notebook.hash("fit")
    assert (fit({"a": 1}, 5), fit.metric, fit.space) == ((3, 5), "error", {"a": [1, 2]})
    assert fit.device == "cpu"
    notebook.run("OFFSET = 3")
    assert notebook.hash("fit") != before


def test_a_class_inside_a_function_and_one_in_a_module(save, monkeypatch):
    weight = torch.tensor(4.0)

    class Local(rb.Intervention):
        def value(self):
            return weight.item(), CELLS["a counter"]

    file, _, name = reference_to(Local).rpartition(":")
    assert getattr(import_file(read_source(Path(file))), name)().value() == Local().value()

    save("some_ideas.py", "import raybench as rb\nclass Mine(rb.Intervention): ...")
    monkeypatch.syspath_prepend(Path.cwd())
    assert reference_to(__import__("some_ideas").Mine) == f"{Path.cwd() / 'some_ideas.py'}:Mine"


def test_what_cannot_be_written_out_is_named(notebook):
    notebook.module.lock = threading.Lock()
    notebook.run("class Idea(rb.Intervention):\n    def step(self, run, backward): return lock")
    with pytest.raises(rb.InputError, match="lock holds a lock"):
        notebook.source()
    exec("class Typed(rb.Intervention):\n    def step(self, run, backward): pass", vars(notebook.module))
    with pytest.raises(rb.InputError, match=r"source of Typed\.step cannot be found"):
        notebook.source("Typed")
    with pytest.raises(rb.InputError, match="Pass the class itself"):
        rb.sweep(notebook.module.Idea())
    with pytest.raises(rb.InputError, match=r"Put @rb\.trainer"):
        rb.sweep(lambda config, seed: (0, 0))
