"""An out-of-core fit to a billion points, against xarray's polyfit on Dask."""

import os
import resource
import sys

import dask
import dask.array as da
import numpy as np
import xarray as xr
from distributed import Client, LocalCluster
from harness import (
    format_duration,
    format_ratio,
    measure_peak_megabytes,
    measure_seconds,
    print_header,
    print_row,
)

import polylsq as pls

POINT_COUNT, BASELINE_POINT_COUNT, CHUNK_SIZE = 10**9, 2 * 10**7, 2 * 10**6
# A third difference is orthogonal to every parabola, so the exact fit is known at any size.
NOISE = 2.0**24 * np.array([1, -3, 3, -1])
COEF = [7, 0.5, 0]


def generate_arrays(point_count):
    def compute_y(x):
        y = x * COEF[1]
        y.reshape(-1, 1000)[:] += np.tile(NOISE + COEF[0], 250)
        return y

    x = da.arange(point_count, chunks=CHUNK_SIZE, dtype=float)
    return x, x.map_blocks(compute_y, meta=np.empty(0))


def measure_polylsq(point_count):
    x, y = generate_arrays(point_count)
    fit, peak = measure_peak_megabytes(lambda: pls.fit(x, y, 2))
    assert fit.coef.tolist() == COEF
    np.testing.assert_allclose(fit.ssr, point_count * np.mean(NOISE**2), rtol=1e-15)
    return measure_seconds(lambda: pls.fit(x, y, 2)), peak


def measure_xarray(point_count):
    array = xr.DataArray(
        generate_arrays(point_count)[1], {"x": np.arange(point_count, dtype=float)}
    )
    call = lambda: array.polyfit("x", 2, skipna=False).polyfit_coefficients.values
    coef, peak = measure_peak_megabytes(call)
    np.testing.assert_allclose(
        np.polyval(coef, [0, point_count]), [7, 7 + point_count / 2], atol=1e-3
    )
    return measure_seconds(call), peak


def read_worker_peak_megabytes(client):
    peaks = client.run(lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    return max(peaks.values()) / (1e6 if sys.platform == "darwin" else 1e3)


def main(point_count=POINT_COUNT):
    pls.fit([0, 1, 2], [1, 2, 4], 1)
    print_header(
        "Dask arrays, degree 2", "", "points", "time", "per point", "against xarray", "memory"
    )
    # Start the workers first, because a process's peak memory starts at the size of its parent.
    cluster = LocalCluster(
        n_workers=os.cpu_count(),
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    )
    with cluster, Client(cluster) as client:
        on_workers = measure_polylsq(point_count)[0], read_worker_peak_megabytes(client)
    baseline = measure_xarray(BASELINE_POINT_COUNT)

    def print_result(name, count, time, peak):
        speedup = format_ratio(baseline[0] / BASELINE_POINT_COUNT / (time / count))
        cells = format_duration(time), f"{time / count * 1e9:.1f} ns", speedup, f"{peak:,.0f} MB"
        print_row(name, f"{count:,}", *cells)

    print_result("xarray `polyfit`, threads", BASELINE_POINT_COUNT, *baseline)
    for count in (BASELINE_POINT_COUNT, point_count):
        print_result("polylsq, threads", count, *measure_polylsq(count))
    print_result("polylsq, worker processes", point_count, *on_workers)
    last_values = generate_arrays(point_count)[1].map_blocks(lambda y: y[-1:].copy(), chunks=(1,))
    generation_time, peak = measure_peak_megabytes(
        lambda: measure_seconds(lambda: dask.compute(last_values))
    )
    print_result("only making the chunks, threads", point_count, generation_time, peak)


print_headline = main
