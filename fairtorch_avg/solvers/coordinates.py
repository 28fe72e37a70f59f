"""Coordinates in which weights sum to one and the squared error is a plain sum of squares."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from .points import Array
from .problem import Problem

_RANK_TOLERANCE = 1e-13
_SIMPLEX_RIDGE = 1e-9
_ROWS_PER_BACKBONE = 200


def zero_sum_basis(normal: Array) -> Array:
    """Orthonormal columns that span the vectors orthogonal to `normal`."""
    return np.linalg.qr(normal[:, None], mode="complete").Q[:, 1:]


@dataclass(frozen=True)
class Coordinates:
    """`weights = centre + basis @ z`, and their error, `weights' form weights`, is its least value plus `|z|^2`.

    `ridge` is the part of `form` that is shrinkage.
    """

    centre: Array
    basis: Array
    form: Array
    ridge: Array
    nonnegative: bool

    @classmethod
    def of(cls, problem: Problem) -> Coordinates:
        form = problem.error_form(problem.moments.gram) / problem.sample.total
        scales = np.diag(form).clip(0) + (problem.target_variance or form.trace() or 1.0)
        backbones = len(problem.members.backbones)
        ridge = np.zeros_like(form)
        ridge[:backbones, :backbones] = _shrinkage(problem, form, scales) * (np.eye(backbones) - 1 / backbones)
        # On the simplex, directions that leave the predictions alone still make room, so they must be kept.
        full = form + ridge + (_SIMPLEX_RIDGE * np.diag(scales) if problem.head.nonnegative else 0)
        return cls(*_whiten(full, scales), form + ridge, ridge, problem.head.nonnegative)

    @property
    def size(self) -> int:
        return self.basis.shape[1]

    @property
    def limits(self) -> tuple[Array, Array] | None:
        """`(A, b)` such that `A @ z <= b` keeps the weights nonnegative, if they must be."""
        return (-self.basis, self.centre) if self.nonnegative else None

    def weights(self, z: Array) -> Array:
        return self.tidy(self.centre + z @ self.basis.T)

    def tidy(self, weights: Array) -> Array:
        """Remove what rounding added to the constraints."""
        weights = weights.clip(0) if self.nonnegative else weights
        return weights / weights.sum(-1, keepdims=True)

    def locate(self, weights: Array) -> Array:
        """The coordinates of the same predictions."""
        if self.nonnegative:
            return np.linalg.lstsq(self.basis, (weights - self.centre).T, rcond=None)[0].T
        return (weights - self.centre) @ self.form @ self.basis


def _whiten(form: Array, scales: Array) -> tuple[Array, Array]:
    """The smallest weights among those with the least error, and a basis of unit error around them."""
    roots = np.sqrt(scales)
    directions = zero_sum_basis(1 / roots) / roots[:, None]
    values, vectors = np.linalg.eigh(directions.T @ form @ directions)
    felt = values > _RANK_TOLERANCE * max(values.max(initial=0), 1)
    basis = directions @ vectors[:, felt] / np.sqrt(values[felt])
    centre = 1 / scales / (1 / scales).sum()
    centre = centre - basis @ (basis.T @ form @ centre)
    if not felt.all():
        idle = np.linalg.qr(directions @ vectors[:, ~felt]).Q
        centre, basis = centre - idle @ (idle.T @ centre), basis - idle @ (idle.T @ basis)
    return centre, basis


def _shrinkage(problem: Problem, form: Array, scales: Array) -> float:
    """The penalty on the spread of the backbones' weights, in units of the error."""
    chosen, backbones = problem.options.shrinkage, len(problem.members.backbones)
    if chosen != "auto":
        return (chosen or 0.0) * problem.target_variance
    rows = problem.sample.effective_rows
    if problem.options.lambdas is not None:
        return 0.0
    distinct = _whiten(form[:backbones, :backbones], scales[:backbones])[1].shape[1]
    if distinct * _ROWS_PER_BACKBONE < rows:
        return 0.0
    # Restricted maximum likelihood, with the mean backbone and the extra members as fixed effects.
    merge = np.eye(len(form))[:, backbones - 1 :].copy()
    merge[:backbones, 0] = 1 / backbones
    centre, basis = _whiten(merge.T @ form @ merge, scales @ merge)
    centre, fixed = merge @ centre, merge @ basis
    contrasts = zero_sum_basis(np.ones(backbones))
    coupling = contrasts.T @ form[:backbones] @ fixed
    values, vectors = np.linalg.eigh(contrasts.T @ form[:backbones, :backbones] @ contrasts - coupling @ coupling.T)
    values, pull, error = values.clip(0), vectors.T @ contrasts.T @ form[:backbones] @ centre, centre @ form @ centre
    if error <= 1e-12 * scales.min():
        return 0.0
    candidates = error * np.logspace(-9, 1, 61)
    remaining = (error - (pull**2 / (values + candidates[:, None])).sum(1)).clip(1e-12 * error)
    freedom = max(rows * max(problem.members.width - 1, 1) - fixed.shape[1], 1)
    return float(candidates[np.argmin(freedom * np.log(remaining) + np.log1p(values / candidates[:, None]).sum(1))])
