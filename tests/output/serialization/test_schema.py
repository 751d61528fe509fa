"""The keys, array layouts and digests of the file format are fixed, and version 1 files load.

A failure here means that the format has changed. Update docs/file-format.md, and raise the version
unless the change only adds a key with a default.
"""

from collections import namedtuple
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from archives import read_members
from numpy.testing import assert_allclose, assert_array_equal
from saved_examples import DATES, FITS, X, Y, assert_identical

import polylsq as pls
from polylsq._kernels.regression import records
from polylsq._kernels.regression.noise import layout as noise_layout
from polylsq._output.serialization.container import read_archive
from polylsq._output.serialization.fit_schema import (
    add_records_digest,
    compute_digest,
    get_record_section,
)
from polylsq._output.serialization.values import Field, Schema
from polylsq._regression.noise import model

VERSION_1_DIRECTORY = Path(__file__).with_name("version_1")
WEIGHTING = "kind sigma"
X_AXIS = "kind time_zone calendar epoch is_time_of_day"
NOISE_MODEL = "series matrices parameters is_applied"
MOMENTS_KEYS = {
    "content": "records model metadata batch digests noise_model noise_history basis",
    "model": "degree automatic degrees exponents powers origin unit unit_name fractions bound "
    "through loss errors lags variables periods covariates pieces monotonic "
    "has_auto_weights x_transform y_transform has_x_errors",
    "pieces": "continuity knots knot_count min_piece_rows",
    "variables": "name origin unit unit_name",
    "periods": "length harmonics label",
    "covariates": "name categorical",
    "basis": "degree automatic degrees exponents levels",
    "predictors": "name role axis column",
    "axis": X_AXIS,
    "metadata": "weighting selection x_name y_name x_axis library columns read_options warnings "
    "group_keys is_merged predictors grid_shape sigma_x",
    "weighting": WEIGHTING,
    "selection": "raise_on_missing missing_values x_range missing_texts",
    "x_axis": X_AXIS,
    "columns": "x y by weights",
    "batch": "shape axis labels keys keys_are_text missing_key_count",
    "labels": "dims coords x_dim",
    "coords": "name dims values attrs",
    "noise_model": NOISE_MODEL,
}
FIT_KEYS = MOMENTS_KEYS | {
    "content": "moments origin variable_origins refined_ssr observed_records sandwich "
    "auto_weights second_pass_counts noise_model",
    "moments": MOMENTS_KEYS["content"],
}
TRACKER_KEYS = {
    "content": "options sigma epoch sample_format state command_options",
    "options": "degree half_life window span process_noise gate fractions bound unit",
    "sample_format": "x_axis weighting shape step",
    "x_axis": X_AXIS,
    "weighting": WEIGHTING,
    "state": "time time_scale value_scale weight_scale status innovation factorizations candidate "
    "window rejection_bits fallback",
    "candidate": "factorizations confirmed_count first_row",
    "fallback": "factorizations ttl end_row",
    "window": "times values weights pivot origin level",
    "factorizations": "time newest_weight newest_mean first_time last_time ssr ssr_divisor "
    "inverse_dof count age factor covariances",
}


def generate_fits():
    return FITS["cube"](), FITS["merged"](), FITS["every term"](), FITS["spline"]()


def generate_moments():
    return [fit.moments() for fit in generate_fits()]


def generate_trackers():
    """A tracker after each sample around a jump, so with a candidate and then a fallback."""
    instance = pls.Tracker(1, window=20, gate=0.999, sigma=0.5)
    for time in range(20):
        instance.update(time, time + 40 * (time >= 12))
        yield instance


def collect_keys(node, name):
    """Yield each schema object's name and keys. An object with one key is a tagged value."""
    if isinstance(node, list):
        for item in node:
            yield from collect_keys(item, name)
    elif isinstance(node, dict) and len(node) > 1:
        yield name, " ".join(node)
        for key, value in node.items():
            yield from collect_keys(value, key)


def read_array(node, members):
    dtype, shape, index = node["array"]
    return np.frombuffer(members[str(index)], dtype).reshape(shape)


@pytest.mark.parametrize(
    ("kind", "generate_results", "expected"),
    [
        ("moments", generate_moments, MOMENTS_KEYS),
        ("fit", generate_fits, FIT_KEYS),
        ("tracker", generate_trackers, TRACKER_KEYS),
    ],
)
def test_each_kind_writes_exactly_its_keys(kind, generate_results, expected):
    actual = set()
    for result in generate_results():
        result.save("f.polylsq", overwrite=True)
        header, _ = read_members("f.polylsq")
        actual.update(collect_keys(header.pop("content"), "content"))
        assert header == {"format": "polylsq", "version": 2, "kind": kind}
    assert actual == set(expected.items())


@pytest.mark.parametrize(
    ("attributes", "mismatched"),
    [(["x"], "['y']"), (["x", "y", "z"], "['z']"), (["x", "old_y"], "['old_y', 'y']")],
)
def test_schema_requires_exactly_the_attributes_of_its_type(attributes, mismatched):
    """Every schema is built on import, so an added or renamed attribute fails every save."""
    fields = {attribute: Field(attribute, int) for attribute in attributes}
    with pytest.raises(TypeError) as error:
        Schema(namedtuple("Point", "x y"), **fields)
    assert str(error.value) == f"Point and its schema differ in {mismatched}"


