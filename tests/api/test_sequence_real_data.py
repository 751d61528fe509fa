"""`smooth` and `track` on published data: a rocket log, an aircraft landing and a spectrum."""

import io

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import polylsq as pls


def parse_csv_output(result):
    return pl.read_csv(io.StringIO(result.stdout), infer_schema_length=None)


def compute_rms(values):
    return np.sqrt(np.nanmean(np.square(np.asarray(values))))


@pytest.mark.parametrize(
    ("loss", "min_error", "max_error"), [("bisquare", 0, 300), ("squared", 1640, 1650)]
)
def test_landing_climb_rate_error_is_within_bounds(
    run_cli, reference_data, loss, min_error, max_error
):
    rows = parse_csv_output(
        run_cli(
            f"smooth {reference_data}/real/noisy_landing.json.gz -x timestamp --epoch ms "
            f"-y altitude --window 31 --derivative 1 --unit min --loss {loss}"
        )
    )
    assert min_error < compute_rms(rows["value"] - rows["vertical_rate"]) < max_error


def test_gate_rejects_altitude_spikes(reference_data):
    path = reference_data / "real/noisy_landing.json.gz"
    options = {"data": path, "epoch": "ms", "unit": "min", "half_life": "10s", "sigma": 25}
    ungated, gated = (
        pls.track("timestamp", "altitude", 1, gate=g, **options) for g in (None, 0.999)
    )
    altitude = gated.table()["altitude"].to_numpy()
    is_spike = altitude > 20_000
    assert list(gated.status[is_spike]) == ["outlier"] * 3
    altitude_jumps = [
        track.state[is_spike, 0] - track.state[np.roll(is_spike, -1), 0]
        for track in (gated, ungated)
    ]
    assert altitude_jumps[0].max() < 100 < altitude_jumps[1].min()


def test_unordered_times_are_sorted_in_file_and_late_in_pipe(run_cli, reference_data):
    path = reference_data / "real/juno3_cots_GNSS.csv"
    time = pl.read_csv(path)["time"]
    options = "-x time -y ALT --half-life 1"
    file_rows = parse_csv_output(run_cli(f"track {path} {options}"))
    pipe_rows = parse_csv_output(run_cli(f"track - {options}", input=path.read_bytes()))
    assert file_rows["time"].equals(time)
    assert "late" not in file_rows["status"]
    assert (pipe_rows["status"] == "late").to_list() == (time < time.cum_max()).to_list()


def test_unevenly_spaced_spectrum_matches_polyfit(reference_data):
    x, y = pl.read_csv(path := reference_data / "real/raman_hdpe.csv").to_numpy().T
    estimate = pls.smooth(data=path, degree=3, window=9)
    peak = np.argmax(y)
    window_rows = slice(peak - 4, peak + 5)
    assert_allclose(
        estimate.value[peak],
        np.polyfit(x[window_rows] - x[peak], y[window_rows], 3)[-1],
        rtol=1e-11,
    )
    assert set(estimate.status) == {"ok"}
