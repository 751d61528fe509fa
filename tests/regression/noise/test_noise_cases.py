"""Real and synthetic inputs that violate the assumption of independent, homoscedastic noise."""

import re

import numpy as np
import polars as pl
import pytest
from noise_examples import DILUTIONS, compute_coverage, generate_ar1
from synthetic import create_rng

import polylsq as pls


def read_columns(path, *names):
    return pl.read_csv(path, columns=list(names)).select(names).to_numpy().astype(float).T


def test_global_temperature_forecast_is_plausible(reference_data):
    fit = pls.fit("Year", "J-D", data=reference_data / "real/GLB.Ts+dSST.csv")
    assert fit.noise_model == "autocorrelated"
    assert fit(2050) == pytest.approx(1.5, abs=0.3)


def test_co2_forecast_is_plausible(reference_data):
    fit = pls.fit(3, 5, data=reference_data / "real/co2_mm_mlo.csv")
    assert fit.noise_model == "autocorrelated" and 435 <= fit(2030) <= 450


def test_synthetic_warming_is_forecast_within_its_band():
    years = np.arange(1880.0, 2020)
    noise = 0.12 * generate_ar1(create_rng("warming"), 0.7, len(years), 300)
    fit = pls.fit(years, 8e-5 * (years[:, None] - 1900) ** 2 + noise)
    assert np.mean(abs(fit(2050) - 1.8) < 0.5) > 0.85
    assert compute_coverage(fit.predict(2050), 1.8) > 0.85


def test_inverse_interval_scales_with_dilution_level():
    fit = pls.fit(DILUTIONS, [1.03, 1.94, 5.2, 9.7, 51.5, 96, 520, 970])
    assert (fit.degree, fit.noise_model) == (1, "heteroscedastic")
    low_reading, high_reading = fit.inverse(20), fit.inverse(750)
    assert 600 < high_reading.low < 750 < high_reading.high < 950
    assert low_reading.high - low_reading.low < (high_reading.high - high_reading.low) / 3


def test_outlier_at_an_end_is_reported_and_adds_no_degree():
    x = np.arange(22.0)
    y = 0.05 * (x - 9) ** 3 + create_rng("end").normal(size=22)
    y[-1] += 40
    fit = pls.fit(x, y)
    (warning,) = fit.warnings
    assert fit.degree == 3 and warning.startswith("1 outlier") and "x = 21" in warning
    assert np.flatnonzero(fit.diagnose(x, y).outliers).tolist() == [21]


@pytest.mark.parametrize("noise", [0, 0.5])
@pytest.mark.parametrize("errors", ["classical", "hac", "ar1", "auto", "hc3"])
def test_cycle_is_reported_for_every_errors_option(errors, noise):
    t = np.arange(240) / 12
    y = 0.04 * t + 10 * np.sin(2 * np.pi * t) + create_rng("cycle").normal(0, noise, 240)
    findings = pls.fit(t, y, 1, errors=errors).diagnose(t, y).findings
    assert len(findings) == 1 and "cycle with a period of about 1 in x" in findings[0]


def test_co2_annual_cycle_is_reported_with_hac_errors(reference_data):
    path = reference_data / "real/co2_mm_mlo.csv"
    findings = pls.fit(3, 4, 2, data=path, errors="hac").diagnose(3, 4, data=path).findings
    (period,) = re.findall(r"cycle with a period of about ([\d.]+)", " ".join(findings))
    assert float(period) == pytest.approx(1, rel=0.002)


def test_hc_inverse_of_toluene_follows_the_local_variance(reference_data):
    x, y = read_columns(reference_data / "models/rl95_toluene.csv", "amount", "peak_area")
    fit = pls.fit(x, y, 1, errors="hc3")
    low_reading, high_reading = fit.inverse(30), fit.inverse(20_000)
    assert -200 < low_reading.low < 11 < low_reading.high < 200
    assert high_reading.high - high_reading.low > 3000


def test_hc_prediction_band_of_wages_follows_the_local_variance(reference_data):
    age, wage = read_columns(reference_data / "real/Wage.csv", "age", "wage")
    band = pls.fit(age, wage, 3, errors="hc3").predict(age, band="prediction")
    for low, high in [(18, 24), (25, 32), (40, 55)]:
        rows = (low <= age) & (age <= high)
        expected = 1.96 * np.std((wage - band.value)[rows])
        assert np.mean((band.high - band.value)[rows]) == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize("errors", ["hc0", "hc3", "auto"])
@pytest.mark.parametrize("at", [10, 50, 95])
def test_prediction_band_and_inverse_cover_at_each_noise_level(errors, at):
    rng, x = create_rng("local variance"), np.linspace(1, 100, 150)
    fit = pls.fit(x, x[:, None] * (2 + rng.normal(0, 0.1, (150, 200))), 1, errors=errors)
    readings = at * (2 + rng.normal(0, 0.1, (50, 200)))
    assert 0.92 < compute_coverage(fit.predict(at, band="prediction"), readings) < 0.99
    inverse = fit.inverse(2 * at)
    half_width = np.median(inverse.high - inverse.low) / 2
    assert half_width == pytest.approx(1.96 * 0.05 * at, rel=0.25)


def assert_heteroscedasticity_is_reported(x, y):
    diagnosis = pls.fit(x, y, 1).diagnose(x, y)
    (finding,) = diagnosis.findings
    assert "heteroscedastic" in finding and "increases" in finding
    assert diagnosis.heteroscedasticity_p < 0.01
    assert "heteroscedasticity" in str(diagnosis)


@pytest.mark.parametrize(
    ("path", "x_name", "y_name"),
    [
        ("derived/cadmium111.csv", "Spike", "Cadmium"),
        ("models/rl95_cadmium.csv", "concentration", "absorption"),
    ],
)
def test_cadmium_standards_are_heteroscedastic(reference_data, path, x_name, y_name):
    assert_heteroscedasticity_is_reported(*read_columns(reference_data / path, x_name, y_name))


def test_synthetic_standards_with_blanks_are_heteroscedastic():
    x = np.repeat([0.0, 10, 20, 50, 100], 7)
    assert_heteroscedasticity_is_reported(
        x, x + create_rng("blanks").normal(0, np.hypot(0.3, x / 20))
    )


def test_heteroscedasticity_p_is_calibrated_under_null():
    x, y = np.repeat([0.0, 10, 20, 50, 100], 7), create_rng("null").normal(size=(35, 3000))
    assert np.mean(pls.fit(x, y, 1).diagnose(x, y).heteroscedasticity_p < 0.05) < 0.065
