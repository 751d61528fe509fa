"""Exact polynomial least squares: the reference implementation for the accuracy tests.

It shares no code with polylsq and does not import it. Every input is taken as the rational number
it represents. The normal equations are summed in integers and solved in rationals, so the
coefficients and SSR are exact, zeros included. Inverting the normal matrix exactly takes seconds at
degree 30, so the inverse and all that depends on it use ball arithmetic with about 70 guard digits.

With X the matrix of powers, W the weights and v(t) one row of X, the accuracy bounds use

    C = (X' W X)^-1        M = n times the largest weight
    Y = the larger of the ranges of y and of the exact curve
    K = M max v' C v       B_k = M Y max |(C v)_k|       digits = min(15, floor(28 - log10 K))

where each max is over 4 degree + 1 Chebyshev points that span x, ends included.

The cost grows with the bit length of the sums. Each distinct sigma, or distinct x under a weight
rule, adds a denominator: with thousands of rows or a high degree, draw those from a few values.
"""

import itertools
import math
import sys
from fractions import Fraction
from functools import cached_property, wraps

import numpy as np
from flint import arb, arb_mat, ctx, fmpq, fmpq_mat, fmpz, fmpz_mat

GUARD_BITS = 256


class ExactFit:
    """The exact least-squares polynomial of one series, with the options of `polylsq.fit`.

    Rows with NaN or a zero weight are dropped. `origin` and `unit` may be fractions.

    Rounded to float64: `coef`, `ssr`, `sigma`, `r2`, `cov`, `stderr`, `K`, `Y`, `B`, and the
    methods' results. Exact: `rational_coef`, `rational_ssr`, `n`, `dof`, `digits`.
    """

    def __init__(
        self, x, y, degree=None, *, weights=None, sigma=None, powers=None, origin=0, unit=1
    ):
        self.powers = list(range(degree + 1)) if powers is None else sorted(map(int, powers))
        self.degree = self.powers[-1]
        self.known_noise = sigma is not None
        self._given_sigma = sigma if np.ndim(sigma) == 0 else None
        self._origin, self._unit = as_rational(origin), as_rational(unit)
        self.x, self.y, weights = _select_valid_rows(x, y, weights, sigma)
        self.n = len(self.x)
        self.dof = self.n - len(self.powers)
        self._M = self.n * max(weights)

        # The unknowns multiply powers of the integer u; (x - origin) / unit is u * self._step.
        u, self._step = _scale_to_integers([self._transform_x(value) for value in self.x.tolist()])
        z, z_step = _scale_to_integers([as_rational(value) for value in self.y.tolist()])
        uu, uz, zz, w_step = _compute_weighted_sums(u, z, weights, self.degree)
        self._normal = fmpz_mat([[uu[j + k] for k in self.powers] for j in self.powers])
        self._w_step = w_step
        rhs = fmpz_mat([[uz[k]] for k in self.powers])
        solution = fmpq_mat(self._normal).solve(fmpq_mat(rhs)).entries()

        self.rational_coef = [fmpq(0)] * (self.degree + 1)
        for k, value in zip(self.powers, solution, strict=True):
            self.rational_coef[k] = value * z_step / self._step**k
        explained = (fmpq_mat(rhs.transpose()) * fmpq_mat([[c] for c in solution]))[0, 0]
        total = zz - fmpq(uz[0] ** 2, uu[0]) if self.powers[0] == 0 else fmpq(zz)
        self.rational_ssr = (zz - explained) * z_step**2 * w_step
        self.coef = np.array([_round_to_float(c) for c in self.rational_coef])
        self.ssr = _round_to_float(self.rational_ssr)
        self.r2 = _round_to_float(1 - (zz - explained) / total) if total else math.nan

    def _with_working_precision(method):
        @wraps(method)
        def at_working_precision(self, *args, **kwargs):
            with ctx.workprec(self._inverse[0]):
                return method(self, *args, **kwargs)

        return at_working_precision

    @cached_property
    @_with_working_precision
    def sigma(self):
        if self._given_sigma is not None:
            return float(self._given_sigma)
        return _round_to_float(self._compute_mean_square().sqrt())

    @cached_property
    @_with_working_precision
    def cov(self):
        return _round_to_floats(
            self._C * self._compute_noise_variance(), (self.degree + 1, self.degree + 1)
        )

    @cached_property
    @_with_working_precision
    def stderr(self):
        return _round_to_floats(
            [
                (self._C[k, k] * self._compute_noise_variance()).sqrt()
                for k in range(self.degree + 1)
            ]
        )

    @cached_property
    def K(self):
        return _round_to_float(self._K)

    @cached_property
    def Y(self):
        return _round_to_float(self._Y)

    @cached_property
    def B(self):
        return _round_to_floats(self._B)

    @cached_property
    def digits(self):
        return self._compute_digits()

    @_with_working_precision
    def value(self, at, derivative=0):
        """The curve, or its derivative per `unit`, at the points `at`."""
        return _round_to_floats(self._evaluate(np.ravel(at).tolist(), derivative), np.shape(at))

    @_with_working_precision
    def variance(self, at, derivative=0):
        """The variance of `value`, from the known noise variance or else the estimated one."""
        forms = self._compute_quadratic_forms(np.ravel(at).tolist(), derivative)
        return _round_to_floats(
            [form * self._compute_noise_variance() for form in forms], np.shape(at)
        )

    def count_ulps(self, coef):
        """The error of each given coefficient, in units in the last place of the exact one."""
        return np.array(
            [
                _round_to_float(abs(as_rational(actual) - exact) / as_rational(math.ulp(rounded)))
                if math.isfinite(actual) and math.isfinite(rounded)
                else (0.0 if actual == rounded else math.inf)
                for actual, exact, rounded in zip(coef, self.rational_coef, self.coef, strict=True)
            ]
        )

    def _transform_x(self, x):
        return (as_rational(x) - self._origin) / self._unit

    def _compute_mean_square(self):
        return arb(self.rational_ssr) / self.dof if self.dof else arb("nan")

    def _compute_noise_variance(self):
        return arb(1) if self.known_noise else self._compute_mean_square()

    def _compute_digits(self, slack=0.0):
        return min(15, math.floor(28 - float(self._K.log() / arb(10).log()) + slack))

    @cached_property
    def _nodes(self):
        low, high = as_rational(self.x.min()), as_rational(self.x.max())
        positions = (1 - np.cos(np.linspace(0, np.pi, 4 * self.degree + 1))) / 2
        return [low + (high - low) * as_rational(position) for position in positions]

    @cached_property
    def _inverse(self):
        """The working precision in bits, and C at that precision, zero for absent powers."""
        size = len(self.powers)
        for attempt in itertools.count():
            with ctx.workprec(1024 << attempt):
                # Scale to a unit diagonal, so that the choice of pivots is independent of units.
                scale = [1 / arb(self._normal[j, j]).sqrt() for j in range(size)]
                inverse = _scale_both_sides(self._normal, scale).inv(nonstop=True)
                diagonal = [inverse[j, j] for j in range(size)]
                if all(entry.is_finite() and entry > 0 for entry in diagonal):
                    # Cancellation in v' C v can lose up to log2 of the largest diagonal entry.
                    bits = GUARD_BITS + int(float(_find_max_abs(diagonal).log()) / math.log(2))
                    if min(entry.rel_accuracy_bits() for entry in diagonal) >= bits:
                        break
        with ctx.workprec(bits):
            for j, k in enumerate(self.powers):
                scale[j] /= arb(self._step) ** k * arb(self._w_step).sqrt()
            inverse = _scale_both_sides(inverse, scale)
        padded = arb_mat(self.degree + 1, self.degree + 1)
        for (i, row), (j, column) in itertools.product(enumerate(self.powers), repeat=2):
            padded[row, column] = inverse[i, j]
        return bits, padded

    @property
    def _C(self):
        return self._inverse[1]

    def _build_design(self, points, derivative=0):
        rows = []
        for point in points:
            t, power = arb(self._transform_x(point)), arb(1)
            row = [0] * min(derivative, self.degree + 1)
            for k in range(derivative, self.degree + 1):
                row.append(power * math.perm(k, derivative))
                power *= t
            rows.append(row)
        return arb_mat(rows)

    def _evaluate(self, points, derivative=0):
        coef = arb_mat([[arb(c)] for c in self.rational_coef])
        return (self._build_design(points, derivative) * coef).entries()

    def _compute_quadratic_forms(self, points, derivative=0):
        """The quadratic form v' C v at each point."""
        rows = self._build_design(points, derivative)
        return _compute_row_dot_products(rows, rows * self._C)

    @cached_property
    @_with_working_precision
    def _at_nodes(self):
        """The rows v and C v at the Chebyshev points."""
        rows = self._build_design(self._nodes)
        return rows, rows * self._C

    @cached_property
    @_with_working_precision
    def _K(self):
        return self._M * _find_max_abs(_compute_row_dot_products(*self._at_nodes))

    @cached_property
    @_with_working_precision
    def _Y(self):
        curve = [value.mid() for value in self._evaluate(self._nodes)]
        y_range = arb(as_rational(self.y.max()) - as_rational(self.y.min()))
        return _find_max_abs([y_range, max(curve) - min(curve)])

    @cached_property
    @_with_working_precision
    def _B(self):
        columns = self._at_nodes[1].transpose().tolist()
        return [self._M * self._Y * _find_max_abs(column) for column in columns]


