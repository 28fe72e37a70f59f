"""A credit or risk review, with COMPAS standing in: from three trained models to a report for a reviewer to sign.

Label 1 is the bad outcome and 70% of people are approved. The approval ratio must be at least 0.8 by race and by
sex. Race is unknown for a fifth of the rows and is never read at prediction. Needs scikit-learn.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.ensemble import HistGradientBoostingClassifier

from fairtorch_avg import (
    Backbone,
    CalibrationDataModule,
    DemographicParity,
    FairAveragingHead,
    FairAveragingModule,
    audit,
)

from .datasets import load_compas
from .nets import train_nets
from .report import quiet_trainer

COUNTS = ["priors_count", "juv_fel_count", "juv_misd_count", "juv_other_count"]


def record(people: pd.DataFrame) -> NDArray[np.float64]:
    return np.log1p(people[COUNTS].to_numpy())


def age_and_charge(people: pd.DataFrame) -> NDArray[np.float64]:
    return np.column_stack([(people["age"] - 35) / 12, people["c_charge_degree"] == "F"])


def main(folder: Path = Path("outputs/credit_review")) -> None:
    data = load_compas()
    people, target = data.features.drop(columns="sex"), data.target
    people = people.astype({"age_cat": "category", "c_charge_degree": "category"})
    groups = data.frame[["race", "sex"]].copy()
    groups.loc[groups.sample(frac=0.2, random_state=0).index, "race"] = None
    train, calibration, fresh = np.split(np.random.default_rng(0).permutation(len(target)), [1200, 3700])

    # The head is given the DataFrame, and each model prepares it in its own way.
    known = people.iloc[train]
    champion = HistGradientBoostingClassifier(max_depth=2, max_iter=50).fit(known, target[train])
    backbones = {"champion": Backbone(champion)}
    for prepare in (record, age_and_charge):
        net = train_nets(prepare(known), target[train], task="binary")["deep"]
        backbones[f"{prepare.__name__} net"] = Backbone(net, inputs=prepare, from_logits=True)

    head = FairAveragingHead(backbones, task="binary", output="decision", positive_rate=0.3)
    module = FairAveragingModule(
        head,
        DemographicParity(grouping="separate"),
        min_ratio=0.9,  # a head fitted to exactly 0.8 would miss it on about half of new samples
        favorable_label=0,
        missing_groups="ignore",
        small_groups="report",
        min_group_size=200,  # smaller groups cannot be certified from so few rows; the report shows and flags them
    )
    rows = people.iloc[calibration], target[calibration], groups.iloc[calibration]
    quiet_trainer().fit(module, datamodule=CalibrationDataModule(*rows, validation_size=0))
    print(head.summary(), end="\n\n")

    result = audit(head, people.iloc[fresh], target[fresh], groups.iloc[fresh], min_ratio=0.8, baseline="champion")
    print(result)
    folder.mkdir(parents=True, exist_ok=True)
    result.to_html(folder / "report.html", title="Risk model review")
    result.to_json(folder / "report.json")
    head.save(folder / "head.json")
    print(f"\nThe report to sign is {folder / 'report.html'}, and the head that it describes {folder / 'head.json'}.")


if __name__ == "__main__":
    main()
