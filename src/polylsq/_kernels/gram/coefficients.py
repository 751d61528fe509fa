"""Converts a fit from the Chebyshev basis to the reported coefficients and their errors.

Each input is converted to powers of (input - origin)/unit in turn, along its chains (see `layout`).
Far from the origin the coefficients exceed float64's range, so each has a separate exponent.
`mantissas` and `exponents` have a row per orthonormal term q_j, and a column per monomial.
"""

from math import inf

from polylsq._kernels.gram import layout
from polylsq._kernels.jit import double_double as dd
from polylsq._kernels.jit import memory, simd
from polylsq._kernels.jit.compiler import routine
from polylsq._kernels.jit.memory import ArrayView, DoubleDoublePointer, VectorPointer
from polylsq._kernels.regression import records, solver
from polylsq._kernels.regression.factorization import Expansion
from polylsq._kernels.regression.records import SolutionLayout
from polylsq._kernels.regression.solver import ErrorModel, PowerTable

_ZERO_EXPONENT = -(2.0**30)  # of a mantissa that is zero, so that it never sets a common exponent


@routine
def expand_in_powers(
    expansion: Expansion, surface: VectorPointer, domains: ArrayView, chains: ArrayView,
    workspace: DoubleDoublePointer, mantissas: DoubleDoublePointer, exponents: VectorPointer,
) -> None:  # fmt: skip
    """`surface` has the maps of the inputs. `workspace` holds the square of the longest chain."""
    size = expansion.size
    for k in range(expansion.term_count * size):
        mantissas[k] = expansion.q[k]
        exponents[k] = simd.where(expansion.q[k].hi == 0.0, _ZERO_EXPONENT, 0.0)
    table, previous_index = PowerTable(0, workspace, simd.splat(0.0), simd.splat(0.0)), -1
    for chain in range(chains.row_count):
        fields = chains[chain].integers
        index, length = fields[layout.CHAIN_INPUT], fields[layout.CHAIN_LENGTH]
        if index != previous_index:  # an input's first chain is its longest
            input_map, reported = surface + layout.get_domain_offset(index), domains[index].floats
            origin = dd.two_sum(
                simd.splat(reported[layout.ORIGIN]), -input_map[records.CURVE_ANCHOR]
            )
            distance = origin + reported[layout.ORIGIN_REMAINDER] - input_map[records.CENTRE]
            unit = dd.create(reported[layout.UNIT], reported[layout.UNIT_REMAINDER])
            table = solver.build_power_table(
                length, distance, unit, input_map[records.SCALE], workspace
            )
            previous_index = index
        columns = fields + layout.CHAIN_COLUMNS
        for j in range(expansion.term_count):
            if expansion.degrees[j] < columns[1]:
                continue
            row, row_exponents = mantissas + j * size, exponents + j * size
            for k in range(length):
                top, total = simd.splat(-inf), dd.create(0.0)
                for i in range(k, length):
                    top = simd.maximum(row_exponents[columns[i]] + table.growth * i, top)
                for i in range(k, length):
                    shift = row_exponents[columns[i]] + table.growth * i - top
                    term = dd.scale_exactly(row[columns[i]], simd.make_power_of_two(shift))
                    total = dd.multiply_add(term, table.mantissas[i * table.size + k], total)
                row[columns[k]] = total
                exponent = top + table.step * k if k else top
                row_exponents[columns[k]] = simd.where(total.hi == 0.0, _ZERO_EXPONENT, exponent)


@routine
def write_coefficients(
    expansion: Expansion, errors: ErrorModel, reported: ArrayView, mantissas: DoubleDoublePointer,
    exponents: VectorPointer, solution: VectorPointer, offsets: SolutionLayout,
) -> None:  # fmt: skip
    """Write each coefficient, its standard error, and the factor of the covariance.

    `reported` has the monomial of each coefficient, or -1 for one that is fixed at 0.
    """
    size, column_count = expansion.size, reported.row_count
    column, used_count = memory.allocate_stack(expansion.term_count), simd.splat(0.0)
    for j in range(expansion.term_count):
        used_count = simd.where(expansion.projections[j].hi != 0.0, j + 1, used_count)
    for k in range(column_count):
        monomial = reported.integers[k]
        value_top = error_top = simd.splat(_ZERO_EXPONENT)
        for j in range(expansion.term_count if monomial >= 0 else 0):
            exponent = exponents[j * size + monomial]
            value_top = simd.maximum(simd.where(used_count > j, exponent, -inf), value_top)
            error_top = simd.maximum(simd.where(errors.term_counts > j, exponent, -inf), error_top)
        coefficient, bound, square_sum = dd.create(0.0), simd.splat(0.0), simd.splat(0.0)
        for j in range(expansion.term_count):
            entry, loading = dd.create(0.0), simd.splat(0.0)
            if monomial >= 0:
                mantissa, exponent = mantissas[j * size + monomial], exponents[j * size + monomial]
                entry = dd.scale_exactly(mantissa, simd.make_power_of_two(exponent - value_top))
                entry = dd.apply_mask(used_count > j, entry)
                loading = mantissa.hi * simd.make_power_of_two(exponent - error_top) * errors.noise
                loading = simd.where(errors.term_counts > j, loading, 0.0)
            coefficient = dd.multiply_add(expansion.projections[j], entry, coefficient)
            column[j] = entry.hi
            bound += simd.where(entry.hi == 0.0, 0.0, abs(entry.hi) * expansion.max_abs[j])
            solution[offsets.loadings + j * column_count + k] = loading
            square_sum = simd.fma(loading, loading, square_sum)
        value = solver.round_coefficient(expansion, errors, coefficient.hi, column, bound)
        y_exponent = solution[offsets.curve + records.EXPONENT]
        solution[records.COEF + k] = simd.ldexp(value, y_exponent + value_top) + 0.0
        error_exponent = solution[offsets.exponents + k] = errors.noise_exponent + error_top
        solution[offsets.stderr + k] = simd.ldexp(simd.sqrt(square_sum), error_exponent)
