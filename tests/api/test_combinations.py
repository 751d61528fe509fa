"""Every option of `fit`, with every kind of input, agrees with the fit of plain arrays.

The only other permitted outcome is an error listed here. Each option must change the result, so an
ignored option fails. The accuracy tests compare the array fit with the exact oracle.
"""

import itertools
import json
import threading

import dask
import dask.array as da
import dask.dataframe as dd
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from click.testing import CliRunner
from numpy.testing import assert_allclose

import polylsq as pls
from polylsq.cli import app

RNG = np.random.default_rng(0)
X = RNG.permutation(np.arange(1.0, 90))[:48]
Y = -3 + 0.3 * X + 0.004 * X**2 + RNG.normal(0, 0.5, 48)
Y[[7, 11, 20]] = Y[7] + 6, np.nan, 12.5  # an outlier, a NaN and a missing-value code
AT = [5, 33]

OPTIONS = {
    "none": {},
    "degree": {"degree": 1},
    "auto": {"degree": "auto"},
    "max_degree": {"degree": "auto", "max_degree": 1},
    "sigma": {"sigma": 0.7},
    "sigmas": {"sigma": RNG.uniform(0.3, 1, 48)},
    "weights": {"weights": np.r_[0, RNG.uniform(0.3, 3, 47)]},
    "1/x": {"weights": "1/x"},
    "1/x^2": {"weights": "1/x^2"},
    "origin": {"origin": 10},
    "unit": {"unit": 4},
    "epoch": {"epoch": "ms"},
    "missing": {"missing": "raise"},
    "missing_values": {"missing_values": 12.5},
    "x_range": {"x_range": (10, 70)},
    "axis": {"axis": 1},
    "powers": {"degree": "auto", "powers": [0, 2]},
    "through": {"through": (2, -2)},
    "huber": {"loss": "huber"},
    "bisquare": {"loss": "bisquare"},
    "hc3": {"errors": "hc3"},
    "hac": {"errors": "hac"},
    "ar1": {"errors": "ar1"},
    "auto errors": {"errors": "auto"},
    "lags": {"errors": "hac", "lags": 7},
    "fractions": {"fractions": 0.5},
    "bound": {"sigma": 0.7, "bound": 1e-5},
    "threads": {"threads": 1},
}
# The option set that each option is compared with. The default is "none".
BASELINES = {"max_degree": "auto", "powers": "auto", "lags": "hac", "bound": "sigma"}
# An automatic degree implies errors="auto", which chooses AR(1) for the residuals of a line.
IMPLIED = {"auto": ["auto errors"], "max_degree": ["auto errors", "ar1"]}
ROBUST, HAC, FRACTIONAL = ["huber", "bisquare"], ["hac", "lags"], ["fractions", "bound"]
SECOND_PASS = [*ROBUST, *HAC, "hc3"]
NOISE_MODELS = ["ar1", "auto errors"]


@pytest.fixture(autouse=True)
def synchronous_dask():
    with dask.config.set(scheduler="synchronous"):
        yield


# A layout converts the columns (x, y, and per-row sigma or weights) to arguments of `fit`.
def create_array_layout(convert, **fixed):
    return lambda columns: {name: convert(v) for name, v in columns.items()} | fixed


def create_table_layout(frame, **fixed):
    return lambda columns: {name: name for name in columns} | {"data": frame(columns)} | fixed


def create_grouped_layout(frame):
    """Interleave the rows, as group 1, with the rows of group 0."""

    def build_frame(columns):
        combined = {name: prepend_series(v).ravel() for name, v in columns.items()}
        return frame(combined | {"x": columns["x"].repeat(2), "key": np.tile([0, 1], len(X))})

    return create_table_layout(build_frame, by="key")


def prepend_series(values):
    """Return a batch of two series, with `values` as series 1."""
    return np.c_[np.roll(values, 3), values]


def to_masked_array(values):
    return np.ma.array(np.nan_to_num(values), mask=np.isnan(values))


def to_data_array(values):
    return xr.DataArray(prepend_series(values).T, {"t": X}, ("series", "t"))


def to_dask_frame(columns):
    return dd.from_pandas(pd.DataFrame(columns), npartitions=3)


def write_csv(columns):
    pl.DataFrame(columns, nan_to_null=True).write_csv("rows.csv")
    return "rows.csv"


def write_parquet(columns):
    pl.DataFrame(columns).write_parquet("rows.parquet")
    return "rows.parquet"


