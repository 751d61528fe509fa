"""Write a Horner form as an Excel formula or a LaTeX equation."""

import itertools
import re
import textwrap

from polylsq._core.errors import DataError
from polylsq._output.codegen.listing import (
    BOOLEAN_LEVELS,
    Listing,
    Step,
    format_addend,
    format_phase,
    format_polynomial,
    format_variable,
)
from polylsq._output.formatting import escape_unprintable
from polylsq._regression.polynomial.horner import AffineMap, Category, PieceTable, Polynomial

_EXCEL_MAX_NESTING, _EXCEL_MAX_LENGTH = 64, 8192
_EXCEL_MAX_STRING = 120  # a string holds 255 UTF-16 units, and a character may take two
_EXCEL_MAX_ANGLE = 2**27  # SIN returns an error from here on
_EXCEL_FUNCTIONS = {"log": "LN", "pow": "POWER", "fmax": "MAX", "fabs": "ABS"}
_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "_%&#${}"}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


def write_excel(listing: Listing) -> str:
    """Avoids powers, as unary minus binds tighter, and separators, which depend on the locale.

    Only categories, pieces, inverses and some transforms need a separator.
    """
    form, cells = listing.form, [parameter.symbol for parameter in listing.parameters]
    reading, cells[0] = cells[0], _apply_excel_steps(listing.input_steps, cells[0])
    symbols = {i: _format_excel_variable(mapping, cells[i]) for i, mapping in form.mappings.items()}
    if form.pieces:
        expression, depth = _format_excel_pieces(form.pieces, cells[0], 0, len(form.pieces.knots))
    else:
        expression = format_polynomial(form.polynomial, symbols)
        depth = _measure_depth(form.polynomial)
    for line in form.covariates:
        expression += format_addend(format_polynomial(line, symbols))
    for season in form.seasons:
        if season.max_angle >= _EXCEL_MAX_ANGLE:
            raise DataError(
                f"the range of x spans too many cycles of the period {season.period} for Excel's "
                "SIN; narrow the range, or choose another language"
            )
        angle = format_variable(AffineMap(season.centre, season.frequency), cells[0])
        for harmonic, amplitude, phase in season.harmonics:
            expression += f"+{amplitude}*SIN({format_phase(harmonic, angle, phase)})"
    formula = _format_excel_expression(expression)
    for category in form.categories:
        formula += "+" + _format_excel_category(category, cells[category.argument_index])
    formula += _format_excel_expression(format_addend(form.constant))
    formula = _apply_excel_steps(listing.output_steps, formula)
    depth += 3 * len(listing.input_steps + listing.output_steps)
    if listing.reading_limits:
        low, high = map(_format_excel_expression, listing.reading_limits)
        formula = f"IF(AND({reading}>={low},{reading}<={high}),{formula},NA())"
    formula = f"={formula}"
    # N() returns 0 for any string, so it serves as a comment.
    strings = textwrap.wrap(f"{listing.name}: {' '.join(listing.comments)}", _EXCEL_MAX_STRING)
    formula += "".join(f"+N({_quote_excel_string(text)})" for text in strings)
    length = len(formula.encode("utf-16-le")) // 2
    if depth > _EXCEL_MAX_NESTING or length > _EXCEL_MAX_LENGTH:
        cause, remedy = f"degree {depth - 1} is too high", "a lower degree"
        if len(cells) > 1 or form.seasons or form.pieces:
            cause = f"this model needs {depth} levels and {length:,} characters, too many"
            remedy = "fewer knots" if form.pieces else "fewer terms"
        raise DataError(
            f"{cause} for a formula, which is limited to {_EXCEL_MAX_NESTING} levels and "
            f"{_EXCEL_MAX_LENGTH:,} characters; use {remedy} or another language"
        )
    return formula


def _apply_excel_steps(steps: tuple[Step, ...], operand: str) -> str:
    for step in steps:
        code = _format_excel_expression(
            step.format_code("#", lambda name: _EXCEL_FUNCTIONS.get(name, name))
        )
        is_cell = operand.replace("$", "").isalnum()
        operand = code.replace("#", operand if is_cell or "(#)" in code else f"({operand})")
        operand = operand if code[0].isalpha() else f"({operand})"
    return operand


