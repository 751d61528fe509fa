"""`smooth` with `at`, against direct fits to each point's window. Synthetic data."""

import datetime as dt

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import make_smoothing_spline

import polylsq as pls

RNG = np.random.default_rng(5)
X = RNG.uniform(0, 10, 90)
Y = np.sin(X) + RNG.normal(0, 0.1, 90)
Y[::11] = np.nan
WEIGHTS = RNG.uniform(0.5, 2, 90)
POINTS = np.concatenate([RNG.uniform(-1, 11, 40), X[:3], X[:2]])
METHODS = [
    {},
    {"sigma": 0.1, "process_noise": 0.5},
    {"window": 12},
    {"window": 13, "align": "trailing"},
    {"span": 2.5},
    {"span": 2.5, "align": "trailing"},
    {"window": "auto"},
    {"window_fraction": 0.3},
    {"kernel": "tricube"},
    {"kernel": "tricube", "window_fraction": 0.3},
    {"kernel": "epanechnikov", "span": 3},
    {"kernel": "tricube", "window": 20, "align": "trailing"},
]


def fit_window(rows, point, derivative, kernel=1.0):
    """The derivative of a quadratic at `point`, and its standard error for a sigma of WEIGHTS."""
    is_used = rows & ~np.isnan(Y)
    if is_used.sum() < 3:
        return np.nan, np.nan
    design = np.vander(X[is_used] - point, 3, increasing=True)
    root = (np.sqrt(kernel) / WEIGHTS)[is_used]
    hat = np.linalg.pinv(design * root[:, None])[derivative] * root
    return hat @ Y[is_used], np.linalg.norm(hat * WEIGHTS[is_used])


