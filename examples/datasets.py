"""Public data sets for the examples and benchmarks, with a seeded split and a numeric encoding.

Files are downloaded once into the folder named by `FAIRTORCH_AVG_DATA` (default `~/.cache/fairtorch_avg`).
"""

from __future__ import annotations

import os
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

_ADULT = "https://archive.ics.uci.edu/ml/machine-learning-databases/adult"
_GITHUB = "https://raw.githubusercontent.com"
_PROPUBLICA = f"{_GITHUB}/propublica/compas-analysis/bafff5da3f2e45eca6c2d5055faad269defd135a"
_REGRESSION = f"{_GITHUB}/steven7woo/fair_regression_reduction/7650cb6cc82a499555a42b9d12b7dde598a0dbeb/data"
_HATECHECK = f"{_GITHUB}/paul-rottger/hatecheck-data/d84302298ceeb34f4b0dde2d8a1f4932c2caa612"
_URLS = {
    "adult.data": f"{_ADULT}/adult.data",
    "adult.test": f"{_ADULT}/adult.test",
    "compas-scores-two-years.csv": f"{_PROPUBLICA}/compas-scores-two-years.csv",
    "communities.csv": f"{_REGRESSION}/communities.csv",
    "lawschool.csv": f"{_REGRESSION}/lawschool.csv",
    "hatecheck.csv": f"{_HATECHECK}/test_suite_cases.csv",
}


class DataUnavailable(OSError):
    """A data file is not in the data folder and could not be downloaded."""


class Split(NamedTuple):
    """Row positions: backbones learn on `train`, the head on `calibration`, and `test` judges both."""

    train: NDArray[np.intp]
    calibration: NDArray[np.intp]
    test: NDArray[np.intp]


@dataclass(frozen=True)
class Dataset:
    """One prepared data set. `features` holds neither the target nor the sensitive columns."""

    name: str
    task: Literal["binary", "multiclass", "regression"]
    features: pd.DataFrame = field(repr=False)
    target: NDArray[np.int64 | np.float64] = field(repr=False)
    groups: NDArray[np.str_] = field(repr=False)
    many_groups: NDArray[np.str_] | None = field(repr=False)
    frame: pd.DataFrame = field(repr=False)
    classes: tuple[str, ...] = ()

    def split(self, seed: int = 0) -> Split:
        """Draw 30% of the rows for training, 50% for calibration and 20% for testing."""
        rows = np.random.default_rng(seed).permutation(len(self.target))
        return Split(*np.split(rows, [int(0.3 * len(rows)), int(0.8 * len(rows))]))

    def encode(self, train: NDArray[np.intp]) -> NDArray[np.float32]:
        """Encode every row as numbers, learning means, scales and categories from the `train` rows alone."""
        blocks = [_encode_column(column, train) for _, column in self.features.items()]
        return np.column_stack(blocks).astype(np.float32)


def load_adult() -> Dataset:
    """Adult (Becker and Kohavi, UCI): income above 50K. Groups: sex; many groups: race."""
    names = [
        "age", "workclass", "fnlwgt", "education", "education_num", "marital_status", "occupation",
        "relationship", "race", "sex", "capital_gain", "capital_loss", "hours_per_week", "native_country",
        "income",
    ]  # fmt: skip
    parts = [
        pd.read_csv(fetch(file), names=names, skiprows=title_lines, skipinitialspace=True, na_values="?")
        for file, title_lines in [("adult.data", 0), ("adult.test", 1)]
    ]
    frame = pd.concat(parts).dropna().reset_index(drop=True)
    frame["income"] = frame["income"].str.rstrip(".")
    return Dataset(
        name="adult",
        task="binary",
        features=frame.drop(columns=["income", "sex", "race", "fnlwgt"]),  # fnlwgt is a survey weight
        target=(frame["income"] == ">50K").to_numpy(np.int64),
        groups=_labels(frame["sex"]),
        many_groups=_labels(frame["race"]),
        frame=frame,
        classes=("<=50K", ">50K"),
    )


def load_compas() -> Dataset:
    """COMPAS (ProPublica, 2016): a new offence within two years. Groups: Caucasian or not; many: race.

    `frame["decile_score"]` is the commercial model's own score, and is not among the features.
    """
    frame = pd.read_csv(fetch("compas-scores-two-years.csv"))
    frame = frame[
        frame["days_b_screening_arrest"].between(-30, 30)
        & (frame["is_recid"] != -1)
        & (frame["c_charge_degree"] != "O")
        & frame["score_text"].notna()  # pandas reads "N/A" as missing
    ].reset_index(drop=True)
    counts = ["juv_fel_count", "juv_misd_count", "juv_other_count", "priors_count"]
    return Dataset(
        name="compas",
        task="binary",
        features=frame[["sex", "age", "age_cat", *counts, "c_charge_degree"]],
        target=frame["two_year_recid"].to_numpy(np.int64),
        groups=np.where(frame["race"] == "Caucasian", "Caucasian", "not Caucasian"),
        many_groups=_labels(frame["race"]),
        frame=frame,
        classes=("no new offence", "new offence"),
    )


