import pytest
from support.problems import simulate_random_state_space

import switchid as si
from tests.support.linear_oracles import sample_matrices


@pytest.fixture
def model(rng):
    return si.StateSpaceModel(**sample_matrices(rng), transition=[[0.9, 0.1], [0.2, 0.8]])


@pytest.fixture(scope="package")
def problem():
    """600 samples of a random system with two modes."""
    return simulate_random_state_space(7, 600, n_modes=2)


@pytest.fixture(scope="package")
def default_fit(problem):
    return si.fit_state_space(problem.y, u=problem.u)