def split_rows(columns, *indices):
    bounds = itertools.pairwise([0, *indices, None])
    return [{name: v[start:stop] for name, v in columns.items()} for start, stop in bounds]


# An entry point computes a fit from the layout's arguments and the other options.
def fit_directly(arguments):
    return pls.fit(**arguments)


def fit_and_reload(arguments):
    pls.fit(**arguments).save("fit.polylsq")
    return pls.load("fit.polylsq")


def fit_merged_moments(arguments):
    columns, _ = split_options(arguments)
    return sum(pls.moments(**arguments | part) for part in split_rows(columns, 2, 30)).fit()


def fit_dates(arguments):
    """Fit with x, and every option that is an x position, converted from Unix seconds to dates."""
    dated = {"origin": 0} | arguments
    dated["x"], dated["origin"] = as_dates(dated["x"]), as_dates(dated["origin"])
    if "x_range" in dated:
        dated["x_range"] = as_dates(dated["x_range"])
    if "through" in dated:
        dated["through"] = as_dates(dated["through"][0]), dated["through"][1]
    if "unit" in dated:
        dated["unit"] = f"{dated['unit']}s"
    if "epoch" in dated:
        dated["x"], dated["origin"] = X.astype("M8[ms]"), None
    return pls.fit(**dated)


def as_dates(seconds):
    return np.asarray(seconds).astype("M8[s]")[()]


def fit_with_cli(arguments):
    flags = [arguments.pop("data"), "--json", "--at=5,33"]
    for name, value in arguments.items():
        text = ",".join(map(str, np.ravel(value)))
        name = "sigma_column" if text == "sigma" else name
        flags += [f"-{name}" if name in "xy" else f"--{name.replace('_', '-')}", text]
    result = CliRunner().invoke(app, ["fit", *flags], catch_exceptions=False)
    if result.exit_code:
        raise ValueError(result.stderr)
    return json.loads(result.stdout)


INPUT_KINDS = {  # layout, entry point, index of the series under test
    "arrays": (dict, fit_directly, None),
    "lists": (create_array_layout(np.ndarray.tolist), fit_directly, None),
    "masked": (create_array_layout(to_masked_array), fit_directly, None),
    "batch": (create_array_layout(prepend_series, x=X), fit_directly, 1),
    "batch by rows": (
        create_array_layout(lambda v: prepend_series(v).T, x=X, axis=1),
        fit_directly,
        1,
    ),
    "xarray": (create_array_layout(to_data_array, x="t"), fit_directly, 1),
    "pandas": (create_table_layout(pd.DataFrame), fit_directly, None),
    "Polars": (create_table_layout(pl.DataFrame), fit_directly, None),
    "Arrow": (create_table_layout(pa.table), fit_directly, None),
    "groups": (create_grouped_layout(pl.DataFrame), fit_directly, 1),
    "dates": (dict, fit_dates, None),
    "CSV": (create_table_layout(write_csv), fit_directly, None),
    "Parquet groups": (create_grouped_layout(write_parquet), fit_directly, 1),
    "two files": (
        create_table_layout(
            lambda c: [write_csv(split_rows(c, 20)[0]), write_parquet(split_rows(c, 20)[1])]
        ),
        fit_directly,
        None,
    ),
    "command line": (create_table_layout(write_csv), fit_with_cli, None),
    "Dask array": (create_array_layout(lambda v: da.from_array(v, 20)), fit_directly, None),
    "Dask xarray": (
        create_array_layout(lambda v: to_data_array(v).chunk(t=20), x="t"),
        fit_directly,
        1,
    ),
    "Dask groups": (create_grouped_layout(to_dask_frame), fit_directly, 1),
    "parts": (dict, fit_merged_moments, None),
    "saved": (dict, fit_and_reload, None),
    "saved groups": (create_grouped_layout(pd.DataFrame), fit_and_reload, 1),
}
DASK = ["Dask array", "Dask xarray", "Dask groups"]
AXIS_1_KINDS = ["batch by rows", "xarray", "Dask xarray"]

