"""Loading a damaged, newer or edited file raises `DataError` or gives a usable result."""

import contextlib
import copy
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest
from archives import iterate_entries, read_members, write_members
from saved_examples import FITS

import polylsq as pls
from polylsq._core.pieces import HIGH_OFFSET
from polylsq._kernels.regression.noise import layout

INVALID_VALUES = [
    *(None, True, 0, -1, 1, 3, 101, 2**63, 10**400, 0.5, 1e308, "", "x", "UTC", "+99", "date"),
    *("<f4", "|O", "<U0", "<i8", ">f8", "String", "Object", "Datetime", [], [[]], [10**12, 33], {}),
    *({"float": ["nan"]}, {"float": ["inf"]}, {"fraction": [1, 0]}, {"tuple": [2, 1]}),
    *({"tuple": []}, {"array": ["<f8", [0], 0]}, {"objects": [[10**12], []]}),
]


@pytest.fixture
def saved_archive():
    FITS["plain"]().save("f.polylsq")
    return read_members("f.polylsq")


def test_truncation_raises_and_bit_flip_raises_or_is_harmless(saved_archive):
    content, expected = Path("f.polylsq").read_bytes(), repr(pls.load("f.polylsq"))
    for index in range(0, len(content), 3):
        Path("truncated.polylsq").write_bytes(content[:index])
        with pytest.raises(pls.DataError, match="polylsq is damaged"):
            pls.load("truncated.polylsq")
        flipped = bytearray(content)
        flipped[index] ^= 1 << index % 8
        Path("flipped.polylsq").write_bytes(flipped)
        with contextlib.suppress(pls.DataError):  # some bytes, such as a member's date, are unused
            assert repr(pls.load("flipped.polylsq")) == expected


def evaluate_members(loaded):
    if isinstance(loaded, pls.Fit) and loaded._solution.model.unmergeable_option:  # no moments
        return repr(loaded), loaded.cov, loaded.keys, loaded.origin, loaded.table()
    moments = loaded.moments()
    f = loaded if isinstance(loaded, pls.Fit) else moments.fit()
    return repr(moments), repr(f), f.cov, f.keys, f.origin, f.table()


@pytest.mark.parametrize("name", FITS)
def test_random_edit_with_valid_checksums_raises_or_is_usable(name, trial_count=30):
    rng, error_count = random.Random(name), 0
    FITS[name]().save("f.polylsq")
    original = read_members("f.polylsq")
    for _ in range(trial_count):
        header, members = copy.deepcopy(original)
        node, key = rng.choice(list(iterate_entries(header)))
        member = rng.choice([name for name, data in members.items() if len(data) >= 8] or [None])
        if (draw := rng.random()) < 0.3 and member:
            data, start = bytearray(members[member]), 8 * rng.randrange(len(members[member]) // 8)
            value = rng.choice([np.nan, np.inf, -np.inf, -1, 0, 0.5, 1e300, 1e-320, 2.0**60])
            data[start : start + 8] = np.float64(value).tobytes()
            members[member] = bytes(data)
        elif draw < 0.45:
            del node[key]
        else:
            node[key] = rng.choice(INVALID_VALUES)
        write_members("edited.polylsq", header, members)
        try:
            evaluate_members(pls.load("edited.polylsq"))
        except pls.DataError:
            error_count += 1
    assert error_count > trial_count // 4


def save_with_edited_float(name, index, value):
    FITS[name]().save("f.polylsq")
    header, members = read_members("f.polylsq")
    values = np.frombuffer(members["0"]).copy()
    values[index] = value
    write_members("edited.polylsq", header, members | {"0": values.tobytes()})


@pytest.mark.filterwarnings("error")
def test_monotonic_series_with_huge_sum_fails_without_warning():
    save_with_edited_float("monotonic", 20, -1e300)
    assert pls.load("edited.polylsq").status.flat[0] == "no monotonic curve"


def test_knot_interval_beyond_range_of_times_raises():
    equations = FITS["searched count"]()._solution.equations
    first_knot = equations.records.shape[1] + equations.basis.record_width  # of the second series
    save_with_edited_float("searched count", first_knot + HIGH_OFFSET, 1e300)
    with pytest.raises(pls.DataError, match="knot intervals"):
        pls.load("edited.polylsq")


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("version", 3, "format version 3, so a newer polylsq wrote it"),
        ("kind", "other", "the kind 'other', so a newer"),
        ("version", 0, "invalid field version=0"),
        ("content moments model new", 1, "the field 'new', so a newer"),
        ("content origin", {"pickle": ["."]}, "type 'pickle', so a newer"),
        ("content moments model", None, "the field model is not an object"),
        ("content moments model degree", 3, "invalid field degree=3"),
        ("content moments model degree", 2.0, r"wrong type in the field degree=2\.0"),
        ("content moments model powers", {"tuple": [9, 2]}, r"invalid field powers=\(9, 2\)"),
        ("content moments metadata library", "other", "the field library='other'"),
        ("content moments batch shape", {"tuple": [9]}, r"invalid field shape=\(9,\)"),
        ("content moments batch keys", [1], "wrong type in the field keys"),
        ("content moments records", {"array": ["<f8", [10**12, 33], 0]}, "damaged"),
        ("content moments records", {"array": ["<f8", [3, 11], 0]}, r"records\.shape=\(3, 11\)"),
        (
            "content moments records",
            {"array": ["|O", [1, 33], 0]},
            r"invalid array with dtype='\|O",
        ),
        ("content refined_ssr", {"array": ["<f8", [1, 33], 0]}, "damaged"),
    ],
)
def test_invalid_field_raises(saved_archive, path, value, message):
    node, (*parent_keys, last_key) = saved_archive[0], path.split()
    for key in parent_keys:
        node = node[key]
    node[last_key] = value
    write_members("f.polylsq", *saved_archive)
    with pytest.raises(pls.DataError, match=message):
        pls.load("f.polylsq")


