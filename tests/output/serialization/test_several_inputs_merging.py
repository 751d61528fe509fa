"""Moments of several variables, seasonal terms and covariates add, refit, pickle and load."""

import itertools
import pickle
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from archives import read_members, write_members
from numpy.testing import assert_allclose, assert_array_equal
from saved_examples import FITS, assert_identical
from several_inputs_examples import OPTIONS, ROWS, assert_same_fit

import polylsq as pls


def sum_rows(rows=ROWS, degree=2, x=("a", "b"), **options):
    return pls.moments(list(x), "y", degree, data=rows, **OPTIONS | options)


def fit_rows(rows=ROWS, degree=2, **options):
    return pls.fit(["a", "b"], "y", degree, data=rows, **OPTIONS | options)


def reload(result):
    result.save("part.polylsq", overwrite=True)
    return pls.load("part.polylsq")


def test_merged_fit_equals_numpy():
    a, b, z, site, y = (ROWS[name].to_numpy() for name in ("a", "b", "z", "site", "y"))
    phases = [2 * np.pi * harmonic * a / 1.5 for harmonic in (1, 2)]
    seasonal = [function(phase) for phase in phases for function in (np.sin, np.cos)]
    design = np.column_stack([a**0, a, b, *seasonal, z, site == "north", site == "west"])
    total = sum(reload(sum_rows(part, 1)) for part in ROWS.partition_by("site"))
    assert_allclose(total.fit().coef, np.linalg.lstsq(design, y)[0], rtol=1e-10)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"degree": (2, 1), "weights": "w"},
        {"degree": "auto", "powers": [(1, 1), (0, 0), (2, 0)]},
        {"by": "device"},
        {"origin": {"b": 1e9}, "rows": ROWS.with_columns(pl.col("b") + 1e9)},
    ],
    ids=["total degree", "tensor product", "powers", "groups", "offset"],
)
def test_any_split_and_order_equals_one_fit(options):
    rng, expected = np.random.default_rng(1), fit_rows(**options)
    rows = options.get("rows", ROWS)
    for column in ("site", "a", "y"):
        bounds = [0, 0, 1, *sorted(rng.integers(1, len(rows), 3)), len(rows)]
        parts = [
            sum_rows(**options | {"rows": rows.sort(column)[start:stop]})
            for start, stop in itertools.pairwise(bounds)
        ]
        parts = [reload(part) for part in parts[:3]] + pickle.loads(pickle.dumps(parts[3:]))
        total = sum(parts[index] for index in rng.permutation(len(parts)))
        assert_same_fit(reload(total).fit(), expected)


def test_date_origin_of_a_further_variable_moves_to_the_earliest_row():
    dates = (pl.int_range(len(ROWS)) * 37 % 211 * 10**12).cast(pl.Datetime("ns", "UTC"))
    rows = ROWS.with_columns(b=dates).sort("b", descending=True)
    early = rows[150:].with_columns(pl.col("b").dt.convert_time_zone("Europe/Oslo"))
    total = reload(fit_rows(rows[:150], unit={"b": "day"})).moments()
    total += sum_rows(early, unit={"b": "day"})
    assert_same_fit(total.fit(), fit_rows(rows, unit={"b": "day"}))
    # The unit of b is kept, as the dict does not name it.
    assert_same_fit(total.fit(unit={"a": 2}), fit_rows(rows, unit={"a": 2, "b": "day"}))
    with pytest.raises(pls.DataError, match=r"'b' holds dates.* but the other part has numbers"):
        total + sum_rows()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": ("b", "a")}, r"variables \['a', 'b'\] to .* \['b', 'a'\]; .* same order"),
        ({"x": ("a", "w")}, r"variables \['a', 'b'\] to .* \['a', 'w'\]"),
        ({"x": ("a",)}, r"variables \['a', 'b'\] to .* \['a'\]"),
        ({"covariates": ["site", "z"]}, r"covariates \['z', 'site'\] to .* \['site', 'z'\]"),
        ({"covariates": None}, r"covariates \['z', 'site'\] to .* \[\]"),
        ({"covariates": {"z": "z", "site": "w"}}, "'site' is categorical to .* numeric"),
        ({"period": 2}, r"period=1.5 \(harmonics=2\) to .* period=2 \(harmonics=2\)"),
        ({"harmonics": 1}, r"\(harmonics=2\) to .* \(harmonics=1\)"),
        ({"period": None, "harmonics": None}, "with no period"),
        ({"degree": (1, 1)}, r"of degree 2 to moments of degree \(1, 1\)"),
        ({"origin": {"b": 1}}, "different origins"),
    ],
)
def test_adding_other_inputs_raises(options, message):
    with pytest.raises(pls.DataError, match=message):
        sum_rows() + sum_rows(**options)


