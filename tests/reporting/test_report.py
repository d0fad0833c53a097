import base64
import dataclasses
import shutil
from types import SimpleNamespace
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib import dates, pyplot
from statsmodels.tsa.stattools import acf
from support import problems

import switchid as si
from switchid.model.base import SamplingOptions
from switchid.reporting import plots, residuals
from switchid.reporting.html import write_report
from switchid.reporting.report_data import ReportData
from switchid.reporting.summary import format_summary

matplotlib.use("agg")

MARKUP_NAMES = [
    "<img src=x onerror=alert(1)>",
    "</math><script>document.title='run'</script>",
    r"$\frac{$ 50% {{ 7 * 7 }}",
    "水位 & [t-1]*2",
]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def build_report_data(model, y, u=None, **fields):
    dataset = model.read_data(y, u)
    probs = np.concatenate(
        [
            model.smooth(dataset.y[samples], u=dataset.u[samples]).mode_probs
            for samples in dataset.iter_slices()
        ]
    )
    history = pd.DataFrame({"log_likelihood": [-20.0, -12.5], "share/0": [0.5, 0.6]})
    scores = -1234.5, 2500.25, len(probs) - 1, True, "converged", 2
    return ReportData(model, dataset, probs.argmax(1), probs, *scores, history, **fields)


@pytest.fixture(scope="module")
def example():
    problem = problems.simulate_example_1(0, 400)
    errors = [dict.fromkeys(mode, 0.0125) for mode in problem.model.coefficients]
    return build_report_data(
        problem.model,
        problem.y,
        problem.u,
        standard_errors=SimpleNamespace(coefficients=errors),
        warnings=["Mode 1 is <b>rare</b>."],
        comparison=pd.DataFrame({"n_modes": [1, 2], "bic": [9.5, 2.25], "chosen": [False, True]}),
    )


def build_level_model(*means):
    return si.NarxModel(
        [{"1": mean} for mean in means], 0.01, problems.make_sticky_transition(len(means), 0.9)
    )


def test_summary_shows_equation_occupancy_noise_and_dwell_time(example):
    occupancy = np.mean(example.modes == 0)
    lines = format_summary(example).splitlines()
    index = lines.index(
        f"Mode 0: {occupancy:.1%} of the samples, mean dwell 40.0 samples, noise s.d. 0.11"
    )
    assert lines[index + 1 : index + 3] == [
        "  y[t] = -0.905 y[t-1] + 0.9 u[t-1]",
        "         ±0.013         ±0.013",
    ]
    assert "  Score: log-likelihood -1,234.50, BIC 2,500.25" in lines
    assert "  0:  0.9750  0.0250" in lines
    assert ["2", "2.25", "yes"] in [line.split() for line in lines]
    assert lines[-1] == "  - Mode 1 is <b>rare</b>."


def test_long_equation_wraps_and_keeps_significant_digits(rng):
    terms = {"1": 101325.25, **{f"y[t-{lag}]": 0.01 * lag - 0.105 for lag in range(1, 21)}}
    errors = SimpleNamespace(coefficients=[dict.fromkeys(terms, np.nan) | {"1": 0.5}])
    model = si.NarxModel([terms], 1.0, [[1.0]])
    text = format_summary(build_report_data(model, rng.normal(size=50), standard_errors=errors))
    assert max(map(len, text.splitlines())) <= 100
    assert "y[t] = 101325.2 - 0.095 y[t-1]" in text
    assert text.count("±?") == 20
    assert "+ 0.095 y[t-20]" in text


def test_summary_shows_matrices_and_poles(rng):
    A = [[[0.8, 0.4], [-0.4, 0.8]], [[0.7, 0.2], [0.0, -0.5]]]
    model = si.StateSpaceModel(
        A=A, C=[[1.0, -0.7]], Q=np.eye(2), R=[[0.04]], transition=[[0.9, 0.1], [0.0, 1.0]]
    )
    probs = np.eye(2)[[0] * 5 + [1] * 15]
    data = dataclasses.replace(
        build_report_data(build_level_model(0, 1), np.zeros(20)), model=model, modes=probs.argmax(1)
    )
    text = format_summary(data)
    assert "Mode 0: 25.0% of the samples, mean dwell 10.0 samples, output noise s.d. 0.2" in text
    assert "Mode 1: 75.0% of the samples, absorbing" in text
    assert "poles: 0.8 ± 0.4j\n  A = [ 0.8  0.4]   C = [1  -0.7]" in text
    assert "poles: 0.7, -0.5" in text
    assert "B =" not in text


