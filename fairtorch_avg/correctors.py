"""Train a corrector: a small model of the group, or of the (group, label) cell, given the inputs.

A corrector that had memorised the calibration rows would make a head look fair there and nowhere else. So a
`Corrector` is several nets, each trained without one fold of the rows. A row's fold is a function of its
features, and the row is always answered by that fold's net: training rows and new rows are treated alike.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .backbones import fingerprint
from .fold_nets import NUM_FOLDS, FoldNets, Folds, train_nets
from .inputs import encode_labels, in_column_order, require_aligned, seeded
from .layers import layer_output
from .predictions import column_names

_MIN_ROWS = 4 * NUM_FOLDS
# The frequencies of a row repeated this often are an estimate, not memory, and no other row may reveal them.
_COMMON_ROW_COUNT = 50

_Folds, _FoldNets = Folds, FoldNets  # the names in correctors pickled by release 0.1.0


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
        folds: Folds,
        nets: FoldNets,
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
        folds = Folds(features, generator)
        nets = FoldNets(features.shape[1], torch.bincount(cells, minlength=len(columns)), generator)
        rows, fold = folds(features)
        nets = train_nets(nets, rows, fold, cells, copies >= _COMMON_ROW_COUNT, generator)
    corrector = Corrector(folds, nets, columns, source)
    corrector.feature_names_in_ = column_names(inputs)
    return corrector.requires_grad_(False).eval()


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
