"""Scripts on the test bed, and under torchrun on a machine of its own."""

import json

import pytest
from execution.study import Sweep, stored
from scripts.projects import TRAIN, Project, scores
from testbed import Bed, Machine, needs_namespaces, wait_until

pytestmark = needs_namespaces

METRIC = ("--metric", "val_loss", "--lower-is-better")
HELD = """
import os, time
LEVEL += float(open("data/offset.txt").read())
open("/tmp/started", "a").write(os.environ["RAYBENCH_RUN_ID"] + "\\n")
while len(open("/tmp/started").readlines()) > 2 and not os.path.exists("/tmp/go"):
    time.sleep(0.1)
"""


def test_both_workers_train_and_a_killed_node_loses_only_its_run_in_flight(tmp_path):
    project = Project(tmp_path)
    project.commit(
        {"train.py": TRAIN.replace("random.seed", f"{HELD}random.seed"), ".gitignore": "data\n*.out\n*.err"}
    )
    project.write({"data/offset.txt": "10", **project.edited()})

    def started(worker):
        return worker.path("/tmp/started").read_text().split() if worker.path("/tmp/started").exists() else []

    with Bed(tmp_path) as bed:
        words = (".", "--script", "python train.py", *METRIC, "--file", "data", "--seeds", "7", "--cluster")
        sweep, (lost, other) = Sweep(bed.head, *words, lake="lake"), bed.workers
        wait_until(lambda: len(started(lost)) == len(started(other)) == 3 or sweep.process.poll() is not None)
        on_the_lost = started(lost)
        bed.remove_worker(lost)
        other.path("/tmp/go").touch()
        [document] = sweep.ends().documents
        assert [started(other).count(run_id) for run_id in on_the_lost] == [0, 0, 1]
    assert document["practical_verdict"] == "helps"
    assert [{round(score) for score in arm} for arm in scores(document)] == [{15}, {14}]
    assert sorted(stored(sweep.lake).group_by("node").len()["len"]) == [2, 12]


DISTRIBUTED = """
import os, torch, torch.distributed as dist
LEVEL = 5.0
dist.init_process_group("gloo")
torch.manual_seed(1337 + dist.get_rank())
draws = [torch.zeros(()) for _ in range(dist.get_world_size())]
dist.all_gather(draws, torch.rand(()))
assert len(draws) == len(os.environ["CUDA_VISIBLE_DEVICES"].split(",")) == 2 and draws[0] != draws[1]
if dist.get_rank() == 0:
    print(f"step:1/1 val_loss:{LEVEL + sum(draws) / 10:.6f} train_time:1ms")
dist.destroy_process_group()
"""


@pytest.mark.slow
def test_torchrun_gets_its_gpus_and_a_port_and_its_ranks_are_reseeded(tmp_path):
    Project(tmp_path).commit({"train.py": DISTRIBUTED})
    with Machine("alone", tmp_path, {"RAY_OVERRIDE_RESOURCES": json.dumps({"GPU": 4})}) as machine:
        words = ("LEVEL=4", "--script", "python -m torch.distributed.run train.py", *METRIC, "--seeds", "6")
        [document] = Sweep(machine, *words, "--gpus-per-trial", "2", lake="lake").ends().documents
    assert (document["practical_verdict"], len(set(scores(document)[0]))) == ("helps", 6)
    assert "torch.manual_seed(1337 + dist.get_rank())" in document["limitations"]
    assert stored(tmp_path / "lake")["gpus"].n_unique() == 2
