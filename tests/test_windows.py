"""One option per group within a common window, against a search of every combination."""

from itertools import product

import numpy as np
import pytest

from fairtorch_avg.solvers.windows import Windows


def spread(positions, placed, options):
    chosen = positions[:, range(len(options)), options]
    return max(np.ptp(values[inside]) for values, inside in zip(chosen, placed, strict=True))


@pytest.mark.parametrize(("axes", "seed"), list(product([1, 2], range(10))))
def test_windows_are_kept_and_no_combination_well_inside_one_is_cheaper(axes, seed):
    rng = np.random.default_rng(seed)
    costs, positions = rng.random((3, 12)) * 10.0 ** -rng.integers(3), rng.random((axes, 3, 12))
    positions[..., 0] = 0  # as a constant is: always allowed
    placed = np.ones((axes, 3), bool)
    placed[-1, 0] = seed % 2
    every = [(spread(positions, placed, o), costs[range(3), o].sum()) for o in product(range(12), repeat=3)]

    widths, cell = [2, 5, 16], 0.4 / 16
    for width, options in zip(widths, Windows(costs, positions, placed).cheapest(0.4, widths), strict=True):
        assert spread(positions, placed, options) < width * cell
        assert costs[range(3), options].sum() <= min(c for s, c in every if s <= (width - 1) * cell) + 1e-8


def test_groups_that_never_meet_give_no_options():
    positions = np.array([[[0.0, 0.1], [0.5, 0.6]]])
    assert not len(Windows(np.zeros((2, 2)), positions, np.ones((1, 2), bool)).cheapest(0.3, [8]))


@pytest.mark.parametrize(("axes", "seed"), list(product([1, 2], range(10))))
def test_the_options_within_a_side_are_the_cheapest_that_fit_it_with_a_fiftieth_to_spare(axes, seed):
    rng = np.random.default_rng(seed)
    costs, positions, placed = rng.random((3, 12)), rng.random((axes, 3, 12)), np.ones((axes, 3), bool)
    positions[..., 0] = 0
    every = [(spread(positions, placed, o), costs[range(3), o].sum()) for o in product(range(12), repeat=3)]
    (options,) = Windows(costs, positions, placed).within(0.3)
    assert spread(positions, placed, options) <= 0.3
    assert costs[range(3), options].sum() <= min(c for s, c in every if s <= 0.3 * 0.98) + 5e-4
