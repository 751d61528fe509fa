"""One series, from arrays: fitting and evaluating."""

import operator
import warnings
from importlib.metadata import version

import numpy as np
import pandas as pd
import polars as pl
import polars_ds
import statsmodels.api as sm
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
from numpy.polynomial import Polynomial
from oracle import ExactFit
from sklearn.linear_model import LinearRegression
from sklearn.preprocessing import PolynomialFeatures

import polylsq as pls

LARGE_ROW_COUNT = 10_000_000
HEADLINE_NAMES = ("polylsq", "numpy.polyfit", "polars-ds", "Polars power sums")


def generate_parabola(n, seed=0):
    """x, y and weights, then their distinct rows.

    Above 10,000 rows the same rows are repeated and shuffled. The exact solution is unchanged,
    so the oracle only needs the distinct rows.
    """
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 10, min(n, 10_000))
    distinct = (x, 10 + 3 * x + x**2 + rng.normal(size=len(x)), rng.uniform(0.5, 2, len(x)))
    order = rng.permutation(n) % len(x)
    return [column[order] for column in distinct], distinct


def fit_with_polars_ds(frame, degree):
    powers = [(pl.col("x") ** k).alias(f"x{k}") for k in range(1, degree + 1)]
    # With its default tolerance, polars-ds returns no result from degree 5.
    regression = polars_ds.lin_reg(*powers, target="y", add_bias=True, singular_x_tol=0.0)
    coef = frame.select(regression).item()
    return np.roll(coef.to_numpy(), 1)


def fit_with_power_sums(frame, degree):
    """The normal equations in float64: the least arithmetic that any least-squares fit needs."""
    query = frame.lazy().with_columns(x1="x")
    for k in range(1, degree):  # twice as fast as one expression per power
        query = query.with_columns((pl.col(f"x{k}") * pl.col("x")).alias(f"x{k + 1}"))
    y, powers = pl.col("y"), [pl.col(f"x{k + 1}") for k in range(degree)]
    terms = [*powers, *(power * powers[-1] for power in powers), y, *(y * p for p in powers)]
    query = query.select(term.sum().alias(str(i)) for i, term in enumerate(terms))
    sums = np.array([len(frame), *query.collect(engine="streaming").row(0)])
    gram = sums[np.add.outer(range(degree + 1), range(degree + 1))]
    return np.linalg.solve(gram, sums[2 * degree + 1 :])


def fit_with_scikit_learn(x, y, degree):
    features = PolynomialFeatures(degree, include_bias=False).fit_transform(x[:, None])
    model = LinearRegression().fit(features, y)
    return np.append(model.intercept_, model.coef_)


def create_fit_calls(x, y, degree):
    frame = pl.DataFrame({"x": x, "y": y})
    return {
        "polylsq": lambda: pls.fit(x, y, degree).coef,
        "numpy.polyfit": lambda: np.polyfit(x, y, degree)[::-1],
        "Polynomial.fit": lambda: Polynomial.fit(x, y, degree).convert().coef,
        "statsmodels": lambda: sm.OLS(y, np.vander(x, degree + 1, True)).fit().params,
        "scikit-learn": lambda: fit_with_scikit_learn(x, y, degree),
        "polars-ds": lambda: fit_with_polars_ds(frame, degree),
        "Polars power sums": lambda: fit_with_power_sums(frame, degree),
    }


def print_fit_comparison(label, degree, calls, exact, select_series=lambda coef: coef):
    """Print a row of `print_headline`. `calls` starts with polylsq, and may omit later peers."""
    results = [select_series(call()) for call in calls]
    assert exact.count_ulps(results[0]).max() <= 1
    # Two alternating rounds, so that a drift in the machine's speed affects every call.
    rounds = [[measure_seconds(call, 1.0) for call in calls] for _ in range(2)]
    polylsq_time, *peer_times = np.min(rounds, axis=0)
    digits = [count_correct_digits(result, exact.coef) for result in results]
    times = [format_duration(polylsq_time), *(format_ratio(t / polylsq_time) for t in peer_times)]
    cells = list(map("{}, {:.1f}".format, times, digits, strict=True))
    print_row(label, degree, *cells, *[""] * (len(HEADLINE_NAMES) - len(cells)))


def print_headline():
    versions = ", ".join(f"{name} {version(name)}" for name in ("numpy", "polars", "polars-ds"))
    print_header(
        f"Time, or how many times longer a peer takes, and correct digits ({versions})",
        "input",
        "degree",
        *HEADLINE_NAMES,
    )
    (x, y, _), distinct = generate_parabola(LARGE_ROW_COUNT)
    with warnings.catch_warnings(action="ignore"):  # the baselines' rank warnings
        for degree in (1, 2, 5, 10):
            calls = operator.itemgetter(*HEADLINE_NAMES)(create_fit_calls(x, y, degree))
            print_fit_comparison(
                "10 million points", degree, calls, ExactFit(*distinct[:2], degree)
            )

    x = x[:100]
    y = (10 + 3 * x + x**2)[:, None] + np.random.default_rng(3).normal(size=(100, 100_000))
    calls = lambda: pls.fit(x, y, 2).coef, lambda: np.polyfit(x, y, 2)[::-1].T
    exact = ExactFit(x, y[:, -1], 2)
    print_fit_comparison("100 rows by 100,000 series", 2, calls, exact, operator.itemgetter(-1))


