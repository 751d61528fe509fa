"""Results on worker processes are bit-identical to local ones, even if a worker exits."""

import os

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from oracle import assert_meets_bounds

import polylsq as pls

RNG = np.random.default_rng(2)
X = 1.8e9 + RNG.uniform(0, 1e3, 600)
Y = np.cos(X / 300) + RNG.normal(0, 0.1, 600)


def test_moments_are_identical_on_every_scheduler(client):
    x = da.linspace(0, 1, 900_000, chunks=300_000)
    table = da.random.default_rng(1).normal(size=(5000, 12), chunks=(2500, 6))
    frame = dd.from_pandas(pd.DataFrame({"x": X, "y": Y, "z": -Y, "key": np.arange(600) % 7}), 10)

    def compute_record_bytes():
        all_moments = [
            pls.moments(x, da.sin(x), 3),
            pls.moments(x[:5000], table, 2),
            pls.moments("x", "y", 2, data=frame, by="key"),
            pls.moments("x", ["y", "z"], 2, data=frame),
        ]
        return [moments._equations.records.tobytes() for moments in all_moments]

    on_workers = compute_record_bytes()
    for scheduler in ("synchronous", "threads"):
        with dask.config.set(scheduler=scheduler):
            assert compute_record_bytes() == on_workers


def test_second_pass_residuals_and_errors_work_on_workers(client):
    x = np.arange(600.0)
    y = np.column_stack([Y, x / 10])
    lazy = da.from_array(y, (100, 1)).persist()
    fit = pls.fit(x, lazy, 1)
    assert_meets_bounds(fit[1], x, y[:, 1], 1)
    np.testing.assert_array_equal(fit.residuals(x, lazy).compute(), fit.residuals(x, y))
    with pytest.raises(pls.DataError, match=r"^row 450: x is inf"):
        pls.fit(np.where(x == 450, np.inf, x), lazy[:, 0], 1)


def test_worker_failure_does_not_change_result(client, tmp_path):
    marker_path, parent_pid = tmp_path / "died", os.getpid()

    def read_chunk(chunk, block_id=None):
        if block_id == (17,) and not marker_path.exists() and os.getpid() != parent_pid:
            marker_path.touch()
            os._exit(1)  # loses every partial sum on this worker
        return chunk

    y = da.from_array(Y, 20).map_blocks(read_chunk, meta=Y[:0])
    fit = pls.fit(X, y, 4)
    assert marker_path.exists()
    assert_meets_bounds(fit, X, Y, 4)
    assert fit.cov.tobytes() == pls.fit(X, y, 4).cov.tobytes()
    client.wait_for_workers(2)


def test_whole_series_methods_run_on_workers(client):
    y = np.column_stack([Y, -Y, Y**2])
    lazy = da.from_array(y, (-1, 2))
    fit = pls.fit(X, lazy, loss="huber")
    np.testing.assert_allclose(fit.stderr, pls.fit(X, y, loss="huber").stderr, 1e-9)
    assert repr(fit.diagnose(X, lazy)) == repr(fit.diagnose(X, y))
    actual, expected = (pls.smooth(X, values, window=9).value for values in (lazy, y))
    np.testing.assert_array_equal(actual.compute(), expected)