def _format_excel_variable(mapping: AffineMap, cell: str) -> str:
    u = format_variable(mapping, cell)
    return u if u == cell else f"({u})"


def _format_excel_pieces(pieces: PieceTable, cell: str, first: int, last: int) -> tuple[str, int]:
    """A binary search among pieces `first` to `last`, and its depth of nesting."""
    if first == last:
        u = _format_excel_variable(pieces.mappings[first], cell)
        polynomial = pieces.polynomials[first]
        return format_polynomial(polynomial, {0: u}), _measure_depth(polynomial)
    middle = (first + last) // 2
    left, left_depth = _format_excel_pieces(pieces, cell, first, middle)
    right, right_depth = _format_excel_pieces(pieces, cell, middle + 1, last)
    return f"IF({cell}<{pieces.knots[middle]},{left},{right})", max(left_depth, right_depth) + 1


def _format_excel_expression(expression: str) -> str:
    return expression.replace(" ", "").upper()


def _measure_depth(polynomial: Polynomial) -> int:
    return max(
        power + 1 + (_measure_depth(a) if isinstance(a, Polynomial) else 0)
        for power, a in enumerate(reversed(polynomial.coef))
    )


def _format_excel_category(category: Category, cell: str) -> str:
    """Divides by the number of matching levels, so that an unknown one gives #DIV/0!.

    EXACT respects case and has no wildcards, unlike "=" and the lookup functions. A sum, unlike
    nested IFs, does not count against the limit on levels of nesting.
    """
    is_boolean = set(category.offsets) <= set(BOOLEAN_LEVELS)  # Excel converts True to TRUE
    matches, products = [], []
    for level, offset in category.offsets.items():
        if offset is not None:
            operands = (f"UPPER({cell})", level.upper()) if is_boolean else (cell, level)
            matches.append(f"EXACT({operands[0]},{_format_excel_text(operands[1])})")
            if float(offset):
                products.append(f"{_format_excel_expression(format_addend(offset))}*{matches[-1]}")
    return f"({''.join(products).removeprefix('+') or 0})/({'+'.join(matches)})"


def _format_excel_text(text: str) -> str:
    """An expression that equals `text`, with no long string and no unprintable character."""
    parts = []
    for is_printable, characters in itertools.groupby(text, str.isprintable):
        if is_printable:
            chunks = itertools.batched(characters, _EXCEL_MAX_STRING, strict=False)
            parts += [_quote_excel_string("".join(chunk)) for chunk in chunks]
        else:
            parts += [f"{'' if c.isascii() else 'UNI'}CHAR({ord(c)})" for c in characters]
    return "&".join(parts) or '""'


def _quote_excel_string(text: str) -> str:
    return '"{}"'.format(text.replace('"', '""'))