def test_empirical_dwell_times_are_counted_within_records():
    y = [np.repeat([0.0, 5, 0], [4, 3, 2]), np.repeat([0.0, 5], [6, 1])]
    data = dataclasses.replace(
        build_report_data(build_level_model(0, 5), y),
        model=SimpleNamespace(family="custom", transition=None),
        params={"gain": torch.tensor([1.5, 2.0]), "net": torch.zeros(40, 30)},
        standard_errors={"gain": torch.tensor([0.25, np.nan])},
    )
    text = format_summary(data)
    assert "Mode 0: 75.0% of the samples, mean dwell 4.0 samples" in text
    assert "Mode 1: 25.0% of the samples, mean dwell 2.0 samples" in text
    assert "gain = [1.5 ±0.25  2 ±?]   net = (40 x 30 values)" in text
    assert "1:  0.3333  0.6667" in text


def test_control_characters_in_a_name_do_not_reach_the_terminal():
    model = si.NarxModel([{"1": 1.0}], 1.0, [[1.0]], outputs=["a\x1b[2J\nb"])
    assert r"a\x1b[2J\nb[t] = 1" in format_summary(build_report_data(model, np.ones(5)))


def get_line_segments(panel, mode):
    (line,) = [line for line in panel.lines if line.get_color() == plots.get_mode_color(mode)]
    return line.get_xydata().reshape(-1, 3, 2)[:, :2]


def test_samples_are_colored_by_mode(example):
    y = example.dataset.y[:, 0]
    panel = plots.plot_fit(example, 100, 300).axes[0]
    for mode in (0, 1):
        indices = 100 + np.flatnonzero(example.modes[100:300] == mode)
        np.testing.assert_array_equal(
            get_line_segments(panel, mode)[:, 1], np.c_[indices, y[indices]]
        )


def test_no_line_crosses_a_gap_or_joins_two_records():
    data = build_report_data(
        build_level_model(0), [np.array([0, 0.1, np.nan, 0.2]), np.array([0.3, 0.4])]
    )
    segments = get_line_segments(plots.plot_fit(data).axes[0], 0)
    finite = segments[np.isfinite(segments).all((1, 2))]
    assert finite[:, :, 0].tolist() == [[0, 0], [0, 1], [3, 3], [4, 4], [4, 5]]


def test_binned_plot_keeps_a_short_segment(rng):
    y = 0.1 * rng.normal(size=300_000)
    y[123_456:123_460] += 9
    panel = plots.plot_fit(build_report_data(build_level_model(0, 9), y)).axes[0]
    assert sum(len(line.get_xdata()) for line in panel.lines) <= 6000
    x, top = get_line_segments(panel, 1)[:, 1].T
    assert (np.nanmax(top), x[np.nanargmax(top)]) == (y.max(), 123_300)
    assert np.nanmin(get_line_segments(panel, 0)[..., 1]) == y.min()


def test_pandas_index_is_the_time_axis():
    index = pd.period_range("1954Q3", periods=8, freq="Q")
    figure = plots.plot_fit(build_report_data(build_level_model(0), pd.Series(np.zeros(8), index)))
    assert [dates.num2date(x).year for x in figure.axes[0].get_xlim()] == [1954, 1956]


@pytest.mark.filterwarnings("error")
def test_time_zone_aware_index_is_plotted_at_its_instants():
    index = pd.date_range("2024-03-30", periods=48, freq="h", tz="Europe/Berlin")
    figure = plots.plot_fit(build_report_data(build_level_model(0), pd.Series(np.zeros(48), index)))
    assert dates.num2date(figure.axes[0].get_xlim()[0]) == index[0]


@pytest.fixture(scope="module")
def data_with_absent_times():
    """Eight samples, newest first, with 20 absent time stamps inside the segment of mode 1."""
    seconds = np.array([0, 1, 2, 3, 4, 5, 26, 27])
    y = pd.Series(np.repeat([0.0, 5.0], 4), pd.to_timedelta(seconds, unit="s"))
    return build_report_data(build_level_model(0, 5), y[::-1])


def test_summary_counts_only_present_samples(data_with_absent_times):
    model = SimpleNamespace(family="custom", transition=None)
    text = format_summary(dataclasses.replace(data_with_absent_times, model=model))
    assert "8 samples (20 time stamps absent)" in text
    assert "Mode 0: 50.0% of the samples, mean dwell 4.0 samples" in text
    assert "Mode 1: 50.0% of the samples, mean dwell 3.0 samples" in text


def test_plot_range_counts_only_present_samples(data_with_absent_times):
    panel = plots.plot_fit(data_with_absent_times, 4, 7).axes[0]
    points = get_line_segments(panel, 1)[:, 1]
    assert points[np.isfinite(points).all(1)].tolist() == [[4, 5], [5, 5], [26, 5]]


def test_mode_probabilities_are_not_drawn_at_absent_times(data_with_absent_times):
    (area,) = plots.plot_fit(data_with_absent_times).axes[-1].collections[1].get_paths()
    assert area.contains_point((26.2, 0.5)) and not area.contains_point((15.0, 0.5))


