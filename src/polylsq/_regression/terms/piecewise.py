"""The design columns of a piecewise polynomial: those of one piece, repeated for each piece."""

from collections.abc import Sequence

from polylsq._core.dataset import Floats
from polylsq._core.model import Order
from polylsq._regression.terms import ModelTerms


class PiecewiseTerms(ModelTerms):
    """Each piece also lists the seasonal terms and covariates, whose coefficients are shared."""

    __slots__ = ("_piece", "continuity", "piece_count")

    def __init__(self, piece: ModelTerms, piece_count: int, continuity: int) -> None:
        super().__init__(piece.polynomial, *piece.others)
        self._piece, self.piece_count, self.continuity = piece, piece_count, continuity

    @property
    def piece(self) -> ModelTerms:
        return self._piece

    @property
    def column_count(self) -> int:
        return self.piece_count * self.piece.column_count

    @property
    def parameter_count(self) -> int:
        multiplicity = self.univariate.degree - self.continuity
        return self.piece.parameter_count + (self.piece_count - 1) * multiplicity

    def format_columns(self, *variables: str) -> list[str]:
        names = self.piece.format_columns(*variables)
        return [f"piece {index}: {name}" for index in range(self.piece_count) for name in names]

    def get_labels(self, variables: Sequence[str]) -> list[str]:
        return self.format_columns(*variables)

    def differentiate(self, coefficients: Floats, order: Order) -> Floats:
        """`coefficients` has an axis of pieces before that of one piece's columns."""
        return self.piece.differentiate(coefficients, order)

    def get_derivative(self, order: Order) -> PiecewiseTerms:
        assert isinstance(order, int)
        continuity = max(self.continuity - order, -1)
        return PiecewiseTerms(self.piece.get_derivative(order), self.piece_count, continuity)

    def count_vanishing_parameters(self, order: Order) -> int:
        assert isinstance(order, int)
        jump_count = max(min(order - 1, self.univariate.degree) - self.continuity, 0)
        return self.piece.count_vanishing_parameters(order) + (self.piece_count - 1) * jump_count

    def truncate(self, degree: int) -> PiecewiseTerms:
        return self
