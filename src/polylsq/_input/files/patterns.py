"""Regular expressions that are compiled on first use. Most files need only a few of them."""

import re
from typing import Any, cast


class _LazyPattern:
    def __init__(self, pattern: Any, flags: int) -> None:
        self._arguments = pattern, flags

    def __getattr__(self, name: str) -> Any:
        value = getattr(re.compile(*self._arguments), name)
        setattr(self, name, value)  # so that later lookups do not call this method
        return value


def compile_lazily[Text: (str, bytes)](pattern: Text, flags: int = 0) -> re.Pattern[Text]:
    """As `re.compile`, for a caller that uses only the methods of the result."""
    return cast(re.Pattern[Text], _LazyPattern(pattern, flags))
