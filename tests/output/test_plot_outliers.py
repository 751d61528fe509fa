"""Rejected measurements in the plots of `track` and `smooth`."""

import numpy as np
import pytest

import polylsq as pls


@pytest.mark.parametrize("row_count", [200, 21_000])
def test_rejected_spikes_are_marked_at_axis_edges(row_count):
    rng = np.random.default_rng(0)
    t = rng.permutation(row_count)
    z = 100 * t / row_count + rng.uniform(-1, 1, row_count)
    z[t == 50], z[t == 90] = 1e5, -1e4
    z[t == row_count // 2 + 20] += 20
    for result in pls.track(t, z, 1, sigma=1, gate=0.999), pls.smooth(t, z, 1, loss="bisquare"):
        ax = result.plot(pyplot=False).axes[0]
        low, high = ax.get_ylim()
        assert -15 < low < 0
        assert 100 < high < 115
        points = {line.get_label(): line.get_xydata().tolist() for line in ax.lines}
        assert points["above the axis"] == [[50, high]]
        assert points["below the axis"] == [[90, low]]
        assert [x for x, _ in points["outlier"]] == [row_count // 2 + 20]