def assert_meets_bounds(fit, x, y, degree=None, *, from_moments=False, as_input=None, **options):
    """Check one fitted series against every accuracy bound, and return the exact fit.

    `options` are `weights`, `sigma`, `powers`, `origin` and `unit`, as numbers. `from_moments`
    means that no second pass over the rows was possible, which weakens the bound on SSR. For a fit
    to dates, give x as integer ticks, `origin` and `unit` in ticks, and an `as_input` function that
    converts an array of ticks to dates.
    """
    __tracebackhide__ = True
    exact = ExactFit(x, y, degree, **options)
    with ctx.workprec(exact._inverse[0]):
        failures = _BoundsChecker(fit, exact, from_moments, as_input).collect_failures()
    if failures:
        problem = f"n = {exact.n}, degree {exact.degree}, K = {exact.K:.3g}, Y = {exact.Y:.3g}"
        raise AssertionError("\n  ".join([f"bounds not met ({problem}):", *failures]))
    return exact


class _BoundsChecker:
    """Compares one fit with the exact fit, and collects a message for each violated bound."""

    def __init__(self, fit, exact, from_moments, as_input):
        self.fit, self.exact, self.from_moments = fit, exact, from_moments
        self.points = _choose_test_points(exact, is_integer=as_input is not None)
        self.at = as_input(self.points) if as_input else self.points
        self.has_full_ssr_accuracy = exact.digits == 15 and not from_moments
        self.failures = []

    def collect_failures(self):
        self.check_counts()
        if not self.failures:
            self.check_digits()
            self.check_coefficients()
            self.check_values()
            self.check_uncertainty(self.check_noise())
        return self.failures

    def check_counts(self):
        fit, exact = self.fit, self.exact
        for name in ("n", "degree", "dof"):
            if getattr(fit, name) != getattr(exact, name):
                self.failures.append(f"{name} is {getattr(fit, name)}, not {getattr(exact, name)}")
        if np.shape(fit.coef) != exact.coef.shape:
            self.failures.append(f"coef has shape {np.shape(fit.coef)}, not {exact.coef.shape}")

    def check_digits(self):
        # The slack only matters when K is within 0.2% of a power of ten.
        low, high = self.exact._compute_digits(-1e-3), self.exact._compute_digits(1e-3)
        if high < 3:
            self.failures.append(f"only {high} digits can be trusted, yet the fit was not refused")
        if not low <= self.fit.digits <= high:
            verb = "overstates" if self.fit.digits > high else "understates"
            self.failures.append(f"digits {verb}: {self.fit.digits}, not {self.exact.digits}")

    def check_coefficients(self):
        exact = self.exact
        self.check_within(
            "coef within 1 ulp + 1e-26 B",
            self.fit.coef,
            [arb(c) for c in exact.rational_coef],
            [_compute_ulp(c) + 1e-26 * b for c, b in zip(exact.coef, exact._B, strict=True)],
        )
        zeros = [k for k, c in enumerate(exact.rational_coef) if c == 0]
        self.check_within(
            "exact zeros come out as 0",
            [self.fit.coef[k] for k in zeros],
            [arb(0)] * len(zeros),
            [arb(0)] * len(zeros),
            zeros,
        )

    def check_values(self):
        exact = self.exact
        values = exact._evaluate(self.points.tolist())
        bound, tolerance = "within 1e-13 of the curve's largest", 1e-13 * _find_max_abs(values)
        if exact.digits < 15:
            bound += " + 10^-digits Y"
            tolerance += exact._Y / arb(10) ** exact.digits
        # An identically zero curve must be exact, but its balls have a nonzero radius.
        tolerance = [tolerance + _compute_ulp(0.0)] * len(values)
        self.check_within(f"f(x) {bound}", self.fit(self.at), values, tolerance, self.points)
        predicted = self.fit.predict(self.at).value
        self.check_within(f"predict(x).value {bound}", predicted, values, tolerance, self.points)

    def check_noise(self):
        """Check ssr, sigma and r2, and return the variance that must scale C."""
        fit, exact = self.fit, self.exact
        ssr = arb(exact.rational_ssr)
        floor = exact._M * exact._Y**2 * 1e-26
        if self.has_full_ssr_accuracy:
            bound, tolerance = "to 13 digits of its root", 2e-13 * ssr
        else:
            bound, tolerance = "within 1 ulp + 1e-26 M Y^2", floor
        self.check_within(f"ssr {bound}", [fit.ssr], [ssr], [tolerance + _compute_ulp(exact.ssr)])
        is_below_precision = self.from_moments and ssr < floor / 2
        if (is_below_precision or ssr == 0) and fit.ssr != 0:
            self.failures.append(
                f"ssr must be 0 when exact to working precision, not {fit.ssr:.3g}"
            )

        if not math.isnan(exact.r2) and exact.r2 != 1:
            slack = tolerance * (1 - exact.r2) / ssr
            self.check_within("r2 within 1e-13", [fit.r2], [arb(exact.r2)], [1e-13 + slack])
        elif exact.r2 == 1:
            self.check_within("r2 within 1e-13", [fit.r2], [arb(1)], [arb(1e-13)])

        if exact._given_sigma is not None:
            self.check_within("sigma is the one given", [fit.sigma], [arb(exact.sigma)], [arb(0)])
        elif exact.dof:
            sigma = arb(0) if is_below_precision else exact._compute_mean_square().sqrt()
            sigma_tolerance = arb(0)
            if not (self.has_full_ssr_accuracy or is_below_precision or ssr == 0):
                lowest = ((ssr - floor) / exact.dof).sqrt() if ssr > floor else arb(0)
                sigma_tolerance = _find_max_abs(
                    [sigma - lowest, ((ssr + floor) / exact.dof).sqrt() - sigma]
                )
            self.check_within(
                "sigma as good as ssr", [fit.sigma], [sigma], [1e-13 * sigma + sigma_tolerance]
            )

        if exact.known_noise:
            return arb(1)
        if exact.dof and fit.sigma == 0 and not np.isnan(fit.pvalues).all():
            self.failures.append(f"pvalues must be NaN when the noise is 0, not {fit.pvalues}")
        if self.has_full_ssr_accuracy or not exact.dof:
            return exact._compute_mean_square()
        return arb(float(fit.sigma)) ** 2

    def check_uncertainty(self, noise_variance):
        fit, exact = self.fit, self.exact
        band = fit.predict(self.at).stderr
        if not exact.known_noise and not exact.dof:
            powers = exact.powers
            parts = [fit.sigma, fit.stderr[powers], fit.cov[np.ix_(powers, powers)], band]
            if not all(np.isnan(part).all() for part in parts):
                self.failures.append("with dof 0, sigma, stderr, cov and the band must be NaN")
            return
        digits = min(13, exact.digits)
        rtol, tiny = arb(10) ** -digits, _compute_ulp(0.0)
        size = exact.degree + 1
        stderr = [(exact._C[k, k] * noise_variance).sqrt() for k in range(size)]
        tolerances = [rtol * s + tiny for s in stderr]
        self.check_within(f"stderr to {digits} digits", fit.stderr, stderr, tolerances)
        self.check_within(
            f"cov to {digits} digits of the standard errors",
            np.ravel(fit.cov),
            (exact._C * noise_variance).entries(),
            [2 * rtol * a * b + tiny for a in stderr for b in stderr],
            list(np.ndindex(size, size)),
        )
        stderr = [
            (form * noise_variance).sqrt()
            for form in exact._compute_quadratic_forms(self.points.tolist())
        ]
        tolerances = [rtol * s + tiny for s in stderr]
        self.check_within(
            f"predict(x).stderr to {digits} digits", band, stderr, tolerances, self.points
        )

    def check_within(self, bound, actual, expected, tolerances, labels=None):
        violations = []
        labels = range(len(expected)) if labels is None else labels
        for label, value, reference, tolerance in zip(
            labels, actual, expected, tolerances, strict=True
        ):
            value, reference, tolerance = float(value), reference.mid(), tolerance.mid()
            if (
                math.isinf(value)
                and math.copysign(1, value) * reference + tolerance > sys.float_info.max
            ):
                continue
            error = abs(arb(value) - reference).mid() if math.isfinite(value) else arb(math.inf)
            if not error <= tolerance:
                ratio = (
                    _round_to_float(error / tolerance)
                    if tolerance > 0 and error.is_finite()
                    else math.inf
                )
                violations.append((ratio, label, value, reference, tolerance))
        if violations:
            ratio, label, value, reference, tolerance = max(
                violations, key=lambda violation: violation[0]
            )
            self.failures.append(
                f"{bound}: {len(violations)} of {len(expected)} miss; the worst, at {label}, is "
                f"{value!r} for {reference.str(17, radius=False)}, off by {ratio:.3g} times the "
                f"allowed {tolerance.str(3, radius=False)}"
            )


