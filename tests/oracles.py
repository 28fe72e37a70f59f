"""Slow, literal transcriptions of the definitions, in NumPy and SciPy. Nothing here imports the library.

    strata = discrete(target)                                # or everyone(n), kernel(z), combine(a, b)
    table = compare_means(preds, indicators(groups), strata)
    table.gap(), table.penalty(), table.ratio()

`compare_means` is linear in the values when there is no denominator, so given an `(n, M)` matrix of members,
`table.quadratic_form()` is the matrix A for which the penalty of `members @ w` is `w @ A @ w`.
"""

from dataclasses import dataclass, field
from itertools import combinations

import numpy as np
from scipy import stats


def columns(values):
    values = np.asarray(values, dtype=float)
    return values[:, None] if values.ndim == 1 else values


def weights_or_ones(weight, rows):
    return np.ones(rows) if weight is None else np.asarray(weight, dtype=float)


def indicators(groups):
    """`(n, groups)` booleans for the distinct labels of a vector, or the distinct rows of a matrix."""
    codes = np.unique(np.asarray(groups), axis=0, return_inverse=True)[1].reshape(-1)
    return codes[:, None] == np.arange(codes.max() + 1)


def effective_rows(weight):
    return weight.sum() if (weight == weight.round()).all() else weight.sum() ** 2 / (weight**2).sum()


@dataclass
class Strata:
    """Rows are neighbours if their `codes` are equal, by the Gaussian of the distance between their `points`."""

    codes: np.ndarray
    points: np.ndarray
    sloped: list = field(default_factory=list)  # for each column of points, whether its local slope is removed


def everyone(rows):
    return discrete(np.zeros(rows))


def discrete(values):
    return Strata(indicators(values).argmax(1), np.zeros((len(values), 0)))


def bucket_edges(values, count, weight=None):
    levels = np.arange(1, count) / count
    order = np.argsort(values)
    running = np.cumsum(weights_or_ones(weight, len(values))[order])
    return np.unique([values[order][running / running[-1] >= level - 1e-12][0] for level in levels])


def buckets(values, count, weight=None):
    return discrete(np.digitize(values, bucket_edges(values, count, weight), right=True))


def rule_of_thumb(values, weight=None, dimensions=1):
    weight = weights_or_ones(weight, len(values))
    rows = effective_rows(weight)
    variance = np.average((values - np.average(values, weights=weight)) ** 2, weights=weight) * rows / (rows - 1)
    return np.sqrt(variance) / rows ** (1 / (4 + dimensions))


def kernel(values, bandwidth=None, debias=True):
    bandwidth = rule_of_thumb(values) if bandwidth is None else bandwidth
    return Strata(np.zeros(len(values), dtype=int), columns(values) / bandwidth, [debias])


def combine(*parts):
    codes = indicators(np.stack([part.codes for part in parts], 1)).argmax(1)
    return Strata(codes, np.hstack([part.points for part in parts]), [s for part in parts for s in part.sloped])


def windows(membership, strata, weight, label):
    """Each stratum's label, its share of the rows, and every row's weight in it. Under a kernel, each row is one."""
    rows = len(membership)
    label = np.zeros(rows, dtype=int) if label is None else np.asarray(label).astype(int)
    presence = weight * membership.sum(1)
    if strata.points.shape[1]:
        for row in range(rows):
            same = (strata.codes == strata.codes[row]) & (label == label[row])
            height = np.exp(-0.5 * ((strata.points - strata.points[row]) ** 2).sum(1))
            yield label[row], presence[row], weight * same * height
    else:
        for own_label, code in sorted(set(zip(label, strata.codes, strict=True))):
            same = (strata.codes == code) & (label == own_label)
            yield own_label, presence[same].sum(), weight * same


@dataclass
class Table:
    """Per stratum: `label`, `share`, and for each pair and column the `support` and the `difference` or two `sides`."""

    label: np.ndarray
    share: np.ndarray
    support: np.ndarray
    difference: np.ndarray
    sides: np.ndarray | None = None

    def _weights(self):
        strata = self.share[:, None] * self.support.max(1)
        pairs = self.support / np.maximum(self.support.sum(1, keepdims=True), 1e-300)
        return pairs * (strata / strata.sum(0))[:, None]

    def penalty(self, exponent=2):
        return (self._weights() * np.abs(self.difference) ** exponent).sum()

    def quadratic_form(self):
        return np.einsum("sp,spi,spj->ij", self._weights()[..., 0], self.difference, self.difference)

    def _by_label(self, values):
        """`(labels, K)`: the mean over strata of `values` at the stratum's widest pair."""
        widest = np.where(self.support > 0, self.support * np.abs(self.difference), -1).argmax(1)[:, None]
        chosen = np.take_along_axis(self.support * values, widest, 1)[:, 0]
        each = [self.label == label for label in np.unique(self.label)]
        return np.array([self.share[s] @ chosen[s] / (self.share[s] @ self.support[s].max(1)) for s in each])

    def gap(self):
        return self._by_label(np.abs(self.difference)).max()

    def ratio(self):
        return (self._by_label(self.sides.min(0)) / self._by_label(self.sides.max(0))).min()

    def mean_quotient(self):
        weights = self._weights()
        return (weights[weights > 0] * self.sides[0][weights > 0] / self.sides[1][weights > 0]).sum()

    def only(self, label):
        kept = self.label == label
        sides = None if self.sides is None else self.sides[:, kept]
        return Table(self.label[kept], self.share[kept], self.support[kept], self.difference[kept], sides)


