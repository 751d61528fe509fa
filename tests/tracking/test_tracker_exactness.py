"""Each state matches the exact fit of the rows in the tracker's memory. The data are synthetic."""

import numpy as np
import pytest
from oracle import ExactFit
from tracker_reference import (
    assert_exact,
    compute_error_ratio,
    compute_expected_state,
    list_memory_rows,
)

import polylsq as pls
from polylsq._tracking import recursion
from polylsq._tracking.recursion import track_segments

STEP_GENERATORS = {
    "even": lambda rng, n: np.ones(n),
    "uneven": lambda rng, n: rng.exponential(size=n),
    "repeated": lambda rng, n: rng.integers(0, 3, n) * 1.0,
    "long gaps": lambda rng, n: np.where(rng.random(n) < 0.06, 300, 1) * rng.uniform(0.5, 1.5, n),
    "clustered": lambda rng, n: np.exp(3 * rng.normal(size=n)),
}
MEMORIES = ("expanding", "half_life", "window", "span", "process_noise")


def generate_case(rng, steps, memory, degree):
    """Return random times, readings and options, with occasional offsets, spikes and NaNs."""
    n = degree + int(rng.integers(6, 30))
    t, step = np.cumsum(STEP_GENERATORS[steps](rng, n)), 1
    noise = 10.0 ** rng.choice([0, -1, -3, -6])
    z = np.sin(5 * t / max(t[-1], 1)) + noise * rng.normal(size=n) + rng.choice([0, 0, 1e9])
    if rng.random() < 0.3:
        t, step = (t * 1e6).astype(np.int64) + 1_700_000_000 * 10**9, 10**6
    elif rng.random() < 0.3:
        t += 1.7e9
    z[1:][rng.random(n - 1) < rng.choice([0, 0, 0.05, 0.4])] = np.nan
    sizes = {
        "half_life": float(rng.choice([1, 5, 100])) * step,
        "window": degree + int(rng.choice([1, 2, 8])),
        "span": (degree + 3.03125) * step,
        "process_noise": noise**2 * 10.0 ** rng.integers(-8, 3),
    }
    options = {"unit": step} | ({memory: sizes[memory]} if memory in sizes else {})
    kind = rng.integers(2 if memory == "process_noise" else 4)
    if kind < 2:
        options["sigma"] = noise * rng.uniform(0.5, 2, n) if kind else noise
    elif kind == 2:
        options["weights"] = rng.integers(0, 4, n) * 10.0 ** rng.integers(-3, 3, n)
    if kind >= 2:  # with a known sigma, rounding in a spike's weight would exceed the tolerance
        z[rng.random(n) < rng.choice([0, 0, 0.05])] = 1e37
    if memory != "process_noise" and rng.random() < 0.3:
        choices = [{"fractions": 0.3}, {"fractions": rng.random(degree + 1).tolist()}]
        choices += [{"bound": noise / 8}, {"bound": 2.0, "fractions": 0.5}] * int(kind < 2)
        options |= choices[rng.integers(len(choices))]
    return t, z, options


def check_track(seed, steps, memory, degree):
    rng = np.random.default_rng([seed, degree, len(steps), len(memory)])
    t, z, options = generate_case(rng, steps, memory, degree)
    ahead = float(rng.choice([0, 0, 2.5])) * options["unit"]
    assert_exact(t, z, degree, rows=rng.integers(0, len(t), 4), ahead=ahead, **options)


def check_tracker(seed, steps, memory, degree):
    """Check `Tracker`, including late samples, the full covariance and the noise estimate."""
    rng = np.random.default_rng([seed, degree, len(steps), len(memory), 1])
    t, z, options = generate_case(rng, steps, memory, degree)
    t[rng.random(len(t)) < 0.05] -= 3 * options["unit"]
    per_sample = {
        name: options.pop(name) for name in ("sigma", "weights") if np.ndim(options.get(name))
    }
    tracker, statuses = pls.Tracker(degree, **options), []
    p = (
        per_sample["sigma"] ** -2
        if "sigma" in per_sample
        else per_sample.get("weights", np.ones(len(t)))
    )
    options |= {"sigma": 1} if "sigma" in per_sample else {}
    t, z, p, checked_rows = t.tolist(), z.tolist(), p.tolist(), rng.integers(0, len(t), 4)
    for row in range(len(t)):
        statuses.append(
            tracker.update(t[row], z[row], **{k: v[row] for k, v in per_sample.items()})
        )
        assert (statuses[-1] == "late") == (t[row] < max(t[: row + 1]))
        if row not in checked_rows or statuses[-1] == "late":
            continue
        memory_rows = list_memory_rows(t, statuses, row, options)
        expected = compute_expected_state(t, z, p, memory_rows, t[row], t[row], degree, options)
        error = compute_error_ratio(expected, tracker.state, tracker.stderr, tracker.bias)
        assert error <= 1, f"row {row}: {error:.3g} times the allowed error"
        if statuses[-1] == "ill-conditioned":
            continue
        if expected and (expected.dof or "sigma" in options):
            scale = np.outer(tracker.stderr, tracker.stderr)
            assert (
                abs(tracker.cov - expected.cov) <= 1e-8 * scale + expected.floor.max() ** 2
            ).all()
        if expected and expected.dof and "sigma" not in options:
            assert tracker.dof == pytest.approx(expected.dof, rel=1e-9)
            assert tracker.sigma == pytest.approx(expected.noise, rel=1e-8, abs=expected.floor[0])