def compare_with_baselines():
    names = list(create_fit_calls(np.zeros(1), np.zeros(1), 1))
    print_header(
        "One fit: time, then how many times longer each peer takes", "points", "degree", *names
    )
    costs = []
    for n in (100, 10_000, LARGE_ROW_COUNT):
        (x, y, _), distinct = generate_parabola(n)
        for degree in (1, 2, 5, 10):
            exact, calls = ExactFit(*distinct[:2], degree), create_fit_calls(x, y, degree)
            results, peaks = zip(*map(measure_peak_megabytes, calls.values()), strict=True)
            assert exact.count_ulps(results[0]).max() <= 1
            polylsq_time, *baseline_times = (measure_seconds(call, 0.5) for call in calls.values())
            print_row(
                f"{n:,}",
                degree,
                format_duration(polylsq_time),
                *(format_ratio(time / polylsq_time) for time in baseline_times),
            )
            if n == LARGE_ROW_COUNT:
                digits = [count_correct_digits(result, exact.coef) for result in results]
                costs.append([degree, *map("{:.0f} MB, {:.1f}".format, peaks, digits, strict=True)])
    print_header(
        "At 10 million points: memory beyond the input, and correct digits", "degree", *names
    )
    for cost in costs:
        print_row(*cost)


def measure_input_types():
    (x, y, w), (distinct_x, distinct_y, distinct_w) = generate_parabola(LARGE_ROW_COUNT, seed=1)
    is_missing = np.isin(x, distinct_x[:100])
    y_with_nan, masked = np.where(is_missing, np.nan, y), np.ma.array(y, mask=is_missing)
    pairs, float32_columns = np.column_stack([x, y]), (x.astype("f4"), y.astype("f4"))
    order, exact_y = np.argsort(x), 10 + 3 * x
    inputs = {
        "weights": ((x, y), {"weights": w}, (distinct_x, distinct_y), {"weights": distinct_w}),
        "sigma per point": ((x, y), {"sigma": w}, (distinct_x, distinct_y), {"sigma": distinct_w}),
        "1% NaN": ((x, y_with_nan), {}, (distinct_x[100:], distinct_y[100:]), {}),
        "1% masked": ((x, masked), {}, (distinct_x[100:], distinct_y[100:]), {}),
        "sorted x": ((x[order], y[order]), {}, (distinct_x, distinct_y), {}),
        "strided": (pairs.T, {}, (distinct_x, distinct_y), {}),
        "float32": (
            float32_columns,
            {},
            [v.astype("f4").astype(float) for v in (distinct_x, distinct_y)],
            {},
        ),
        "pandas Series": ((pd.Series(x), pd.Series(y)), {}, (distinct_x, distinct_y), {}),
        "no noise (two passes)": ((x, exact_y), {}, (distinct_x, 10 + 3 * distinct_x), {}),
    }
    degrees = (1, 2, 5, 10)
    print_header(
        "10 million points: time over the plain fit's", "input", *map("degree {}".format, degrees)
    )
    for name, (columns, options, distinct, distinct_options) in inputs.items():
        ratios = []
        for degree in degrees:

            def call(columns=columns, degree=degree, options=options):
                return pls.fit(*columns, degree, **options).coef

            np.testing.assert_allclose(
                call()[:2], ExactFit(*distinct, degree, **distinct_options).coef[:2], 3e-16
            )
            ratios.append(
                format_ratio(measure_time_ratio(call, lambda: pls.fit(x, y, degree).coef, 0.3))
            )
        print_row(name, *ratios)


def measure_evaluation():
    print_header("Evaluating a fit", "points", "degree", "polylsq", "numpy.polyval")
    for n in (100, 10_000, LARGE_ROW_COUNT):
        (x, y, _), _ = generate_parabola(n)
        for degree in (1, 2, 5, 10):
            fit = pls.fit(x, y, degree)
            descending = fit.coef[::-1]
            np.testing.assert_allclose(fit(x), np.polyval(descending, x), rtol=1e-9)
            polylsq_time = measure_seconds(lambda fit=fit, x=x: fit(x), 0.3)
            baseline_time = measure_seconds(lambda c=descending, x=x: np.polyval(c, x), 0.3)
            print_row(
                f"{n:,}",
                degree,
                format_duration(polylsq_time),
                format_ratio(baseline_time / polylsq_time),
            )


def measure_scaling():
    print_header("Growth, at degree 2", "points", "time per point", "memory beyond the input")
    for n in (LARGE_ROW_COUNT // 10, LARGE_ROW_COUNT, LARGE_ROW_COUNT * 10):
        (x, y, _), distinct = generate_parabola(n)
        fit, peak = measure_peak_megabytes(lambda x=x, y=y: pls.fit(x, y, 2))
        assert ExactFit(*distinct[:2], 2).count_ulps(fit.coef).max() <= 1
        time = measure_seconds(lambda x=x, y=y: pls.fit(x, y, 2), 0.5)
        print_row(f"{n:,}", f"{time / n * 1e9:.2f} ns", f"{peak:.1f} MB")


def main():
    warnings.simplefilter("ignore")  # the baselines' rank warnings
    pls.fit(*generate_parabola(100_000)[0][:2], 2)(0)  # loading the kernels is timed in `startup`
    print_headline()
    compare_with_baselines()
    measure_input_types()
    measure_evaluation()
    measure_scaling()
