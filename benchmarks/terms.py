"""Several variables, images, covariates and seasonal terms."""

import json
import tempfile
import warnings
from importlib.metadata import version
from pathlib import Path

import numpy as np
import polars as pl
import polars_ds
import statsmodels.api as sm
from astropy.modeling import fitting, models
from harness import (
    COMMAND,
    format_duration,
    format_ratio,
    measure_process,
    measure_seconds,
    measure_working_megabytes,
    print_header,
    print_row,
)
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

import polylsq as pls

POINT_COUNT, IMAGE_SIDE, CUBE_SHAPE = 5_000_000, 2048, (480, 50_000)
COLUMNS = ("input", "polylsq", "memory", "peer", "times longer")
SEASONAL_OPTIONS = {"period": 12, "harmonics": 2}


def list_powers(degree):
    """The powers of two variables, in the order of `Fit.coef`."""
    return PolynomialFeatures(degree).fit(np.zeros((1, 2))).powers_.tolist()


def generate_points(count, variable_count=2):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (count, variable_count))
    return x, 1 + 2 * x[:, 0] - x[:, 1] + x[:, 0] * x[:, 1] + rng.normal(0, 0.1, count)


def generate_image(row_count, column_count):
    rows, columns = np.linspace(-1, 1, row_count)[:, None], np.linspace(-1, 1, column_count)
    image = np.random.default_rng(1).normal(0, 0.1, (row_count, column_count))
    image += 1 + rows * columns + columns**2
    return {"row": rows, "column": columns}, image


def generate_cube(time_count, cell_count):
    rng, months = np.random.default_rng(2), np.arange(float(time_count))
    cube = rng.normal(size=(time_count, cell_count))
    cube += (0.01 * months + np.sin(months * np.pi / 6))[:, None]
    cube[rng.random(cube.shape, np.float32) < 0.05] = np.nan
    return months, cube


def build_seasonal_design(months):
    phases = months * np.pi / 6
    sinusoids = [function(k * phases) for k in (1, 2) for function in (np.sin, np.cos)]
    return np.column_stack([np.ones(len(months)), months, *sinusoids])


def fit_with_polars_ds(frame, degree):
    features = []
    for i, j in list_powers(degree)[1:]:
        factors = [pl.col(name) ** power for name, power in (("a", i), ("b", j)) if power]
        product = factors[0] * factors[1] if len(factors) == 2 else factors[0]
        features.append(product.alias(f"x{i}_{j}"))
    regression = polars_ds.lin_reg(*features, target="y", add_bias=True, singular_x_tol=0.0)
    return np.roll(frame.select(regression).item().to_numpy(), 1)


def fit_with_scikit_learn(x, y, degree):
    pipeline = make_pipeline(PolynomialFeatures(degree, include_bias=False), LinearRegression())
    model = pipeline.fit(x, y)[-1]
    return np.append(model.intercept_, model.coef_)


def fit_with_astropy(rows, columns, image, degree):
    model = fitting.LinearLSQFitter()(models.Polynomial2D(degree), rows, columns, image)
    return np.array([getattr(model, f"c{i}_{j}").value for i, j in list_powers(degree)])


def fit_cells_with_lstsq(months, cube):
    design, coef = build_seasonal_design(months), np.empty((cube.shape[1], 6))
    for cell, series in enumerate(cube.T):
        is_present = ~np.isnan(series)
        coef[cell] = np.linalg.lstsq(design[is_present], series[is_present])[0]
    return coef


def print_comparison(label, call, peers):
    """Check that each peer agrees with `call` or its coefficients, and print a row for it."""
    result, megabytes = measure_working_megabytes(call)
    result, seconds = getattr(result, "coef", result), measure_seconds(call, 0.5)
    cells = [label, format_duration(seconds), f"{megabytes:.0f} MB"]
    for name, peer in peers.items():
        peer_results = []

        def run_peer(peer=peer, peer_results=peer_results):
            peer_results[:] = [peer()]

        peer_seconds = measure_seconds(run_peer, 0.3, max_seconds=1)
        np.testing.assert_allclose(result, peer_results[0], rtol=1e-7, atol=1e-9)
        print_row(*cells, name, format_ratio(peer_seconds / seconds))
        cells = [""] * len(cells)


def compare_points(count, degrees):
    x, y = generate_points(count)
    frame = pl.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": y})
    for degree in degrees:
        peers = {
            "polars-ds": lambda: fit_with_polars_ds(frame, degree),
            "scikit-learn": lambda: fit_with_scikit_learn(x, y, degree),
        }
        label = f"{count:,} points in two variables, degree {degree}"
        print_comparison(label, lambda: pls.fit(x, y, degree), peers)


def compare_image(side):
    coordinates, image = generate_image(side, side)
    masked = np.ma.masked_array(image, np.random.default_rng(3).random(image.shape) < 0.1)
    grids = [np.broadcast_to(values, image.shape).copy() for values in coordinates.values()]
    images = {f"{side} by {side} image, degree 4": image, "the same, 10% masked": masked}
    for label, values in images.items():
        print_comparison(
            label,
            lambda: pls.fit(coordinates, values, 4),
            {"astropy": lambda: fit_with_astropy(*grids, values, 4)},
        )


def compare_cube(time_count, cell_count):
    months, cube = generate_cube(time_count, cell_count)
    print_comparison(
        f"{time_count} times by {cell_count:,} cells, 5% NaN, a line and two harmonics",
        lambda: pls.fit(months, cube, 1, **SEASONAL_OPTIONS),
        {"a loop of numpy.linalg.lstsq": lambda: fit_cells_with_lstsq(months, cube)},
    )


