"""Train a corrector: a small model of the group, or of the (group, label) cell, given the inputs.

A corrector that had memorised the calibration rows would make a head look fair there and nowhere else. So a
`Corrector` is several nets, each trained without one fold of the rows. A row's fold is a function of its
features, and the row is always answered by that fold's net: training rows and new rows are treated alike.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from .backbones import fingerprint
from .inputs import encode_labels, in_column_order, require_aligned, seeded
from .layers import layer_output
from .predictions import column_names

_NUM_FOLDS = 5
_HIDDEN_UNITS = 32
_MIN_ROWS = 4 * _NUM_FOLDS
# Thin enough that no net has to extrapolate, thick enough that float32 rounding moves few rows in 100,000.
_SLABS_PER_QUARTILE_RANGE = 64
# The frequencies of a row repeated this often are an estimate, not memory, and no other row may reveal them.
_COMMON_ROW_COUNT = 50
_INPUT_LIMIT = 6.0

_BATCH_SIZE = 256
_LEARNING_RATE = 0.01
_WEIGHT_DECAY = 0.3
_MAX_STEPS = 800
_PATIENCE = 5
_MAX_CHECK_ROWS = 6000
_SHARPNESS_GRID = (0.0, 0.2, 0.4, 0.6, 0.7, 0.8, 0.9, 1.0, 1.1, 1.25)


class Corrector(nn.Module):
    """Maps `(n, d)` inputs to `(n, J)` probabilities. Made by `train_corrector`.

    Attributes:
        columns: What each output column stands for: a group, or a (group, label) pair.
        source: `(fingerprint of a backbone, layer name)` if the input is that layer's output, else None.
        feature_names_in_: The columns of the DataFrame that it was trained on, by which later ones are matched.
    """

    feature_names_in_: tuple[str, ...] | None = None
    _reads_any_precision = False  # as in pickles of release 0.1.0, whose heads were fitted on rounded inputs

    def __init__(
        self,
        folds: _Folds,
        nets: _FoldNets,
        columns: tuple[Hashable, ...],
        source: tuple[str | None, str] | None = None,
    ) -> None:
        super().__init__()
        self.folds = folds
        self.nets = nets
        self.columns = columns
        self.source = source
        # Rounded to float32, a feature such as a timestamp would send rows to nets that were trained on them.
        self._reads_any_precision = True

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = in_column_order(inputs, self.feature_names_in_)
        features = _as_features(inputs, from_layer=self.source is not None)
        if features.shape[1] != self.folds.centre.shape[0]:
            raise ValueError(
                f"inputs has {features.shape[1]} features, but the corrector was trained on "
                f"{self.folds.centre.shape[0]}. Encode the rows as they were for train_corrector."
            )
        standardised, fold = self.folds(features.to(self.folds.centre.device))
        return self.nets.answer(standardised, fold).softmax(dim=1)


def train_corrector(
    inputs: Any,
    groups: Any,
    target: Any = None,
    *,
    backbone: nn.Module | None = None,
    layer: str | None = None,
    seed: int = 0,
) -> Corrector:
    """Train a model of the group given the inputs, to pass to a head as one of its `correctors`.

    It is safe to train on the calibration rows themselves. The result does not depend on the order of the
    rows, and the global random state is left alone.

    Args:
        inputs: Numbers of shape `(n, d)` on any scale, or what `backbone` takes.
        groups: One label per row. Output columns are in sorted group order.
        target: Class labels. If given, the corrector predicts the (group, label) cell, label fastest, which
            is what equalized odds and equal opportunity need.
        backbone: With `layer`, learn from that layer's output instead of the inputs, so that serving needs
            no second large model. Outputs are flattened; `(n, length, d)` is averaged over the sequence.
        layer: A name from `backbone.named_modules()`.
        seed: Fixes the folds, the initial weights and the batches.

    Example:
        >>> inputs = torch.randn(400, 3, generator=torch.Generator().manual_seed(0))
        >>> corrector = train_corrector(inputs, ["b" if row[0] > 0 else "a" for row in inputs])
        >>> corrector.columns, tuple(corrector(inputs).shape)
        (('a', 'b'), (400, 2))
    """
    require_aligned(inputs=inputs, groups=groups, target=target)
    generator = seeded(seed)
    inputs, source = _read_layer(inputs, backbone, layer)
    # Callers such as Lightning hooks may have switched gradients off or mixed precision on.
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        features = _as_features(inputs, from_layer=source is not None).detach().cpu()
        _check_features(features)
        cells, columns = _encode_cells(groups, target, len(features))
        features, cells, copies = _sort_rows(features, cells)
        folds = _Folds(features, generator)
        nets = _FoldNets(features.shape[1], torch.bincount(cells, minlength=len(columns)), generator)
        rows, fold = folds(features)
        nets = _train(nets, rows, fold, cells, copies >= _COMMON_ROW_COUNT, generator)
    corrector = Corrector(folds, nets, columns, source)
    corrector.feature_names_in_ = column_names(inputs)
    return corrector.requires_grad_(False).eval()


class _Folds(nn.Module):
    """Standardises rows, and deals them into folds by thin slabs of a random projection, in float64."""

    centre: Tensor
    scale: Tensor
    direction: Tensor

    def __init__(self, features: Tensor, generator: torch.Generator) -> None:
        super().__init__()
        low, high = features.aminmax(dim=0)
        # Dividing a rare indicator by its standard deviation would make it the loudest input.
        two_valued = ((features == low) | (features == high)).all(dim=0)
        scale = torch.where(two_valued, high - low, features.std(dim=0))
        self.register_buffer("centre", features.mean(dim=0))
        self.register_buffer("scale", torch.where(scale > 0, scale, 1.0))
        direction = torch.randn(features.shape[1], 1, generator=generator, dtype=torch.float64)
        lower, upper = np.quantile((self._standardise(features) @ direction).unique().numpy(), [0.25, 0.75])
        self.register_buffer("direction", direction * _SLABS_PER_QUARTILE_RANGE / float(upper - lower or 1))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the standardised rows and an `(n, folds)` mask of each row's fold."""
        standardised = self._standardise(features)
        slab = (standardised @ self.direction.double() + 0.5).floor().long()
        return standardised, slab % _NUM_FOLDS == torch.arange(_NUM_FOLDS, device=slab.device)

    def _standardise(self, features: Tensor) -> Tensor:
        return ((features - self.centre.double()) / self.scale.double()).clamp(-_INPUT_LIMIT, _INPUT_LIMIT)