def _local_sums(values, inside, positions):
    """`(groups, K)` sums, moved along the common within-group slope to the window's mean position."""
    sums, mass = inside.T @ values, inside.sum(0)
    if not positions.shape[1] or not mass.any():
        return sums
    centres = inside.T @ positions / np.maximum(mass, 1e-300)[:, None]
    scatter, covariance = 1e-9 * mass.sum() * np.eye(positions.shape[1]), 0
    for weight, centre in zip(inside.T, centres, strict=True):
        scatter = scatter + (positions - centre).T @ (weight[:, None] * (positions - centre))
        covariance = covariance + (positions - centre).T @ (weight[:, None] * values)
    return sums - mass[:, None] * ((centres - mass @ centres / mass.sum()) @ np.linalg.solve(scatter, covariance))


def compare_means(values, membership, strata=None, weight=None, *, label=None, denominator=None):
    """The groups' means of `(n, K)` values within each stratum and class `label`."""
    values, weight = columns(values), weights_or_ones(weight, len(values))
    strata = strata or everyone(len(values))
    positions = strata.points[:, np.array(strata.sloped, dtype=bool)]
    first, second = np.array(list(combinations(range(membership.shape[1]), 2))).T
    found = []
    for own_label, share, window in windows(membership, strata, weight, label):
        inside = membership * window[:, None]
        mass = inside.sum(0)[:, None] if denominator is None else _local_sums(columns(denominator), inside, positions)
        means = _local_sums(values, inside, positions) / np.where(mass > 0, mass, 1)
        faded = np.clip((mass * effective_rows(weight) / weight.sum() - 2.5) / 5, 0, 1)
        support = np.broadcast_to(faded if strata.points.shape[1] else 1.0 * (mass > 0), means.shape)
        found.append((own_label, share, np.minimum(support[first], support[second]), means[first], means[second]))
    labels, shares, supports, firsts, seconds = map(np.array, zip(*found, strict=True))
    return Table(labels, shares, supports, firsts - seconds, np.stack([firsts, seconds]))


def compare_distributions(distance, values, membership, strata=None, weight=None, *, label=None):
    """As `compare_means`, for a `distance(values, first_weights, second_weights)`."""
    values, weight = columns(values), weights_or_ones(weight, len(values))
    found = []
    for own_label, share, window in windows(membership, strata or everyone(len(values)), weight, label):
        both = list(combinations(membership.T * window, 2))
        support = [[float(p.any() and q.any())] * values.shape[1] for p, q in both]
        distances = [
            [distance(v, p / p.sum(), q / q.sum()) if p.any() and q.any() else 0 for v in values.T] for p, q in both
        ]
        found.append((own_label, share, support, distances))
    return Table(*map(np.array, zip(*found, strict=True)))


def wasserstein(values, p, q):
    return stats.wasserstein_distance(values, values, p, q)


def kolmogorov_smirnov(values, p, q):
    return np.abs((values <= values[:, None]) @ (p - q)).max()


def mmd(bandwidth):
    def distance(values, p, q):
        values, signed = values[p + q > 0], (p - q)[p + q > 0]
        return np.sqrt(max(signed @ np.exp(-0.5 * ((values - values[:, None]) / bandwidth) ** 2) @ signed, 0))

    return distance


def on_histogram(name, edges):
    def distance(values, p, q):
        p, q = (np.bincount(np.digitize(values, edges, right=True), w, len(edges) + 1) for w in (p, q))
        return np.abs(p - q).sum() / 2 if name == "tv" else max(stats.entropy(p, q), stats.entropy(q, p))

    return distance


def u_statistic(products, membership, weight=None):
    """The mean over pairs of groups of the unbiased squared distance, given the rows' `(n, n)` inner products."""
    sides = membership.T * weights_or_ones(weight, len(products))

    def mean(p, q):
        return np.average(products, weights=np.outer(p, q) * (1 - np.eye(len(p))))

    return np.mean([mean(p, p) + mean(q, q) - 2 * mean(p, q) for p, q in combinations(sides, 2)])


def compare(name, preds, target, membership, strata=None, weight=None, *, task, a=2, label=1, debias=True):
    """The table of a mean-based notion, by its class name. A regression's target is held fixed by a kernel."""
    preds, strata = columns(preds), strata or everyone(len(preds))
    truth = np.eye(preds.shape[1])[np.asarray(target).astype(int)] if task == "multiclass" else columns(target)

    def means(values, **options):
        return compare_means(values, membership, strata, weight, **options)

    match name:
        case "DemographicParity":
            return means(preds)
        case "EqualizedOdds" if task == "regression":
            bandwidth = rule_of_thumb(truth[:, 0], weight, strata.points.shape[1] + 1)
            return compare_means(preds, membership, combine(strata, kernel(target, bandwidth, debias)), weight)
        case "EqualizedOdds":
            return means(preds, label=target)
        case "EqualOpportunity":
            return means(preds, label=target).only(label)
        case "FalsePositiveParity":
            return means(preds, label=target).only(0)
        case "DisparateMistreatment":
            return means((np.abs(preds - truth) ** a).sum(1) / (2 if task == "multiclass" else 1))
        case "PredictiveParity":
            return means(preds * truth, denominator=preds)
        case "FalseOmissionParity":
            return means((1 - preds) * truth, denominator=1 - preds)
        case "Sufficiency":
            shares = np.hstack([preds, 1 - preds])
            return means(shares * np.tile(truth - preds, 2), denominator=shares)
    raise KeyError(name)