def compare_seasonal_fit(row_count):
    months = np.arange(float(row_count))
    y = np.sin(months * np.pi / 6) + np.random.default_rng(4).normal(size=row_count)
    print_comparison(
        f"{row_count:,} rows, a line and two harmonics",
        lambda: pls.fit(months, y, 1, **SEASONAL_OPTIONS),
        {"statsmodels": lambda: sm.OLS(y, build_seasonal_design(months)).fit().params},
    )


def print_headline():
    names = ("polars-ds", "scikit-learn", "astropy", "numpy")
    versions = ", ".join(f"{name} {version(name)}" for name in names)
    print_header(f"Several inputs ({versions})", *COLUMNS)
    with warnings.catch_warnings(action="ignore"):  # the baselines' rank warnings
        compare_points(POINT_COUNT, (2, 3, 5))
        compare_image(IMAGE_SIDE)
        compare_cube(*CUBE_SHAPE)


def compare_small_inputs():
    print_header("Smaller inputs", *COLUMNS)
    for count in (100, 10_000):
        compare_points(count, (2,))
    compare_image(128)
    compare_cube(120, 100)
    for row_count in (100, 10_000, 1_000_000):
        compare_seasonal_fit(row_count)


def compare_frames():
    print_header("Frames of 1,000,000 rows", *COLUMNS)
    (x, y), rng = generate_points(1_000_000), np.random.default_rng(5)
    frame = pl.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": y})
    for name, data in (("Polars", frame), ("pandas", frame.to_pandas())):
        print_comparison(
            f"{name}, two variables, degree 3",
            lambda: pls.fit(["a", "b"], "y", 3, data=data),
            {"polars-ds": lambda: fit_with_polars_ds(frame, 3)},
        )
    for level_count in (5, 50, 400):
        sites = frame.with_columns(site=rng.integers(level_count, size=len(frame)).astype(str))
        a, b = (pl.col(name) - pl.col(name).mean().over("site") for name in ("a", "y"))
        print_comparison(
            f"the slope of a line, with a covariate of {level_count} levels",
            lambda: pls.fit("a", "y", 1, data=sites, covariates="site").coef[1],
            {"Polars, centred by level": lambda: sites.select(a.dot(b) / a.dot(a)).item()},
        )
    groups = frame.with_columns(key=rng.permutation(len(frame)) % 50_000)
    regression = polars_ds.lin_reg("a", "b", target="y", add_bias=True)
    query = groups.lazy().group_by("key").agg(regression).sort("key")
    print_comparison(
        "50,000 groups, a plane",
        lambda: pls.fit(["a", "b"], "y", 1, data=groups, by="key"),
        {"polars-ds": lambda: np.roll(query.collect()[:, 1].list.to_array(3).to_numpy(), 1, 1)},
    )
    with tempfile.TemporaryDirectory() as directory:
        frame.write_csv(path := Path(directory, "points.csv"))
        arguments = ["fit", path, "-x", "a", "-x", "b", "-y", "y", "-d", "3", "--json"]
        output, seconds, megabytes = measure_process([*COMMAND, *arguments], rounds=3)
    np.testing.assert_allclose(json.loads(output)["coef"], pls.fit(x, y, 3).coef, rtol=1e-15)
    label = "the command on a CSV file, whole process"
    print_row(label, format_duration(seconds), f"{megabytes:.0f} MB", "", "")


def compare_evaluation():
    print_header("Evaluating a fit", *COLUMNS)
    x, y = generate_points(1_000_000)
    fit, features = pls.fit(x, y, 3), PolynomialFeatures(3).fit(x[:1])
    print_comparison(
        "values at 1,000,000 points, degree 3",
        lambda: fit(x),
        {"scikit-learn": lambda: features.transform(x) @ fit.coef},
    )
    ols = sm.OLS(y, features.transform(x)).fit()
    print_comparison(
        "their standard errors",
        lambda: fit.predict(x).stderr,
        {"statsmodels": lambda: ols.get_prediction(features.transform(x)).se_mean},
    )
    coordinates, image = generate_image(IMAGE_SIDE, IMAGE_SIDE)
    background = pls.fit(coordinates, image, 4)
    names = (f"c{i}_{j}" for i, j in list_powers(4))
    model = models.Polynomial2D(4, **dict(zip(names, background.coef, strict=True)))
    print_comparison(
        f"residuals of a {IMAGE_SIDE} by {IMAGE_SIDE} image, degree 4",
        lambda: background.residuals(coordinates, image),
        {"astropy": lambda: image - model(*np.broadcast_arrays(*coordinates.values()))},
    )


def measure_scaling():
    print_header("Growth", "input", "values", "time per value", "memory")
    cases = {
        "points, degree 3": lambda scale: ((*generate_points(POINT_COUNT * scale), 3), {}),
        "image, degree 4": lambda scale: ((*generate_image(IMAGE_SIDE * scale, IMAGE_SIDE), 4), {}),
        "cube": lambda scale: ((*generate_cube(480, 20_000 * scale), 1), SEASONAL_OPTIONS),
    }
    for label, generate in cases.items():
        for scale in (1, 10):
            arguments, options = generate(scale)
            call, size = lambda: pls.fit(*arguments, **options), arguments[1].size
            megabytes, seconds = measure_working_megabytes(call)[1], measure_seconds(call, 0.3)
            print_row(label, f"{size:,}", f"{seconds / size * 1e9:.2f} ns", f"{megabytes:.0f} MB")


def main():
    warnings.simplefilter("ignore")  # the baselines' rank warnings
    print_headline()
    compare_small_inputs()
    compare_frames()
    compare_evaluation()
    measure_scaling()
