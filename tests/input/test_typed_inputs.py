"""Labels, masks and dtypes that a conversion to a plain float64 array would lose."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import polylsq as pls
from polylsq._core.rows import is_kernel_array, to_kernel_array

STEPS = np.arange(10)
OFFSET = 1_700_000_000_000_000_000
LARGE_INTEGERS = OFFSET + STEPS
NOISY_Y = STEPS + np.sin(STEPS)
CALLS = {
    "fit": lambda x, y, **options: pls.fit(x, y, 1, **options).coef[1],
    "moments": lambda x, y, **options: pls.moments(x, y, 1, **options).fit().coef[1],
    "smooth": lambda x, y, **options: pls.smooth(x, y, 1, window=5, derivative=1, **options).value[
        -2
    ],
    "track": lambda x, y, **options: (
        pls.track(x, y, 1, window=5, **options).table()["state1"].to_numpy()[-2]
    ),
}
INT64_COLUMNS = {
    "int64": LARGE_INTEGERS,
    "uint64": LARGE_INTEGERS.astype(np.uint64),
    "list with NaN": [*LARGE_INTEGERS[:-1].tolist(), np.nan],
    "list with a float": [float(OFFSET), *LARGE_INTEGERS[1:].tolist()],
    "decimals": [Decimal(int(value)) for value in LARGE_INTEGERS],
    "nullable": pd.Series([*LARGE_INTEGERS[:-1].tolist(), None], dtype="Int64"),
    "polars": pl.Series([*LARGE_INTEGERS[:-1].tolist(), None]),
    "masked uint64": np.ma.masked_equal(
        np.array([*LARGE_INTEGERS[:-1].tolist(), 2**64 - 1], "u8"), 2**64 - 1
    ),
}
ABOVE_INT64 = [2**63 + step for step in range(10)]


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("kind", INT64_COLUMNS)
def test_large_integers_are_exact_in_x_and_raise_in_y(call, kind):
    assert CALLS[call](INT64_COLUMNS[kind], STEPS) == pytest.approx(1, rel=1e-12)
    with pytest.raises(pls.DataError, match="subtract an offset"):
        CALLS[call](STEPS, INT64_COLUMNS[kind])


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    "x",
    [
        np.array(ABOVE_INT64, "u8"),
        [*ABOVE_INT64[:-1], None],
        pl.Series(ABOVE_INT64, dtype=pl.Int128),
    ],
)
def test_x_above_int64_raises(call, x):
    with pytest.raises(pls.DataError, match="subtract an offset"):
        CALLS[call](x, STEPS)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("writer", ["write_csv", "write_parquet", "write_ndjson"])
def test_large_integers_in_files(call, writer, tmp_path):
    frame = pl.DataFrame(
        {"k": STEPS, "large": LARGE_INTEGERS, "wider": np.array(ABOVE_INT64, "u8")}
    )
    getattr(frame, writer)(path := tmp_path / "table")
    assert CALLS[call]("large", "k", data=path) == pytest.approx(1, rel=1e-12)
    for x, y in (("k", "large"), ("wider", "k")):
        with pytest.raises(pls.DataError, match="subtract an offset"):
            CALLS[call](x, y, data=path)


def test_large_integers_in_batches_groups_and_trackers():
    for y, by in (
        (pl.DataFrame({"a": NOISY_Y, "b": LARGE_INTEGERS}), None),
        (LARGE_INTEGERS, STEPS % 2),
    ):
        with pytest.raises(pls.DataError, match="subtract an offset"):
            pls.fit(STEPS, y, 1, by=by)
    with pytest.raises(pls.DataError, match="subtract an offset"):
        pls.Tracker(1, window=3).update(0, OFFSET + 1)


def test_large_integers_in_fit_methods_raise():
    fit = pls.fit(STEPS, OFFSET + 256 * STEPS, 1)
    for call in (lambda: fit.residuals(STEPS, LARGE_INTEGERS), lambda: fit.inverse(OFFSET + 128)):
        with pytest.raises(pls.DataError, match="subtract an offset"):
            call()


def test_fitted_values_of_a_batch_at_large_x():
    y = np.column_stack([STEPS, 2 * STEPS])
    assert pls.fit(LARGE_INTEGERS, y, 1).fitted(LARGE_INTEGERS).tolist() == y.tolist()


def test_data_arrays_with_unlabelled_y_need_equal_coordinates():
    x, sigma = (xr.DataArray(1 + STEPS, {"t": labels}, "t") for labels in (STEPS, STEPS[::-1]))
    with pytest.raises(pls.DataError, match="x and sigma have different indexes"):
        pls.fit(x, NOISY_Y, 1, sigma=sigma)


def test_large_integers_that_need_no_rounding_are_fitted():
    assert pls.fit(STEPS, 2**60 + 256 * STEPS, 1).coef[1] == 256
    y = np.append(STEPS[:-1], 2**63 - 1)
    assert pls.fit(STEPS, y, 1, missing_values=[2**63 - 1]).coef[1] == 1


@pytest.mark.parametrize("missing_values", [None, [-9]])
def test_float32_x_at_a_bound(missing_values):
    x, y = np.float32([0.1, 0.2, 0.3, 0.4, 0.7, 0]), NOISY_Y[:6]
    options = {"missing_values": missing_values}
    assert pls.fit(x, y, 1, x_range=(0.1, 0.3), **options).n == 3
    assert pls.fit(x, y, 0, x_range=(0.7, 1e300), **options).n == 1
    assert pls.fit(x, y, 1, x_range=(1e-300, 1), **options).n == 5
    smoothed = pls.smooth(x, y, 1, window=3, x_range=(0.1, 0.3), **options)
    assert np.isfinite(smoothed.value).sum() == 3


@pytest.mark.parametrize("character", np.typecodes["AllInteger"] + np.typecodes["Float"])
def test_every_dtype_converts_to_kernel_dtype(character):
    values, known = STEPS.astype(character), {np.dtype(name).char for name in ("f4", "f8", "i8")}
    assert to_kernel_array(values).dtype.char in known
    assert is_kernel_array(values) == (values.dtype.char in known)
    assert pls.fit(values, values, 1).coef.tolist() == [0, 1]


@pytest.mark.parametrize("create_frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_frames_are_aligned_by_column_name(create_frame):
    y, sigma = {"a": NOISY_Y, "b": NOISY_Y**2}, {"a": 1.0 + STEPS, "b": 10.0 - STEPS}
    expected = [pls.fit(STEPS, y[name], 1, sigma=sigma[name]).coef for name in y]
    for columns in (dict(reversed(sigma.items())), {f"{n}_error": sigma[n] for n in sigma}):
        actual = pls.fit(STEPS, create_frame(y), 1, sigma=create_frame(columns)).coef
        np.testing.assert_allclose(actual, expected, rtol=1e-14)
    with pytest.raises(pls.DataError, match="only some of y's column names"):
        pls.fit(STEPS, create_frame(y), 1, sigma=create_frame({"b": sigma["b"], "c": sigma["a"]}))


@pytest.mark.parametrize("convert", [pd.Series, xr.DataArray])
def test_points_and_their_noise_need_the_same_labels(convert):
    fit = pls.fit(STEPS, NOISY_Y, 1, sigma=1.0 + STEPS)
    at, other = convert(pd.Series([1.0, 2.0], [7, 8])), convert(pd.Series([1.0, 2.0], [8, 7]))
    expected = fit.predict([1, 2], band="prediction", sigma=[1, 2]).high
    assert fit.predict(at, band="prediction", sigma=at).high.tolist() == expected.tolist()
    for call in (
        lambda: fit.predict(at, band="prediction", sigma=other),
        lambda: fit.inverse(at, sigma=other),
        lambda: fit.inverse(at, sigma=1, replicates=other),
        lambda: fit.integral(at, other),
    ):
        with pytest.raises(pls.DataError, match="different indexes"):
            call()


def test_noise_per_series_needs_the_labels_of_the_batch():
    fit = pls.fit(STEPS, pd.DataFrame({"a": NOISY_Y, "b": -NOISY_Y}), 1, sigma=1.0 + STEPS)
    sigma = pd.Series({"a": 1.0, "b": 5.0})
    assert np.diff(fit.predict(3, band="prediction", sigma=sigma).stderr) > 0
    with pytest.raises(pls.DataError, match="not labelled like"):
        fit.predict(3, band="prediction", sigma=sigma[::-1])


@pytest.mark.parametrize(
    "through",
    [{0: 1, 2: 3}, pl.DataFrame({"x": [0, 2], "y": [1, 3]}), pd.Series({"y": 1, "x": 0})],
)
def test_labelled_through_raises(through):
    with pytest.raises(ValueError, match="not a dict, Series or frame"):
        pls.fit(STEPS, NOISY_Y, 3, through=through)


def test_a_list_of_rows_keeps_masks_and_checks_labels():
    row = np.ma.masked_equal([0, 1, 99, 3], 99)
    assert pls.fit(STEPS[:4], [row, [0, 2, 4, 6]], 1, axis=1).coef[:, 1].tolist() == [1, 2]
    assert pls.fit(STEPS[:4], [[row], [row]], 1, axis=2).n.tolist() == [[3], [3]]
    with pytest.raises(pls.DataError, match="different indexes"):
        pls.fit(STEPS, [pd.Series(NOISY_Y), pd.Series(NOISY_Y)[::-1]], 1, axis=1)


def test_a_zoned_xarray_coordinate_keeps_its_zone():
    times = pd.date_range("2024", periods=10, tz="Europe/Paris")
    array = xr.DataArray(2.0 * STEPS, {"time": times}, "time")
    for fit in (pls.fit("time", array, 1), pls.fit(array.time, array.values, 1)):
        np.testing.assert_allclose(fit(array.time), array, atol=1e-13)


def test_a_stacked_dimension_can_be_unstacked():
    coords = {"t": STEPS, "a": [1, 2], "b": list("xyz")}
    cube = xr.DataArray(np.random.default_rng(0).normal(size=(10, 2, 3)), coords, list(coords))
    stacked, plain = pls.fit("t", cube.stack(s=("b", "a")), 1), pls.fit("t", cube, 1)
    for call in (lambda f: f.to_xarray().coef, lambda f: f.fitted(cube.t)):
        expected = call(plain)
        xr.testing.assert_allclose(call(stacked).unstack("s").transpose(*expected.dims), expected)


def test_an_xarray_variable():
    x, y = xr.Variable("t", STEPS), xr.Variable("t", 2.0 * STEPS)
    fit = pls.fit(x, y, 1)
    assert fit.coef.tolist() == [0, 2]
    assert fit.fitted(x).values.tolist() == fit(x).tolist() == y.values.tolist()
