"""Batches of series, groups, data frames and dates."""

import itertools
import operator

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import polars_ds
import xarray as xr
from harness import (
    count_correct_digits,
    format_duration,
    format_ratio,
    measure_peak_megabytes,
    measure_seconds,
    measure_time_ratio,
    print_header,
    print_row,
)
from oracle import ExactFit

import polylsq as pls

ROW_COUNT = 5_000_000
POWER_SUM_COLUMNS = f"Polars {pl.__version__} power sums", "correct digits: polylsq and power sums"


def assert_within_one_ulp(actual, x, y, degree):
    assert ExactFit(x, y, degree).count_ulps(actual).max() <= 1


def measure_batches():
    print_header(
        "Many series, at degree 2", "samples by series", "y", "polylsq", "peer", "longer", "memory"
    )
    rng = np.random.default_rng(3)
    for n, count in ((100, 100), (100, 100_000), (100, 1_000_000), (10_000, 1_000)):
        x = np.sort(rng.uniform(0, 10, n))
        y = (x**2)[:, None] + rng.normal(size=(n, count))
        cases = {"C order": y}
        if count == 100_000:
            y_with_nan = np.where(rng.random(y.shape) < 0.05, np.nan, y)
            cases |= {
                "Fortran order": np.asfortranarray(y),
                "float32": y.astype("f4"),
                "5% NaN": y_with_nan,
            }
        for name, values in cases.items():
            baseline_name, run_baseline = "numpy.polyfit", lambda x=x, v=values: np.polyfit(x, v, 2)
            run_polylsq = lambda x=x, v=values: pls.fit(x, v, 2).coef
            if name == "5% NaN":
                cube = xr.DataArray(values, {"t": x}, ("t", "pixel"))
                baseline_name = "xarray"
                run_baseline = lambda c=cube: c.polyfit("t", 2).polyfit_coefficients.data
                run_polylsq = lambda c=cube: pls.fit("t", c, 2).coef
            coef, peak = measure_peak_megabytes(run_polylsq)
            assert_within_one_ulp(coef[-1], x, values[:, -1].astype(float), 2)
            np.testing.assert_allclose(coef, run_baseline()[::-1].T, atol=1e-5)
            time = measure_seconds(run_polylsq)
            print_row(
                f"{n:,} by {count:,}",
                name,
                format_duration(time),
                baseline_name,
                format_ratio(measure_seconds(run_baseline) / time),
                f"{peak:.0f} MB",
            )


KEY_EXPRESSIONS = {
    "integers": pl.col("key"),
    "text": pl.format("device-{}", "key"),
    "random text": pl.format("{}-{}", pl.col("key").hash(1), pl.col("key").hash(2)),  # 40 bytes
}


def generate_grouped_frame(rows, group_count, key_kind="integers"):
    rng = np.random.default_rng(group_count)
    key, x = rng.permutation(rows) % group_count, rng.uniform(0, 10, rows)
    frame = pl.DataFrame({"key": key, "x": x, "y": key % 7 + x**2 + rng.normal(size=rows)})
    return frame.with_columns(key=KEY_EXPRESSIONS[key_kind]).rechunk()


def fit_power_sums(frame, degree):
    """Solve the float64 normal equations of each group, from sums that Polars computes."""
    powers = [pl.lit(1.0), *itertools.accumulate([pl.col("x")] * 2 * degree, operator.mul)]
    terms = [*powers[1:], pl.col("y"), *(power * pl.col("y") for power in powers[1 : degree + 1])]
    columns = {f"term {index}": term for index, term in enumerate(terms)}
    query = frame.lazy().select("key", **columns).group_by("key")
    table = query.agg(pl.len(), pl.col(*columns).sum()).collect()
    sums = table.drop("key").to_numpy().T
    # Gaussian elimination across all groups at once is faster than `numpy.linalg.solve`.
    size = degree + 1
    rows = [sums[[*range(i, i + size), 2 * degree + 1 + i]] for i in range(size)]
    for i in range(size):
        rows[i] /= rows[i][i].copy()
        for j in set(range(size)) - {i}:
            rows[j] -= rows[j][i] * rows[i]
    return table["key"], np.column_stack([row[-1] for row in rows])


