"""Dask frames and Series, on the default scheduler."""

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from oracle import assert_meets_bounds

import polylsq as pls


@pytest.fixture
def frame():
    rng = np.random.default_rng(8)
    x = np.arange(90.0)
    return pd.DataFrame(
        {
            "x": x,
            "y": np.where(x < 30, x / 10, rng.normal(size=90)),  # group "a" needs the second pass
            "z": pd.array([None, *rng.integers(0, 9, 89)], "Int64"),
            "w": rng.choice([1.0, 2.0], 90),
            "site": ["a"] * 30 + ["b", "c", None] * 20,
            "when": pd.date_range("2024-03-30", periods=90, freq="h", tz="Europe/Paris"),
        },
        pd.RangeIndex(100, 190, name="step"),
    )


def test_groups_meet_the_bounds_with_empty_partitions(frame):
    lazy = dd.from_pandas(frame, 11)
    fit = pls.fit("x", "y", 1, data=lazy[~lazy.x.between(40, 60)], by="site", weights="w")
    assert list(fit.keys) == ["a", "b", "c"] and isinstance(fit.table(), pd.DataFrame)
    for site, rows in frame[~frame.x.between(40, 60)].groupby("site"):
        assert_meets_bounds(fit[site], rows.x.values, rows.y.values, 1, weights=rows.w.values)


@pytest.mark.parametrize(
    ("x", "y", "options"),
    [
        ("when", "z", {"sigma": "w"}),
        ("step", "y", {"weights": "1/x"}),
        ("x", ["y", "z"], {"sigma": 2}),
        ("x", "z", {"by": ["site", "w"], "x_range": (5, 80), "missing_values": 3}),
    ],
)
def test_results_match_pandas_and_stay_lazy(frame, x, y, options):
    lazy = dd.from_pandas(frame, 4)
    fit, expected = (pls.fit(x, y, 1, data=data, **options) for data in (lazy, frame))
    pd.testing.assert_frame_equal(fit.table(), expected.table(), rtol=1e-13, atol=0)
    for method in (fit.fitted, fit.residuals):
        with dask.config.set(scheduler=lambda *_, **__: pytest.fail("something was computed")):
            result = method(data=lazy)
        assert result.divisions == lazy.divisions
        assert_equal = (
            pd.testing.assert_frame_equal if result.ndim > 1 else pd.testing.assert_series_equal
        )
        assert_equal(result.compute(), method(data=frame), check_exact=True)


def test_parquet_fit_gives_assignable_residuals(frame, tmp_path):
    dd.from_pandas(frame, 6).to_parquet(tmp_path)
    lazy = dd.read_parquet(tmp_path)
    fit = pls.fit("x", "y", 2, data=lazy)
    assert_meets_bounds(fit, frame.x.values, frame.y.values, 2)
    residuals = lazy.assign(left=fit.residuals(data=lazy)).compute().left
    np.testing.assert_array_equal(residuals, fit.residuals(data=frame))


def test_series_are_paired_by_index(frame):
    y = dd.from_pandas(frame.y, 3)
    fit = pls.fit(dd.from_pandas(frame.x, 5), y, 2)
    assert_meets_bounds(fit, frame.x.values, frame.y.values, 2)
    assert_meets_bounds(pls.fit(y.index, y, 2), frame.index.values, frame.y.values, 2)
    with pytest.raises(pls.DataError, match="different pandas indexes"):
        pls.fit(dd.from_pandas(frame.x[::-1], 3, sort=False), y, 2)
    with pytest.raises(pls.DataError, match="partitioned differently"):
        pls.fit(dd.from_pandas(frame.x, 1).clear_divisions(), y, 2)
    for x, other in ((frame.x, y), (y, y.to_dask_array(lengths=True))):
        with pytest.raises(TypeError, match="only one is from a Dask frame"):
            pls.fit(x, other, 2)


def test_python_dates_match_pandas(frame):
    frame["day"] = frame.when.dt.date
    with dask.config.set({"dataframe.convert-string": False}):
        fit = pls.fit("day", "y", 1, data=dd.from_pandas(frame, 4))
    assert str(fit) == str(pls.fit("day", "y", 1, data=frame))


def test_errors_count_rows_across_partitions(frame):
    frame.loc[[177, 188], "w"] = -1
    lazy = dd.from_pandas(frame, 20)
    with pytest.raises(pls.DataError, match=r"^row 77: the weight is -1"):
        pls.fit("x", "y", 1, data=lazy, weights="w")
    with pytest.raises(pls.DataError, match=r"^row 32: the key is missing"):
        pls.fit("x", "y", 1, data=lazy, by="site", missing="raise")
    with pytest.raises(pls.DataError, match="no column 'q'"):
        pls.fit("x", "q", 1, data=lazy)
