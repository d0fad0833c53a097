"""The thresholds of outlier detection."""

from dataclasses import dataclass


@dataclass(frozen=True)
class OutlierSettings:
    """The thresholds of outlier detection."""

    # An isolated error exceeds every ordinary one by this factor...
    min_gap: float = 2.0
    # ...and a tail like that of the ordinary errors has such a gap with probability exp(-this).
    min_gap_significance: float = 10.0
    # The largest ordinary errors, from which the tail index is estimated.
    tail_length: int = 30
    # About that of Gaussian errors. Ties in a quantized signal would give an estimate of zero.
    min_tail_index: float = 0.15
    # Past this factor, no mode of the same process is a plausible explanation.
    gross_gap: float = 30.0
    # Up to this many samples cannot determine a mode of their own.
    max_sporadic_count: int = 5
    # A value that fills more of the record is a state of the process, such as "off"...
    max_fraction: float = 0.1
    # ...unless it is a conventional error code, such as -999.
    max_sentinel_fraction: float = 0.5
    # Of the running median, in runs of equal values. It rejects bursts of up to half its length.
    median_window: int = 7
    # The longest dead time, in samples, after which an output counts as responding to an input.
    max_delay: int = 100
    # A response exceeds the output's largest change elsewhere by this factor.
    min_response: float = 1.5
    # In standard deviations. A smaller surprise under the fitted model is always ordinary.
    min_surprise: float = 6.0
    # The samples after an outlier whose predictions it may disturb.
    recovery_length: int = 10
    # In nats. If replacing a reading by its prediction costs the following samples more, the
    # process continued from it.
    max_propagation: float = 5.0
    # A mode with a smaller fraction of the samples may consist of outliers.
    min_mode_fraction: float = 0.02


SETTINGS = OutlierSettings()
