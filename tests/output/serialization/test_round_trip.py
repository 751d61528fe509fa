"""A loaded result is identical to the one that was saved."""

import pickle
from pathlib import Path

import pandas as pd
import pytest
import xarray as xr
from archives import read_members, write_members
from saved_examples import (
    FITS,
    NOISY_SERIES,
    PIECEWISE_FITS,
    TABLE,
    X,
    Y,
    assert_identical,
    create_cube,
    write_csv,
)

import polylsq as pls


def get_state(fit):
    solution = fit._solution
    inputs = solution.model, solution.origin, solution.equations.records, solution.refined_ssr
    inference = fit.cov, fit.pvalues, fit.noise_model, fit.warnings
    return fit._metadata, fit._batch, inputs, solution.records, inference


@pytest.mark.parametrize("name", FITS)
def test_fit_is_bit_identical_after_loading(name):
    (f := FITS[name]()).save("any name")
    loaded = pls.load("any name")
    assert_identical(get_state(loaded), get_state(f))
    assert repr(loaded) == repr(f)
    loaded.save("resaved")
    assert Path("resaved").read_bytes() == Path("any name").read_bytes()


@pytest.mark.parametrize(
    "name",
    [
        "auto",
        "powers",
        "cube",
        "enum keys",
        *NOISY_SERIES,
        "merged",
        "automatic groups",
        "spline",
        "merged spline",
        "monotonic spline",
    ],
)
def test_moments_are_bit_identical_after_loading(name):
    (moments := FITS[name]().moments()).save("m.polylsq")
    assert_identical(get_state(pls.load("m.polylsq").fit()), get_state(moments.fit()))


@pytest.mark.parametrize(
    "name", [*NOISY_SERIES, "ar1", "hc3", "automatic hc3", "automatic robust", "merged"]
)
def test_prediction_bands_are_identical_after_loading(name):
    (f := FITS[name]()).save("f.polylsq")
    actual, expected = (
        fit.predict([1, 60, 200], band="prediction") for fit in (pls.load("f.polylsq"), f)
    )
    assert_identical((actual.low, actual.high), (expected.low, expected.high))


@pytest.mark.parametrize("name", PIECEWISE_FITS)
def test_knots_and_bands_are_identical_after_loading_and_unpickling(name):
    def evaluate(fit):
        estimate = fit.trend.predict(fit.origin)
        return fit.coef, fit.knots, fit.knot_intervals, estimate.low, estimate.high

    (f := FITS[name]()).save("f.polylsq")
    assert_identical(evaluate(pls.load("f.polylsq")), evaluate(f))
    assert_identical(evaluate(pickle.loads(pickle.dumps(f))), evaluate(f))


def test_failed_series_keeps_status_after_loading():
    FITS["refused series"]().save("f.polylsq")
    assert (pls.load("f.polylsq").status == "ok").tolist() == [False, True]


def test_refined_ssr_is_preserved():
    (f := FITS["refined"]()).save("f.polylsq")
    assert pls.load("f.polylsq").ssr == f.ssr > f.moments().fit().ssr


def test_loaded_xarray_fit_computes_residuals():
    (f := FITS["cube"]()).save("f.polylsq")
    loaded = pls.load("f.polylsq")
    xr.testing.assert_identical(
        loaded.residuals(data=create_cube(), y=create_cube()),
        f.residuals(data=create_cube(), y=create_cube()),
    )


def test_a_new_attribute_must_be_saved_or_recomputed():
    f = FITS["plain"]()

    def get_slots(value):
        return {name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ())}

    assert get_slots(f.moments()) == {"_equations", "_model", "_metadata", "_digests", "_history"}
    assert get_slots(f) - {"_key_indices", "_order"} == {
        "_solution",
        "_metadata",
        "_batch",
        "_digests",
    }
    recomputed = {"shrinkage", "_full_records", "has_flagged_series", "solver", "records"}
    recomputed |= {"unconstrained_records"}
    saved = {
        "model",
        "equations",
        "noise",
        "origin",
        "refined_ssr",
        "noise_model",
        "history",
        "second_pass_counts",
        "auto_weights",
        "_observed_equations",
    }
    assert get_slots(f._solution) - recomputed == saved


def test_an_absent_field_takes_its_default():
    (f := FITS["plain"]()).save("f.polylsq")
    header, members = read_members("f.polylsq")
    header["content"]["moments"] |= {"model": {"degree": 2}, "metadata": {}, "batch": {}}
    write_members("f.polylsq", header, members)
    assert_identical(get_state(pls.load("f.polylsq")), get_state(f))


def test_version_1_is_still_read():
    """The version 1 release wrote this file from synthetic data. Do not regenerate it."""
    f = pls.load(Path(__file__).with_name("version_1.polylsq"))
    assert (f.keys.tolist(), f.n.tolist(), f.unit) == (["0184", "b"], [5, 3], "day")
    assert f.origin.isoformat() == "2024-05-01T00:00:00+02:00"
    assert f.coef.tolist() == [[3589 / 3569, 6729 / 3569], [7, -0.5]]
    assert f.cov[0, 1, 1] == pytest.approx(596 / 3569, rel=1e-13)
    new_rows = pd.DataFrame({"id": ["b"], "v": [5], "s": [1]})
    new_rows["t"] = pd.Timestamp("2024-05-05", tz="Europe/Oslo")
    added = pls.moments("t", "v", 1, data=new_rows, by="id", sigma="s", unit="day")
    total = (f.moments() + added).fit()["b"]
    assert (total.n, total.coef.tolist()) == (4, [7, -0.5])


def test_no_path_is_saved(run_cli, tmp_path):
    write_csv("secret.csv", x=X, y=Y)
    pls.fit(data=tmp_path / "secret.csv", degree=1, separator=",").save("python")
    run_cli(f"fit {tmp_path / 'secret.csv'} -d 1 --separator , --save shell")
    for saved in (Path("python").read_bytes(), Path("shell").read_bytes()):
        assert b"secret" not in saved and tmp_path.name.encode() not in saved


def test_unserializable_label_leaves_file_unchanged():
    Path("f.polylsq").write_text("old")
    f = pls.fit(X, pd.DataFrame(TABLE, columns=[object(), 1, 2]), 1)
    with pytest.raises(TypeError, match="type object cannot be saved"):
        f.save("f.polylsq", overwrite=True)
    assert [path.read_text() for path in Path().iterdir()] == ["old"]
