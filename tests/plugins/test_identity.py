import pytest

from raybench.plugins.description import Source
from raybench.plugins.identity import Identity

FILE = '''
import math
import raybench as rb

FLOOR = 0.5


def weight(run):
    return FLOOR + run.hp.size


def probe(run):
    return 1.0


class Mine(rb.Intervention):
    """Mine."""

    space = {"size": [1, 2]}
    predictions = [rb.Bound("small", probe, at_most=2)]

    def loss(self, run, batch):
        return weight(run) * super().loss(run, batch)  # scaled

    def self_check(self):
        assert math.pi > 3


class Other(rb.Intervention):
    def lr_scale(self, run, progress):
        return 0.25
'''


def hashes(text, path="mine.py", **modules):
    sources = {name: Source(f"{name}.py", source) for name, source in modules.items()}
    identity = Identity(Source(path, text), sources, ["Mine", "Other"])
    return identity.training_hash("Mine"), identity.checks_hash("Mine")


def changed(old, new, text=FILE):
    assert old in text
    return tuple(a != b for a, b in zip(hashes(text), hashes(text.replace(old, new)), strict=True))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"""Mine."""', '"""Better words."""'),
        ("# scaled", "# weighted"),
        ("[1, 2]", "[1, 2, 3]"),
        ("return 0.25", "return 0.75"),
        ("import math", "import json, math"),
        ("FLOOR = 0.5", "FLOOR  =  (0.5)\nUNUSED = 3"),
        ("\n", "\r\n"),
    ],
)
def test_what_cannot_reach_training_changes_no_hash(old, new):
    assert changed(old, new) == (False, False)


@pytest.mark.parametrize(
    ("old", "new"), [("return 1.0", "return 2.0"), ("pi > 3", "pi > 2"), ("most=2", "most=3")]
)
def test_a_probe_or_a_self_check_changes_only_the_checks(old, new):
    assert changed(old, new) == (False, True)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("weight(run) *", "weight(run) +"),
        ("FLOOR + run", "FLOOR - run"),
        ("FLOOR = 0.5", "FLOOR = 0.6"),
        ("FLOOR = 0.5", "FLOOR = 0.5\nFLOOR += 1"),
        ("import math", "import math, patches_something"),
        ("import math", "import math, torch\ntorch.set_default_dtype(torch.float64)"),
        ("class Other(rb.Intervention):", "class Other(rb.Intervention):\n    drawn = draw()"),
        ("def probe(run):", "@registered\ndef unused(): pass\ndef probe(run):"),
    ],
)
def test_what_can_reach_training_changes_both(old, new):
    assert changed(old, new) == (True, True)


@pytest.mark.parametrize(
    ("reader", "old", "new"),
    [
        ("max(self.space['size'])", "[1, 2]", "[1, 3]"),
        ("len(getattr(self, 'space'))", "[1, 2]", "[1, 3]"),
        ("Other().lr_scale(run, 0)", "return 0.25", "return 0.75"),
        ("probe(run)", "return 1.0", "return 2.0"),
        ("globals()['pro' + 'be'](run)", "return 1.0", "return 2.0"),
        ("eval('pro' + 'be')(run)", "return 1.0", "return 2.0"),
        ("getattr(sys.modules[__name__], 'pro' + 'be')(run)", "return 1.0", "return 2.0"),
        ("len(self.__doc__)", '"""Mine."""', '"""Longer."""'),
    ],
)
def test_code_that_reads_the_rest_of_its_file_makes_that_count(reader, old, new):
    assert changed(old, new, FILE.replace("weight(run) *", f"{reader} *"))[0]


@pytest.mark.parametrize(
    "source",
    [
        "class A(rb.Intervention):\n    x = 1\n    TAGS",
        "@rb.trainer(metric='m', TAGS)\ndef A(config, seed): return 1",
    ],
)
def test_tags_are_in_neither_hash(source):
    texts = (source.replace("TAGS", tags) for tags in ("", "tags={'paper': 'a'}", "tags=dict(round=2)"))
    identities = [Identity(Source("a.py", text), {}, ["A"]) for text in texts]
    assert len({(one.training_hash("A"), one.checks_hash("A")) for one in identities}) == 1


def test_a_parent_class_counts_for_its_child():
    parent = "class Other(rb.Intervention):\n    gain = 1\nclass Mine(Other):\n    pass\n"
    assert changed("gain = 1", "gain = 2", parent)[0]


def test_a_local_module_counts_but_not_its_comments_or_any_path():
    assert hashes(FILE, helper="A = 1") == hashes(FILE, "elsewhere/renamed.py", helper="A = 1  # one")
    assert hashes(FILE, helper="A = 1")[0] != hashes(FILE, helper="A = 2")[0]
