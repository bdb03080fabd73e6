"""Parts of running on many slots and nodes that need no Ray running."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from raybench import RaybenchError
from raybench.execution import staging
from raybench.execution.ray import compat, nodes
from raybench.jobs import Measure


def test_workers_that_start_together_fetch_a_data_file_once(kit, tmp_path):
    fetched = []

    def get(reference):
        fetched.append(reference)
        time.sleep(0.05)
        return b"rows"

    job = kit.job()
    job = replace(job, track=replace(job.track, code=replace(job.track.code, files={"data.csv": "hash"})))
    with ThreadPoolExecutor(8) as workers:
        list(workers.map(lambda _: staging.staged_job(job, {"hash": "object"}, get, tmp_path), range(8)))
    assert (fetched, [file.read_text() for file in tmp_path.rglob("data.csv")]) == (["object"], ["rows"])


def test_a_node_agents_deaths_end_a_sweep_only_if_they_come_close_together(monkeypatch):
    agents, now = nodes.Nodes(None, None, None, print), [0.0]
    monkeypatch.setattr(nodes.time, "monotonic", lambda: now[0])
    for _ in range(50):
        now[0] += nodes.SECONDS_TO_FORGET / 2
        agents.lose("node", "out of memory")
    with pytest.raises(RaybenchError, match="keeps dying"):
        for _ in range(nodes.DEATHS_FORGIVEN):
            agents.lose("node", "out of memory")


def test_on_macos_no_process_is_forked_once_ray_is_imported(monkeypatch, tmp_path):
    monkeypatch.setattr(compat, "enabled", lambda: True)
    monkeypatch.setattr(compat, "_fork_zygote", lambda _: pytest.fail("it forked"))
    monkeypatch.setattr(compat.sys, "platform", "darwin")
    compat.speed_up_start(tmp_path)


def test_the_probes_of_a_run_read_the_nodes_copies_too(kit, tmp_path):
    job = kit.job()
    track = replace(job.track, code=replace(job.track.code, files={"data.csv": "hash"}))
    job = replace(job, track=track, probes=(Measure(track, "cpu", job.arm, job.arm, {}, job.runs),))
    staged = staging.staged_job(job, {"hash": "object"}, lambda _: b"rows", tmp_path)
    assert staged.probes[0].track.code.folder == staged.track.code.folder != track.code.folder
