"""One-step predictions of a fitted model on its own data, for diagnostics."""

from switchid.core.dataset import Dataset
from switchid.core.results import Filtered
from switchid.model.base import Model, SamplingOptions

# Diagnostics look for effects far above the Monte Carlo error of this many particles.
_PARTICLE_COUNT = 32


def predict_samples(
    model: Model, dataset: Dataset, seed: int, max_samples: int | None = None
) -> Filtered:
    """Filter all records, or the first `max_samples` samples. `prediction_cov` is (T, outputs)."""
    sampling = SamplingOptions(_PARTICLE_COUNT, seed)
    return model.filter_dataset(dataset, sampling, max_samples=max_samples, diagonal=True)