INVALID_INPUTS = [  # options, input kinds, message pattern; the first match applies
    (["missing"], INPUT_KINDS, "y is missing; fill it in"),
    (["axis"], ["batch"], "choose another axis"),
    (["axis"], ["command line"], "No such option"),
    (["axis"], INPUT_KINDS.keys() - AXIS_1_KINDS, "axis must be from -1 to 0"),
    (["1/x", "1/x^2"], ["dates"], "needs plain numbers as x"),
    ([*SECOND_PASS, *NOISE_MODELS], ["parts"], "no moments to merge"),
    ([*ROBUST, *HAC], DASK, "within one Dask chunk"),
    (["threads"], DASK, "not used by Dask's scheduler"),
]
INVALID_PAIRS = [
    (["sigma", "sigmas", "bound"], ["weights", "1/x", "1/x^2"], "not both"),
    (["epoch"], ["1/x", "1/x^2"], "needs plain numbers as x"),
    (["powers"], ["max_degree"], "excludes degree and powers"),
    (["powers"], ["through"], "requires degree, not powers"),
    (ROBUST, [*HAC, "hc3", *NOISE_MODELS], "loss or errors, not both"),
    (FRACTIONAL, [*SECOND_PASS, *NOISE_MODELS], "requires plain least squares"),
    (FRACTIONAL, ["powers"], "give degree, not powers"),
    (FRACTIONAL, ["through"], "off the points of through"),
    (FRACTIONAL, ["auto", "max_degree"], "give the degree"),
]
INVALID_MEMBERS = [  # members, options or input kinds, message pattern
    (["diagnose"], FRACTIONAL, "assumes an integer degree"),
    (["diagnose"], DASK, "within one Dask chunk"),
    (["degrees"], [*SECOND_PASS, *NOISE_MODELS], "assume plain least squares"),
    (["moments"], [*SECOND_PASS, *NOISE_MODELS], "no moments to merge"),
]


def find_error_message(table, first, second):
    return next((message for a, b, message in table if first in a and second in b), None)


def split_options(options):
    """Split `options` into per-row arrays and all other options."""
    columns = {name: v for name, v in options.items() if isinstance(v, np.ndarray)}
    return columns, {name: v for name, v in options.items() if name not in columns}


def fit_input(kind, options):
    """Return the fit and the data arguments that the layout produced."""
    layout, entry_point, _ = INPUT_KINDS[kind]
    columns, other_options = split_options({"x": X, "y": Y, "degree": 3} | options)
    rows = layout(columns)
    return entry_point(other_options | rows), rows


def collect_results(kind, options):
    """Return every result that an option can affect, as one vector."""
    f, series = fit_input(kind, options)[0], INPUT_KINDS[kind][2]
    names = ("coef", "stderr", "n", "n_dropped", "dof", "ssr", "sigma", "r2")
    if kind == "command line":
        return np.hstack([*map(f.get, names), f["predict"]["value"], f["predict"]["low"]])
    f = f if series is None else f[series]
    estimate = f.predict(as_dates(AT) if kind == "dates" and "epoch" not in options else AT)
    return np.hstack([*(getattr(f, name) for name in names), estimate.value, estimate.low])


def assert_agree(actual, expected):
    # Rows may be summed in another order, and a robust fit keeps 12 digits.
    assert_allclose(actual, expected, rtol=1e-10)


def assert_differ(actual, other):
    assert actual.shape != other.shape or not np.allclose(actual, other, rtol=1e-6, atol=0)


@pytest.mark.parametrize("option", sorted(OPTIONS.keys() - {"none", "missing", "axis", "threads"}))
def test_each_option_changes_result(option):
    """The excluded options are covered by the error tables and by the single-thread test."""
    without = OPTIONS[BASELINES.get(option, "none")]
    assert_differ(collect_results("arrays", OPTIONS[option]), collect_results("arrays", without))


@pytest.mark.parametrize("kind", INPUT_KINDS)
@pytest.mark.parametrize("option", OPTIONS)
def test_each_option_with_each_input_kind(option, kind):
    if message := find_error_message(INVALID_INPUTS, option, kind):
        with pytest.raises(ValueError, match=message):
            collect_results(kind, OPTIONS[option])
    else:
        plain = {} if option == "axis" else OPTIONS[option]
        if kind == "parts":  # moments have no residuals from which to select a noise model
            plain = plain | {"errors": "classical"}
        assert_agree(collect_results(kind, OPTIONS[option]), collect_results("arrays", plain))


PAIRS = [
    (a, b)
    for a, b in itertools.combinations(sorted(OPTIONS.keys() - {"none", "missing", "axis"}), 2)
    if OPTIONS[a].keys().isdisjoint(OPTIONS[b]) and "threads" not in (a, b)
] + [("max_degree", "powers")]


