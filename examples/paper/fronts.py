"""The fronts of the paper's Figures 2 to 5, on test rows of four real data sets. Needs scikit-learn."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn import ensemble, linear_model, neural_network, tree
from sklearn.exceptions import ConvergenceWarning

from ..datasets import LOADERS, Dataset
from .common import CRITERIA, MEASURES, measure, paper_weights

LAMBDAS = np.logspace(-5, 1, 19)
SENSITIVE = {"compas": "Caucasian", "adult": "Male", "crime": "white", "law": "white"}  # who has S = 1


def predictions(data: Dataset, train: NDArray[np.intp]) -> NDArray[Any]:
    """Five ordinary models' predictions for every row. None sees the sensitive column."""
    binary, inputs = data.task == "binary", data.encode(train)
    kind = "Classifier" if binary else "Regressor"
    models = [
        linear_model.LogisticRegression(max_iter=300) if binary else linear_model.Ridge(),
        getattr(tree, f"DecisionTree{kind}")(max_depth=5, min_samples_leaf=20, random_state=0),
        getattr(ensemble, f"RandomForest{kind}")(50, min_samples_leaf=10, max_features="sqrt", random_state=0),
        getattr(ensemble, f"HistGradientBoosting{kind}")(max_depth=3, random_state=0),
        getattr(neural_network, f"MLP{kind}")(
            hidden_layer_sizes=(16,), learning_rate_init=0.01, early_stopping=True, random_state=0
        ),
    ]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        fitted = [model.fit(inputs[train], data.target[train]) for model in models]
    return np.column_stack([m.predict_proba(inputs)[:, 1] if binary else m.predict(inputs) for m in fitted])


def main(folder: Path = Path("outputs/paper")) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    figure = Figure(figsize=(10, 10), dpi=80, layout="constrained")
    grid = figure.subplots(len(SENSITIVE), len(CRITERIA))
    print("Test MSE / fairness measure: best backbone, largest lambda, smallest lambda")
    for axes, name in zip(grid, SENSITIVE, strict=True):
        data = LOADERS[name]()
        train, calibration, test = data.split()
        preds, groups = predictions(data, train), (data.groups == SENSITIVE[name]).astype(int)
        for ax, notion in zip(axes, CRITERIA, strict=True):
            rows = preds[calibration], data.target[calibration], groups[calibration]
            weights = paper_weights(*rows, notion, LAMBDAS, task=data.task, output="score").numpy()
            alone, averaged = (
                np.array([measure(s, data.target[test], groups[test], notion, data.task) for s in scores.T])
                for scores in (preds[test], preds[test] @ weights.T)
            )
            shown = alone[alone[:, 0].argmin()], averaged[-1], averaged[0]
            print(f"{name:7}{notion:4}", *(f"{mse:8.3f} / {fairness:.4f}" for mse, fairness in shown))
            unfairness = np.abs(1 - averaged[:, 1])
            ax.plot(unfairness, averaged[:, 0], color="grey", lw=0.6, zorder=1)
            dots = ax.scatter(unfairness, averaged[:, 0], c=np.log10(LAMBDAS), s=18, label="average")
            ax.scatter(np.abs(1 - alone[:, 1]), alone[:, 0], marker="x", color="#d55e00", label="backbones")
            ax.set(title=f"{name}, {notion}", xlabel=f"|1 - {MEASURES[notion]}|", ylabel="MSE")
            ax.locator_params(axis="x", nbins=4)
    grid[0, 0].legend(frameon=False)
    figure.colorbar(dots, ax=grid, label="log10 lambda", shrink=0.4)
    figure.savefig(folder / "paper_fronts.png")
    print(f"Wrote {folder / 'paper_fronts.png'}")


if __name__ == "__main__":
    main()