@pytest.mark.parametrize("check", [check_track, check_tracker])
@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.parametrize("degree", [0, 1, 2, 3, 5, 8])
def test_random_tracks_match_exact_fit(check, memory, degree):
    for steps in STEP_GENERATORS:
        for seed in range(2 if degree < 5 else 1):
            check(seed, steps, memory, degree)


@pytest.mark.parametrize("gap", [20, 50, 190, 201, 1e6])
@pytest.mark.parametrize("degree", [1, 2, 4])
def test_long_gap_with_half_life(degree, gap):
    rng = np.random.default_rng(2)
    t = np.cumsum(rng.uniform(0.1, 0.3, 24)) + gap * (np.arange(24) >= 12)
    track = assert_exact(t, rng.normal(size=24), degree, half_life=np.log(2), rows=range(11, 20))
    assert (track.status[12] == "starting") == (gap > 200)


@pytest.mark.parametrize("memory", [{}, {"half_life": 4.0}, {"window": 7}])
@pytest.mark.parametrize("step", [1e-60, 1e60])
@pytest.mark.parametrize("size", [1e-200, 1e200])
def test_result_is_scale_invariant(size, step, memory):
    rng = np.random.default_rng(3)
    t, z = np.cumsum(rng.uniform(0.5, 1.5, 12)), rng.normal(size=12)
    scaled = {
        name: value * step if name == "half_life" else value for name, value in memory.items()
    }
    unscaled = assert_exact(t, z, 3, rows=[11], **memory)
    actual = pls.track(t * step, z * size, 3, unit=step, **scaled)
    np.testing.assert_allclose(actual.state / size, unscaled.state, rtol=1e-9)
    np.testing.assert_allclose(actual.stderr / size, unscaled.stderr, rtol=1e-9)


@pytest.mark.parametrize("memory", [{}, {"half_life": 4.0}, {"window": 14}])
@pytest.mark.parametrize(("degree", "first_step"), [(2, 1e-40), (2, 1e12), (8, 1e-17)])
def test_extreme_first_step(degree, first_step, memory):
    rng = np.random.default_rng(4)
    t = np.r_[-first_step, 0, np.cumsum(rng.uniform(50, 150, 20))]
    memory = memory | ({"half_life": 400.0} if "half_life" in memory else {})
    z = rng.normal(size=22)
    track = assert_exact(t, z, degree, rows=[21], **memory)
    tracker = pls.Tracker(degree, **memory)
    for sample in zip(t, z, strict=True):
        tracker.update(*sample)
    assert (abs(tracker.state - track.state[-1]) < 1e-9 * track.stderr[-1]).all()


@pytest.mark.parametrize("gap", [1e2, 1e4, 1e6, 1e9])
@pytest.mark.parametrize("rows_before_gap", [1, 12])
@pytest.mark.parametrize("degree", [2, 4, 8])
def test_state_after_large_gap_is_accurate_or_ill_conditioned(degree, rows_before_gap, gap):
    rng = np.random.default_rng(6)
    t = np.cumsum(rng.uniform(0.5, 1.5, rows_before_gap + 10)) + gap * (
        np.arange(rows_before_gap + 10) >= rows_before_gap
    )
    z = rng.normal(size=len(t))
    gated = {"window": 11, "gate": 1 - 1e-15}
    for memory in ({}, {"half_life": gap}, gated, {"process_noise": 1e-3}):
        track = pls.track(t, z, degree, sigma=1, **memory)
        is_ill_conditioned = track.status == "ill-conditioned"
        assert np.isnan(track.state[is_ill_conditioned]).all()
        assert not is_ill_conditioned.any() or gap**degree > 1e20
        rows = [
            row
            for row in (rows_before_gap, rows_before_gap + 1, rows_before_gap + 9)
            if not is_ill_conditioned[row]
        ]
        assert_exact(t, z, degree, sigma=1, rows=rows, **memory)


