"""Ideas that misbehave, and ideas that tell where they ran."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

import raybench as rb


class Witness(rb.Intervention):
    """Logs its process, its GPUs and when it ran. The knob `pause` makes it take that long."""

    space = {"pause": [0.0]}

    def model(self, run, model):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        run.log("gpus", sum(2 ** int(gpu) for gpu in visible if gpu))
        run.log("pid", os.getpid())
        run.log("threads", torch.get_num_threads())
        run.log("has_ray", "ray" in sys.modules)
        run.log("has_lanes", "raybench.lanes" in sys.modules)
        run.log("began", time.time() % 1e6)
        self.linger(run)
        run.log("ended", time.time() % 1e6)
        return model

    def linger(self, run):
        time.sleep(run.hp.pause)


class Meets(Witness):
    """Signs in to the folder `room`, and stays until it holds `party` files."""

    def linger(self, run):
        super().linger(run)
        room = Path(run.hp.room)
        (room / str(run.seed)).touch()
        while len(list(room.iterdir())) < run.hp.party:
            time.sleep(0.01)


class Raises(rb.Intervention):
    def gradients(self, run):
        raise ValueError("on purpose")


class Segfaults(rb.Intervention):
    def gradients(self, run):
        ctypes.string_at(0)


class Exits(rb.Intervention):
    def gradients(self, run):
        os._exit(7)


class Hangs(rb.Intervention):
    def gradients(self, run):
        time.sleep(3600)


class IgnoresSignals(rb.Intervention):
    def gradients(self, run):
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        time.sleep(3600)


class PatchesTorch(rb.Intervention):
    def model(self, run, model):
        torch.nn.functional.linear = lambda x, weight, bias: 2 * x @ weight.T
        return model


class Prints(rb.Intervention):
    def model(self, run, model):
        print("hello from an idea")
        return model


class Killed(rb.Intervention):
    """Is killed as long as the folder `tokens` holds a file, and uses one up each time."""

    def model(self, run, model):
        for token in Path(run.hp.tokens).iterdir():
            token.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return model


class Hungry(rb.Intervention):
    """Runs out of memory in any process that has already trained `fits` of its runs."""

    trained = 0

    def model(self, run, model):
        Hungry.trained += 1
        if Hungry.trained > run.hp.fits:
            torch.empty(1 << 60, dtype=torch.uint8)
        return model


class Litters(Killed):
    """Leaves a file in its run's folder before any kill, and logs how many it found there."""

    def model(self, run, model):
        run.log("found", len(list(run.folder.iterdir())))
        (run.folder / "litter").touch()
        return super().model(run, model)


class Spawns(rb.Intervention):
    """Starts a child, one in a session of its own, and a daemon. Each signs in to the folder `room`."""

    def model(self, run, model):
        sign_in = ["sh", "-c", 'touch "$0/$$"; exec sleep 600', run.hp.room]
        subprocess.Popen(sign_in)
        subprocess.Popen(sign_in, start_new_session=True)
        subprocess.run(["sh", "-c", '"$@" &', "sh", *sign_in], start_new_session=True)
        while not os.path.exists(run.hp.go):
            time.sleep(0.01)
        if run.hp.then == "crash":
            os._exit(7)
        if run.hp.then != "return":
            time.sleep(3600)
        return model


class Hoards(rb.Intervention):
    def model(self, run, model):
        # A leak, because what a run leaves on its class or in its module is taken away after it.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(torch.ones(150 << 20, dtype=torch.uint8)))
        return model
