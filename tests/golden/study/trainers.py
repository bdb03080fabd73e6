import random

import raybench as rb

TASK = {"metric": "loss", "lower_is_better": True, "sampling": "fresh"}


@rb.trainer(**TASK)
def baseline(config, seed):
    return random.gauss(5, 0.1), random.gauss(5, 0.1)


@rb.trainer(**TASK, space={"depth": [2, 4, 8], "solver": ["a", "b"]})
def deeper(config, seed):
    level = 4 + abs(config["depth"] - 4) / 10
    return random.gauss(level, 0.1), random.gauss(level, 0.1)
