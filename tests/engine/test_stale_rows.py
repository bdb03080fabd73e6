"""A change to anything that a run reads retrains it or is refused, and nothing else does either."""

import os
import textwrap
import time
from dataclasses import replace
from pathlib import Path

import pytest

import raybench as rb
from raybench.engine.session import SweepRequest, run_sweep
from raybench.execution.executor import perform_all
from raybench.execution.local import LocalExecutor
from raybench.inputs.catalog import Catalog
from raybench.inputs.comparisons import plan_comparisons
from raybench.inputs.options import Options
from raybench.jobs import Failure, RunSpec, Train, Trained
from raybench.lake.schemas import TABLES
from raybench.plugins import environment
from raybench.plugins.description import Release

HEADER = "import importlib, os, random, subprocess, sys, tempfile\nimport raybench as rb\n"
TRAINERS = """
{top}

@rb.trainer(metric="loss", lower_is_better=True, sampling="fresh")
def baseline(config, seed):
    return 5 + random.random(), 5 + random.random()

@rb.trainer(metric="loss", lower_is_better=True, sampling="fresh", files={files!r})
def mine(config, seed):
    level = 0
{body}
    return float(level) + random.random(), float(level) + random.random()
"""


def trainers(body, top="", files=()):
    body = textwrap.indent(textwrap.dedent(body), "    ")
    Path("mine.py").write_text(HEADER + TRAINERS.format(top=top, body=body, files=list(files)))


class Kept(LocalExecutor):
    """Serves many sweeps from one fork server, whose environment is then as foreign as a node's."""

    def close(self):
        pass


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment") / "site-packages"
    folder.mkdir()
    return folder


@pytest.fixture(scope="module")
def node(site):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        patch.setenv("ONLY_ON_THE_NODE", "1")
        patch.setenv("SERVICE_TOKEN", "on-the-node-1234")
        executor = Kept()
        executor.fork_server()
    yield executor
    LocalExecutor.close(executor)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def plan(executor):
    [pairing] = plan_comparisons(["mine.py"], Options(), Catalog(executor))
    return pairing


def one_run(executor, change=lambda dependencies: dependencies):
    """Train one run of `mine`, and return its level or its refusal. A refused run must send no result."""
    pairing = plan(executor)
    [part] = pairing.idea.parts
    part = replace(part, code=replace(part.code, dependencies=change(part.code.dependencies)))
    time.sleep(0.03)
    arm, runs = replace(pairing.idea, parts=(part,)), (RunSpec("run", {}, 0),)
    executor.submit(
        Train(pairing.track, "cpu", arm, "reference", "tune", False, runs, after_failure=Failure("error", ""))
    )
    events, result = [], None
    while result is None:
        for update in executor.wait():
            events, result = [*events, *update.events], update.result
    if isinstance(result, Trained):
        return int(events[-1].val_metric)
    assert events == []
    return result.message


