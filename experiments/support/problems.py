"""The simulated problems that the experiments, benchmarks and tests share.

Each function takes a seed and returns a `Problem`: a true model, and a record drawn from it.
"""

from dataclasses import dataclass, field
from itertools import combinations_with_replacement, count

import numpy as np
from scipy.signal import butter, lfilter

import switchid as si


@dataclass
class Problem:
    model: object
    y: np.ndarray
    u: np.ndarray
    modes: np.ndarray
    settings: dict = field(default_factory=dict)  # what a fit is told

    def split_samples(self, n_samples):
        """The first `n_samples` rows, and the rest."""
        return [
            Problem(self.model, self.y[rows], self.u[rows], self.modes[rows], self.settings)
            for rows in (slice(n_samples), slice(n_samples, None))
        ]

    def compute_true_accuracy(self):
        """The fraction of modes that the true model gets right."""
        return float(np.mean(self.model.smooth(self.y, u=self.u).modes == self.modes))

    def check_terms(self, fit):
        """For each true mode, whether the fit found exactly its terms."""
        found = np.argsort(si.metrics.match_modes(self.modes, fit.modes))
        estimated = fit.model.coefficients
        return [
            k < len(found) and set(estimated[found[k]]) == set(true)
            for k, true in enumerate(self.model.coefficients)
        ]


def make_sticky_transition(n_modes, stay):
    """A transition matrix that leaves each mode for any other alike."""
    leave = (1 - stay) / max(n_modes - 1, 1)
    return leave + (1 - n_modes * leave) * np.eye(n_modes)


def _simulate_problem(model, u, rng, settings, modes=None, bound=np.inf):
    """A problem, or None if the record diverges or leaves (-bound, bound)."""
    try:
        simulation = model.simulate(u=u, modes=modes, seed=int(rng.integers(2**32)))
    except si.InputError:
        return None
    if np.abs(simulation.y).max() < bound:
        return Problem(model, simulation.y, u, simulation.modes, settings)
    return None


def simulate_example_1(
    seed, n_samples=2000, noise_variance=0.012, switch_probability=0.025, min_occupancy=0.0
):
    """Section 5.2 of Bianchi et al. (2020).

    A record is drawn again if it diverges, or if a mode has under `min_occupancy` of its samples.
    """
    model = si.NarxModel(
        coefficients=[{"y[t-1]": -0.905, "u[t-1]": 0.9}, {"y[t-1]^2": -0.4, "u[t-1]": 0.5}],
        noise_variance=noise_variance,
        transition=make_sticky_transition(2, 1 - switch_probability),
    )
    rng = np.random.default_rng([1, seed])
    settings = {"n_modes": 2, "lags": 3, "degree": 2}
    for _ in count():
        problem = _simulate_problem(model, rng.random(n_samples), rng, settings)
        if problem and min_occupancy <= problem.modes.mean() <= 1 - min_occupancy:
            return problem


def simulate_example_2(seed, n_samples=2000):
    """Section 5.3 of Bianchi et al. (2020): four modes in turn, 100 samples each."""
    model = si.NarxModel(
        coefficients=[
            {"y[t-1]": first, "y[t-2]": -0.7, "u[t-1]": 1.0, "u[t-2]": -0.5}
            for first in (1.5, 1.0, 0.5, -0.5)
        ],
        noise_variance=0.25,
        transition=0.99 * np.eye(4) + 0.01 * np.roll(np.eye(4), 1, axis=1),
    )
    rng = np.random.default_rng([2, seed])
    u = rng.choice([-1.0, 1.0], n_samples)
    return _simulate_problem(
        model, u, rng, {"n_modes": 4, "lags": 10}, np.arange(n_samples) // 100 % 4
    )


def simulate_hard_narx(seed, n_samples=5000, n_modes=8, stay=0.9):
    """Modes with 3 to 5 random terms each, out of the 165 of degree 3 in 4 lags of y and u.

    A system is drawn again if y leaves (-5, 5), a mode has under 48% of an equal occupancy (300
    samples at the default size), or a true term is under 8 standard errors.
    """
    factors = [(name, lag) for name in "yu" for lag in range(1, 5)]
    terms = [term for d in range(4) for term in combinations_with_replacement(factors, d)]
    rng = np.random.default_rng([3, seed])
    settings = {"n_modes": n_modes, "lags": 4, "degree": 3}
    for _ in count():
        equations = [_sample_equation(terms, rng) for _ in range(n_modes)]
        coefficients = [
            {_format_term(term): value for term, value in each.items()} for each in equations
        ]
        model = si.NarxModel(coefficients, 0.01, make_sticky_transition(n_modes, stay))
        problem = _simulate_problem(model, rng.uniform(-1, 1, n_samples), rng, settings, bound=5)
        if problem and all(_is_identifiable(problem, k, each) for k, each in enumerate(equations)):
            return problem


