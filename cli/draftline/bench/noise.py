"""Tell whether a difference in speed between two systems is larger than the noise."""

import math
import statistics
from collections.abc import Sequence

from draftline.bench.systems import Sample

LEAST_RATIO = 1.03
"""A smaller ratio of speeds counts as no difference, even if it is statistically significant."""

_STUDENT_T = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 7: 2.36, 10: 2.23, 15: 2.13, 30: 2.04}
"""Student's t for a two-sided 95% interval, by degrees of freedom."""


def interval(ours: Sequence[Sample], theirs: Sequence[Sample]) -> tuple[float, float]:
    """Returns a 95% confidence interval for the ratio of two speeds, from its logarithm on each prompt."""
    rates = ((_rate(one), _rate(other)) for one, other in zip(ours, theirs, strict=True))
    logs = [math.log(one / other) for one, other in rates if one and other]
    if len(logs) < 2:
        return 0.0, math.inf
    student = _STUDENT_T[max(degrees for degrees in _STUDENT_T if degrees < len(logs))]
    middle, margin = statistics.mean(logs), student * statistics.stdev(logs) / math.sqrt(len(logs))
    return math.exp(middle - margin), math.exp(middle + margin)


def _rate(sample: Sample) -> float:
    return (sample.generated_tokens - 1) / sample.decode_seconds if sample.decode_seconds else 0.0
