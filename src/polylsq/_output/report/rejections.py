"""The warning about consecutive samples that a tracker's gate rejected."""

from polylsq._output.sequence import SequenceResult
from polylsq._tracking.divergence import count_rejections

_MIN_REJECTION_COUNT = 6  # at degree 2, a restart after a step takes 5


def list_rejection_warnings(result: SequenceResult) -> list[str]:
    counts = count_rejections(result.states.status, result.sorted_rows.runs.bounds)
    if (count := int(counts.max(initial=0))) < _MIN_REJECTION_COUNT:
        return []
    return [
        f"The gate rejected up to {count:,} consecutive samples (status outlier), where the state "
        "is only an extrapolation. If they are valid, raise gate or remove it."
    ]