def load_crime() -> Dataset:
    """Communities and Crime (Redmond, UCI): violent crime rate. Groups: by the largest race share."""
    shares = {
        "racePctWhite": "white",
        "racepctblack": "black",
        "racePctAsian": "asian",
        "racePctHisp": "hispanic",
    }
    frame = pd.read_csv(fetch("communities.csv")).dropna(axis="columns")
    largest = frame[list(shares)].rename(columns=shares).idxmax(axis="columns")
    return Dataset(
        name="crime",
        task="regression",
        features=frame.drop(columns=["ViolentCrimesPerPop", *shares]),
        target=frame["ViolentCrimesPerPop"].to_numpy(np.float64),
        groups=np.where(largest == "white", "white", "not white"),
        many_groups=_labels(largest),
        frame=frame,
    )


def load_law() -> Dataset:
    """LSAC bar passage study (Wightman, 1998): undergraduate GPA. Groups: white or not; many: race code."""
    frame = pd.read_csv(fetch("lawschool.csv")).dropna().reset_index(drop=True)
    return Dataset(
        name="law",
        task="regression",
        features=frame.drop(columns=["ugpa", "race"]).astype({"cluster": str}),  # a kind of school, unordered
        target=frame["ugpa"].to_numpy(np.float64),
        groups=np.where(frame["race"] == 7, "white", "not white"),
        many_groups=_labels(frame["race"].map("race {:.0f}".format)),
        frame=frame,
    )


def load_oulad(*, binary: bool = False) -> Dataset:
    """OULAD (Kuzilek, Hlosta and Zdrahal, 2017): a student's result. Groups: disability; many: deprivation.

    There are four results; `binary=True` predicts a pass (with or without distinction) instead. The file is
    not downloaded: put the `studentInfo` table in the data folder as `oulad.csv` or `oulad.csv.gz`.
    """
    frame = pd.read_csv(fetch("oulad.csv")).drop(columns="id_student", errors="ignore")
    results = ("Withdrawn", "Fail", "Pass", "Distinction")
    result = frame["final_result"].map(results.index).to_numpy(np.int64)
    return Dataset(
        name="oulad",
        task="binary" if binary else "multiclass",
        features=frame.drop(columns=["final_result", "disability", "imd_band"]),
        target=(result >= results.index("Pass")).astype(np.int64) if binary else result,
        groups=np.where(frame["disability"] == "Y", "disability", "no disability"),
        many_groups=_labels(frame["imd_band"].fillna("unknown")),
        frame=frame,
        classes=("no pass", "pass") if binary else results,
    )


def load_hatecheck() -> Dataset:
    """HateCheck (Röttger et al., 2021, CC BY 4.0): is a sentence hateful? It holds slurs: never print rows.

    The one feature is `text`, for a language model rather than for `encode`. Many groups: who is targeted,
    where "none" has no hateful rows. The data has no two-valued attribute, so `groups` coarsens that one.
    """
    tidy_names = {"test_case": "text", "target_ident": "target_group", "label_gold": "label"}
    frame = pd.read_csv(fetch("hatecheck.csv")).rename(columns=tidy_names)
    frame = frame[["text", "functionality", "target_group", "label"]].fillna({"target_group": "none"})
    by_gender = frame["target_group"].isin(["women", "trans people", "gay people"])
    return Dataset(
        name="hatecheck",
        task="binary",
        features=frame[["text"]],
        target=(frame["label"] == "hateful").to_numpy(np.int64),
        groups=np.where(by_gender, "gender or sexuality", "other"),
        many_groups=_labels(frame["target_group"]),
        frame=frame,
        classes=("non-hateful", "hateful"),
    )


LOADERS: dict[str, Callable[[], Dataset]] = {
    "adult": load_adult,
    "compas": load_compas,
    "crime": load_crime,
    "law": load_law,
    "oulad": load_oulad,
    "hatecheck": load_hatecheck,
}


def fetch(file: str) -> Path:
    """Find `file`, or a gzipped copy, in the data folder; download it if neither is there."""
    folder = Path(os.environ.get("FAIRTORCH_AVG_DATA") or "~/.cache/fairtorch_avg").expanduser()
    path = folder / file
    for candidate in (path, folder / f"{file}.gz"):
        if candidate.exists():
            return candidate
    remedy = f"Put it in {folder}, or set FAIRTORCH_AVG_DATA to a folder that holds it."
    if file not in _URLS:
        raise DataUnavailable(f"{file} was not found and has no download address. {remedy}")
    try:
        with urllib.request.urlopen(_URLS[file], timeout=60) as response:
            content = response.read()
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f"{file}.{os.getpid()}.partial"  # an interrupted write must not pass for the data
        partial.write_bytes(content)
        return partial.replace(path)
    except OSError as error:
        raise DataUnavailable(f"Could not download {_URLS[file]} as {file} ({error}). {remedy}") from error


def _labels(column: pd.Series) -> NDArray[np.str_]:
    return np.array(column.tolist(), dtype=str)


def _encode_column(column: pd.Series, train: NDArray[np.intp]) -> NDArray[np.float64]:
    if pd.api.types.is_numeric_dtype(column):
        values = column.to_numpy(np.float64)
        return (values - values[train].mean()) / (values[train].std() or 1.0)
    labels = _labels(column)
    return np.asarray(labels[:, None] == np.unique(labels[train]), dtype=np.float64)
