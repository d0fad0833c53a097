"""Initial estimates of a custom fit: the user's `init`, and the candidate mode sequences."""

import numpy as np
import pytest

from switchid.core.dataset import read_dataset
from switchid.custom.initialization import propose_model_free_modes
from switchid.custom.noise_floor import RELATIVE_DITHER
from tests.support.custom_models import ARX, FAMILIES, arx, fit_quietly, simulate_record


@pytest.mark.parametrize("function, true_model", FAMILIES.values(), ids=FAMILIES)
def test_fit_does_not_end_below_its_init(function, true_model):
    y, u, _ = simulate_record(true_model, 150)
    init = fit_quietly(function, y, u=u)
    # From an optimum, the sampling noise of a short SAEM run nearly always lowers the likelihood.
    for seed, max_iterations in enumerate([1, 2, 3, 5, None]):
        fit = fit_quietly(
            function, y, u=u, init=init.model, seed=seed, max_iterations=max_iterations
        )
        assert fit.log_likelihood >= init.log_likelihood - 1e-10  # rounding in the transforms
        assert fit.log_likelihood == fit.model.log_likelihood(y, u=u)


def test_candidate_modes_do_not_depend_on_the_order_of_the_records(rng):
    first, second = rng.standard_normal(60), 50 + rng.standard_normal(40)
    first[-5:] = second[:5] = np.nan
    forward, backward = (
        propose_model_free_modes(read_dataset(y), 3, np.random.default_rng(0))[:-1]
        for y in ([first, second], [second, first])
    )
    np.testing.assert_array_equal(forward, np.roll(backward, 60, axis=1))


def test_noise_floor_does_not_depend_on_jumps_between_records():
    y, u, _ = simulate_record(ARX, 100, modes=np.zeros(100), noise=False)
    decay = 1e4 * 0.8 ** np.arange(100.0)
    records = [y + decay, y - decay]
    fit = fit_quietly(lambda u, y: arx(u, y, n_modes=1), records, u=[u, u])
    expected = RELATIVE_DITHER * np.diff(records).std() * np.sqrt(1 + 0.8**2)
    assert fit.params["noise"].item() == pytest.approx(expected, rel=4 / np.sqrt(2 * 198))