def test_new_family_is_described_by_its_attributes(example):
    class SplineModel:
        family, noise_variance = "spline", torch.tensor([0.25, 4.0])

    text = format_summary(dataclasses.replace(example, model=SplineModel()))
    assert text.startswith("SplineModel with 2 modes") and "noise s.d. 0.5" in text


@pytest.mark.parametrize("arguments", [{"start": 400}, {"stop": -1}, {"signals": ["v"]}])
def test_empty_plot_selection_is_rejected(example, arguments):
    with pytest.raises(si.InputError):
        plots.plot_fit(example, **arguments)


def test_residual_diagnostics_match_the_filter_and_statsmodels(example):
    dataset = example.dataset
    diagnostics = residuals.compute_residual_diagnostics(
        dataset, residuals.predict_one_step(example.model, dataset, SamplingOptions())
    )
    filtered = example.model.filter(dataset.y[:, 0], u=dataset.u)
    errors = filtered.residuals[1:]
    standardized = errors / np.sqrt(filtered.prediction_cov[1:])
    np.testing.assert_allclose(diagnostics.rmse, np.sqrt(np.mean(errors**2)))
    np.testing.assert_allclose(
        diagnostics.fit_rate, 100 * (1 - diagnostics.rmse / dataset.y[1:].std())
    )
    np.testing.assert_allclose(diagnostics.autocorrelation[:, 0], acf(standardized, nlags=25)[1:])


def test_omitted_input_lag_shows_in_the_cross_correlation(rng):
    u = rng.normal(size=3000)
    dataset = (model := si.NarxModel([{"u[t]": 1.0}], 0.25, [[1.0]])).read_data(
        u + np.roll(u, 3) / 2, u
    )
    diagnostics = residuals.compute_residual_diagnostics(
        dataset, residuals.predict_one_step(model, dataset, SamplingOptions())
    )
    assert diagnostics.input_correlation[3, 0, 0] > 0.99
    assert (
        np.abs(np.delete(diagnostics.input_correlation, 3)).max() < 2 * diagnostics.confidence_bound
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("y", [np.zeros(1), np.zeros(30), np.r_[np.nan, 1e9, np.zeros(5000)]])
def test_degenerate_data_gives_a_report(y, tmp_path):
    before = dict(matplotlib.rcParams)
    write_report(build_report_data(build_level_model(0, 50), y), tmp_path / "report.html")
    assert "0.0% of the samples" in (tmp_path / "report.html").read_text()
    assert dict(matplotlib.rcParams) == before
    assert not pyplot.get_fignums()


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("google-chrome")
    if executable is None:
        pytest.skip("no browser is installed")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


def open_report(browser, data, path):
    """Return the page, after asserting that it loads without requests or console messages."""
    write_report(data, path)
    page = browser.new_page(viewport={"width": 900, "height": 700}, offline=True)
    events = []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.goto(path.as_uri())
    assert events == [path.as_uri()]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 900
    return page


def test_report_renders_in_a_browser(browser, example, tmp_path):
    page = open_report(browser, example, tmp_path / "report.html")
    assert page.locator("h2").all_inner_texts() == [
        "Warnings",
        "Signals and modes",
        "Modes",
        "Transitions",
        "Candidates",
        "Residual analysis",
        "Convergence",
    ]
    assert page.locator("#warnings li").inner_text() == "Mode 1 is <b>rare</b>."
    formula = "".join(page.locator(".mode").nth(1).locator("math").all_text_contents())
    assert formula.replace("\N{MINUS SIGN}", "-") == "y[t]=0.5u[t-1]-0.4y[t-1]2"
    base, power = (part.bounding_box() for part in page.locator("msup > *").all())
    assert power["y"] + power["height"] < base["y"] + base["height"] / 1.5
    cells = page.locator("#transitions td").all_inner_texts()
    assert cells == ["0.9750", "0.0250", "0.0250", "0.9750"]


def test_names_are_escaped_in_a_large_report(browser, tmp_path):
    names = [*MARKUP_NAMES, "long" * 100, *(f"y{number}" for number in range(3))]
    equations = [{name: {"1": k, f"`{name}`[t-1]": 0.5} for name in names} for k in range(8)]
    model = si.NarxModel(
        equations, np.eye(8), problems.make_sticky_transition(8, 0.98), outputs=names
    )
    y = [model.simulate(steps=2500, seed=seed).y for seed in range(2)]
    page = open_report(browser, build_report_data(model, y), tmp_path / "report.html")
    assert page.title() == "Switched NARX model with 8 modes"
    assert page.locator("script, [onerror]").count() == 0
    assert page.locator("td.name").all_inner_texts() == names
    assert set(names) <= set(page.locator("mi").all_text_contents())
    image = base64.b64decode(page.locator("img").first.get_attribute("src").partition(",")[2])
    assert set(MARKUP_NAMES) <= {element.text for element in ElementTree.fromstring(image).iter()}
