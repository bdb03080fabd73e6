import os
import time

import raybench as rb


class Dawdles(rb.Intervention):
    """While its trace file exists, the first confirmation run notes each step there and waits 0.1 s."""

    space = {"trace": ["/tmp/trace"]}

    def step(self, run, backward):
        super().step(run, backward)
        if run.seed == 0 and os.path.exists(run.hp.trace):
            with open(run.hp.trace, "a") as trace:
                print(run.step, os.getpid(), file=trace)
            time.sleep(0.1)
