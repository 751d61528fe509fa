"""The schema of saved trackers, and their validation.

Every key in the file is a string literal here, so renaming a class or a field cannot change the
format. A new option needs one `Field`, with a default. `_tracking/snapshot.py` defines the state.
"""

import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from polylsq._core.sequences import (
    SampleFormat,
    TrackerOptions,
    infer_sample_format,
    parse_tracker_sigma,
)
from polylsq._output.serialization.fit_schema import (
    NAMED_VALUES,
    WEIGHTING,
    validate_weighting,
    validate_x_axis,
)
from polylsq._output.serialization.model_schema import X_AXIS
from polylsq._output.serialization.values import (
    Field,
    ListOf,
    Nullable,
    Schema,
)
from polylsq._regression.validation import require_all, require_field
from polylsq._tracking import snapshot
from polylsq._tracking.online import TrackerConfig


class SavedTracker(NamedTuple):
    options: TrackerOptions
    sigma: float | tuple[float, ...] | None = None
    epoch: str | None = None
    sample_format: SampleFormat | None = None  # None before the first sample
    state: snapshot.Snapshot | None = None
    command_options: tuple[tuple[str, Any], ...] = ()  # the input options of `polylsq track`

    def validate(self) -> None:
        """The options pass through the same validation as those of a new tracker."""
        sigma, sample_format = parse_tracker_sigma(self.sigma), self.sample_format
        expected = infer_sample_format(self.options, sigma, self.epoch)
        TrackerConfig(self.options, expected).pack_settings()
        config = TrackerConfig(self.options, sample_format or expected)
        config.pack_settings()
        require_all((sample_format is None) == (self.state is None), "sample_format for this state")
        if sample_format and self.state:
            snapshot.validate_snapshot(self.state, config)
            x_axis, noise, shape, step = sample_format
            require_field(len(shape) <= 1 and 0 not in shape, "shape", shape)
            require_field(step is None or 0 < step < math.inf, "step", step)
            validate_weighting(noise)
            validate_x_axis(x_axis)
            require_field(x_axis.epoch == self.epoch, "epoch", self.epoch)
            require_field(sigma is None or noise == expected.noise, "sigma", self.sigma)
            require_field(expected.shape in ((), shape), "sigma", self.sigma)


_FACTORIZATION = Schema(
    snapshot.Factorization,
    time=Field("time", np.ndarray),
    newest_weight=Field("newest_weight", np.ndarray),
    newest_mean=Field("newest_mean", np.ndarray),
    first_time=Field("first_time", np.ndarray),
    last_time=Field("last_time", np.ndarray),
    ssr=Field("ssr", np.ndarray),
    residual_dof=Field("ssr_divisor", np.ndarray),
    inverse_dof=Field("inverse_dof", np.ndarray),
    measurement_count=Field("count", np.ndarray),
    age=Field("age", np.ndarray),
    factor=Field("factor", np.ndarray),
    covariance_factors=Field("covariances", np.ndarray),
)
_ESTIMATOR = Field("factorizations", ListOf(_FACTORIZATION), from_stored=tuple)
_CANDIDATE = Schema(
    snapshot.Candidate,
    estimator=_ESTIMATOR,
    confirmation_count=Field("confirmed_count", int),
    first_row=Field("first_row", int),
)
_FALLBACK = Schema(
    snapshot.Fallback, estimator=_ESTIMATOR, ttl=Field("ttl", int), end_row=Field("end_row", int)
)
_WINDOW = Schema(
    snapshot.WindowBuffer,
    times=Field("times", np.ndarray),
    measurements=Field("values", np.ndarray),
    weights=Field("weights", np.ndarray),
    pivot=Field("pivot", int),
    time_origin=Field("origin", np.ndarray),
    y_origin=Field("level", np.ndarray),
)
_STATE = Schema(
    snapshot.Snapshot,
    clock=Field("time", np.ndarray),
    time_scale=Field("time_scale", float | None),
    measurement_scale=Field("value_scale", np.ndarray),
    weight_scale=Field("weight_scale", np.ndarray),
    status=Field("status", str),
    innovation=Field("innovation", np.ndarray),
    estimator=_ESTIMATOR,
    candidate=Field("candidate", Nullable(_CANDIDATE)),
    window=Field("window", Nullable(_WINDOW)),
    rejection_bits=Field("rejection_bits", int, 0),
    fallback=Field("fallback", Nullable(_FALLBACK), None),
)
_SAMPLE_FORMAT = Schema(
    SampleFormat,
    x_axis=Field("x_axis", X_AXIS),
    noise=Field("weighting", WEIGHTING),
    shape=Field("shape", tuple[int, ...], ()),
    even_step=Field("step", Fraction | float | None, None),
)
_OPTIONS = Schema(
    TrackerOptions,
    degree=Field("degree", Any),
    half_life=Field("half_life", Any, None),
    window=Field("window", Any, None),
    span=Field("span", Any, None),
    process_noise=Field("process_noise", Any, None),
    gate=Field("gate", Any, None),
    fractions=Field("fractions", Any, None),
    bound=Field("bound", Any, None),
    unit=Field("unit", Any, None),
)
TRACKER = Schema(
    SavedTracker,
    options=Field("options", _OPTIONS),
    sigma=Field("sigma", float | tuple[float, ...] | None, None),
    epoch=Field("epoch", str | None, None),
    sample_format=Field("sample_format", Nullable(_SAMPLE_FORMAT), None),
    state=Field("state", Nullable(_STATE), None),
    command_options=Field("command_options", NAMED_VALUES, ()),
)
