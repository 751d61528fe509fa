"""The search for the knots of one series, against brute force on dense design matrices."""

import itertools
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import make_lsq_spline
from scipy.optimize import minimize

from polylsq._regression.knots import search_grid, search_series
from polylsq._regression.knots.search import MAX_SEARCHED_KNOTS, KnotSearch


class Problem:
    def __init__(self, x, y, degree, continuity, min_rows=None, weights=None, others=()):
        self.x, self.y, self.degree, self.continuity = x - x[0], y, degree, continuity
        self.min_rows, self.weights = min_rows or degree + 1, weights
        self.others = np.reshape(others, (len(others), len(x)))

    def create_search(self):
        options = self.degree, self.continuity, self.min_rows
        return KnotSearch(self.x, self.y, self.weights, self.others, *options)

    def is_feasible(self, knots):
        pieces = np.split(self.x, self.x.searchsorted(knots))
        return all(len(p) >= self.min_rows and len(set(p)) > self.degree for p in pieces)

    def compute_ssr(self, knots):
        if not self.is_feasible(knots):
            return 1e300
        x, powers = self.x, range(self.continuity + 1, self.degree + 1)
        columns = [x**power for power in range(self.degree + 1)]
        columns += [(x >= knot) * (x - knot) ** power for knot in knots for power in powers]
        roots = np.ones(len(x)) if self.weights is None else np.sqrt(self.weights)
        design, y = (np.array([*columns, *self.others]) * roots).T, self.y * roots
        return np.sum((y - design @ np.linalg.lstsq(design, y)[0]) ** 2)

    def search_rows(self, count):
        """Return the SSR of each set of knots at rows."""
        choices = itertools.combinations(np.unique(self.x)[1:], count)
        return {knots: self.compute_ssr(knots) for knots in choices}


def generate_problem(seed, row_count, degree, continuity, min_rows=None, other_count=0):
    """Return a weighted problem with ties and two changes."""
    rng = np.random.default_rng(seed)
    x = np.sort(rng.integers(0, 3 * row_count, row_count)) / (3 * row_count)
    others = rng.normal(size=(other_count, row_count)) + 5 * x**2
    y = rng.normal(0, 0.05, row_count) + others.sum(axis=0)
    for knot, change in (0.3, 2), (0.7, -3):
        y += change * (x >= knot) * (x - knot) ** (continuity + 1)
    return Problem(x, y, degree, continuity, min_rows, rng.uniform(0.5, 2, row_count), others)


@pytest.mark.parametrize(
    ("degree", "min_rows", "other_count"), [(0, 1, 0), (0, 4, 0), (1, 3, 0), (2, 3, 0), (1, 3, 2)]
)
def test_jumps_match_brute_force(degree, min_rows, other_count):
    problem = generate_problem(degree, 22, degree, -1, min_rows, other_count)
    search = problem.create_search()
    for count in range(4):
        table, candidate = problem.search_rows(count), search.find_knots(count)
        assert candidate.ssr == pytest.approx(min(table.values()), rel=1e-10)
        assert candidate.ssr == pytest.approx(table[tuple(candidate.knots)], rel=1e-10)
        max_ssr = candidate.ssr * 1.5
        inside = np.array([knots for knots, ssr in table.items() if ssr <= max_ssr])
        expected = np.column_stack([inside.min(axis=0), inside.max(axis=0)])
        assert_array_equal(search.compute_intervals(candidate, max_ssr), expected)


def test_nile_matches_published_breakpoints(reference_data):
    directory = reference_data / "models"
    published = json.loads((directory / "published.json").read_text())
    expected = published["nile.csv"]["level_breaks_min_segment_15"]
    flow = np.loadtxt(directory / "nile.csv", delimiter=",", skiprows=1)[:, -1]
    search = Problem(np.arange(100.0), flow, 0, -1, 15).create_search()
    assert search.max_knot_count == 5
    for count, knots in enumerate(expected["last_row_of_each_segment"]):
        candidate = search.find_knots(count)
        assert candidate.knots.tolist() == knots
        assert round(candidate.ssr) == expected["rss"][count]


def test_jumps_above_the_exact_limit_are_found_to_the_row():
    x = np.arange(100_000.0)
    knots = [137, 40_001, 77_777]
    y = np.searchsorted(knots, x, "right") % 2 + np.random.default_rng(0).normal(0, 0.1, len(x))
    search = Problem(x, y, 0, -1).create_search()
    candidate = search.find_knots(3)
    assert candidate.knots.tolist() == knots
    intervals = search.compute_intervals(candidate, candidate.ssr + 0.07)
    assert intervals.T.tolist() == [knots, knots]


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize(
    ("degree", "continuity", "other_count"), [(1, 0, 0), (1, 0, 2), (2, 0, 0), (2, 1, 0), (3, 2, 1)]
)
def test_continuous_knots_are_no_worse_than_brute_force(degree, continuity, other_count, count):
    problem = generate_problem(count, 24, degree, continuity, other_count=other_count)
    candidate, table = problem.create_search().find_knots(count), problem.search_rows(count)
    assert candidate.ssr == pytest.approx(problem.compute_ssr(candidate.knots), rel=1e-9)
    for knots in sorted(table, key=table.get)[:2]:
        reference = minimize(problem.compute_ssr, knots, method="Nelder-Mead")
        assert candidate.ssr <= reference.fun * (1 + 1e-7)