def select_window(point, window=None, span=None, align=None):
    if span and align:
        return (point - span < X) & (point >= X)
    if span:
        centre = np.clip(point, X.min() + span / 2, X.max() - span / 2)
        return abs(X - centre) <= span / 2 + 1e-12
    ranks = X.argsort().argsort()
    if align:
        end = np.count_nonzero(point >= X)
        return (end - window <= ranks) & (ranks < end)
    start = np.clip(ranks[abs(X - point).argmin()] - window // 2, 0, len(X) - window)
    return (start <= ranks) & (ranks < start + window)


@pytest.mark.parametrize("derivative", [0, 1])
@pytest.mark.parametrize("options", METHODS[2:6], ids=str)
def test_uniform_window_matches_direct_fit(options, derivative):
    result = pls.smooth(X, Y, at=POINTS, sigma=WEIGHTS, derivative=derivative, **options)
    expected = [fit_window(select_window(p, **options), p, derivative) for p in POINTS]
    assert_allclose(np.column_stack([result.value, result.stderr]), expected, rtol=1e-8)
    assert_array_equal(result.at, POINTS)


def test_tricube_window_matches_direct_fit():
    result = pls.smooth(X, Y, at=POINTS, sigma=WEIGHTS, kernel="tricube", window=25)
    for point, value, stderr in zip(POINTS, result.value, result.stderr, strict=True):
        distances = abs(X - point) / np.sort(abs(X - point)[~np.isnan(Y)])[24]
        expected = fit_window(distances < 1, point, 0, (1 - distances.clip(max=1) ** 3) ** 3)
        assert_allclose([value, stderr], expected, rtol=1e-8)


def test_kalman_smoother_matches_smoothing_spline():
    rows = [row for row in X.argsort() if not np.isnan(Y[row])]
    result = pls.smooth(X, Y, 1, sigma=0.1, process_noise=0.5, at=POINTS)
    is_inside = (X[rows[0]] <= POINTS) & (X[rows[-1]] >= POINTS)
    spline = make_smoothing_spline(X[rows], Y[rows], lam=0.1**2 / 0.5)
    assert_allclose(result.value[is_inside], spline(POINTS[is_inside]), atol=1e-7)
    assert_array_equal(result.extrapolated, ~is_inside)


@pytest.mark.parametrize("loss", ["squared", "bisquare"])
@pytest.mark.parametrize("options", METHODS, ids=str)
def test_points_at_rows_give_the_rows_results(options, loss):
    """Further points change neither those results nor an automatic choice."""
    x = X if "align" in options else X.round(1)  # trailing windows differ within a tie
    y = np.where(np.arange(90) == 30, 5, Y)
    expected = pls.smooth(x, y, loss=loss, **options)
    result = pls.smooth(x, y, loss=loss, at=np.concatenate([x, POINTS]), **options)
    for name in ("value", "stderr", "low"):
        assert_allclose(getattr(result, name)[:90], getattr(expected, name), 1e-8, 1e-10)
    assert_array_equal(result.status[:90], expected.status)
    for name in ("window", "sigma", "process_noise"):
        assert getattr(result, name) == getattr(expected, name)


def test_trailing_point_takes_the_last_tied_row():
    result = pls.smooth([0, 1, 1, 2], [1, 2, 4, 8], 0, window=2, align="trailing", at=[-1, 1, 1.9])
    assert_array_equal(result.value, [np.nan, 3, 3])
    assert result.status[0] == "too few points"


@pytest.mark.parametrize("options", [{}, {"window": 9}, {"window": "auto"}], ids=str)
def test_groups_and_batches_match_single_series(options):
    groups = np.arange(90) % 2
    y = np.column_stack([Y, X + RNG.normal(0, 1, 90), Y**2])
    result = pls.smooth(X, y.T, by=groups, axis=1, at=POINTS, **options)
    assert result.value.shape == (2, 3, len(POINTS))
    assert_array_equal(result.keys, [0, 1])
    for group, column in np.ndindex(2, 3):
        single = pls.smooth(X[groups == group], y[groups == group, column], at=POINTS, **options)
        assert_allclose(result.value[group, column], single.value, 1e-8)
        assert_array_equal(result.extrapolated[group, column], single.extrapolated)
        name = "window" if options else "process_noise"
        assert_allclose(getattr(result, name)[group, column], getattr(single, name), 1e-8)


@pytest.mark.parametrize("options", [{}, {"window": 9}, {"span": 3}], ids=str)
def test_series_with_their_own_x_share_the_points(options):
    x, y = X.reshape(45, 2), Y.reshape(45, 2)
    result = pls.smooth(x, y, at=POINTS, **options)
    for column in range(2):
        single = pls.smooth(x[:, column], y[:, column], at=POINTS, **options)
        assert_allclose(result.value[:, column], single.value, 1e-8)
    assert len(result.plot(pyplot=False).axes) == 2


@pytest.mark.parametrize("options", [{}, {"window": 9}, {"span": 3}, {"window": "auto"}], ids=str)
def test_failed_group_does_not_affect_others(options):
    x, y = np.r_[X, 1, 2, np.nan], np.r_[Y, 1, np.inf, 1]
    result = pls.smooth(x, y, by=[1] * 90 + [2, 2, 0], at=[2.0, 5.0], **options)
    assert result.status[:, 0].tolist() == ["too few points", "ok", "bad value"]
    assert_allclose(result.value[1], pls.smooth(X, Y, at=[2.0, 5.0], **options).value, 1e-9)


DAYS = np.arange(30)
DATES = np.datetime64("2024-01-01") + DAYS
UNIX = 1704067200 + 86400 * DAYS


@pytest.mark.parametrize(
    "options", [{}, {"window": 7}, {"window": 7, "align": "trailing"}], ids=str
)
@pytest.mark.parametrize(
    ("x", "keywords"),
    [
        (DAYS, {"at": [3, 4.5, 6]}),
        (DAYS + 2**60, {"at": np.array([3, 6]) + 2**60}),
        (DAYS.astype(np.float32), {"at": "3:6:1.5"}),
        (0.1, {"at": [0.3, 0.45, 0.6], "unit": 0.1}),
        (0.1, {"at": "0.3:0.6:0.15", "unit": 0.1}),
        ("2h", {"at": "6h:12h:3h", "unit": "2h"}),
        ("2h", {"at": "06:00:00:12:00:00:3h", "unit": "2h"}),
        (DATES, {"at": ["2024-01-04", "2024-01-05T12:00", "2024-01-07"], "unit": "day"}),
        (DATES, {"at": "2024-01-04T00:00:2024-01-07T01:00:36h", "unit": "day"}),
        (DATES.astype("M8[ns]"), {"at": DATES[[3, 6]], "unit": "day"}),
        (DATES, {"at": slice(DATES[3], dt.date(2024, 1, 7), dt.timedelta(1.5)), "unit": "day"}),
        (UNIX, {"at": "2024-01-04:2024-01-07:36h", "epoch": "s", "unit": "day"}),
        (UNIX * 1.0, {"at": "2024-01-04:2024-01-07:36h", "epoch": "s", "unit": "day"}),
        (UNIX, {"at": UNIX[3] + np.array([0, 1.5, 3]) * 86400, "epoch": "s", "unit": "day"}),
    ],
)
def test_every_kind_of_x_gives_the_same_result(x, keywords, options):
    y = np.sin(DAYS / 4) + Y[1:31] / 10
    result = pls.smooth(x, y, derivative=1, **keywords, **options)
    at = np.linspace(3, 6, len(result.value))
    expected = pls.smooth(DAYS * 1.0, y, derivative=1, at=at, **options)
    assert_allclose(result.value, expected.value, 1e-6)  # the tolerance of the likelihood search


def test_grid_is_inclusive_and_decimal():
    x, y = [0.07, 0.2, 0.3, 0.55, 0.7], [1, 2, 3, 4, 5]
    assert pls.smooth(x, y, window=3, at="::0.1").at.tolist() == [k / 10 for k in range(1, 8)]
    assert pls.smooth(x, y, window=3, at="-1::0.8").at.tolist() == [-1, -0.2, 0.6]
    assert pls.smooth(x, y, window=3, at="::0.1", x_range=(0.2, 0.6)).at[0] == 0.2


def test_scalar_and_empty_points():
    assert pls.smooth(X, Y, at=2.5).value == pls.smooth(X, Y, at=[2.5]).value[0]
    assert np.ndim(pls.smooth(X, Y, at=2.5).value) == 0
    assert pls.smooth(X, Y, window=9, at=[]).value.shape == (0,)
    assert pls.smooth("1h", Y, window=9, at="10:15:30").at == np.timedelta64(36930, "s")


def test_points_without_a_window_get_a_status():
    assert pls.smooth(X, Y, span=2, align="trailing", at=[50]).status[0] == "too few points"


@pytest.mark.parametrize(
    ("at", "message"),
    [
        ([1, np.nan], "at is missing or infinite at index 1"),
        (np.ones((2, 2)), r"shape is \(2, 2\)"),
        ("1:2", "grid START:STOP:STEP"),
        (["1:5:1", 7], "either points or a single grid"),
        ("1:2:", "has no step"),
        ("1:2:0", "the step of at must be positive"),
        ("2:1:1", "has 0 points"),
        ("::1e-12", "from 1 to 100,000,000"),
        ("::5min", "needs dates as x"),
        (DATES, "x holds numbers, but at has dates"),
    ],
)
def test_invalid_points_raise(at, message):
    with pytest.raises(ValueError, match=message):
        pls.smooth(X, Y, window=9, at=at)


@pytest.mark.parametrize(
    ("at", "message"),
    [
        ("2024-01-02T06:00Z:2024-01-09T06:00+02:00:1d", "give a zone to both or to neither"),
        ("2024-01-02T06:00Z::1d", "give a zone to both or to neither"),
        ("2024-01-02T06:00::0s", "the step of at must be positive"),
    ],
)
def test_invalid_grid_with_a_time_of_day_reports_the_cause(at, message):
    with pytest.raises(ValueError, match=message):
        pls.smooth(DATES, np.arange(len(DATES)), window=9, at=at)
