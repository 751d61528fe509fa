"""Each group is as accurate as a separate fit, for any key type and row order."""

import datetime as dt
from decimal import Decimal

import numpy as np
import polars as pl
import pytest
from oracle import assert_meets_bounds

import polylsq as pls


def generate_grouped_rows(seed, n, group_count):
    rng = np.random.default_rng(seed)
    key = (group_count * rng.random(n) ** 3).astype(int)  # a few large groups and many small ones
    x = 1e9 + rng.uniform(0, 100, n)
    return rng, key, x, np.where(rng.random(n) < 0.02, np.nan, key + rng.normal(size=n))


@pytest.mark.parametrize(
    ("n", "group_count"), [(60, 4), (3000, 200), (300_000, 40), (400_000, 30_000)]
)
@pytest.mark.parametrize("key_stride", [1, 10**12 + 7])
def test_groups_meet_the_bounds(n, group_count, key_stride):
    rng, key, x, y = generate_grouped_rows(n, n, group_count)
    key, w = key * key_stride - 5, rng.uniform(0.5, 2, n)
    fit = pls.fit(x, y, 2, by=key, weights=w)
    keys, counts = np.unique(key, return_counts=True)
    assert (fit.keys == keys).all() and (fit.n + fit.n_dropped == counts).all()
    assert ((fit.status == "ok") == (fit.n >= 3)).all()
    residuals, fitted = fit.residuals(x, y, by=key), fit.fitted(x, by=key)
    for k in [keys[0], *rng.choice(keys[fit.n >= 3], 6)]:
        in_group = key == k
        if in_group.sum() < 5000:
            assert_meets_bounds(fit[k], x[in_group], y[in_group], 2, weights=w[in_group])
        separate = pls.fit(x[in_group], y[in_group], 2, weights=w[in_group])
        np.testing.assert_allclose(fit[k].coef, separate.coef, rtol=3e-16)
        np.testing.assert_array_equal(fitted[in_group], fit[k](x[in_group]))
        np.testing.assert_array_equal(
            residuals[in_group], fit[k].residuals(x[in_group], y[in_group])
        )
    assert pls.fit(x, y, 2, by=key, weights=w, threads=1).cov.tobytes() == fit.cov.tobytes()


def test_failed_group_does_not_affect_others():
    fit = pls.fit([0, 1, 2, 0, 0], [1, 3, 5, 7, 9], 1, by=list("aaabc"))
    assert fit.status.tolist() == ["ok", "too few points", "too few points"]
    assert fit["a"].coef.tolist() == [1, 2] and list(fit) == ["a", "b", "c"]
    with pytest.raises(pls.DataError, match="needs 2 distinct"):
        fit["b"]
    with pytest.raises(KeyError, match="no group"):
        fit["d"]
    np.testing.assert_array_equal(
        fit.fitted([5, 5, 5, 5], by=["b", "a", "d", None]), [np.nan, 11, np.nan, np.nan]
    )


@pytest.mark.parametrize(
    "values",
    [
        pl.Series([False, True]),
        pl.Series([-128, 127], dtype=pl.Int8),
        pl.Series([7, 200], dtype=pl.UInt8),
        pl.Series([-(2**63), 2**63 - 1]),
        pl.Series([1, 2**64 - 1], dtype=pl.UInt64),
        pl.Series([-2.5, -1.0]),
        pl.Series([0.0, np.inf], dtype=pl.Float32),
        pl.Series(["", "a long name that is not held inline"]),
        pl.Series([b"a", b"b"]),
        pl.Series(["b", "a"], dtype=pl.Enum(["b", "unused", "a"])),
        pl.Series(["z1", "z2"], dtype=pl.Categorical),
        pl.Series([Decimal("1.10"), Decimal("1.25")]),
        pl.Series([dt.date(1900, 1, 1), dt.date(2024, 2, 29)]),
        pl.Series([dt.datetime(2024, 1, d, tzinfo=dt.UTC) for d in (1, 2)]),
        pl.Series(np.array([1, 2], "M8[ns]")),
        pl.Series([dt.timedelta(-1), dt.timedelta(1)]),
    ],
    ids=lambda values: str(values.dtype),
)
def test_every_key_dtype_is_supported(values):
    key = values.gather([1, 0, 1, 0, None])
    fit = pls.fit([0, 0, 1, 1, 2], [0, 0, 5, 3, 99], 1, by=key)
    assert (fit.coef[:, 1].tolist(), fit.n_missing_key) == ([3, 5], 1)
    assert [fit[key].coef[1] for key in fit.keys] == [3, 5]
    with pytest.raises(pls.DataError, match="row 4: the key is missing"):
        pls.fit([0, 0, 1, 1, 2], [0, 0, 5, 3, 99], 1, by=key, missing="raise")


def test_signed_zeros_are_one_key_and_nan_is_missing():
    fit = pls.fit([0, 1, 2], [0, 1, 9], 1, by=[0.0, -0.0, np.nan])
    assert (fit.n.tolist(), fit.n_missing_key) == ([2], 1)


def test_multiple_key_columns_form_tuple_keys():
    rng, key, x, y = generate_grouped_rows(1, 2000, 5)
    site = rng.choice(np.array(["north", "south", None]), len(x))
    fit = pls.fit(x, y, 1, by=[site, key])
    assert fit.keys.tolist() == [(s, k) for s in ("north", "south") for k in range(5)]
    assert fit.n_missing_key == sum(s is None for s in site)
    in_group = (site == "south") & (key == 3)
    assert_meets_bounds(fit["south", 3], x[in_group], y[in_group], 1)


@pytest.mark.parametrize("seed", range(4))
def test_moments_merge_by_key(seed):
    rng, key, x, y = generate_grouped_rows(seed, 500, 12)
    parts = np.split(np.argsort(key), np.sort(rng.integers(0, 500, 5)))
    fit = sum(pls.moments(x[p], y[p], 2, by=key[p]) for p in [*parts[::-1], parts[0][:0]]).fit()
    for k in range(12):
        assert_meets_bounds(fit[k], x[key == k], y[key == k], 2, from_moments=True)


@pytest.mark.parametrize("n", [400, 300_000])
def test_row_selection_and_exact_data_meet_bounds_per_group(n):
    key, x = np.arange(n) % (n // 20), np.arange(n) // (n // 20)
    y = np.where(x == 3, -9999, (key + 1) / 3 + x / 7)
    fit = pls.fit(x, y, 1, by=key, missing_values=-9999, x_range=(2, 15))
    assert {*fit.n} == {13} and {*fit.n_dropped} == {1}
    for k in (0, 7, n // 20 - 1):
        in_group = (key == k) & (x >= 2) & (x <= 15) & (x != 3)
        assert_meets_bounds(fit[k], x[in_group], y[in_group], 1)


def test_gapminder_countries_meet_bounds(reference_data):
    frame = pl.read_csv(reference_data / "real" / "gapminder.tsv", separator="\t")
    fit = pls.fit("year", "lifeExp", 2, data=frame, by="country")
    assert len(fit) == 142
    for (country,), rows in frame.group_by("country"):
        assert_meets_bounds(fit[country], rows["year"].to_numpy(), rows["lifeExp"].to_numpy(), 2)
