"""What a fitted head gains and costs, as text."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

_RATES = ("rate_before", "rate_after", "error_before", "error_after")


def _number(value: float | str | None) -> str:
    return "undefined" if value is None or math.isnan(float(value)) else f"{float(value):.4g}"


def _table(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def describe_certificate(certificate: dict[str, Any]) -> str:
    name = "ratio" if certificate["goal"].startswith("min_ratio") else "gap"
    basis = "each group's exact binomial limits" if certificate["basis"] == "binomial" else "large-sample limits"
    return (
        f"Certified: {certificate['goal']} holds in the population with {100 * certificate['confidence']:g}% "
        f"confidence, from {basis} on {certificate['rows']:,} fresh rows, where the {name} was "
        f"{_number(certificate[name])} and the error {_number(certificate['error'])}."
    )


@dataclass(frozen=True, repr=False)
class Summary:
    """Figures on the calibration rows. "Before" is the most accurate backbone. Print it, or read `record`."""

    record: dict[str, Any]

    def to_frame(self) -> pd.DataFrame:
        """A row per group: its size, and its rate and error before and after."""
        import pandas as pd

        return pd.DataFrame(self.record["groups"])

    def __repr__(self) -> str:
        record = self.record
        before, after = record["before"], record["after"]
        overall = [["", f"before ({record['baseline']})", "after"]]
        overall += [[name, _number(before.get(name)), _number(value)] for name, value in after.items()]
        groups = [["group", "rows", *(name.replace("_", " ") for name in _RATES), ""]]
        for group in record["groups"]:
            note = "" if group["in_goal"] else "outside the goal"
            if group.get("interval"):
                note += f"; 95% interval of the rate {' to '.join(map(_number, group['interval']))}"
            groups.append([group["group"], str(group["rows"]), *(_number(group[name]) for name in _RATES), note])
        rows_name = record.get("rows_name", "calibration")
        return "\n".join(
            [
                f"{record['criterion']}, {record['goal']}, on {record['rows']:,} {rows_name} rows",
                *([describe_certificate(record["certificate"])] if "certificate" in record else []),
                *_table(overall),
                f"The best constant's error is {_number(record['constant_error'])}.",
                "",
                *_table(groups),
                *record["notes"],
                *(f"Warning: {warning}" for warning in record["warnings"]),
            ]
        )
