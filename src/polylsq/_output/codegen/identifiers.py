"""Reserved names in C and Python, and the conversion of users' text to unique identifiers."""

import itertools
import keyword
import re
import unicodedata
from collections.abc import Iterable, Sequence

# Includes the C++ keywords, as firmware is often compiled as C++.
_C_KEYWORDS = """
alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return
co_yield compl concept const const_cast consteval constexpr constinit continue decltype default
delete do double dynamic_cast else enum explicit export extern false float for friend goto if inline
int long mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected
public register reinterpret_cast requires restrict return short signed sizeof static static_assert
static_cast struct switch template this thread_local throw true try typedef typeid typename typeof
typeof_unqual union unsigned using virtual void volatile while xor xor_eq
"""
# A compiler may replace a call to one of these with its built-in version.
_C_MATH_FUNCTIONS = """
acos acosh arg asin asinh atan atan2 atanh abs cbrt ceil conj copysign cos cosh cospi drem erf erfc
exp exp10 exp2 expm1 fabs fdim finite floor fma fmax fmin fmod frexp gamma hypot ilogb j0 j1 jn
ldexp lgamma llrint llround log log10 log1p log2 logb lrint lround modf nan nearbyint nextafter
nexttoward pow pow10 remainder remquo rint round roundeven rsqrt scalb scalbln scalbn significand
sin sincos sinh sinpi sqrt tan tanh tanpi tgamma trunc y0 y1 yn
"""
_C_LIBRARY_NAMES = """
EOF INFINITY NAN NULL abort alloca assert atof atoi atol calloc cimag clock close complex cproj
creal div errno exit ffs fork fpclassify fprintf free getchar index isfinite isinf isnan isnormal
linux main malloc open printf putchar puts qsort raise rand random read realloc remove rename scanf
select signal signbit sleep snprintf sprintf srand std stderr stdin stdout system time unix write
"""
_C_RESERVED_PATTERN = (
    r"(u?int[a-z0-9_]*|w?char[0-9]*|s?size|ptrdiff|time|clock|float|double|div)_t"
    r"|_.*|.*__.*|M_[A-Z0-9_]+|(is|to)(alnum|alpha|ascii|digit|lower|print|space|upper)"
    r"|HUGE_VAL[FL]?|FP_[A-Z0-9_]+|MATH_ERR[A-Z]+|math_errhandling|signgam"
    r"|is(greater|less|lessgreater|unordered)(equal)?"
    r"|mem(chr|cmp|cpy|move|set)|strn?(cat|chr|cmp|cpy|dup|len|str|tod|tol)"
    rf"|c?({'|'.join(_C_MATH_FUNCTIONS.split())})[fl]?"
)


def is_reserved(name: str, language: str) -> bool:
    if language == "c":
        is_listed = name in (_C_KEYWORDS + _C_LIBRARY_NAMES).split()
        return is_listed or bool(re.fullmatch(_C_RESERVED_PATTERN, name))
    is_special = keyword.iskeyword(name) or name == "np" or name.startswith("__")
    return language == "python" and is_special


def convert_to_word(text: str) -> str:
    """Keep the ASCII letters and digits, without accents, and join their runs by underscores."""
    letters = (c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    return "_".join(re.findall("[A-Za-z0-9]+", "".join(letters)))[:63].rstrip("_")


class Namespace:
    """Creates identifiers that are not reserved, and differ from each other and from `used`."""

    def __init__(self, language: str, used: Iterable[str]) -> None:
        self._language, self._used = language, set(used)

    def create_identifier(self, *candidates: str) -> str:
        """Return the first free candidate, or else the last one with a number."""
        stem = convert_to_word(candidates[-1])
        if is_reserved(f"{stem}_2", self._language):  # a reserved prefix, such as M_
            stem = stem.lower()
        numbered = (f"{stem}_{number}" for number in itertools.count(2))
        names = itertools.chain(candidates, numbered)
        name = next(n for n in names if n not in self._used and not is_reserved(n, self._language))
        self._used.add(name)
        return name

    def create_parameters(self, column_names: Sequence[str]) -> list[str]:
        """A column whose name is already valid keeps it, in preference to a converted one."""
        words = []
        for number, name in enumerate(column_names, 1):
            word = convert_to_word(name)
            if self._language == "c" and word.isupper() and (len(word) > 1 or word == "I"):
                word = word.lower()  # it could be a macro
            words.append(word if word.isidentifier() else f"x_{word}" if word else f"x{number}")
        order = sorted(range(len(words)), key=lambda index: words[index] != column_names[index])
        identifiers = {index: self.create_identifier(words[index]) for index in order}
        return [identifiers[index] for index in range(len(words))]
