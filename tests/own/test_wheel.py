import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_wheel_holds_every_file_and_only_one_package(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    [wheel] = tmp_path.glob("*.whl")
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    expected = {
        f"{'' if folder == 'raybench' else 'raybench/builtin/'}{path.relative_to(ROOT).as_posix()}"
        for folder in ("raybench", "tracks", "interventions", "analysis")
        for path in (ROOT / folder).rglob("[!.]*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert names == expected
    assert {".py", ".c", ".h", ".toml", ".typed"} <= {Path(name).suffix for name in names}
