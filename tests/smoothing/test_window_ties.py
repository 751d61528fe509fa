"""A centred window gives tied rows one result, for any row order. Only the wages are real data."""

import io

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from window_reference import assert_exact, build_runs

import polylsq as pls
from polylsq._core.sequences import Window
from polylsq._regression.ordering import TASK_ROWS
from polylsq._smoothing import windows


def assert_one_result_per_key(keys, result):
    _, first_rows, indices = np.unique(keys, return_index=True, return_inverse=True)
    for values in (result.value, result.stderr, result.status):
        assert_array_equal(values, values[first_rows[indices]])


def test_window_covers_whole_ties():
    x, y = [0, 1, 1, 2, 3, 3, 3, 4, 5], 2.0 ** np.arange(9)
    edges = [(0, 3), (0, 4), (0, 4), (1, 7), (3, 8), (3, 8), (3, 8), (4, 9), (4, 9)]
    expected = [y[start:end].mean() for start, end in edges]
    assert_allclose(pls.smooth(x, y, 0, window=3).value, expected, rtol=1e-15)


@pytest.mark.parametrize("loss", ["squared", "bisquare"])
def test_one_wage_per_age(reference_data, loss):
    wages = pl.read_csv(reference_data / "real" / "Wage.csv").with_row_index("index")
    ordered = wages.sort("age", "wage")
    original, result = (
        pls.smooth("age", "wage", 1, window=300, loss=loss, data=rows) for rows in (wages, ordered)
    )
    assert_one_result_per_key(ordered["age"], result)
    assert_array_equal(result.value, original.value[ordered["index"]])


@pytest.mark.parametrize("loss", ["squared", "bisquare"])
@pytest.mark.parametrize("size", [{"window": 8}, {"window": 31}, {"span": 7}])
@pytest.mark.parametrize("seed", range(8))
def test_result_is_bit_identical_for_any_row_order(seed, size, loss, row_count=300):
    rng = np.random.default_rng(seed)
    x, keys = rng.integers(0, rng.choice([12, 60, 400]), row_count), rng.integers(0, 2, row_count)
    y = rng.standard_t(2, (row_count, 3)).round(rng.choice([0, 12])) + x[:, None] / 10
    y[rng.random(y.shape) < 0.1] = np.nan
    columns = [
        {},
        {"weights": rng.integers(0, 4, row_count) / 3},
        {"sigma": rng.uniform(1, 2, y.shape)},
        {"weights": rng.random(row_count), "by": keys},
    ][seed % 4]
    options = size | {"loss": loss, "derivative": seed % 3}
    if seed >= 4:
        x = np.datetime64("2026-01-01") + x
        options |= {"span": "7day"} if "span" in size else {}
    original = pls.smooth(x, y, 2, **columns, **options)
    assert_one_result_per_key(2 * x.astype(int) + columns.get("by", 0), original)
    assert np.isfinite(original.stderr).mean() > 0.3
    for order in (rng.permutation(row_count), np.lexsort((y[:, 0], x))):
        permuted_columns = {name: values[order] for name, values in columns.items()}
        permuted = pls.smooth(x[order], y[order], 2, **permuted_columns, **options)
        for name in ("value", "stderr", "low", "high", "status"):
            assert_array_equal(getattr(permuted, name), getattr(original, name)[order])


@pytest.mark.parametrize("loss", ["squared", "bisquare"])
def test_series_with_separate_x_are_independent(loss):
    rng = np.random.default_rng(1)
    x, y = rng.integers(0, 30, (200, 3)), rng.normal(size=(200, 3))
    single_series = pls.smooth(x[:, 2], y[:, 2], window=25, loss=loss)
    assert_allclose(
        pls.smooth(x, y, window=25, loss=loss).value[:, 2], single_series.value, atol=1e-12
    )


def test_command_line_ignores_row_order(run_cli):
    rng = np.random.default_rng(2)
    rows = pl.DataFrame({"x": rng.integers(0, 9, 60), "y": rng.normal(size=60)})
    outputs = []
    for frame in (rows, rows.sort("y")):
        frame.write_csv("rows.csv")
        output = run_cli("smooth rows.csv -x x -y y --window 15").stdout
        outputs.append(pl.read_csv(io.StringIO(output)).sort("y"))
    assert outputs[0].equals(outputs[1])
    assert outputs[0]["value"].n_unique() == 9


def test_ties_longer_than_a_task():
    rng = np.random.default_rng(3)
    x = np.repeat(np.arange(6.0), [3, TASK_ROWS + 5, 1, 2, 4, 1])
    runs = build_runs(x, rng.integers(0, 9, len(x)))
    assert_exact(runs, 1, Window(3), rows=[0, -7 % len(x), len(x) - 8, len(x) - 1])


def test_a_tie_is_refitted_once(monkeypatch):
    refit_windows, refit_counts = windows.kernels.refit_windows, []

    def count_and_refit(*arguments):
        refit_counts.append((arguments[9] == windows.INACCURATE).sum())
        return refit_windows(*arguments)

    monkeypatch.setattr(windows.kernels, "refit_windows", count_and_refit)
    x = np.repeat([0, 1e-13, 1, 1 + 1e-13], 500)
    result = pls.smooth(x, np.random.default_rng(4).normal(size=len(x)), 3, window=len(x))
    assert set(result.status) == {"ok"}
    assert refit_counts == [4]


@pytest.mark.parametrize("tie_size", [2, 10, 100])
@pytest.mark.parametrize("slope", [0, 100])
def test_robust_loss_ignores_spikes_among_ties(tie_size, slope):
    rng = np.random.default_rng(5)
    x = np.sort(rng.integers(0, 2000 // tie_size, 2000))
    y = slope * x + rng.normal(size=len(x)) + 1e4 * (rng.random(len(x)) < 0.05)
    result = pls.smooth(x, y, 1, window=101, loss="bisquare")
    assert np.sqrt(np.mean((result.value - slope * x) ** 2)) < 0.2  # twice the standard error


def test_robust_loss_keeps_rounded_readings_in_long_ties():
    x, y = np.arange(3000) // 100, 20 + 0.1 * (np.random.default_rng(6).random(3000) < 0.2)
    result = pls.smooth(x, y, window=301, loss="bisquare")
    assert result.value.mean() == pytest.approx(y.mean(), abs=0.004)