def write_latex(listing: Listing, table: str = "") -> str:
    form, parameters = listing.form, listing.parameters
    symbols, definitions, first_input = {}, [], parameters[0].symbol
    for step in listing.input_steps:
        symbol = "s" if listing.reading_limits else "t"
        definitions.append(f"{symbol} &= {step.latex.replace('v', first_input)}")
        first_input = symbol
    variable = "t" if listing.bisection else first_input
    for index, mapping in form.mappings.items():
        x = parameters[index].symbol if index else variable
        u = _format_latex_variable(mapping, x)
        symbols[index] = x if u == x else "u" + parameters[index].symbol[1:]
        definitions += [f"{symbols[index]} &= {u}"] * (u != x)
    terms = [form.constant] if form.constant else []
    if form.pieces:
        terms.append(_format_latex_cases(form.pieces, variable))
    for polynomial in (form.polynomial, *form.covariates):
        if polynomial.coef != ["0"]:
            terms += _list_latex_terms(polynomial, symbols)
    for number, season in enumerate(form.seasons, 1):
        angle = rf"\theta_{{{number}}}"
        distance = format_variable(AffineMap(season.centre), variable)
        distance = f"({distance})" if season.centre else distance
        definitions.append(rf"{angle} &= 2\,\pi\,{distance} / ({season.period})")
        for harmonic, amplitude, phase in season.harmonics:
            multiplier = rf"{harmonic}\," * (harmonic > 1)
            terms.append(rf"{amplitude}\,\sin({multiplier}{angle}{format_addend(phase)})")
    terms += [f"c_{{{category.argument_index + 1}}}" for category in form.categories]
    split = 1 + bool(form.constant) if form.pieces else 3  # the cases fill the first row
    batches = [terms[:split] or ["0"], *itertools.batched(terms[split:], 3, strict=False)]
    first, *rest = (" + ".join(batch) for batch in batches)
    rows = [f"&= {first}", *(rf"&\qquad + {row}" for row in rest), *definitions]
    if listing.bisection:
        low, high, *_ = listing.bisection
        condition = rf"\text{{the }} t \text{{ in }} [{low}, {high}] \text{{ such that}}"
        rows[:1] = [f"&= {condition}", f"{first_input} {rows[0]}"]
    for step, symbol in zip(listing.output_steps, "pq", strict=False):
        rows[:1] = [f"&= {step.latex.replace('v', symbol)}", f"{symbol} {rows[0]}"]
    rows += [
        rf"{item.valid_range[0]} &\le {item.symbol} \le {item.valid_range[1]}"
        for item in parameters
        if item.valid_range
    ]
    rows = [typeset_exponents(row) for row in rows]
    for index, offsets in form.categories:
        rows += [
            rf"c_{{{index + 1}}} &= {typeset_exponents(offset)} "
            rf"\text{{ if }} {parameters[index].symbol} = \text{{{escape_latex(level)}}}"
            for level, offset in offsets.items()
            if offset is not None
        ]
    for item in parameters:
        details = [f"is {item.column_name}"] * (len(parameters) > 1) + [item.time_description]
        if description := " ".join(filter(None, details)):
            rows.append(rf"{item.symbol} &\text{{ {escape_latex(description)}}}")
    signature = ", ".join(item.symbol for item in parameters)
    equation = rf"\mathrm{{{escape_latex(listing.name)}}}({signature}) " + " \\\\\n".join(rows)
    comments = [f"% {comment}" for comment in listing.comments]
    lines = [r"\begin{aligned}", equation, r"\end{aligned}"]
    if table:
        lines = [r"\begin{gathered}", *lines, r"\\[1ex]", table, r"\end{gathered}"]
    return "\n".join([*comments, *lines])


def _format_latex_variable(mapping: AffineMap, x: str) -> str:
    return format_variable(mapping, x).replace("*", r"\cdot")


def list_latex_conditions(pieces: PieceTable, x: str) -> list[str]:
    limits = itertools.pairwise(["", *pieces.knots, ""])
    return [rf"{low} \le " * bool(low) + x + f" < {high}" * bool(high) for low, high in limits]


def _format_latex_cases(pieces: PieceTable, x: str) -> str:
    rows = []
    for mapping, polynomial, condition in zip(
        pieces.mappings, pieces.polynomials, list_latex_conditions(pieces, x), strict=True
    ):
        u = _format_latex_variable(mapping, x)
        value = " + ".join(_list_latex_terms(polynomial, {0: x if u == x else f"({u})"}))
        rows.append(rf"{value} & \text{{if }} {condition}")
    return "\\begin{cases}\n" + " \\\\\n".join(rows) + "\n\\end{cases}"


def _list_latex_terms(polynomial: Polynomial, symbols: dict[int, str]) -> list[str]:
    """Horner's form in ascending powers, split at its plus signs."""
    nonzero_terms = [(k, a) for k, a in enumerate(polynomial.coef[::-1]) if a]
    terms: list[str] = []
    for (previous, _), (k, a) in itertools.pairwise([(0, ""), *nonzero_terms]):
        first, *rest = _list_latex_terms(a, symbols) if isinstance(a, Polynomial) else [a]
        factor = symbols[polynomial.argument_index] + f"^{{{k - previous}}}" * (k - previous > 1)
        terms += [rf"{factor}\,({first}" if k else first, *rest]
    terms[-1] += ")" * sum(k > 0 for k, _ in nonzero_terms)
    return terms


def escape_latex(text: str) -> str:
    return escape_unprintable(text).translate(_LATEX_ESCAPES)


def typeset_exponents(text: str) -> str:
    return re.sub(r"(?<=\d)e([-+]?\d+)", lambda match: rf" \times 10^{{{int(match[1])}}}", text)
