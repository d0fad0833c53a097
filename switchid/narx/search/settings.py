"""The user's options for the structure search, and the constants of its two algorithms."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

from switchid.core.errors import InputError
from switchid.core.validation import format_value, parse_count


@dataclass(frozen=True)
class DefaultSettings:
    """The constants of the default search. `experiments/narx_ablation.py` varies them."""

    # The generations.
    population_size: int = 6
    step_size: float = 0.7
    # In nats. A smaller decrease of the best cost does not reset the patience.
    min_improvement: float = 1.0
    # An initial window has too few samples for more terms per equation than this.
    initial_term_count: float = 2.0
    # A shorter dataset has more local optima and cheaper generations. Its first population and its
    # patience grow by `short_sample_count / T`, up to `max_effort`.
    short_sample_count: int = 1000
    max_effort: float = 4.0
    # Above this many switches per sample, a window seldom lies within one mode, so the search adds
    # crossovers.
    fast_switching_rate: float = 1 / 8

    # The proposals. Window lengths and mean dwell times, in samples, are drawn log-uniformly from
    # these ranges, so that neither has to be known.
    window_lengths: tuple[int, int] = (12, 60)
    dwell_times: tuple[int, int] = (2, 60)
    # Whether one initial candidate divides the dataset into K consecutive segments, which
    # starts every mode near the one-mode fit.
    use_sequential_candidate: bool = True
    # Whether one initial candidate has two modes that alternate, which no window can separate.
    use_alternating_candidate: bool = True
    # The tied models that join the first generation, by their names in `tied_models.TIED_STARTS`.
    tied_starts: tuple[str, ...] = ("levels", "noise")
    # A tied model is released if its cost exceeds the lowest by less than this many term penalties.
    tied_margin_term_count: float = 3.0
    # A tied model stops if this many repeats of its last decrease would not reach that cost.
    tied_horizon: float = 6.0
    # This many restarts of a generation are on the samples at which an output is saturated, if any.
    saturation_restart_count: int = 2
    # The largest fractions of a generation that are splits and crossovers.
    split_fraction: float = 1 / 3
    crossover_fraction: float = 1 / 2
    # The two affected modes are similar at first, so EM runs this long regardless of its progress.
    split_iterations: int = 8
    crossover_iterations: int = 4
    # In standard errors. A weaker split is tried only if some mode adds less to the log-likelihood
    # than the penalty of `redundant_term_count` terms.
    min_split_strength: float = 5.0
    redundant_term_count: float = 5.0
    # The split statistic sums this many autocovariances of at most `max_split_scores` scores.
    split_lag_count: int = 3
    max_split_scores: int = 40

    # The term search. With fewer candidates, stepwise regression alone finds the best term set.
    term_search_min_candidates: int = 100
    term_population_size: int = 6
    # The weights of the update are tempered to this effective number of term sets.
    term_effective_size: float = 3.0
    term_step_size: float = 0.5
    # The rounds without improvement after which a mode keeps its terms.
    term_patience: int = 3

    # Coordinate descent and EM on the candidates.
    max_iterations: int = 40
    # In nats per iteration. EM converges more slowly with more modes, so its tolerance is per mode.
    descent_tolerance: float = 0.3
    em_tolerance_per_mode: float = 0.05
    # A candidate stops if this many repeats of its last decrease would not reach the lowest cost.
    descent_horizon: float = 6.0
    em_horizon: float = 12.0
    # Term selection dominates an iteration's time. Descent repeats it once this fraction of a
    # mode's samples has changed; EM, every few iterations if the occupancy has changed.
    descent_reselection_fraction: float = 0.15
    em_reselection_fraction: float = 0.01
    em_reselection_interval: int = 3
    # Where Viterbi costs rank the candidates reliably, only this many are refined by EM.
    refined_count: int = 2
    # Each mode's noise covariance is shrunk toward the pooled one with this many pseudo-samples
    # per output, so that a few samples that fit by chance cannot sustain a mode.
    noise_prior_count: float = 2.0

    # A longer dataset is searched on segments with this many samples, or design matrix entries.
    max_sample_count: int = 50_000
    max_design_size: int = 30_000_000
    # A second pass adds this fraction of segments: those with the most log-likelihood below the
    # given quantile, where a mode that the first pass missed would be.
    poor_fit_fraction: float = 0.2
    poor_fit_quantile: float = 0.05


@dataclass(frozen=True)
class BianchiSettings:
    """The constants of the published search."""

    # The paper's values.
    population_size: int = 100
    alpha: float = 1e-3
    ridge: float = 1e-2
    cost_tolerance: float = 1e-8
    # The paper stops when the probabilities stop changing, but gives no threshold.
    probability_tolerance: float = 1e-3
    # Some probabilities oscillate indefinitely, so the search also stops without improvement.
    patience: int = 20
    # A safeguard only: coordinate descent is monotone.
    max_iterations: int = 200


@dataclass(frozen=True)
class Search:
    """How `fit_narx` searches for terms and modes. The default needs no tuning.

    Parameters
    ----------
    population : int, optional
        The number of candidates in each generation.
    patience : int, optional
        Stop after this many generations without improvement. By default it grows with the number
        of modes.
    generations : int, optional
        Run exactly this many generations, regardless of `patience`.
    update : bool
        False skips the score-function update, so that the generations are independent.
    restart : bool
        False draws later candidates from the distributions alone, without restarts, splits or
        crossovers.
    inclusion : float
        Each term's initial inclusion probability. The default search lowers it if an equation
        would otherwise start with more than two terms on average.
    tau, switch_probability, alpha, ridge, cost_updates
        Parameters of `Search.published` only.
    """

    population: int | None = None
    patience: int | None = None
    generations: int | None = None
    update: bool = True
    restart: bool = True
    inclusion: float = 0.1
    tau: float | None = None
    switch_probability: float | None = None
    alpha: float | None = None
    ridge: float | None = None
    cost_updates: int = 0

    def __post_init__(self) -> None:
        for name in ("population", "patience", "generations"):
            if getattr(self, name) is not None:
                parse_count(getattr(self, name), name)
        parse_count(self.cost_updates, "cost_updates", 0)
        _check_open_interval(self.inclusion, "inclusion", 1)
        for name, upper_bound in (("alpha", 1), ("ridge", math.inf)):
            if getattr(self, name) is not None:
                _check_open_interval(getattr(self, name), name, upper_bound)
        if self.tau is None and self.switch_probability is None:
            self._reject_published_options()
            return
        _check_open_interval(self.tau, "tau", math.inf)
        _check_open_interval(self.switch_probability, "switch_probability", 1)
        for name in ("alpha", "ridge"):
            if getattr(self, name) is None:
                object.__setattr__(self, name, getattr(BianchiSettings, name))

    def _reject_published_options(self) -> None:
        for name in ("alpha", "ridge", "cost_updates"):
            if value := getattr(self, name):
                raise InputError(
                    f"{name}={format_value(value)} has no effect on the default search. Omit it, "
                    f"or use Search.published(tau, switch_probability, {name}=...)."
                )

    @classmethod
    def published(
        cls,
        tau: float,
        switch_probability: float,
        *,
        population: int = BianchiSettings.population_size,
        **options: Any,
    ) -> Search:
        """Select the algorithm of Bianchi et al. (2020) with its settings, on unscaled signals.

        Parameters
        ----------
        tau : float
            The weight of the transition cost (22). Twice the noise variance makes the cost
            proportional to a negative log-likelihood.
        switch_probability : float
            The probability of a transition to each other mode.
        population : int
            The number of candidates in each generation.
        inclusion : float, default 0.1
            Each term's initial inclusion probability.
        alpha : float, default 0.001
            The significance level of the t-test that prunes terms.
        ridge : float, default 0.01
            The weight of the squared coefficients in the cost (3).
        cost_updates : int, default 0
            How many times to estimate the transition costs by (14) and repeat the search.
        """
        return cls(population, tau=tau, switch_probability=switch_probability, **options)

    @property
    def is_published(self) -> bool:
        return self.tau is not None


def _check_open_interval(value: object, name: str, upper_bound: float) -> None:
    if not isinstance(value, Real) or not 0 < float(value) < upper_bound:
        bounds = "above 0" if upper_bound == math.inf else f"between 0 and {upper_bound}"
        raise InputError(f"{name} must be a number {bounds}; got {format_value(value)}.")