@pytest.mark.parametrize("degree", [0, 1, 5, 100])
def test_kernel_moment_layout_matches_the_schema(degree):
    kernel_offsets = {
        "row_count": records.COUNT,
        "dropped_count": records.DROPPED,
        "fault": records.HAS_INVALID_VALUE,
        "x_anchor": records.ANCHOR,
        "x_range": records.X_MIN,
        "y_range": records.Y_MIN,
        "weight_exponent": records.W_EXPONENT,
        "max_weight": records.W_MAX,
        "x_range_errors": records.X_MIN_REMAINDER,
        "square_sum": records.SQUARE_SUM,
        "y_sums": records.Y_SUMS,
        "basis_sums": records.get_basis_sums_offset(degree),
        "distinct_x": records.get_distinct_offset(degree),
    }
    assert records.get_moments_width(degree) == 7 * degree + 19
    columns = np.arange(7 * degree + 19)[None]
    for name, offset in kernel_offsets.items():
        assert get_record_section(columns, name)[0, 0] == offset, name


def test_saved_moments_hold_the_documented_values():
    pls.moments([0, 2, 4, 3], [-1, 0.5, 0.25, np.nan], 1).save("m.polylsq")
    header, members = read_members("m.polylsq")
    (row,) = read_array(header["content"]["records"], members)
    assert row[:12].tolist() == [3, 1, 0, 0, 0, 4, -1, 0.5, 0, 1, 0, 0]
    u, v = np.array([-1, 0, 1]), np.array([-1, 0.5, 0.25]) / 2
    assert row[12:24:2].tolist() == [v @ v, v.sum(), u @ v, 3, u.sum(), (2 * u**2 - 1).sum()]
    assert not row[13:24:2].any()
    assert len(set(row[24:])) == 2 and set(row[24:]) <= {0, 2, 4}


def test_kernel_noise_layout_matches_the_format():
    layout = noise_layout
    columns = [
        *(layout.POWER, layout.LOG_KNEE, layout.VARIANCE_ORIGIN),
        *(layout.AR_ORDER, layout.LOG_LENGTH, layout.LOG_SECOND_LENGTH),
        *(layout.NUGGET_KIND, layout.LOG_NUGGET, layout.MEDIAN_GAP),
        *(layout.KIND, layout.TERMS, layout.EFFECTIVE_DOF, layout.NOISE_RATIO, layout.CLEAN_SIGMA),
        *(layout.KNOT_COUNT, layout.OUTLIER_COUNT, layout.CYCLE_COUNT),
        *(layout.DOMAIN_ANCHOR, layout.DOMAIN_LOW, layout.DOMAIN_REMAINDER, layout.DOMAIN_SCALE),
        *(layout.KNOT_POSITIONS, layout.KNOT_LOG_VARIANCES),
        *(layout.OUTLIER_POSITIONS, layout.OUTLIER_DEVIATIONS, layout.OUTLIER_SQRT_WEIGHTS),
        *(layout.CYCLE_FREQUENCIES, layout.CYCLE_AMPLITUDES),
        *(layout.MIN_TERMS, layout.PARAMETER_WIDTH),
    ]
    assert columns == [*range(22), 33, 45, 48, 51, 54, 57, 60, 61]
    history_columns = [
        *(model.ROW_COUNT, model.DEGREE, model.SIGMA),
        *(model.MEAN_VARIANCE, model.FIELD_COUNT),
    ]
    assert history_columns == [0, 1, 2, 3, 4]


def test_digest_equals_that_of_version_1():
    """Otherwise a total saved by version 1 would accept the same file twice."""
    assert (
        compute_digest("abc", 2, None, "é", ((Fraction(1, 3), np.inf),))
        == "51a9ae2bee38185d5e76438b"
    )
    loaded = read_archive(VERSION_1_DIRECTORY / "two_keys.polylsq").moments
    assert len(loaded.digests) == 1
    assert add_records_digest(loaded._replace(digests=())).digests == loaded.digests


@pytest.mark.parametrize(
    "name", ["cube", "hac", "powers", "refined", "through", "two keys", "zoned dates"]
)
def test_version_1_fit_equals_a_new_fit(name):
    """The version 1 release wrote these files from `FITS`. Do not regenerate them."""
    path = VERSION_1_DIRECTORY / f"{name.replace(' ', '_')}.polylsq"
    assert read_members(path)[0]["version"] == 1
    actual, expected = pls.load(path), FITS[name]()
    assert_identical((actual._metadata, actual._batch), (expected._metadata, expected._batch))
    assert actual._solution.model == expected._solution.model
    assert actual.origin == expected.origin
    # The tolerance allows for another platform's rounding in the second pass.
    assert_allclose(actual.coef, expected.coef, rtol=1e-13)
    assert_allclose(actual.cov, expected.cov, rtol=1e-12)


def test_version_1_moments_equal_new_moments():
    actual = pls.load(VERSION_1_DIRECTORY / "moments.polylsq")
    expected = pls.moments(DATES, Y, 2, by=list("ab") * 6, weights=X + 1, unit="day")
    assert repr(actual) == repr(expected)
    assert_allclose(actual.fit().coef, expected.fit().coef, rtol=1e-13)
    assert_array_equal((actual + expected).n, [12, 12])


def test_version_1_tracker_without_samples_loads():
    loaded = pls.load(VERSION_1_DIRECTORY / "new_tracker.polylsq")
    assert repr(loaded) == repr(pls.Tracker(1, half_life="4s", unit="min"))