def measure_power_sums(frame, degree, coef, time):
    """The peer's time ratio, and the correct digits of polylsq and the peer in a sample."""
    keys, peer_coef = fit_power_sums(frame, degree)
    order = keys.arg_sort().to_numpy()
    peer_coef = peer_coef[order]
    assert np.median(np.abs(peer_coef - coef)) < 1e-6
    # The oracle is too slow for many large groups.
    sample_keys = keys.gather(order[: 20 if len(frame) <= 1000 * len(keys) else 1])
    groups = frame.filter(pl.col("key").is_in(sample_keys.implode())).sort("key")
    exact = [
        ExactFit(group["x"].to_numpy(), group["y"].to_numpy(), degree).coef
        for group in groups.partition_by("key")
    ]
    digits = (count_correct_digits(c[: len(exact)], np.array(exact)) for c in (coef, peer_coef))
    ratio = measure_seconds(lambda: fit_power_sums(frame, degree)) / time
    return format_ratio(ratio), "{:.1f} and {:.1f}".format(*digits)


def measure_grouped_fit(frame, degree):
    """The coefficients and time of a grouped fit; a small first group is checked by the oracle."""
    fit = pls.fit("x", "y", degree, data=frame, by="key")
    rows = frame.filter(pl.col("key") == fit.keys[0])
    if len(rows) <= 10_000:
        assert_within_one_ulp(fit.coef[0], rows["x"].to_numpy(), rows["y"].to_numpy(), degree)
    return fit.coef, measure_seconds(lambda: pls.fit("x", "y", degree, data=frame, by="key").coef)


def measure_grouped_parabolas():
    print_header(
        "5 million shuffled rows in groups, at degree 2",
        "groups",
        "polylsq",
        f"polars-ds {polars_ds.__version__}",
        f"pandas {pd.__version__} `groupby.apply`",
        *POWER_SUM_COLUMNS,
    )
    for group_count in (10, 100_000, 1_000_000):
        frame = generate_grouped_frame(ROW_COUNT, group_count)
        coef, time = measure_grouped_fit(frame, 2)
        terms = (pl.col("x"), (pl.col("x") ** 2).alias("x2"))
        regression = polars_ds.lin_reg(*terms, target="y", add_bias=True, singular_x_tol=0.0)
        query = frame.lazy().group_by("key").agg(regression.alias("coef"))
        actual = np.roll(query.sort("key").collect()["coef"].list.to_array(3).to_numpy(), 1, 1)
        assert np.median(np.abs(actual - coef)) < 1e-8
        cells = [format_ratio(measure_seconds(query.collect) / time), "not run"]
        if group_count <= 100_000:
            grouped = frame.to_pandas().groupby("key")
            results = []
            apply = lambda g=grouped, r=results: r.append(
                g.apply(lambda group: np.polyfit(group.x, group.y, 2))
            )
            cells[1] = format_ratio(measure_seconds(apply) / time)
            np.testing.assert_allclose(np.stack(results[0])[:, ::-1], coef, atol=1e-9)
        cells += measure_power_sums(frame, 2, coef, time)
        print_row(f"{group_count:,}", format_duration(time), *cells)


def measure_grouped_lines(title, cases):
    print_header(
        title,
        "rows",
        "groups",
        "keys",
        "polylsq",
        f"DuckDB {duckdb.__version__}",
        *POWER_SUM_COLUMNS,
    )
    for row_count, group_count, key_kind in cases:
        frame = generate_grouped_frame(row_count, group_count, key_kind)
        coef, time = measure_grouped_fit(frame, 1)
        with duckdb.connect() as database:
            database.execute("set enable_progress_bar = false")
            # DuckDB is fastest on its native storage.
            database.from_arrow(frame.to_arrow()).create("samples")
            query = "select key, regr_intercept(y, x), regr_slope(y, x) from samples group by key"
            actual = database.sql(query).pl().sort("key").drop("key").to_numpy()
            np.testing.assert_allclose(actual, coef, rtol=1e-7, atol=1e-7)
            baseline_time = measure_seconds(lambda d=database, q=query: d.sql(q).to_arrow_table())
        print_row(
            f"{row_count:,}",
            f"{group_count:,}",
            key_kind,
            format_duration(time),
            format_ratio(baseline_time / time),
            *measure_power_sums(frame, 1, coef, time),
        )


