# raybench sweep my_trainer.py

import numpy as np

import raybench as rb


def splits(seed: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Train, validation and test. One seed gives both trainers the same data, which pairs their runs."""
    random = np.random.default_rng(seed)
    x = random.uniform(-2, 2, (3, 200, 3))
    y = np.sin(2 * x[..., 0]) + x[..., 1] + 0.3 * random.normal(size=(3, 200))
    return list(zip(x, y, strict=True))


@rb.trainer(metric="MSE", lower_is_better=True, sampling="fresh", space={"penalty": [0.1, 1.0, 10.0]})
def baseline(config: dict, seed: int) -> tuple[float, float]:
    """Ridge regression. Its name makes it the rival of the others in this file."""
    (x, y), *held_out = splits(seed)
    weights = np.linalg.solve(x.T @ x + config["penalty"] * np.eye(3), x.T @ y)
    val, test = (np.mean((inputs @ weights - targets) ** 2) for inputs, targets in held_out)
    return val, test


@rb.trainer(metric="MSE", lower_is_better=True, sampling="fresh", space={"k": [2, 4, 8]})
def neighbours(config: dict, seed: int) -> tuple[float, float]:
    """The mean of the k nearest training examples."""
    (x, y), *held_out = splits(seed)

    def predict(inputs: np.ndarray) -> np.ndarray:
        distances = np.square(inputs[:, None] - x).sum(2)
        return y[distances.argsort(1)[:, : config["k"]]].mean(1)

    val, test = (np.mean((predict(inputs) - targets) ** 2) for inputs, targets in held_out)
    return val, test
