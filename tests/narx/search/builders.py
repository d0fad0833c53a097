"""Small search problems and populations."""

import torch

from switchid.core.dataset import read_dataset
from switchid.core.events import ignore_event
from switchid.narx.options import NarxArguments, parse_options
from switchid.narx.search.population import MODE_TENSOR_DTYPE, Population
from switchid.narx.search.run import search_dataset


def build_strategy(y, u, n_modes=2, **arguments):
    """Return the strategy of a search whose design columns are 1, y[t-1] and u[t-1]."""
    arguments = NarxArguments(lags=1, max_iterations=1, **arguments)
    options = parse_options(read_dataset(y, u), n_modes, arguments)
    return search_dataset(options, ignore_event).strategy


def build_population(terms, modes):
    """Return unfitted candidates from (P, K, outputs, terms) and (P, T) arrays."""
    modes = torch.tensor(modes, dtype=MODE_TENSOR_DTYPE)
    return Population.from_structures(torch.tensor(terms), modes)
