"""The statements that the functions in C and Python share."""

import textwrap
from abc import ABC, abstractmethod
from decimal import Decimal
from functools import partial

from polylsq._output.codegen.listing import (
    Bisection,
    Listing,
    Step,
    apply_template,
    format_addend,
    format_phase,
    format_polynomial,
    format_variable,
)
from polylsq._regression.polynomial.horner import (
    AffineMap,
    Arithmetic,
    Category,
    PieceTable,
    Polynomial,
    get_scale_arithmetic,
)

_MAX_INLINE_COEFFICIENTS = 4  # a longer nested polynomial gets its own statements
_TABLE_LINE_WIDTH = 88
INTEGER_LEVEL_PATTERN = "0|-?[1-9][0-9]*"


Table = list[str] | list[list[str]]


class FunctionWriter(ABC):
    """Collects the statements that C and Python share. Subclasses supply the syntax."""

    def __init__(self, listing: Listing) -> None:
        self.listing, self.form, self.parameters = listing, listing.form, listing.parameters
        self.create_identifier = listing.namespace.create_identifier
        self.template = self.get_template(listing.arithmetic)
        self.y = self.create_identifier(*["x"] * bool(listing.reading_limits), "y", "total")
        self.result = self.y
        if listing.bisection:  # the form is evaluated at the result, not at the input
            self.parameters = [self.parameters[0]._replace(symbol=self.result)]
            self.y = self.create_identifier("value")
        self.statements: list[str] = []
        self.symbols: dict[int, str] = {}  # the u of each argument
        self.definitions: list[str] = []  # the lines before the function
        self._accumulators: dict[int, str] = {}  # by the depth of nesting

    @abstractmethod
    def get_template(self, arithmetic: Arithmetic) -> str:
        """The template of a literal of this type."""

    @abstractmethod
    def format_function(self, name: str, arithmetic: Arithmetic) -> str:
        """The name of a mathematical function for this type."""

    @abstractmethod
    def format_argument(self, index: int) -> str: ...

    @abstractmethod
    def format_conversion(self, expression: str, source: Arithmetic) -> str:
        """Convert an expression to the type of the result."""

    @abstractmethod
    def declare_variable(self, name: str, expression: str, is_constant: bool) -> None: ...

    @abstractmethod
    def add_category(self, category: Category) -> None: ...

    @abstractmethod
    def declare_table(self, name: str, items: Table, arithmetic: Arithmetic) -> str:
        """Declare a constant array, and return its identifier."""

    @abstractmethod
    def select_piece(self, piece: str, knots: str, knot_count: int) -> None:
        """Set the variable `piece` to the number of knots that do not exceed x."""

    @abstractmethod
    def check_reading(self, reading: str, low: str, high: str) -> None:
        """Make the result NaN unless the reading is within these literals."""

    @abstractmethod
    def wrap_in_bisection(self, bisection: Bisection, reading: str, body: list[str]) -> None:
        """Append a loop around `body`, which evaluates the form, and then set the result."""

    def apply_steps(self, steps: tuple[Step, ...], symbol: str, arithmetic: Arithmetic) -> None:
        format_function = partial(self.format_function, arithmetic=arithmetic)
        for step in steps:
            code = step.format_code(symbol, format_function, self.get_template(arithmetic))
            self.statements.append(f"{symbol} = {code}")

    def add_outer_statements(self) -> None:
        """Surround the statements that evaluate the form with the rest of the function."""
        listing, body, self.statements = self.listing, self.statements, []
        first = listing.parameters[0]
        if listing.reading_limits:
            self.check_reading(first.symbol, *map(self.template.format, listing.reading_limits))
        elif listing.input_steps and (value := self.format_argument(0)) != first.symbol:
            self.statements.append(f"{first.symbol} = {value}")
        self.apply_steps(listing.input_steps, first.symbol, first.arithmetic)
        if listing.bisection:
            self.wrap_in_bisection(listing.bisection, first.symbol, body)
        else:
            self.statements += body
        self.apply_steps(listing.output_steps, self.result, listing.arithmetic)
        self.statements.append(f"return {self.result}")

    def start_bisection(self, bisection: Bisection) -> tuple[str, str, str]:
        """Declare the ends of the bracket. Return them and the expression of its midpoint."""
        low, high = map(self.create_identifier, ("low", "high"))
        self.declare_variable(low, self.template.format(bisection.low), False)
        self.declare_variable(high, self.template.format(bisection.high), False)
        half = self.template.format(0.5)
        return low, high, f"{half} * {low} + {half} * {high}"

    def look_up_piece(self, pieces: PieceTable) -> None:
        """Declare the tables, and put the selected piece's entries in place of the literals."""
        x_type, piece = self.parameters[0].arithmetic, self.create_identifier("piece")
        knots = self.declare_table("knots", pieces.knots, x_type)
        centre = scale = None
        size = max(len(polynomial.coef) for polynomial in pieces.polynomials)
        if size > 1 and any(mapping.centre for mapping in pieces.mappings):
            zero = x_type.format_literal(Decimal(0))
            centres = [mapping.centre or zero for mapping in pieces.mappings]
            centre = f"{self.declare_table('centres', centres, x_type)}[{piece}]"
        if size > 1 and any(mapping.scale for mapping in pieces.mappings):
            scales = [mapping.scale or "1.0" for mapping in pieces.mappings]
            scale = f"{self.declare_table('scales', scales, get_scale_arithmetic(x_type))}[{piece}]"
        rows = [
            ["0.0"] * (size - len(coef)) + [str(a or 0.0) for a in coef]
            for _, coef in pieces.polynomials
        ]
        table = self.declare_table("coef", rows, self.listing.arithmetic)
        self.select_piece(piece, knots, len(pieces.knots))
        self.form = self.form._replace(
            mappings=self.form.mappings | {0: AffineMap(centre, scale)},
            polynomial=Polynomial(0, [self.format_entry(table, piece, k) for k in range(size)]),
        )

    def format_entry(self, table: str, row: str, column: int) -> str:
        return f"{table}[{row}][{column}]"

    def find_polynomial_arguments(self) -> set[int]:
        polynomials = self.form.polynomial, *self.form.covariates
        return set().union(*(polynomial.list_argument_indices() for polynomial in polynomials))

    def format_mapping(self, index: int, mapping: AffineMap) -> str:
        arithmetic = self.parameters[index].arithmetic
        templates = map(self.get_template, (arithmetic, get_scale_arithmetic(arithmetic)))
        return format_variable(mapping, self.format_argument(index), *templates)

    def define_variables(self, indices: set[int]) -> None:
        for index in sorted(indices):
            parameter = self.parameters[index]
            name = "u" if len(self.parameters) == 1 else f"u_{parameter.symbol}"
            self.symbols[index] = self.create_identifier(name)
            u = self.format_mapping(index, self.form.mappings[index])
            self.declare_variable(
                self.symbols[index], self.format_conversion(u, parameter.arithmetic), True
            )

    def add_to_result(self, term: str | None, template: str = "{}") -> None:
        if term:
            self.statements.append(f"{self.y} = {self.y}{format_addend(term, template)}")

    def add_terms(self) -> None:
        """Append the statements that compute y, in the order that the error bound assumes."""
        self._evaluate_polynomial(self.form.polynomial, 0)
        for line in self.form.covariates:
            self.add_to_result(format_polynomial(line, self.symbols, self.template))
        angle_type = get_scale_arithmetic(self.parameters[0].arithmetic)
        format_literal = self.get_template(angle_type).format
        sine = self.format_function("sin", self.listing.arithmetic)
        for season in self.form.seasons:
            angle = self.create_identifier("angle")
            remainder = (
                f"{self.format_function('fmod', angle_type)}"
                f"({self.format_distance(season.centre)}, {format_literal(season.period)})"
            )
            product = f"{remainder} * {format_literal(season.frequency)}"
            self.declare_variable(angle, self.format_conversion(product, angle_type), True)
            for harmonic, amplitude, phase in season.harmonics:
                argument = format_phase(harmonic, angle, phase, self.template)
                self.add_to_result(f"{self.template.format(amplitude)} * {sine}({argument})")
        for category in self.form.categories:
            self.add_category(category)
        self.add_to_result(self.form.constant, self.template)

    def format_distance(self, centre: str | None) -> str:
        """x - centre, as an argument of fmod."""
        return self.format_mapping(0, AffineMap(centre))

    def _evaluate_polynomial(self, polynomial: Polynomial, depth: int) -> str:
        """Append a statement for each step, and return the variable that holds the result."""
        first, *rest = polynomial.coef
        head = apply_template(self.template, first) if isinstance(first, str) else ""
        if isinstance(first, Polynomial):
            head = self._format_nested(first, depth)
        if depth in self._accumulators:
            self.statements.append(f"{self._accumulators[depth]} = {head}")
        else:
            self._accumulators[depth] = self.create_identifier(f"p{depth}") if depth else self.y
            self.declare_variable(self._accumulators[depth], head, False)
        y = self._accumulators[depth]
        for a in rest:
            if isinstance(a, Polynomial):
                nested = self._format_nested(a, depth)
                is_sum = a.coef[-1] is not None and not nested.isidentifier()
                addend = format_addend(f"({nested})" if is_sum else nested)
            else:
                addend = format_addend(a, self.template)
            self.statements.append(f"{y} = {y} * {self.symbols[polynomial.argument_index]}{addend}")
        return y

    def _format_nested(self, polynomial: Polynomial, depth: int) -> str:
        if _count_coefficients(polynomial) > _MAX_INLINE_COEFFICIENTS:
            return self._evaluate_polynomial(polynomial, depth + 1)
        return format_polynomial(polynomial, self.symbols, self.template)


def _count_coefficients(polynomial: Polynomial) -> int:
    return sum(_count_coefficients(a) if isinstance(a, Polynomial) else 1 for a in polynomial.coef)


def format_table(items: Table, template: str, row_template: str) -> list[str]:
    """The lines of an array's items, with one line for each row of a matrix."""
    texts = [
        template.format(item) + ","
        if isinstance(item, str)
        else row_template.format(", ".join(map(template.format, item))) + ","
        for item in items
    ]
    if isinstance(items[0], str):
        texts = textwrap.wrap(" ".join(texts), _TABLE_LINE_WIDTH, break_on_hyphens=False)
    return [f"    {text}" for text in texts]
