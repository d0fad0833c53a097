"""Validation of `Search`."""

import pytest

import switchid as si


@pytest.mark.parametrize(("name", "value"), [("alpha", 0.001), ("ridge", 0.5), ("cost_updates", 2)])
def test_default_search_rejects_options_of_the_published_search(name, value):
    with pytest.raises(si.InputError, match=rf"{name}={value} has no effect.*Search\.published"):
        si.Search(**{name: value})


def test_published_search_defaults_to_the_papers_values():
    search = si.Search.published(0.024, 0.025)
    assert (search.population, search.alpha, search.ridge) == (100, 0.001, 0.01)


@pytest.mark.parametrize(("name", "value"), [("alpha", 1.0), ("ridge", 0), ("inclusion", "high")])
def test_invalid_value_is_rejected(name, value):
    with pytest.raises(si.InputError, match=rf"{name} must be a number .*; got '?{value}"):
        si.Search.published(0.024, 0.025, **{name: value})