def simulate_correlated_narx(seed, n_samples=800, term_count=10, bandwidth=0.1):
    """Two modes with random terms, out of the 2,024 of degree 3 in 3 lags of y and 18 of u.

    The input is low-passed at `bandwidth` of Nyquist, so that its lags are correlated. A system is
    drawn again under the conditions of `simulate_hard_narx`.
    """
    factors = [("y", lag) for lag in range(1, 4)] + [("u", lag) for lag in range(1, 19)]
    terms = [term for d in range(4) for term in combinations_with_replacement(factors, d)]
    rng = np.random.default_rng([6, seed])
    settings = {"n_modes": 2, "lags": 3, "input_lags": 18, "degree": 3}
    for _ in count():
        equations = [
            {
                terms[index]: rng.uniform(0.3, 0.8) * rng.choice([-1, 1])
                for index in rng.choice(len(terms), term_count, replace=False)
            }
            for _ in range(2)
        ]
        coefficients = [
            {_format_term(term): value for term, value in each.items()} for each in equations
        ]
        model = si.NarxModel(coefficients, 0.01, make_sticky_transition(2, 0.98))
        u = lfilter(*butter(2, bandwidth), rng.standard_normal(n_samples))
        u = 1.5 * np.tanh(u / u.std())
        problem = _simulate_problem(model, u, rng, settings, bound=10)
        if problem and all(_is_identifiable(problem, k, each) for k, each in enumerate(equations)):
            return problem


def simulate_dense_ar(seed, n_samples=50_000, n_modes=6, n_outputs=10, deviation=None):
    """Autoregressions of 2 lags with Gaussian coefficients and a spectral radius of 0.85.

    With a `deviation`, the modes are one such model plus Gaussian entries of that size.
    """
    rng = np.random.default_rng([7, seed])

    def sample_coefficients():
        values = rng.standard_normal((n_outputs, 2 * n_outputs))
        companion = np.vstack((values, np.eye(n_outputs, 2 * n_outputs)))
        factor = 0.85 / np.abs(np.linalg.eigvals(companion)).max()
        return values * np.repeat([factor, factor**2], n_outputs)

    matrices = np.array([sample_coefficients() for _ in range(n_modes)])
    if deviation is not None:
        matrices = matrices[0] + deviation * rng.standard_normal(matrices.shape)
    factors = rng.standard_normal((n_modes, n_outputs, 2 * n_outputs)) / (2 * n_outputs) ** 0.5
    names = [f"y{index}" for index in range(n_outputs)]
    terms = [f"{name}[t-{lag}]" for lag in (1, 2) for name in names]
    coefficients = [
        {name: dict(zip(terms, row)) for name, row in zip(names, matrix)} for matrix in matrices
    ]
    model = si.NarxModel(coefficients, factors @ factors.mT, make_sticky_transition(n_modes, 0.98))
    simulation = model.simulate(steps=n_samples, seed=int(rng.integers(2**32)))
    return Problem(model, simulation.y, None, simulation.modes, {"n_modes": n_modes, "lags": 2})


def _sample_equation(terms, rng):
    drive = (("u", int(rng.integers(1, 5))),)
    others = [term for term in terms if term != drive]
    chosen = [drive, *(others[i] for i in rng.choice(len(others), rng.integers(2, 5), False))]
    return {term: rng.uniform(0.3, 0.8) * rng.choice([-1, 1]) for term in chosen}


def _format_term(term):
    return "*".join(f"{name}[t-{lag}]" for name, lag in term) or "1"


def _is_identifiable(problem, mode, equation):
    max_lag = max(problem.settings["lags"], problem.settings.get("input_lags", 0))
    rows = max_lag + np.flatnonzero(problem.modes[max_lag:] == mode)
    if len(rows) < 0.48 * len(problem.y) / problem.model.n_modes:
        return False
    columns = np.ones((len(equation), len(rows)))
    for column, term in zip(columns, equation):
        for name, lag in term:
            column *= getattr(problem, name)[rows - lag]
    errors = 0.1 * np.sqrt(np.diag(np.linalg.inv(columns @ columns.T)))
    return (np.abs(list(equation.values())) >= 8 * errors).all()


def simulate_random_state_space(
    seed, n_samples=2000, n_modes=3, n_states=2, n_inputs=1, n_outputs=1
):
    """A jump Markov linear system with random stable modes, driven by white noise."""
    rng = np.random.default_rng([4, seed])
    A = rng.standard_normal((n_modes, n_states, n_states))
    A *= (rng.uniform(0.5, 0.9, n_modes) / np.linalg.norm(A, 2, axis=(1, 2)))[:, None, None]
    model = si.StateSpaceModel(
        A=A,
        B=rng.standard_normal((n_modes, n_states, n_inputs)),
        C=rng.standard_normal((n_modes, n_outputs, n_states)),
        D=rng.standard_normal((n_modes, n_outputs, n_inputs)),
        Q=0.05 * np.eye(n_states),
        R=0.05 * np.eye(n_outputs),
        transition=make_sticky_transition(n_modes, 0.95),
    )
    u = rng.standard_normal((n_samples, n_inputs))
    return _simulate_problem(model, u, rng, {"n_modes": n_modes, "n_states": n_states})
