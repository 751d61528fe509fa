"""One group of a grouped fit, given the rows of every group. The data are synthetic."""

import pickle

import dask.dataframe as dd
import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

import polylsq as pls

X = np.repeat(np.arange(12), 3)
FRAME = pl.DataFrame(
    {
        "x": X,
        "y": X * np.tile([1, -2, 5], 12) + np.random.default_rng(0).normal(size=36),
        "site": ["a", "b", "c"] * 12,
        "unit": [7, 7, 8] * 12,
        "sd": np.linspace(1, 2, 36),
    }
)
IS_IN_GROUP = (FRAME["site"] == "a").to_numpy()
GROUP_ROWS = FRAME.filter(IS_IN_GROUP)


def create_source(kind):
    if kind in ("csv", "parquet"):
        getattr(FRAME, f"write_{kind}")(f"rows.{kind}")
        return f"rows.{kind}"
    return {"polars": FRAME, "pandas": FRAME.to_pandas(), "arrow": FRAME.to_arrow()}[kind]


def assert_only_group_rows_match(actual, expected):
    actual = np.asarray(actual, float)
    assert_allclose(actual[IS_IN_GROUP], np.asarray(expected), rtol=1e-12)
    assert np.isnan(actual[~IS_IN_GROUP]).all()


@pytest.mark.parametrize("kind", ["polars", "pandas", "arrow", "csv", "parquet"])
@pytest.mark.parametrize(("by", "key"), [("site", "a"), (["unit", "site"], (7, "a"))])
@pytest.mark.parametrize("is_saved", [False, True])
def test_group_uses_only_its_rows(kind, by, key, is_saved):
    data = create_source(kind)
    group = pls.fit("x", "y", 1, data=data, by=by, sigma="sd")[key]
    if is_saved:
        group.save("group.polylsq")
        group = pls.load("group.polylsq")
    expected = pls.fit("x", "y", 1, data=GROUP_ROWS, sigma="sd")
    assert_only_group_rows_match(group.fitted(data=data), expected.fitted(data=GROUP_ROWS))
    assert_only_group_rows_match(group.residuals(data=data), expected.residuals(data=GROUP_ROWS))
    diagnosis = pickle.loads(pickle.dumps(group.diagnose(data=data)))
    assert_only_group_rows_match(diagnosis.leverage, expected.diagnose(data=GROUP_ROWS).leverage)
    points = group.plot(data=data, ax=Figure().add_subplot()).axes[0].lines[0]
    assert_array_equal(points.get_ydata(), GROUP_ROWS["y"])


def test_dates_and_dask_partitions():
    frame = FRAME.to_pandas().assign(x=np.datetime64("2024-01-01", "s") + X)
    group = pls.fit("x", "y", 1, data=frame, by="site")["a"]
    expected = group(frame["x"][IS_IN_GROUP])
    assert_only_group_rows_match(group.fitted(data=frame), expected)
    assert_only_group_rows_match(group.fitted(data=dd.from_pandas(frame, 3)).compute(), expected)


def test_rows_without_a_key_belong_to_the_group():
    group = pls.fit("x", "y", 1, data=FRAME, by="site")["a"]
    assert_array_equal(group.fitted(data=FRAME.drop("site")), group(X))
    assert_array_equal(group.fitted(X), group(X))


def test_key_given_as_values_is_required_with_data():
    keys = FRAME["site"].to_numpy()
    group = pls.fit("x", "y", 1, data=FRAME, by=keys)["a"]
    assert_only_group_rows_match(group.fitted(X, by=keys), group(X[IS_IN_GROUP]))
    with pytest.raises(ValueError, match="give by again"):
        group.residuals(data=FRAME)


def test_sum_of_groups_uses_the_rows_of_both():
    groups = pls.fit("x", "y", 1, data=FRAME, by="site")
    pooled = (groups["a"].moments() + groups["c"].moments()).fit()
    assert_array_equal(pooled.fitted(data=FRAME).is_null(), FRAME["site"] == "b")


def test_group_saved_without_key_raises_on_multiple_keys():
    group = pls.fit("x", "y", 1, data=FRAME, by="site")["a"]
    pls.Fit(group._solution, group._metadata._replace(group_keys=None), group._batch).save("old")
    loaded = pls.load("old")
    assert_array_equal(loaded.residuals(data=GROUP_ROWS), group.residuals(data=GROUP_ROWS))
    for data in (FRAME, dd.from_pandas(FRAME.sort("site").to_pandas(), 3)):
        with pytest.raises(pls.DataError, match="does not record its key"):
            loaded.residuals(data=data)


def test_predict_command_leaves_other_groups_blank(run_cli):
    group = pls.fit("x", "y", 1, data=FRAME, by="site")["a"]
    group.save("group.polylsq")
    output = run_cli(f"predict group.polylsq {create_source('csv')}").stdout
    assert_only_group_rows_match(pl.read_csv(output.encode())["value"], group(X[IS_IN_GROUP]))