class _FoldNets(nn.Module):
    """One net per fold, run as one batch: the log prior, plus a linear part and one hidden layer."""

    log_prior: Tensor
    sharpness: Tensor

    def __init__(self, num_features: int, cell_counts: Tensor, generator: torch.Generator) -> None:
        super().__init__()

        def normal(*shape: int, std: float) -> nn.Parameter:
            return nn.Parameter(std * torch.randn(_NUM_FOLDS, *shape, generator=generator, dtype=torch.float32))

        num_cells = len(cell_counts)
        self.hidden_weight = normal(num_features, _HIDDEN_UNITS, std=num_features**-0.5)
        self.hidden_bias = normal(1, _HIDDEN_UNITS, std=0.3)
        # Zeros start every net at the prior, so that stopping early shrinks towards it.
        self.output_weight = normal(_HIDDEN_UNITS, num_cells, std=0.0)
        self.output_bias = normal(1, num_cells, std=0.0)
        self.linear_weight = normal(num_features, num_cells, std=0.0)
        self.register_buffer("log_prior", (cell_counts.float() + 0.5).log().log_softmax(dim=0))
        self.register_buffer("sharpness", torch.ones((), dtype=torch.float32))

    def forward(self, standardised: Tensor) -> Tensor:
        """Return every net's logits, `(folds, n, J)`."""
        rows = standardised.to(self.hidden_weight.dtype).expand(_NUM_FOLDS, -1, -1)
        hidden = (rows @ self.hidden_weight + self.hidden_bias).relu()
        evidence = hidden @ self.output_weight + rows @ self.linear_weight + self.output_bias
        return self.log_prior + self.sharpness * evidence

    def answer(self, standardised: Tensor, fold: Tensor) -> Tensor:
        """Return each row's logits from the net that was trained without its fold."""
        return (self(standardised) * fold.T.unsqueeze(2)).sum(dim=0)


