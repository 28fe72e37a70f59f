"""NumPy arrays of the less common kinds."""

import numpy as np
import pytest

from fairtorch_avg import DemographicParity
from fairtorch_avg.metrics import DisparateImpact
from fairtorch_avg.metrics.functional import fairness_gap

PREDS, GROUPS = [1.0, 0.0, 1.0, 1.0], [0, 0, 1, 1]


def gap(preds, groups):
    return float(fairness_gap(preds, None, groups, criterion=DemographicParity()))


def test_a_masked_entry_is_missing():
    with pytest.raises(ValueError, match=r"`preds` has NaN, missing .* position 2"):
        gap(np.ma.masked_equal([1, 0, -9, 1], -9), GROUPS)
    with pytest.raises(ValueError, match=r"`groups` is missing .* position 3"):
        gap(PREDS, np.ma.masked_equal([0, 0, 1, -9], -9))
    assert gap(np.ma.masked_invalid(PREDS), np.ma.array(GROUPS)) == 0.5


def test_fields_of_records_and_either_byte_order_are_read():
    records = np.array(list(zip(GROUPS, PREDS, strict=True)), dtype=[("group", "i1"), ("pred", "f8")])
    assert gap(records["pred"], records["group"]) == 0.5
    assert gap(np.array(PREDS, ">f8"), np.array(GROUPS, ">i4")) == 0.5


def test_absent_groups_are_named():
    with pytest.raises(ValueError, match="`groups` is None"):
        DisparateImpact().update(PREDS, None, None)