@pytest.mark.parametrize(("a", "b"), PAIRS)
def test_both_options_of_pair_take_effect(a, b):
    combined = OPTIONS[a] | OPTIONS[b]
    if message := find_error_message(INVALID_PAIRS, a, b) or find_error_message(
        INVALID_PAIRS, b, a
    ):
        with pytest.raises(ValueError, match=message):
            collect_results("arrays", combined)
        return
    expected = collect_results("arrays", combined)
    assert_agree(collect_results("saved groups", combined), expected)
    for option, other in ((a, b), (b, a)):
        single_option_results = collect_results("arrays", OPTIONS[option])
        if other in IMPLIED.get(option, ()):
            assert_agree(expected, single_option_results)
            single_option_results = collect_results(
                "arrays", OPTIONS[option] | {"errors": "classical"}
            )
        assert_differ(expected, single_option_results)


def call_member(member, kind, options):
    """Return the output of the `Fit` member for the series under test."""
    (f, rows), series = fit_input(kind, options), INPUT_KINDS[kind][2]
    series_fit = f if series is None else f[series]
    noise = dict.fromkeys(split_options(options)[0], 0.5)  # sigma or weight of a new observation

    def select_series(*values):
        return np.hstack([v if series is None else v[series] for v in values])

    def select_row_values(values):
        values = np.asarray(values.T if kind == "xarray" else values, float)
        return values if series is None else values.reshape(-1, 2)[:, series]

    def stack_band(estimate):
        return select_series(estimate.value, estimate.stderr, estimate.low, estimate.high)

    def get_curve_endpoints(figure):
        """Return the first and last points of the plotted curve."""
        plt.close(figure)
        lines = [line for line in figure.axes[series or 0].lines if line.get_linestyle() == "-"]
        return max((line.get_xydata() for line in lines), key=len)[[0, -1]]

    return {
        "predict": lambda: stack_band(f.predict(AT, band="prediction", **noise)),
        "inverse": lambda: stack_band(f.inverse([10, 20], **noise)),
        "integral": lambda: stack_band(f.integral(*AT)),
        "roots": lambda: select_series(f.roots())[:1],
        "residuals": lambda: select_row_values(
            f.residuals(**{k: rows[k] for k in rows.keys() - noise})
        ),
        "diagnose": lambda: select_row_values(f.diagnose(**rows).studentized),
        "plot": lambda: get_curve_endpoints(f.plot(**rows)),
        "export": lambda: [*map(compile_export(series_fit), AT)],
        "table": lambda: [np.asarray(f.table()[name])[-1] for name in ("n", "coef2", "stderr2")],
        "degrees": lambda: np.asarray(series_fit.degrees()["bic"]),
        "moments": lambda: select_series(f.moments().fit()(AT)),
        "save": lambda: (
            f.save("again.polylsq") or stack_band(pls.load("again.polylsq").predict(AT))
        ),
    }[member]()


def compile_export(f):
    exec(f.export("python"), names := {})
    return names["curve"]


MEMBERS = ["predict", "inverse", "integral", "roots", "residuals", "diagnose", "export", "table"]
MEMBERS += ["degrees", "moments", "save", "plot"]
FITS = [
    ("auto", "batch"),
    ("sigmas", "xarray"),
    ("weights", "Parquet groups"),
    ("1/x^2", "Dask groups"),
    ("x_range", "Dask array"),
    ("missing_values", "CSV"),
    ("powers", "Arrow"),
    ("through", "parts"),
    ("bisquare", "groups"),
    ("hac", "saved groups"),
    ("hc3", "two files"),
    ("ar1", "Parquet groups"),
    ("auto errors", "saved groups"),
    ("fractions", "pandas"),
    ("bound", "saved"),
]


@pytest.mark.parametrize(("option", "kind"), FITS)
@pytest.mark.parametrize("member", MEMBERS)
def test_each_member_on_each_kind_of_fit(member, option, kind):
    if message := find_error_message(INVALID_MEMBERS, member, option) or find_error_message(
        INVALID_MEMBERS, member, kind
    ):
        with pytest.raises(ValueError, match=message):
            call_member(member, kind, OPTIONS[option])
    else:
        assert_agree(
            call_member(member, kind, OPTIONS[option]),
            call_member(member, "arrays", OPTIONS[option]),
        )


@pytest.mark.parametrize(
    "option", ["none", "through", "bound", "huber", "hc3", "hac", *NOISE_MODELS]
)
def test_threads_1_starts_no_thread(option, monkeypatch):
    x = np.linspace(0, 1, 600_000)
    monkeypatch.delattr(threading.Thread, "start")
    for by in (None, np.arange(len(x)) % 5000):
        f = pls.fit(x, np.sin(1e4 * x), 1, by=by, threads=1, **OPTIONS[option])
        assert np.sum(f.n) == len(x)
