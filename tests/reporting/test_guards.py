"""Guards in the summary, the figure and the report."""

import numpy as np
import pytest
from matplotlib.figure import Figure

import switchid as si
from switchid.reporting.guard_plots import draw_guards, plot_guards
from switchid.reporting.html import write_report
from switchid.reporting.summary import format_summary
from tests.reporting.test_report import MARKUP_NAMES, build_report_data
from tests.support import guarded_models
from tests.support.guarded_models import MODELS

U = np.random.default_rng(0).uniform(-2, 2, 300)


def simulate_report_data(model):
    u = U if model.inputs else None
    return build_report_data(model, model.simulate(u=u, steps=len(U)).y, u)


def test_summary_lists_the_rules_and_not_the_base_matrix():
    summary = format_summary(simulate_report_data(guarded_models.build_thermostat(0.01)))
    assert "0 -> 1 when y[t-1] < 19 (width 0.01)" in summary
    assert "otherwise the mode stays" in summary
    assert "absorbing" not in summary


def test_boundaries_are_drawn_at_the_thresholds():
    figure = draw_guards(Figure(), simulate_report_data(guarded_models.build_saturation()))
    panel = figure.axes[-1]
    assert panel.get_xlabel() == "u[t-1]"
    assert [line.get_xdata()[0] for line in panel.lines] == [1, -1]


@pytest.mark.parametrize(
    ("name", "panel_count"), [("logistic", 1), ("soft_hidden_guard", 1), ("sharp_hysteresis", 3)]
)
def test_rules_share_a_panel_only_in_at_most_two_dimensions(name, panel_count):
    figure = draw_guards(Figure(), simulate_report_data(MODELS[name]))
    assert sum(bool(panel.collections) for panel in figure.axes) == panel_count


def test_report_shows_signal_names_in_guards_as_text(tmp_path):
    output, input_ = MARKUP_NAMES[2], MARKUP_NAMES[0]
    guards = [
        si.Guard(None, 1, {f"{output}[t-1]": 1.0}, 0.5),
        si.Guard(None, 1, {f"{input_}[t]": 1.0}, 0.5),
    ]
    equations = [{f"abs({input_}[t] - 0.5)": gain} for gain in (1.0, -1.0)]
    model = si.NarxModel(
        equations, 0.01, [[1, 0], [1, 0]], guards=guards, outputs=[output], inputs=[input_]
    )
    write_report(simulate_report_data(model), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "when &lt;img src=x onerror=alert(1)&gt;[t] &gt; 0.5" in page
    assert input_ not in page


def test_plot_of_a_model_without_guards_is_rejected():
    with pytest.raises(si.InputError, match="no guards"):
        plot_guards(simulate_report_data(MODELS["markov"]))
