# pip install scikit-learn
# raybench sweep examples/sklearn_trainers.py:boosting --against examples/sklearn_trainers.py:forest

from collections.abc import Callable
from typing import Any

from sklearn.datasets import load_diabetes
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import train_test_split

import raybench as rb

Scores = tuple[float, Callable[[], float]]
TASK: dict[str, Any] = {"metric": "RMSE", "lower_is_better": True, "sampling": "resplit", "track": "diabetes"}


def scores(model: Any, seed: int) -> Scores:
    """On the diabetes data of Efron, Hastie, Johnstone and Tibshirani. A seed splits it alike for all."""
    x, y = load_diabetes(return_X_y=True)
    x_train, x_rest, y_train, y_rest = train_test_split(x, y, test_size=0.4, random_state=seed)
    x_val, x_test, y_val, y_test = train_test_split(x_rest, y_rest, test_size=0.5, random_state=seed)
    model.fit(x_train, y_train)
    val = root_mean_squared_error(y_val, model.predict(x_val))
    return val, lambda: root_mean_squared_error(y_test, model.predict(x_test))


@rb.trainer(**TASK, space={"min_samples_leaf": [3, 10, 30]})
def forest(config: dict[str, Any], seed: int) -> Scores:
    """A random forest of 30 trees."""
    return scores(RandomForestRegressor(30, **config, random_state=seed), seed)


@rb.trainer(**TASK, space={"max_depth": [1, 2, 3]})
def boosting(config: dict[str, Any], seed: int) -> Scores:
    """Gradient boosting with 60 trees."""
    return scores(GradientBoostingRegressor(n_estimators=60, **config, random_state=seed), seed)