def test_adding_plain_moments_raises():
    plain = pls.moments("a", "y", 2, data=ROWS)
    seasonal = pls.moments("a", "y", 2, data=ROWS, period=1.5)
    for parts in itertools.permutations([plain, seasonal]):
        with pytest.raises(pls.DataError, match="no period"):
            sum(parts)


def test_letter_case_is_ignored_unless_it_distinguishes_names():
    renamed = ROWS[100:].rename({"b": "B", "site": "Site"})
    total = sum_rows(ROWS[:100]) + sum_rows(renamed, x=("a", "B"), covariates=["z", "Site"])
    assert_same_fit(reload(total).fit(), fit_rows())
    rows = ROWS.rename({"b": "A"})
    with pytest.raises(pls.DataError, match="same order"):
        sum_rows(rows, x=("a", "A")) + sum_rows(rows, x=("A", "a"))


@pytest.mark.parametrize(
    ("summed", "options"),
    [
        (3, {"degree": 1}),
        (3, {"degree": (1, 2), "origin": {"b": 2}, "unit": 4}),
        (3, {"degree": "auto", "powers": [(0, 2), (2, 1)]}),
        ((3, 2), {"degree": 2}),
        ((3, 2), {"degree": "auto", "errors": "classical", "max_degree": 2}),
    ],
)
def test_submodel_equals_a_direct_fit(summed, options):
    actual, expected = sum_rows(degree=summed).fit(**options), fit_rows(**options)
    for fit in (actual, reload(actual), actual.moments().fit()):
        assert_same_fit(fit, expected)
    assert_allclose(actual.residuals(data=ROWS), expected.residuals(data=ROWS), atol=1e-13)


def test_moments_of_a_submodel_add_to_its_own_sums():
    first = sum_rows(ROWS[:100], 3).fit((1, 1)).moments()
    assert_same_fit((first + sum_rows(ROWS[100:], (1, 1))).fit(), fit_rows(degree=(1, 1)))


def test_automatic_degree_stops_at_the_summed_total_degree():
    assert sum_rows(degree=(3, 1)).fit("auto").moments().degree == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"degree": 2}, r"go up to degree \(3, 1\); for degree 2, sum the rows again"),
        ({"degree": (1, 2)}, r"for degree \(1, 2\)"),
        ({"degree": (100, 100)}, r"for degree \(100, 100\)"),
        ({"powers": [(0, 2)]}, r"for powers \[\(0, 2\)\]"),
        ({"max_degree": 2}, "for degree 2"),
        ({"through": (0, 0)}, "through applies to a polynomial in one variable alone"),
        ({"fractions": 0.5}, "fractions applies to a polynomial in one variable alone"),
        ({"origin": {"c": 0}}, "origin names 'c'"),
    ],
)
def test_unavailable_model_raises(options, message):
    with pytest.raises(ValueError, match=message):
        sum_rows(degree=(3, 1)).fit(**options)


def test_new_levels_lower_an_automatic_degree_and_exceed_a_fixed_one():
    """Degree 3 in 12 variables has 455 terms, so it fits beside 30 levels but not 60."""
    rng = np.random.default_rng(2)
    x, y, levels = rng.normal(size=(600, 12)), rng.normal(size=600), np.arange(600) // 10

    def sum_half(start, degree):
        rows = slice(start, start + 300)
        return pls.moments(x[rows], y[rows], degree, covariates={"k": levels[rows].astype(str)})

    first, second = sum_half(0, "auto"), sum_half(300, "auto")
    assert (first.degree, reload(first + second).degree) == (3, 2)
    assert_same_fit((first + second).fit(1), pls.fit(x, y, 1, covariates={"k": levels.astype(str)}))
    with pytest.raises(pls.DataError, match="514 terms, and the limit is 500: the covariate 'k'"):
        sum_half(0, 3) + sum_half(300, 3)


def test_saved_noise_model_applies_after_a_new_level():
    rng, x = np.random.default_rng(1), np.arange(900.0)
    site = np.where(x < 600, rng.choice(["b", "c"], 900), rng.choice(["a", "b", "c"], 900))
    noise = np.convolve(rng.normal(size=939), 0.8 ** np.arange(40), "valid")
    rows = pl.DataFrame({"x": x, "site": site, "y": x / 100 + (site == "c") + noise})
    first = pls.fit("x", "y", data=rows[:600], covariates="site")
    second = pls.moments("x", "y", data=rows[600:], covariates="site")
    actual, expected = (reload((f.moments() + second).fit()) for f in (reload(first), first))
    assert (actual.noise_model, actual.degree) == ("autocorrelated", 1)
    assert_identical(actual.cov, expected.cov)
    # The slope's error is 3 times the classical one for this AR(1) coefficient.
    assert 2 < actual.stderr[1] / actual.moments().fit(1).stderr[1] < 4.5


