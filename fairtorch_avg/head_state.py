"""What a fit gives a head, and its form in head files and checkpoints."""

from __future__ import annotations

import hashlib
import json
import math
import os
import uuid
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .group_coding import GroupCoding
from .members import Members
from .options import HeadOptions
from .ramps import Ramps

FORMAT = "fairtorch_avg.head"
FORMAT_VERSION = 2


@dataclass(frozen=True)
class Columns:
    """The column names that a fit saw, by which later tables are matched. Empty where there is nothing to match."""

    groups: tuple[str, ...] = ()
    covariates: tuple[str, ...] = ()
    correctors: tuple[str, ...] = ()


@dataclass(frozen=True)
class Layout:
    """All that is needed to turn raw outputs into members. `fingerprints` cover backbones, then correctors."""

    options: HeadOptions
    members: Members
    logits: tuple[bool, ...]
    coding: GroupCoding | None = None
    named: bool = False
    fingerprints: tuple[str | None, ...] = ()
    columns: Columns = Columns()

    def to_dict(self) -> dict[str, Any]:
        data = asdict(self)
        if self.members.ramps is None:
            del data["members"]["ramps"]  # so that a version 1 head keeps the fingerprint that its audits show
        return data

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Layout:
        data = _with_tuples(data)
        members = data["members"] | {"width": int(data["members"]["width"])}  # a formatter may write 1.0
        ramps = members.pop("ramps", None)  # all that version 2 added
        return cls(
            HeadOptions(**data["options"]),
            Members(**members, ramps=ramps and Ramps(**ramps)),
            data["logits"],
            data["coding"] and GroupCoding(**data["coding"]),
            data["named"],
            data["fingerprints"],
            Columns(**data.get("columns", {})),
        )


@dataclass(frozen=True)
class HeadState:
    """`record` holds the facts that `head.summary()` shows: aggregates, never rows."""

    layout: Layout
    weights: tuple[float, ...]
    cutoff: float
    record: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if len(self.weights) != len(self.layout.members.names) or not all(
            map(math.isfinite, (*self.weights, self.cutoff))
        ):
            raise ValueError(
                f"A head needs one finite weight for each of its {len(self.layout.members.names)} members."
            )
        if abs(math.fsum(self.weights) - 1) > 1e-9 * math.fsum(map(abs, self.weights)):
            raise ValueError(f"A head's weights must sum to one; these sum to {math.fsum(self.weights):.9g}.")

    def to_dict(self) -> dict[str, Any]:
        """Only what JSON and `torch.load(weights_only=True)` accept."""
        return {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "layout": self.layout.to_dict(),
            "weights": self.weights,
            "cutoff": self.cutoff,
            "record": json_safe(self.record),
        }

    @classmethod
    def from_dict(cls, data: Any) -> HeadState:
        _require_format(data)
        try:
            layout = Layout.from_dict(data["layout"])
            return cls(layout, tuple(data["weights"]), data["cutoff"], _with_nans(data["record"]))
        except (KeyError, TypeError) as error:
            raise ValueError(f"The saved head is damaged ({error!r}). Save it again.") from error

    def write(self, path: str | os.PathLike[str]) -> None:
        data = self.to_dict()
        write_whole(path, json.dumps(data | {"checksum": _checksum(data)}, indent=1, allow_nan=False) + "\n")

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> HeadState:
        try:
            data = json.loads(Path(path).read_bytes())
        except ValueError as error:
            raise ValueError(
                f"Cannot load a head from {os.fspath(path)!r}: it is damaged or not JSON ({error}). "
                "Pass a file that `head.save` wrote."
            ) from error
        try:
            _require_format(data)
            if data.pop("checksum", None) != _checksum(data):
                raise ValueError("It was damaged or edited after it was saved. Restore it, or save the head again.")
            return cls.from_dict(data)
        except ValueError as error:
            raise ValueError(f"Cannot load a head from {os.fspath(path)!r}: {error}") from error


def _require_format(data: Any) -> None:
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise ValueError("This is not a fairtorch_avg head. Pass what `head.save` wrote.")
    if data.get("version") not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"The head has format version {data.get('version')!r}, but this release reads versions 1 to "
            f"{FORMAT_VERSION}. Upgrade fairtorch_avg."
        )


def _checksum(data: dict[str, Any]) -> str:
    """Of the values, so that it survives a JSON formatter, even one that writes 1.0 as 1."""
    values = json.loads(json.dumps(data), parse_int=float)
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def write_whole(path: str | os.PathLike[str], text: str) -> None:
    """Write beside the file and rename, so that a reader sees the old file or the new one and never a part."""
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {os.fspath(path)!r}: its folder does not exist. Create it first.")
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def json_safe(value: Any) -> Any:
    """JSON has no NaN or infinity: they become `None` and "inf"."""
    if isinstance(value, dict):
        return {key: json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


def _with_nans(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_nans(item) for key, item in value.items()}
    return list(map(_with_nans, value)) if isinstance(value, list) else math.nan if value is None else value


def _with_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list | tuple) else value
