"""Seeded prediction matrices from a population in which the groups differ."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, softmax

from fairtorch_avg import fit_front


@dataclass
class World:
    task: str
    preds: np.ndarray
    target: np.ndarray
    groups: np.ndarray
    covariate: np.ndarray
    corrector: np.ndarray

    @property
    def options(self):
        return {"task": self.task} | ({"num_classes": self.preds.shape[2]} if self.task == "multiclass" else {})

    def fit(self, criterion, **options):
        return fit_front(self.preds, self.target, self.groups, criterion, **self.options, **options)

    def rows(self, index):
        return World(
            self.task, *(a[index] for a in (self.preds, self.target, self.groups, self.covariate, self.corrector))
        )


def world(task="binary", rows=1200, groups=2, backbones=4, classes=3, seed=0):
    rng = np.random.default_rng(seed)
    group = rng.integers(groups, size=rows)
    level = group / (groups - 1)
    proxy, other = rng.normal(size=rows) + 1.2 * level, rng.normal(size=rows)
    lean = np.linspace(-0.4, 0.4, backbones)
    corrector = expit(1.2 * (proxy - 0.6))[:, None]
    if task == "multiclass":
        logits = 1.5 * rng.normal(size=(rows, classes)) + np.outer(proxy, np.linspace(-0.7, 0.7, classes))
        target = (logits + rng.gumbel(size=logits.shape)).argmax(1)
        preds = softmax(logits[:, None] + 0.5 * rng.normal(size=(rows, backbones, classes)), -1)
        return World(task, preds, target, group, other, corrector)
    signal = proxy + 1.3 * other - 0.7
    preds = signal[:, None] + np.outer(proxy, lean) + 0.5 * rng.normal(size=(rows, backbones))
    if task == "regression":
        return World(task, preds, signal + (1 + 0.25 * level) * rng.normal(size=rows), group, other, corrector)
    return World(task, expit(preds), (rng.random(rows) < expit(signal)).astype(int), group, other, corrector)