@pytest.mark.parametrize("scenario", ["none", "gate", "weights", "spike", "outage", "dates"])
def test_result_is_bit_identical_for_any_thread_count(scenario, n=160_000):
    rng = np.random.default_rng(7)
    t, z = np.cumsum(rng.exponential(size=n)), rng.normal(size=(n, 2))
    options = {"half_life": 5}
    match scenario:
        case "gate":  # a manoeuvre spans the start of the second thread's segment
            z[n // 3 - 2 :] += 100
            options |= {"sigma": 1, "gate": 0.99, "bound": 0.1}
        case "weights":
            options |= {"weights": rng.exponential(size=n)}
        case "spike":  # its effect outlasts the warm-up rows
            z[n // 3 - 1500] = 1e100
        case "outage":
            z[n // 3 - 1300 : n // 3 + 10, 0] = np.nan
        case "dates":
            t, options = (t * 1e9 + 1.8e18).astype("M8[ns]"), {"half_life": "5s"}
    serial, parallel = (pls.track(t, z, 2, threads=threads, **options) for threads in (1, 3))
    assert serial.table().equals(parallel.table())


@pytest.mark.parametrize("axes", [1, 2])
@pytest.mark.parametrize("memory", [{}, {"half_life": 1e5}, {"process_noise": 1e-6}])
def test_long_memory_is_bit_identical_for_any_thread_count(memory, axes, n=100_000):
    rng = np.random.default_rng(9)
    t, z = np.cumsum(rng.exponential(size=n)), rng.normal(size=(n, axes))
    z[int(n * recursion._FIRST_PART_FRACTION) - 2 :] += 100  # a restart spans the two parts
    serial, parallel = (
        pls.track(t, z, 2, sigma=1, gate=0.99, threads=threads, **memory) for threads in (1, 3)
    )
    assert serial.table().equals(parallel.table())


@pytest.mark.parametrize("memory", [{}, {"half_life": 5}, {"process_noise": 1e-3}])
@pytest.mark.parametrize("degree", [0, 1, 2, 3, 8])
def test_scalar_kernel_is_bit_identical_to_vector_kernel(degree, memory):
    rng = np.random.default_rng(10)
    t, z = np.cumsum(rng.integers(0, 4, 200)) + 1.7e9, rng.normal(size=200)
    z[rng.random(200) < 0.1] = np.nan
    scalar, vector = (
        pls.track(t, y, degree, sigma=1, ahead=0.3, **memory) for y in (z, np.c_[z, z])
    )
    np.testing.assert_array_equal(scalar.state, vector.state[:, 0])
    np.testing.assert_array_equal(scalar.stderr, vector.stderr[:, 0])
    np.testing.assert_array_equal(scalar.status, vector.status)


@pytest.mark.parametrize("process_noise", [1e-24, 1e-9, 1e-2, 1e2, 1e8])
@pytest.mark.parametrize("degree", [0, 1, 2, 4, 8])
def test_process_noise_is_exact_for_both_time_updates(degree, process_noise):
    """The steps and noise levels fall on both sides of the float64 update's condition limit."""
    rng = np.random.default_rng([11, degree])
    t = 1.7e9 + np.cumsum(rng.lognormal(0, 1.5, 30))
    z = 1e9 + 1e3 * (t - t[0]) + rng.normal(size=30)
    assert_exact(t, z, degree, sigma=1, process_noise=process_noise, rows=[15, 29])


def test_negligible_process_noise_does_not_drift_over_a_long_run(n=200_000):
    rng = np.random.default_rng(12)
    t = 1.7e9 + np.cumsum(rng.uniform(0.5, 1.5, n))
    z = 1e9 + 1e3 * (t - t[0]) + rng.normal(size=n)
    expected, actual = (pls.track(t, z, 2, sigma=1, process_noise=q) for q in (None, 1e-40))
    tolerance = np.maximum(1e-9 * expected.stderr, 4 * np.spacing(abs(expected.state)))
    assert (abs(actual.state - expected.state) <= tolerance)[2:].all()


@pytest.mark.parametrize("axes", [1, 9])
def test_parallel_fading_track_outputs_each_row_once(axes, monkeypatch, n=100_000):
    rng, output_counts = np.random.default_rng(8), []

    def track_and_count(pieces, new_state, advance, axes):
        def advance_and_count(state, rows, writes_output):
            output_counts.append((rows.stop - rows.start) * writes_output)
            advance(state, rows, writes_output)

        track_segments(pieces, new_state, advance_and_count, axes)

    monkeypatch.setattr(recursion, "track_segments", track_and_count)
    t, z, weights = np.cumsum(rng.exponential(size=n)), rng.normal(size=(n, axes)), rng.random(n)
    pls.track(t, z, half_life=20, weights=weights, gate=0.999, threads=2)
    assert sum(output_counts) == n


@pytest.mark.parametrize("memory", [{}, {"half_life": 0.9}, {"window": 50}])
def test_large_readings_over_a_long_run(memory):
    rng = np.random.default_rng(5)
    t = 1.7e9 + np.cumsum(rng.uniform(0.5, 1.5, 50_000))
    z = 1e9 + 1e3 * (t - t[0]) + rng.normal(size=len(t))
    track = pls.track(t, z, 2, gate=1 - 1e-15, **memory)
    if memory:
        # Rows older than these have less than 2**-90 of the weight.
        rows = range(len(t) - memory.get("window", 90), len(t))
        expected = compute_expected_state(t, z, np.ones(len(t)), rows, t[-1], t[-1], 2, memory)
        assert compute_error_ratio(expected, track.state[-1], track.stderr[-1]) <= 1
    else:
        exact = ExactFit(t, z, 2, origin=t[-1])
        tolerance = np.maximum(1e-9 * exact.stderr, 4 * np.spacing(abs(exact.coef)))
        assert (abs(track.state[-1] / [1, 1, 2] - exact.coef) <= tolerance).all()
        assert (abs(track.stderr[-1] / [1, 1, 2] - exact.stderr) <= tolerance).all()
