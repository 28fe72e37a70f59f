"""Five ordinary scikit-learn models, none of which sees a sensitive column."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import ensemble, linear_model, neural_network, tree
from sklearn.exceptions import ConvergenceWarning


def predict_with_backbones(
    inputs: NDArray[Any], target: NDArray[Any], train: NDArray[np.intp], *, regression: bool, seed: int
) -> NDArray[np.float64]:
    """Fit on the `train` rows and return `(all rows, 5)` predictions: values, or probabilities of class 1."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        models = [model.fit(inputs[train], target[train]) for model in _models(regression, seed)]
    columns = [model.predict(inputs) if regression else model.predict_proba(inputs)[:, 1] for model in models]
    return np.column_stack(columns).astype(np.float64)


def _models(regression: bool, seed: int) -> list[Any]:
    single = {"max_depth": 6, "min_samples_leaf": 20, "random_state": seed}
    forest = {"n_estimators": 100, "min_samples_leaf": 5, "max_features": "sqrt", "random_state": seed}
    boosting = {"max_depth": 4, "early_stopping": True, "random_state": seed}
    net = {
        "hidden_layer_sizes": (32,),
        "learning_rate_init": 0.005,
        "early_stopping": True,
        "random_state": seed,
    }
    if regression:
        return [
            linear_model.Ridge(),
            tree.DecisionTreeRegressor(**single),
            ensemble.RandomForestRegressor(**forest),
            ensemble.HistGradientBoostingRegressor(**boosting),
            neural_network.MLPRegressor(**net),
        ]
    return [
        linear_model.LogisticRegression(max_iter=500),
        tree.DecisionTreeClassifier(**single),
        ensemble.RandomForestClassifier(**forest),
        ensemble.HistGradientBoostingClassifier(**boosting),
        neural_network.MLPClassifier(**net),
    ]