def _train(
    nets: _FoldNets, rows: Tensor, fold: Tensor, cells: Tensor, common: Tensor, generator: torch.Generator
) -> _FoldNets:
    """Return the running average of the nets at its best out-of-fold loss.

    All nets share one stopping step and one sharpness: two numbers are too few to memorise rows with.
    """
    rows = rows.float()
    may_see = (~fold | common.unsqueeze(1)).T
    check = torch.randperm(len(rows), generator=generator)[:_MAX_CHECK_ROWS]
    steps_per_check = min(max(2 * len(rows) // _BATCH_SIZE, 4), 40)
    # Adam moves each weight at the same speed, so wide inputs would otherwise overshoot at once.
    learning_rate = _LEARNING_RATE * min(1.0, math.sqrt(100 / rows.shape[1]))
    optimizer = torch.optim.AdamW(nets.parameters(), learning_rate, weight_decay=_WEIGHT_DECAY, fused=True)
    average, best = copy.deepcopy(nets).requires_grad_(False), copy.deepcopy(nets)
    best_loss, best_step = math.inf, 0
    for step in range(1, _MAX_STEPS + 1):
        batch = torch.randint(len(rows), (_BATCH_SIZE,), generator=generator)
        logits = nets(rows[batch]).transpose(1, 2)
        losses = functional.cross_entropy(logits, cells[batch].expand(_NUM_FOLDS, -1), reduction="none")
        (losses * may_see[:, batch]).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        for averaged, current in zip(average.parameters(), nets.parameters(), strict=True):
            averaged.lerp_(current.detach(), 8 / (step + 7))  # mostly the last eighth of the steps
        if step % steps_per_check == 0:
            loss = _calibrate(average, rows[check], fold[check], cells[check])
            if loss < best_loss:
                best, best_loss, best_step = copy.deepcopy(average), loss, step
            elif step - best_step >= _PATIENCE * steps_per_check:
                break
    return best


def _calibrate(nets: _FoldNets, rows: Tensor, fold: Tensor, cells: Tensor) -> float:
    """Set the nets' sharpness (an inverse temperature) to minimise the out-of-fold loss, and return that."""
    nets.sharpness.fill_(1.0)
    evidence = (nets.answer(rows, fold) - nets.log_prior).T
    grid = torch.tensor(_SHARPNESS_GRID, dtype=evidence.dtype)
    logits = nets.log_prior.unsqueeze(1) + grid.view(-1, 1, 1) * evidence
    losses = functional.cross_entropy(logits, cells.expand(len(grid), -1), reduction="none").mean(dim=1)
    nets.sharpness.copy_(grid[losses.argmin()])
    return float(losses.min())


def _sort_rows(features: Tensor, cells: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Put the rows in an order that depends only on their values; also count each row's exact copies."""
    rows = np.ascontiguousarray(features.numpy())
    as_bytes = rows.view(np.dtype((np.void, rows.shape[1] * rows.itemsize)))[:, 0]
    _, pattern, copies = np.unique(as_bytes, return_inverse=True, return_counts=True)
    order = torch.from_numpy(np.lexsort((cells.numpy(), pattern)))
    return features[order], cells[order], torch.from_numpy(copies[pattern])[order]


def _read_layer(
    inputs: Any, backbone: nn.Module | None, layer: str | None
) -> tuple[Any, tuple[str | None, str] | None]:
    if backbone is None and layer is None:
        return inputs, None
    if backbone is None or layer is None:
        raise ValueError(
            "backbone and layer go together: pass both to learn from that layer's output, or neither to "
            "learn from the inputs."
        )
    return layer_output(backbone, layer, inputs), (fingerprint(backbone), layer)


def _as_features(inputs: Any, *, from_layer: bool) -> Tensor:
    if not isinstance(inputs, Tensor):
        try:
            inputs = torch.from_numpy(np.array(inputs, dtype=np.float64))
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"inputs must be a table of numbers, got a {type(inputs).__name__} that is not ({error}). "
                "One-hot encode categories, or train on a model's features with backbone= and layer=."
            ) from error
    features: Tensor = inputs.double()
    if from_layer:
        return features.mean(dim=1) if features.ndim == 3 else features.unsqueeze(-1).flatten(start_dim=1)
    if features.ndim != 2:
        raise ValueError(
            f"inputs must have shape (rows, features), got {tuple(features.shape)}. Reshape them, or train "
            "on a model's features with backbone= and layer=."
        )
    return features


def _check_features(features: Tensor) -> None:
    if len(features) < _MIN_ROWS or features.shape[1] == 0:
        raise ValueError(f"inputs needs at least {_MIN_ROWS} rows and one feature, got shape {tuple(features.shape)}.")
    bad = (~features.isfinite()).nonzero()
    if len(bad):
        raise ValueError(
            f"inputs holds {len(bad)} missing or infinite values, the first at row {int(bad[0, 0])}, column "
            f"{int(bad[0, 1])}. Impute them or drop those rows."
        )


def _encode_cells(groups: Any, target: Any, num_rows: int) -> tuple[Tensor, tuple[Hashable, ...]]:
    group_codes, group_labels = _encode_column(groups, "groups", num_rows)
    if target is None:
        return group_codes, group_labels
    class_codes, classes = _encode_column(target, "target", num_rows)
    columns = tuple((group, label) for group in group_labels for label in classes)
    return group_codes * len(classes) + class_codes, columns


def _encode_column(values: Any, name: str, num_rows: int) -> tuple[Tensor, tuple[Hashable, ...]]:
    codes, labels = encode_labels(values, name)
    if codes.shape != (num_rows,):
        raise ValueError(f"{name} needs one label for each of {num_rows} rows, got shape {tuple(codes.shape)}.")
    if len(labels) < 2:
        raise ValueError(f"{name} holds only {labels[0]!r}; a corrector needs at least two values.")
    if len(labels) > num_rows // 2:
        remedy = "Leave it out for regression." if name == "target" else "Bucket a continuous attribute."
        raise ValueError(f"{name} must hold categories, got {len(labels)} values in {num_rows} rows. {remedy}")
    return codes.cpu(), labels
