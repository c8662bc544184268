"""No change to what a run stores goes without a new `RESULTS_REVISION`."""

import json

import numpy as np

from syco.conversation import RESULTS_REVISION
from tests.release.results import RECORD, differences, results, summary


def test_runs_store_what_was_recorded_at_this_revision(tmp_path):
    recorded = json.loads(RECORD.read_text())
    remedy = "raise RESULTS_REVISION if you meant this, and run: python -m tests.release.results"
    assert not differences(recorded["results"], results(tmp_path)), remedy
    assert recorded["revision"] == RESULTS_REVISION, remedy


def test_rounding_is_no_change_and_one_cells_numbers_are():
    random = np.random.default_rng(0)
    values = random.normal(size=(10, 400))
    rounded = values * (1 + 1e-5 * random.normal(size=values.shape))
    moved = values + 0.05 * (np.arange(10) == 3)[:, None]
    assert not differences({"x": summary(values)}, {"x": summary(rounded)})
    for other in (moved, 1.01 * values, values[::-1], np.where(values > 3, np.nan, values)):
        assert differences({"x": summary(values)}, {"x": summary(other)}) == ["x"]