def load_noise_fields(name):
    """Save an example, and return its header, members, moments object and noise model object."""
    FITS[name]().save("f.polylsq")
    header, members = read_members("f.polylsq")
    moments = header["content"]["moments"]
    return header, members, moments, moments["noise_model"]


@pytest.mark.parametrize(
    ("column", "value"),
    [
        (layout.KIND, 3),
        (layout.KIND, np.nan),
        (layout.TERMS, 1000),
        (layout.TERMS, 1.5),
        (layout.AR_ORDER, 3),
        (layout.KNOT_COUNT, 13),
        (layout.KNOT_COUNT, -1),
        (layout.OUTLIER_COUNT, 4),
        (layout.CYCLE_COUNT, 4),
        (layout.OUTLIER_POSITIONS, np.nan),
        (layout.OUTLIER_POSITIONS, 5),
        (layout.DOMAIN_SCALE, 0),
        (layout.DOMAIN_ANCHOR, np.inf),
    ],
)
def test_an_invalid_noise_parameter_raises(column, value):
    header, members, _, noise = load_noise_fields("outlier")
    member = str(noise["parameters"]["array"][2])
    parameters = np.frombuffer(members[member]).copy()
    parameters[column] = value
    write_members("f.polylsq", header, members | {member: parameters.tobytes()})
    with pytest.raises(pls.DataError, match=r"invalid .* noise_model"):
        pls.load("f.polylsq")


@pytest.mark.parametrize("name", ["autocorrelated", "heteroscedastic", "cycle", "outlier"])
@pytest.mark.parametrize("value", [np.nan, np.inf, -1, 0, 1e300])
def test_any_damaged_noise_parameter_raises_or_is_usable(name, value):
    header, members, _, noise = load_noise_fields(name)
    member, error_count = str(noise["parameters"]["array"][2]), 0
    for index in np.flatnonzero(np.frombuffer(members[member])):  # those that this model uses
        parameters = np.frombuffer(members[member]).copy()
        parameters[index] = value
        write_members("f.polylsq", header, members | {member: parameters.tobytes()})
        try:
            evaluate_members(loaded := pls.load("f.polylsq"))
            loaded.predict(50, band="prediction")
        except pls.DataError:
            error_count += 1
    assert error_count > 0 or value == 0


@pytest.mark.parametrize(
    ("field", "index", "value"),
    [
        ("function", 0, 2),
        ("function", 1, np.nan),
        ("function", 2, np.inf),
        ("components", 0, np.nan),
        ("components", 1, 0),
        ("components", 2, 100),
        ("factors", 0, np.nan),
    ],
)
def test_invalid_variance_function_raises(field, index, value):
    FITS["automatic weights"]().save("f.polylsq")
    header, members = read_members("f.polylsq")
    member = str(header["content"]["auto_weights"][field]["array"][2])
    values = np.frombuffer(members[member]).copy()
    values[index] = value
    write_members("f.polylsq", header, members | {member: values.tobytes()})
    with pytest.raises(pls.DataError, match="invalid variance function"):
        pls.load("f.polylsq")


@pytest.mark.parametrize("series", [[1, 2, 3, 5], [-1, 2, 3, 4], [1, 1, 3, 4], [4, 3, 2, 1]])
def test_invalid_series_indices_of_a_noise_model_raise(series):
    header, members, _, noise = load_noise_fields("automatic groups")
    member = str(noise["series"]["array"][2])
    assert np.frombuffer(members[member], "<i8").tolist() == [1, 2, 3, 4]
    write_members("f.polylsq", header, members | {member: np.array(series, "<i8").tobytes()})
    with pytest.raises(pls.DataError, match=r"invalid .* noise_model"):
        pls.load("f.polylsq")


@pytest.mark.parametrize("field", ["matrices", "parameters", "noise_history", "no history"])
def test_a_noise_array_of_the_wrong_shape_raises(field):
    header, members, moments, noise = load_noise_fields("automatic groups")
    if field == "no history":
        moments["noise_history"] = None
    else:
        (moments | noise)[field]["array"][1].reverse()
    write_members("f.polylsq", header, members)
    with pytest.raises(pls.DataError, match="damaged"):
        pls.load("f.polylsq")


def test_compressed_member_raises(saved_archive):
    write_members("f.polylsq", saved_archive[0], {"0": bytes(10**7)}, zipfile.ZIP_DEFLATED)
    with pytest.raises(pls.DataError, match="compressed"):
        pls.load("f.polylsq")


def test_deeply_nested_header_raises():
    with zipfile.ZipFile("f.polylsq", "w") as archive:
        archive.writestr("polylsq.json", "[" * 100_000)
    with pytest.raises(pls.DataError, match="damaged"):
        pls.load("f.polylsq")


def test_foreign_or_absent_file_raises():
    np.savez("arrays.npz", np.arange(3))
    with pytest.raises(pls.DataError, match="not a saved file"):
        pls.load("arrays.npz")
    with pytest.raises(FileNotFoundError):
        pls.load("absent.polylsq")