@pytest.mark.parametrize(("degree", "other_count"), [(1, 0), (1, 2), (2, 0)])
def test_continuous_intervals_end_where_the_profile_crosses_the_limit(degree, other_count):
    problem = generate_problem(5, 80, degree, degree - 1, 8, other_count)
    search = problem.create_search()
    candidate = search.find_knots(2)
    margins = candidate.ssr * np.array([0.03, 0.05])
    intervals = search.compute_intervals(candidate, candidate.ssr + margins)
    for knot, side in itertools.product(range(2), range(2)):
        limit = intervals[knot, side]
        assert (limit > candidate.knots[knot]) == side
        others = np.linspace(0, problem.x[-1], 400)
        ssr = min(problem.compute_ssr(sorted([limit, other])) for other in others)
        assert ssr - candidate.ssr == pytest.approx(margins[knot], rel=0.03)


@pytest.mark.parametrize(("offset", "slope"), [(0, 0), (1e6, 0), (0, 1e6)])
@pytest.mark.parametrize(("degree", "row_count"), [(1, 50), (1, 30_000), (2, 500), (3, 500)])
def test_noise_free_knots_are_exact(degree, row_count, offset, slope):
    x = np.linspace(0, 1, row_count)
    knots = np.array([0.2137, 0.5521, 0.8093])
    y = offset + slope * x + np.maximum(x[:, None] - knots, 0) ** degree @ [30, -50, 40]
    search = Problem(x, y, degree, degree - 1).create_search()
    candidate = search.find_knots(3)
    assert_allclose(candidate.knots, knots, rtol=0, atol=1e-9)
    assert_allclose(search.compute_intervals(candidate, candidate.ssr).T, [knots] * 2, atol=1e-8)


@pytest.mark.parametrize(("degree", "count"), [(1, 20), (10, 2)])
def test_many_knots_and_high_degrees_match_scipy(degree, count):
    x = np.linspace(0, 1, 600)
    y = np.abs(np.sin(11 * x)) + np.random.default_rng(0).normal(0, 0.01, len(x))

    def compute_ssr(knots):
        padded = np.concatenate([np.zeros(degree + 1), knots, np.ones(degree + 1)])
        return np.sum((make_lsq_spline(x, y, padded, degree)(x) - y) ** 2)

    candidate = Problem(x, y, degree, degree - 1).create_search().find_knots(count)
    assert candidate.ssr == pytest.approx(compute_ssr(candidate.knots), rel=1e-8)
    assert candidate.ssr < compute_ssr(np.linspace(0, 1, count + 2)[1:-1])


@pytest.mark.parametrize("continuity", [-1, 0])
@pytest.mark.parametrize("row_count", [35, 1200])
def test_largest_count_is_feasible(row_count, continuity):
    problem = generate_problem(0, row_count, 1, continuity, row_count // 5 - 1)
    search = problem.create_search()
    candidate = search.find_knots(search.max_knot_count)
    assert len(candidate.knots) == 4
    assert problem.is_feasible(candidate.knots)
    assert search.find_knots(5) is None
    intervals = search.compute_intervals(candidate, np.inf)
    assert problem.is_feasible(intervals[:, 0])
    assert problem.is_feasible(intervals[:, 1])


def test_intervals_contain_the_knots_of_an_ill_conditioned_fit():
    for seed in range(10):
        rng = np.random.default_rng(seed)
        x = np.append(np.sort(rng.random(59)), 1e9)
        y, weights = rng.normal(size=60), rng.lognormal(0, 4, 60)
        search = Problem(x, y, 6, 5, weights=weights).create_search()
        candidate = search.find_knots(2)
        lows, highs = search.compute_intervals(candidate, 1.1 * candidate.ssr).T
        assert np.all((lows <= candidate.knots) & (candidate.knots <= highs))


def test_count_is_limited():
    search = generate_problem(0, 500, 0, -1).create_search()
    assert search.max_knot_count == MAX_SEARCHED_KNOTS


@pytest.mark.parametrize("continuity", [-1, 0])
def test_constant_y_has_feasible_knots(continuity):
    problem = Problem(np.arange(30.0), np.full(30, 7.0), 1, continuity)
    search = problem.create_search()
    candidate = search.find_knots(2)
    assert problem.is_feasible(candidate.knots)
    assert candidate.ssr == 0
    assert_allclose(search.compute_intervals(candidate, 0), [[2, 26], [4, 28]], atol=1)


def test_aliased_shared_column_is_ignored():
    problem = generate_problem(0, 60, 1, 0)
    expected = problem.create_search().find_knots(2)
    problem.others = np.array([0.1 * problem.x + 3, np.ones(60)])
    candidate = problem.create_search().find_knots(2)
    assert_allclose([*candidate.knots, candidate.ssr], [*expected.knots, expected.ssr], rtol=1e-6)


@pytest.mark.parametrize("continuity", [-1, 0])
def test_result_is_independent_of_call_order_and_size(continuity, monkeypatch):
    problem = generate_problem(0, 100, 1, continuity)
    expected = problem.create_search().find_knots(3)
    for module in search_grid, search_series:
        monkeypatch.setattr(module, "WORK_PER_CALL", 1000)
    search = problem.create_search()
    ssr = [search.find_knots(count).ssr for count in range(6)]
    assert ssr == sorted(ssr, reverse=True)
    assert_array_equal(search.find_knots(3).knots, expected.knots)
