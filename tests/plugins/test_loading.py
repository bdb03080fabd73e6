"""Importing a plug-in's file."""

import sys

import pytest

from raybench.plugins.describe import describe_file
from raybench.plugins.loading import load_file

IDEA = "import raybench as rb\n{}\n\nclass Wrapper(rb.Intervention):\n    space = dict(rate=[rates.RATE])\n"


@pytest.mark.parametrize("statement", ["from namesake import rates", "import namesake.rates as rates"])
def test_a_file_can_import_the_package_that_it_is_named_after(statement, tmp_path, monkeypatch):
    package = tmp_path / "site-packages" / "namesake"
    package.mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "rates.py").write_text("RATE = 0.25")
    (tmp_path / "namesake.py").write_text(IDEA.format(statement))
    with pytest.raises(ModuleNotFoundError, match=r"named 'namesake'$"):
        load_file(tmp_path / "namesake.py")

    monkeypatch.syspath_prepend(package.parent)
    try:
        (idea,), _, _ = describe_file(str(tmp_path / "namesake.py"))
    finally:
        for name in ("namesake", "namesake.rates"):
            sys.modules.pop(name, None)
    assert list(idea.space["rate"].values) == [0.25]
    assert not idea.code.modules
    assert "namesake" in idea.code.dependencies.releases