def measure_frames_and_dates():
    sizes = (100, 10_000, 10_000_000)
    print_header(
        "Frames and dates, at degree 2: time over that for float arrays",
        "input",
        *map("{:,} rows".format, sizes),
    )
    ratios = {}
    for n in sizes:
        rng = np.random.default_rng(n)
        ticks = np.cumsum(rng.integers(1, 10**6, n))
        x = (ticks - ticks[0]) / 1e6
        y, dates = np.sqrt(x) + rng.normal(size=n), np.datetime64("2024-01-01", "us") + ticks
        frame = pl.DataFrame({"x": x, "y": y, "date": dates})
        in_pandas = frame.to_pandas()
        frames = {
            "Polars": frame,
            "Polars, in chunks": pl.concat(frame.iter_slices(120_000), rechunk=False),
            "pandas": in_pandas,
            "pandas, nullable": in_pandas.astype({"x": "Float64", "y": "Float64"}),
            "Arrow": frame.to_arrow(),
        }
        zoned = in_pandas.assign(date=pd.DatetimeIndex(dates, tz="UTC").tz_convert("Asia/Tokyo"))
        calls = {name: ("x", "y", data) for name, data in frames.items()} | {
            "NumPy dates": (dates, y, None),
            "Polars dates": ("date", "y", frame),
            "pandas dates with a zone": ("date", "y", zoned),
        }
        fit_arrays = lambda: pls.fit(x, y, 2).coef
        for name, (xs, ys, data) in calls.items():
            call = lambda xs=xs, ys=ys, data=data: pls.fit(xs, ys, 2, data=data).coef
            np.testing.assert_allclose(call(), fit_arrays(), 1e-12)
            ratios.setdefault(name, []).append(
                format_ratio(measure_time_ratio(call, fit_arrays, 0.3))
            )
    for name, cells in ratios.items():
        print_row(name, *cells)


def measure_residuals():
    print_header("Residuals of every series, at degree 2", "input", "polylsq", "NumPy from `coef`")
    frame = generate_grouped_frame(ROW_COUNT, 100_000)
    key, x, y = (column.to_numpy() for column in frame)
    fit, t, cube = pls.fit(x, y, 2, by=key), x[:100], y.reshape(100, -1)
    batch = pls.fit(t, cube, 2)
    polyval = np.polynomial.polynomial.polyval
    for name, run_polylsq, run_baseline in (
        (
            "5 million rows in 100,000 groups",
            lambda: fit.residuals(x, y, by=key),
            lambda: y - polyval(x, fit.coef[key].T, False),
        ),
        (
            "100 by 50,000",
            lambda: batch.residuals(t, cube),
            lambda: cube - polyval(t[:, None], batch.coef.T, False),
        ),
    ):
        np.testing.assert_allclose(run_polylsq(), run_baseline(), atol=1e-9)
        time = measure_seconds(run_polylsq)
        print_row(name, format_duration(time), format_ratio(measure_seconds(run_baseline) / time))


def print_headline():
    cases = [
        (10_000, 100, "text"),
        (ROW_COUNT, 100_000, "integers"),
        (ROW_COUNT, 1_000_000, "integers"),
        (ROW_COUNT, 1_000_000, "text"),
        (ROW_COUNT, 1_000_000, "random text"),
    ]
    measure_grouped_lines("Shuffled rows in groups, at degree 1", cases)


def main():
    print_headline()
    measure_batches()
    measure_grouped_parabolas()
    cases = [
        (10_000, 100, "integers"),
        (ROW_COUNT, 10, "integers"),
        (ROW_COUNT, 10, "text"),
        (ROW_COUNT, 100_000, "text"),
        (10 * ROW_COUNT, 100_000, "integers"),
    ]
    measure_grouped_lines("Other sizes of groups, at degree 1", cases)
    measure_frames_and_dates()
    measure_residuals()
