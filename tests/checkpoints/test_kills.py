"""A long run that is killed goes on from its checkpoint, and its sweep ends as an undisturbed one does."""

import random
import signal
import subprocess
import sys
import time

import psutil
import pytest
from checkpoints.long_runs import STEPS_A_SECOND, reported, study, traced
from execution.study import Sweep
from testbed import Bed, kill_all, needs_namespaces, wait_until

import raybench as rb
from raybench.lake.status import status
from raybench.report.status import status_lines


def test_a_killed_process_and_a_killed_sweep_on_one_machine(tmp_path):
    trace, lake = tmp_path / "trace", tmp_path / "lake"
    command = [sys.executable, "-m", "raybench", "sweep", *study(tmp_path, 400, trace), "--quiet"]

    def steps_after(count):
        return wait_until(
            lambda: traced(trace)[count:] or (sweep.poll() is not None and pytest.fail("it ended"))
        )

    def is_shown():
        text = "\n".join(status_lines(status(lake)))
        return text if "validation" in text and "1 checkpoint" in text and "saved at step" in text else None

    trace.touch()
    sweep = subprocess.Popen([*command, "--lake", lake, "--checkpoint-every", "0.5"], cwd=tmp_path)
    try:
        # More kills than a run that got no further would be forgiven.
        for _ in range(7):
            last, process = steps_after(len(traced(trace)) + 12)[-1]
            kill_all([psutil.Process(process)])
            first, _ = wait_until(lambda old=process: traced(trace)[-1][1] != old and traced(trace)[-1])
            assert first >= last - 0.5 * STEPS_A_SECOND
        assert "confirm" in wait_until(is_shown, 30)
    finally:
        sweep.kill()
        sweep.wait()
    trace.unlink()
    subprocess.run([*command, "--lake", lake], cwd=tmp_path, check=True)
    assert " was resumed at step " in rb.logs("last", lake=lake)
    assert not list(lake.glob("checkpoints/*.signed"))
    subprocess.run([*command, "--lake", "calm", "--checkpoint-every", "0"], cwd=tmp_path, check=True)
    assert reported(lake) == reported(tmp_path / "calm")


@pytest.mark.slow
@needs_namespaces
def test_twenty_kills_of_workers_nodes_and_drivers_that_share_no_files(tmp_path):
    interval, moments = 3, random.Random(0)
    words = [*study(tmp_path, 1200), "--cluster", "--checkpoint-every"]
    blows = ["training process", "Ray worker", "node", "driver", "SIGTERM"] * 4
    moments.shuffle(blows)
    with Bed(tmp_path, workers=1, environment={"CC": "none"}) as bed:
        [worker] = bed.workers
        worker.path("/tmp/trace").touch()
        sweep, repeated = Sweep(bed.head, *words, interval, lake="killed"), []

        def steps():
            assert sweep.process.poll() is None, sweep.stderr
            return traced(worker.path("/tmp/trace"))

        wait_until(steps, 600)
        for number, blow in enumerate(blows):
            time.sleep(moments.uniform(0, 2.5 * interval))
            last, process = steps()[-1]
            if blow == "node":
                bed.remove_worker(worker)
                worker = bed.add_worker(prepare="touch /tmp/trace")
                process = None
            elif blow == "training process":
                worker.run("sh", "-c", f"kill -9 {process}")
            elif blow == "Ray worker":
                kill_all(found for found, command in worker.processes() if "ray::PoolWorker" in command)
            else:
                sweep.driver().send_signal(signal.SIGKILL if blow == "driver" else signal.SIGTERM)
                sweep.process.wait()
                # A new head would have another key of its own, and only the cluster's token in common.
                sweep = Sweep(
                    bed.head, *words, interval, lake="killed", env={"XDG_STATE_HOME": f"/tmp/{number}"}
                )

            def since(old=process):
                ends = [k for k, (_, taker) in enumerate(steps()) if taker == old]
                return steps()[ends[-1] + 1 :] if ends else steps()

            first = wait_until(since, 600)[0][0]
            repeated.append(last + 1 - first)
            print(f"{blow} at step {last}: {repeated[-1]} steps were repeated", flush=True)
        worker.path("/tmp/trace").unlink()
        sweep.ends()
        assert not list(worker.path("/tmp").glob("rb-*/checkpoints/*"))
        calm = Sweep(bed.head, *words, 0, lake="calm")
        assert sweep.report() == calm.report()
    assert reported(sweep.lake) == reported(calm.lake)
    assert not list(sweep.lake.glob("checkpoints/*.signed"))
    # The last checkpoint may still be on its way when a node or the driver is lost.
    for blow, count in zip(blows, repeated, strict=True):
        assert count <= interval * STEPS_A_SECOND * (2 if blow in ("node", "driver", "SIGTERM") else 1)
