"""A real Jupyter kernel, reached over IPC, and a real script."""

import textwrap

import nbformat
import pytest
from jupyter_client import KernelManager
from nbclient import NotebookClient
from testbed import Machine, needs_namespaces

TRACK = """
import torch
import raybench as rb

x = torch.randn(96, 8, generator=torch.Generator().manual_seed(0))

class Line(rb.Track):
    sampling, epochs, batch_size, grid = "resplit", 2, 16, {"lr": [0.1]}

    def data(self, seed):
        return rb.Data(*((x[rows], x[rows].sum(1)) for rows in torch.randperm(96).split(32)))

    def model(self):
        return torch.nn.Linear(8, 1)

    def criterion(self, output, y):
        return (output[:, 0] - y).square()

FLAGS = dict(seeds=6, tune_seeds=1, engine="reference")
"""
IDEA = """
class Shrink(rb.Intervention):
    track = Line

    def step(self, run, backward):
        super().step(run, backward)
        run.model.weight.data *= KEEP
"""
CELLS = [
    TRACK,
    "%config InlineBackend.figure_format = 'png'\nKEEP = 0.5" + IDEA,
    "first = rb.sweep(Shrink, **FLAGS)\nfirst",
    "first.plot()",
    """
    import psutil
    def helpers():
        return {child.pid for child in psutil.Process().children()}
    def trained(result):
        return set(result.lake.runs.filter(sweep_id=result.sweep_id).collect()["arm"])
    warm = helpers()
    assert first.exit_code == 0 and len(warm) == 2, (first, warm)
    """,
    IDEA + "assert rb.sweep(Shrink, **FLAGS).status.trained == 0",
    "KEEP = 0.6\nassert trained(rb.sweep(Shrink, **FLAGS)) == {'shrink'}",
    IDEA.replace("*=", "-=") + "assert trained(rb.sweep(Shrink, **FLAGS)) == {'shrink'}",
    "assert helpers() == warm",
    "assert rb.replay(first[0]['bench_report']['idea']['run_ids'][0])['same']",
]


def test_a_notebook_reaches_a_verdict_and_retrains_only_what_was_redefined(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.chdir(tmp_path)
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(textwrap.dedent(c)) for c in CELLS])
    kernel = KernelManager(transport="ipc", ip="kernel")
    NotebookClient(notebook, km=kernel, timeout=900, startup_timeout=300).execute(cleanup_kc=True)
    table, figure = (notebook.cells[i].outputs[-1]["data"] for i in (2, 3))
    assert "<td>shrink</td><td>line</td>" in table["text/html"] and "shrink on line" in table["text/plain"]
    assert "image/png" in figure


PATIENT_RAY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_raylet_start_wait_time_s": "300"}
OWN_RAY = """
import polars as pl, ray

ray.init(num_cpus=1, include_dashboard=False)
table = pl.DataFrame(x.numpy())
results = [
    rb.sweep(Shrink, **FLAGS),
    rb.sweep(rb.new("trainer"), **FLAGS),
    rb.sweep("gelu", data=table, target="column_3", grid=dict(lr=0.01, weight_decay=0, epochs=1), **FLAGS),
]
for result in results:
    assert result.exit_code == 0, result
    assert set(result.runs["node"]) == {ray.get_runtime_context().get_node_id()}
print("still running", ray.get(ray.remote(lambda: 7).remote()))
"""


@pytest.mark.slow
@needs_namespaces
def test_a_script_ships_its_class_a_trainer_and_a_table_to_its_own_ray(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/settings.py").write_text("KEEP = 0.5")
    script = f"import settings{TRACK}{IDEA.replace('KEEP', 'settings.KEEP')}{OWN_RAY}"
    (tmp_path / "code/script.py").write_text(script)
    with Machine("alone", tmp_path, PATIENT_RAY) as machine:
        assert "still running 7" in machine.run("python", "code/script.py").stdout