def save(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


@pytest.mark.parametrize(
    ("launch", "declared", "named"),
    [
        ("subprocess.check_output([sys.executable, '-S', 'train.py'])", [], "helper.py"),
        (
            "subprocess.check_output([sys.executable, '-S', 'train.py'])",
            ["helper.py", "level.txt"],
            "train.py",
        ),
        (
            "subprocess.check_output([sys.executable, '-S', 'train.py'])",
            ["helper.py", "train.py"],
            "level.txt",
        ),
        ("subprocess.check_output([sys.executable, '-Sm', 'train'])", ["helper.py", "level.txt"], "train.py"),
        ("os.popen('cd jobs && sh run.sh').read()", [], "jobs/run.sh"),
        ("os.system('sh jobs/run.sh')", [], "jobs/run.sh"),
        ("subprocess.check_output(['cat', 'level.txt'])", [], "level.txt"),
    ],
)
def test_what_a_launched_command_uses_must_be_declared(node, launch, declared, named):
    save("train.py", "import helper\nprint(open('level.txt').read())")
    save("helper.py", "")
    save("level.txt", "3")
    save("jobs/run.sh", "echo 3")
    trainers(f"level = {launch}", files=declared)
    assert one_run(node).startswith(f"{named} is used by a command")


def test_a_declared_script_is_part_of_the_id_with_its_variables(node):
    save("run.sh", "echo ${LEVEL:-3}")
    trainers("level = subprocess.check_output(['sh', 'run.sh'], env={**os.environ})", files=["run.sh"])
    before = plan(node).idea
    assert one_run(node) == 3
    assert "LEVEL" in before.parts[0].code.dependencies.variables
    save("run.sh", "echo 4")
    assert plan(node).idea.id != before.id


@pytest.mark.parametrize(
    "read",
    [
        "level = open(PATH).read().split()[1]",
        "import numpy; level = numpy.loadtxt(PATH, skiprows=1)",
        "import polars; level = polars.read_csv(PATH).item()",
        "from pyarrow import csv; level = csv.read_csv(PATH)['x'][0].as_py()",
        "import multiprocessing as m, pathlib as p\n"
        "with m.get_context('fork').Pool(1) as pool:\n"
        "    level = pool.apply(p.Path(PATH).read_text).split()[1]",
    ],
)
def test_data_from_any_path_must_be_declared(node, tmp_path, read):
    save(data := tmp_path / "elsewhere" / "data.csv", "x\n3\n")
    trainers(read, top=f"PATH = {str(data)!r}")
    assert one_run(node).startswith(f"{data} is read but not listed in `files`")
    trainers(read, top=f"PATH = {str(data)!r}", files=[str(data.parent)])
    assert one_run(node) == 3


def test_a_local_module_under_a_computed_name_is_refused_even_when_compiled(node):
    save("variant_a.py", "LEVEL = 3")
    trainers(
        "sys.dont_write_bytecode = False; sys.path.append('.'); importlib.import_module('variant_' + 'a')"
    )
    for _ in range(2):
        assert one_run(node).startswith("variant_a.py is read but not listed")


def test_honest_reads_are_not_refused(node, tmp_path):
    save(tmp_path / "hub" / "models--org--name" / "weights.bin", "1")
    save(Path(os.environ["XDG_CACHE_HOME"], "library", "model.bin"), "1")
    save("api_token.txt", "1")
    save("results/earlier.txt", "1")
    save("score.txt", "from an earlier sweep")
    trainers(f"""
        import mimetypes, shutil, torch, warnings
        mimetypes.init(), torch.optim.Adam([torch.zeros(1)]), warnings.warn("quotes its line")
        for name in "CUDA_VISIBLE_DEVICES LOCAL_RANK TMPDIR SLURM_JOB_ID HF_TOKEN".split():
            os.environ.get(name)
        os.environ["MADE_" + "HERE"] = "1"
        level += int(os.environ["MADE_" + "HERE"])
        level += int(open({str(tmp_path / "hub/models--org--name/weights.bin")!r}).read())
        level += int(open(os.environ["XDG_CACHE_HOME"] + "/library/model.bin").read())
        level += int(open("api_token.txt").read())
        command = "echo 1 > score.txt; touch results/new; ls results ."
        subprocess.run(command, shell=True, env=os.environ.copy())
        level += int(open("score.txt").read())
        kept = shutil.copy2("score.txt", tempfile.mkdtemp(dir={str(tmp_path)!r}))
        os.utime(kept, (0, 0))
        level += int(open(kept).read())
    """)
    assert one_run(node) == 6


def test_a_node_trains_with_the_settings_of_the_machine_where_the_sweep_began(node, monkeypatch):
    monkeypatch.setenv("LEVEL", "3")
    monkeypatch.setenv("CFG_EXTRA", "4")
    trainers("level = int(os.getenv('LEVEL')) + sum(int(os.environ[k]) for k in os.environ if 'CFG_' in k)")
    assert one_run(node) == 7


def test_a_variable_that_no_id_covers_is_refused_by_name(node):
    trainers("os.environ.get('level'.upper())")
    assert "LEVEL is read under a computed name" in one_run(node)
    trainers("level = os.environ.get('ONLY_ON_THE_NODE', 0)")
    assert "ONLY_ON_THE_NODE is set where training runs, but not" in one_run(node)
    assert one_run(node, lambda found: replace(found, ignored=("ONLY_ON_*",))) == 1


def install(site, name, version, source):
    for old in site.glob(f"{name}_dist-*"):
        old.rename(site / f"{name}_dist-{version}.dist-info")
    save(site / f"{name}_dist-{version}.dist-info/METADATA", f"Name: {name}_dist\nVersion: {version}\n")
    save(site / f"{name}_dist-{version}.dist-info/RECORD", f"{name}/__init__.py,,\n")
    save(site / name / "__init__.py", source)


def test_a_package_retrains_only_what_imports_it(node, site):
    trainers("import solver")
    ids = []
    for version, source in (("1.0", ""), ("1.1", ""), ("1.1", "EDITED = True")):
        install(site, "solver", version, source)
        ids.append(((pairing := plan(node)).baseline.id, pairing.idea.id))
    assert [len(set(arm)) for arm in zip(*ids, strict=True)] == [1, 3]
    assert one_run(node) == 0
    older = {"solver": Release("solver_dist", "1.0")}
    assert "solver_dist is 1.1 where training runs, but 1.0" in one_run(
        node, lambda found: replace(found, releases=older)
    )


def test_a_package_under_a_computed_name_is_refused_unless_the_import_shows_it(node, site):
    install(site, "backend", "1.0", "")
    trainers("importlib.import_module('back' + 'end')")
    assert "backend is imported under a computed name" in one_run(node)
    trainers("importlib.import_module('back' + 'end')", top="importlib.import_module('back' + 'end')")
    before = plan(node).idea.id
    assert one_run(node) == 0
    install(site, "backend", "2.0", "")
    assert plan(node).idea.id != before


def test_a_probes_imports_and_variables_retrain_nothing(node):
    idea = "import raybench as rb\nclass Mine(rb.Intervention):\n    predictions = [{}]\n"
    save("mine.py", idea.format(""))
    before = plan(node).idea
    probe = "import os, numpy\ndef probe(run):\n    return numpy.float32(os.getenv('ONLY_ON_THE_NODE'))\n"
    save("mine.py", probe + idea.format("rb.Bound('low', probe, at_most=1)"))
    assert plan(node).idea.id == before.id


def test_a_file_read_at_import_renews_the_description(node):
    save("grid.txt", "1")
    top = "rb.trainer(metric='loss', lower_is_better=True)"
    save("mine.py", f"import raybench as rb\nbaseline = {top}(lambda c, s: 0)\n")
    with Path("mine.py").open("a") as file:
        file.write(f"mine = {top[:-1]}, space={{'k': open('grid.txt').read().split()}})(lambda c, s: 0)\n")
    time.sleep(0.03)
    assert plan(node).idea.space["k"].values == ("1",)
    save("grid.txt", "1 2")
    assert plan(node).idea.space["k"].values == ("1", "2")


def test_a_secret_in_an_error_is_not_passed_on(node):
    trainers("raise ValueError(os.environ['SERVICE_TOKEN'] + ' at postgres://me:hunter2@host/db')")
    pairing = plan(node)
    job = Train(pairing.track, "cpu", pairing.idea, "reference", "tune", False, (RunSpec("run", {}, 0),))
    [failure] = perform_all(node, [job])
    assert failure.message == "ValueError: <SERVICE_TOKEN> at postgres://me:<password>@host/db"
    assert "on-the-node" not in failure.detail


def test_variables_retrain_what_reads_them_and_no_secret_is_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    body = (
        "level = os.environ['LEVEL']; os.environ['HF_TOKEN'], os.environ['INNOCENT'], os.getenv('HOSTNAME')"
    )
    trainers(body, top="AT_IMPORT = os.environ.get('shared'.upper())")
    lake, options = rb.Lake(tmp_path / "lake"), Options(seeds=8, tune_seeds=1)

    def sweep(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        started = []
        with LocalExecutor() as executor:
            executor.on_start = lambda: started.append(True)
            planned = plan_comparisons(["mine.py"], options, Catalog(executor))
            done = run_sweep(SweepRequest(planned, options, ""), lake, executor, lambda news: None)
        trained = set(lake.runs.filter(sweep_id=done.sweep_id).collect()["arm"])
        return done.documents[0]["practical_verdict"], trained, bool(started)

    both = {"baseline", "mine"}
    assert sweep(LEVEL="3", HF_TOKEN="hf_first_value", INNOCENT="open-sesame") == ("helps", both, True)
    assert sweep(HF_TOKEN="hf_other_value", HOSTNAME="other", UNRELATED="1") == ("helps", set(), False)
    assert sweep(LEVEL="7") == ("harms", {"mine"}, True)
    assert sweep(SHARED="1") == ("harms", both, True)

    stored = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    stored += [str(lake.scan(table).collect().rows()).encode() for table in TABLES]
    assert not any(
        secret in content for content in stored for secret in (b"hf_first", b"hf_other", b"open-sesame")
    )


def test_a_value_cannot_be_guessed_from_its_fingerprint_without_the_users_key(tmp_path, monkeypatch):
    values = {"INNOCENT": "4711", "WIDTH": "64", "RATE": "3e-4"}
    own = environment.fingerprints(values)
    assert own == environment.fingerprints(values) != environment.fingerprints({**values, "INNOCENT": "4712"})
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    assert [name for name, other in environment.fingerprints(values).items() if other != own[name]] == [
        "INNOCENT"
    ]


def test_settings_that_only_look_like_secrets_or_surroundings_count():
    settings = (
        "MAX_TOKENS TOKENIZER PAD_TOKEN KEY_DIM SORT_KEY RANK TEMP RAY_COUNT USE_CACHE SLURM_ARRAY_TASK_ID"
    )
    others = "HF_TOKEN OPENAI_API_KEY PGPASSWORD CLIENT_SECRET TERM SLURM_JOB_ID OMP_NUM_THREADS https_proxy"
    given = dict.fromkeys(f"{settings} {others}".split(), "1")
    assert list(environment.settings(["*"], given, ())) == sorted(settings.split())
    assert "RANK" not in environment.settings(["*"], {**given, "LOCAL_RANK": "0"}, ())