def test_equal_rows_at_another_level_are_not_duplicates():
    parts = [sum_rows(ROWS.with_columns(site=pl.lit(level))) for level in ("east", "west")]
    assert sum(map(reload, parts)).n == 2 * len(ROWS)
    with pytest.raises(pls.DataError, match="count twice"):
        reload(parts[0]) + reload(parts[0])


def test_repr_lists_the_inputs():
    assert repr(sum_rows(degree=(2, 1))) == (
        "<Moments of 240 rows, to degree (2, 1) in ['a', 'b'], period=1.5 (harmonics=2), "
        "covariates ['z', 'site'], with no weights>"
    )


@pytest.mark.parametrize("options", [{"errors": "hc3"}, {"loss": "huber"}, {"degree": "auto"}])
@pytest.mark.parametrize("copy", [reload, lambda fit: pickle.loads(pickle.dumps(fit))])
def test_copy_predicts_identically(copy, options):
    rows = ROWS.filter((pl.col("site") != "east") | (pl.col("device") != 1))
    fit, points = fit_rows(rows, by="device", **options), rows.filter(device=1)[:5]
    for original in (fit, fit[1]):
        actual, expected = (
            f.predict(points, band="prediction") for f in (copy(original), original)
        )
        assert_identical((actual.low, actual.high), (expected.low, expected.high))


def as_tuple(items):
    return {"tuple": [as_tuple(item) if isinstance(item, list) else item for item in items]}


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("basis", None, "invalid basis for this model"),
        ("basis degree", 2, r"records: expected float64 of shape"),
        ("basis degree", 0, "terms that basis lacks"),
        ("basis degree", 100, "5,151, and the limit is 500"),
        ("basis degrees", as_tuple([1]), r"basis\.degrees=\(1,\)"),
        ("basis levels", as_tuple([[], ["b", "a", "c"]]), "levels of 'site'"),
        ("basis levels", as_tuple([["a"], ["b", "c"]]), "levels of 'z'"),
        ("basis levels", as_tuple([[], list(map(str, range(9999)))]), "levels of 'site'"),
        ("model exponents", as_tuple([[1, -1], [1, 0]]), "invalid field exponents"),
        ("model variables", [{"name": "v"}] * 20, "variables: 21, and the limit is 20"),
        ("model periods", [{"length": 0, "harmonics": 1, "label": ""}], r"periods\.length=0"),
        ("model periods", [{"length": 1, "harmonics": 10**9, "label": ""}], "periods.harmonics"),
        ("model through", as_tuple([[0, 0]]), "invalid field through"),
        ("metadata predictors", [], "invalid field predictors"),
        ("metadata grid_shape", as_tuple([-1, 2]), "invalid field grid_shape"),
    ],
)
def test_invalid_field_raises(path, value, message):
    FITS["every term"]().save("f.polylsq")
    header, members = read_members("f.polylsq")
    node, (*parent_keys, last_key) = header["content"]["moments"], path.split()
    for key in parent_keys:
        node = node[key]
    node[last_key] = value
    write_members("f.polylsq", header, members)
    with pytest.raises(pls.DataError, match=message):
        pls.load("f.polylsq")


def test_saved_record_has_the_documented_layout():
    covariates = {"z": [1.0, 5, 3], "k": ["u", "v", "v"]}
    pls.moments([0, 1, 2], [1, 2, 4], 1, covariates=covariates).save("m.polylsq")
    record = np.frombuffer(read_members("m.polylsq")[1]["0"])
    assert_array_equal(record[12:28:2], [0, 2, 1, 5, 0, 1, 0, 1])
    columns = np.array([[1, 1, 1], [-1, 1, 0], [1, -1, -1], [-1, 1, 1], [-1, 0, 1]])
    assert len(record) == 12 + 4 * 4 + 6 * 7
    assert_allclose(record[28:58:2], (columns @ columns.T)[np.tril_indices(5)], atol=1e-14)


@pytest.mark.parametrize(
    ("column", "value"), [(16, 1e300), (17, 1e9), (20, 0.5), (32, 0.5), (-2, np.nan)]
)
def test_invalid_record_raises(column, value):
    FITS["every term"]().save("f.polylsq")
    header, members = read_members("f.polylsq")
    record = np.frombuffer(members["0"]).copy()
    record[column] = value
    write_members("f.polylsq", header, members | {"0": record.tobytes()})
    with pytest.raises(pls.DataError, match=r"damaged .* in records"):
        pls.load(Path("f.polylsq"))
