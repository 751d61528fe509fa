"""The seasonal term: the sine and the cosine of each harmonic of one period along x."""

import dataclasses
from fractions import Fraction
from typing import Self

import numpy as np

from polylsq._core.dataset import Floats, Points
from polylsq._core.model_terms import Order, Period
from polylsq._core.rows import EMPTY_ARRAY
from polylsq._regression.chebyshev import split_double_double
from polylsq._regression.terms.base import Input, InputKind, Term
lazy from polylsq._kernels import gram as kernels

TWO_PI = Fraction("6.283185307179586476925286766559005768394338798750")


@dataclasses.dataclass(frozen=True, slots=True)
class FourierTerm(Term):
    """The phase is 0 at x = 0, whatever the polynomial's origin."""

    period: Period
    unit: Fraction | float  # of x, for derivatives

    @property
    def harmonics(self) -> range:
        return range(1, self.period.harmonic_count + 1)

    @property
    def frequencies(self) -> list[Fraction]:
        """The angular frequency of each harmonic, per unit of x."""
        fundamental = TWO_PI * Fraction(self.unit) / Fraction(self.period.length)
        return [harmonic * fundamental for harmonic in self.harmonics]

    @property
    def inputs(self) -> tuple[Input, ...]:
        return tuple(
            Input(InputKind.SINUSOID, (function, harmonic, self.period.length))
            for harmonic in self.harmonics
            for function in ("sin", "cos")
        )

    def write_inputs(
        self, points: Points, variables: Floats, remainders: Floats, out: Floats
    ) -> None:
        length = Fraction(self.period.length)
        period = np.array([*split_double_double(length), *split_double_double(TWO_PI / length)])
        x_remainders = remainders[0] if len(remainders) else EMPTY_ARRAY
        kernels.write_sinusoids(variables[0], x_remainders, period, out)

    def format_columns(self, *variables: str) -> list[str]:
        label = self.period.label
        divisor = "" if label == "1" else f"/({label})" if " " in label else f"/{label}"
        return [
            f"{function}({2 * harmonic}*pi*{variables[0]}{divisor})"
            for harmonic in self.harmonics
            for function in ("sin", "cos")
        ]

    def differentiate(self, coefficients: Floats, order: Order) -> Floats:
        if self.get_derivative(order) is None:
            return coefficients[..., :0]
        count = order if isinstance(order, int) else order[0]
        # Differentiating a·sin + b·cos multiplies a + ib by i times the frequency.
        factors = np.array(self.frequencies, float) ** count * (1, 1j, -1, -1j)[count % 4]
        pairs = np.ascontiguousarray(coefficients).view(complex) * factors
        return np.asarray(pairs.view(float) + 0.0)

    def get_derivative(self, order: Order) -> Self | None:
        return self if isinstance(order, int) or not any(order[1:]) else None