def _choose_test_points(exact, is_integer):
    """The x at which the curve is checked: Chebyshev points and quantiles of the data."""
    x = np.sort(exact.x)
    quantiles = x[np.linspace(0, len(x) - 1, min(len(x), 16)).astype(int)]
    nodes = exact._nodes[:: 1 + exact.degree // 8]
    if x.dtype.kind in "iu" and (is_integer or max(-int(x[0]), int(x[-1])) > 2**53):
        spanning = np.array([int(node.floor()) for node in nodes], dtype=x.dtype)
    else:
        spanning = np.array([_round_to_float(node) for node in nodes])
    return np.unique(np.concatenate([spanning, quantiles]))


def _select_valid_rows(x, y, weights, sigma):
    """x, y and the rational weights of the rows with no NaN and a nonzero weight."""
    x, y = np.asarray(x), np.asarray(y)
    is_valid = ~(np.isnan(x) | np.isnan(y))
    if isinstance(weights, str):
        exponent = {"1/x": -1, "1/x^2": -2}[weights]
        source = x
    elif sigma is not None:
        exponent, source = -2, np.broadcast_to(sigma, x.shape)
    else:
        exponent, source = 1, np.broadcast_to(1 if weights is None else weights, x.shape)
        is_valid &= source != 0
    is_valid &= ~np.isnan(source)
    distinct, index = np.unique(source[is_valid], return_inverse=True)
    rationals = [as_rational(value) ** exponent for value in distinct.tolist()]
    if min(rationals) < 0:
        raise ValueError("a weight is negative")
    return x[is_valid], y[is_valid], [rationals[i] for i in index.tolist()]


def _compute_weighted_sums(u, z, weights, degree):
    """Integer sums of w u^m, w u^k z and w z^2, and the rational that scales them all."""
    # A weight is an integer times a common step, over an odd divisor. Rows are summed by divisor
    # and the groups then added pairwise, so that only the last few sums are large integers.
    odd = {q: q // (q & -q) for q in {int(w.q) for w in weights}}
    divisors = np.array([odd[int(w.q)] for w in weights], dtype=object)
    term, step = _scale_to_integers([w * d for w, d in zip(weights, divisors, strict=True)])
    order = np.argsort(divisors, kind="stable")
    u, z, term, divisors = u[order], z[order], term[order], divisors[order]
    starts = np.flatnonzero(np.r_[True, divisors[1:] != divisors[:-1]])

    uu, uz, zz = [], [], np.add.reduceat(term * z * z, starts)
    for m in range(2 * degree + 1):
        uu.append(np.add.reduceat(term, starts))
        if m <= degree:
            uz.append(np.add.reduceat(term * z, starts))
        term = term * u
    groups = [
        (fmpz(divisor), [fmpz(total) for total in sums])
        for divisor, *sums in zip(divisors[starts], *uu, *uz, zz, strict=True)
    ]
    while len(groups) > 1:
        pairs = zip(groups[::2], groups[1::2], strict=False)
        unpaired = groups[-1:] if len(groups) % 2 else []
        groups = unpaired + [
            (p * q, [a * q + b * p for a, b in zip(left, right, strict=True)])
            for (p, left), (q, right) in pairs
        ]
    divisor, sums = groups[0]
    return sums[: 2 * degree + 1], sums[2 * degree + 1 : -1], sums[-1], step / divisor


def _scale_to_integers(rationals):
    """The smallest integers, and the common step, whose products are these rationals."""
    denominator = math.lcm(*{int(r.q) for r in rationals})
    integers = [int(r.p) * (denominator // int(r.q)) for r in rationals]
    factor = math.gcd(*integers) or 1
    return np.array([i // factor for i in integers], dtype=object), fmpq(factor, denominator)


def as_rational(number):
    if isinstance(number, fmpq):
        return number
    if isinstance(number, int | np.integer):
        return fmpq(int(number))
    if not isinstance(number, float | np.floating | Fraction):
        raise TypeError(f"the oracle takes integers, floats and fractions, not {number!r}")
    return fmpq(*number.as_integer_ratio())


def _round_to_float(number):
    """The nearest float64 to a rational or a ball; infinite on overflow."""
    if isinstance(number, arb):
        return 0.0 if number.is_finite() and number.contains(0) else float(number)
    try:
        return int(number.p) / int(number.q)
    except OverflowError:
        return math.inf if number > 0 else -math.inf


def _round_to_floats(balls, shape=-1):
    balls = balls.entries() if isinstance(balls, arb_mat) else balls
    return np.array([_round_to_float(ball) for ball in balls]).reshape(shape)


def _compute_ulp(value):
    return arb(math.ulp(min(abs(value), sys.float_info.max)))


def _find_max_abs(balls):
    return max(abs(ball).mid() for ball in balls)


def _compute_row_dot_products(left, right):
    return [
        sum((a * b for a, b in zip(left_row, right_row, strict=True)), arb(0))
        for left_row, right_row in zip(left.tolist(), right.tolist(), strict=True)
    ]


def _scale_both_sides(matrix, scale):
    rows = zip(matrix.tolist(), scale, strict=True)
    return arb_mat([[arb(e) * a * b for e, b in zip(row, scale, strict=True)] for row, a in rows])
