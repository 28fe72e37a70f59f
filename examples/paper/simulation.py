"""The paper's simulation: Table 3 and Figures 6 to 8. Needs scikit-learn."""

from __future__ import annotations

import argparse
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import NDArray
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.tree import DecisionTreeRegressor

from .common import CRITERIA, MEASURES, measure, paper_weights

LAMBDAS = np.logspace(-4, 2, 13)
# Target, group, the two means, variance and sixteenths of the rows. The paper's text swaps the middle two laws.
CELLS = np.array([[1, 1, -1, -1, 0.8, 5], [0, 1, 1, 1, 0.8, 5], [1, 0, 0.5, -0.5, 0.5, 1], [0, 0, 0.5, 0.5, 0.5, 5]])
# Table 3's logistic columns: the median and standard deviation of the MSE, and then of the fairness measure.
PAPER_LOGISTIC = {
    ("DP", "scores"): (0.0718, 0.0016, 0.331, 0.0199),
    ("DP", "decisions"): (0.096, 0.0037, 0.202, 0.0180),
    ("EO", "scores"): (0.070, 0.0022, 0.905, 0.0069),
    ("EO", "decisions"): (0.097, 0.0040, 0.868, 0.0149),
    ("LDM", "scores"): (0.073, 0.0014, 2.438, 0.1541),
    ("LDM", "decisions"): (0.096, 0.0041, 2.506, 0.2134),
}
MODELS = ("logistic", "tree", "net")


class Rows(NamedTuple):
    values: NDArray[Any]  # inputs, or the models' predictions
    target: NDArray[Any]
    groups: NDArray[Any]


def draw(size: int, generator: np.random.Generator) -> Rows:
    cells = CELLS[generator.choice(len(CELLS), size, p=CELLS[:, 5] / 16)]
    inputs = cells[:, 2:4] + np.sqrt(cells[:, 4:5]) * generator.normal(size=(size, 2))
    return Rows(np.column_stack([inputs, cells[:, 1]]), cells[:, 0].astype(int), cells[:, 1].astype(int))


def replay(seed: int) -> tuple[Rows, Rows]:
    """Train the three models on 1,000 rows, and return their predictions on calibration and test rows."""
    generator = np.random.default_rng(seed)
    train = draw(1000, generator)[:2]
    logistic = LogisticRegression(C=np.inf).fit(*train)
    # The defaults of R's rpart, whose pruning threshold is 1% of the root's error.
    tree = DecisionTreeRegressor(
        min_samples_split=20, min_samples_leaf=7, ccp_alpha=0.01 * train[1].var(), random_state=seed
    ).fit(*train)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        net = MLPClassifier((2,), activation="logistic", solver="lbfgs", max_iter=100, random_state=seed).fit(*train)

    def predicted(rows: Rows) -> Rows:
        x = rows.values
        columns = [logistic.predict_proba(x)[:, 1], tree.predict(x), net.predict_proba(x)[:, 1]]
        return rows._replace(values=np.column_stack(columns))

    return predicted(draw(5000, generator)), predicted(draw(5000, generator))


def scored(scores: NDArray[Any], test: Rows, notion: str, form: str) -> list[list[float]]:
    outputs = scores > 0.5 if form == "decisions" else scores
    return [measure(column, test.target, test.groups, notion, "binary") for column in outputs.T]


def table_3(runs: list[tuple[Rows, Rows]]) -> pd.DataFrame:
    records = [
        (model, notion, form, *figures)
        for _, test in runs
        for notion, form in PAPER_LOGISTIC
        for model, figures in zip(MODELS, scored(test.values, test, notion, form), strict=True)
    ]
    frame = pd.DataFrame(records, columns=["model", "notion", "form", "mse", "fairness"])
    return frame.groupby(["model", "notion", "form"]).agg(["median", "std"])


def path(runs: list[tuple[Rows, Rows]], notion: str, form: str) -> NDArray[Any]:
    """`(lambdas, 2)`: the median test MSE and fairness measure of the average."""
    options = {"output": "decision", "solver": "smoothed"} if form == "decisions" else {"output": "score"}
    figures = []
    for calibration, test in runs:
        weights = paper_weights(*calibration, notion, LAMBDAS, task="binary", **options)
        figures.append(scored(test.values @ weights.numpy().T, test, notion, form))
    return np.median(figures, axis=0)


def main(runs: int = 250, decision_runs: int = 50, folder: Path = Path("outputs/paper")) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    samples = [replay(seed) for seed in range(runs)]
    print(table_3(samples).round(4).to_string())
    figure = Figure(figsize=(10, 5.2), dpi=85, layout="constrained")
    for axes, form in zip(figure.subplots(2, 3, sharex=True), ("scores", "decisions"), strict=True):
        used = samples[:decision_runs] if form == "decisions" else samples
        for ax, notion in zip(axes, CRITERIA, strict=True):
            mse, fairness = path(used, notion, form).T
            print(f"\n{notion}, {form}, medians of {len(used)} runs")
            print(pd.DataFrame([mse, fairness], ["MSE", MEASURES[notion]], np.log10(LAMBDAS)).round(3).to_string())
            ax.plot(np.log10(LAMBDAS), fairness, color="#0072b2")
            ax.axhline(1, color="grey", lw=0.6)
            ax.set(title=f"{notion}, {form}", xlabel="log10 lambda")
            ax.set_ylabel(f"{MEASURES[notion]} (solid)", color="#0072b2")
            twin = ax.twinx()
            twin.plot(np.log10(LAMBDAS), mse, "--", color="#d55e00")
            twin.set_ylabel("MSE (dashed)", color="#d55e00")
    figure.savefig(folder / "paper_simulation.png")
    print(f"Wrote {folder / 'paper_simulation.png'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=250)
    parser.add_argument("--decision-runs", type=int, default=50, help="how many runs also solve the smoothed programme")
    main(**vars(parser.parse_args()))
