"""The scripts behind the NARX pages' figures, at their smallest."""

import json

import fed_funds
import narx_ablation
import narx_accuracy
import narx_real_optimum
import pandas as pd
import pytest
from statsmodels.tsa.regime_switching.tests import test_markov_regression as fed


def test_accuracy(tmp_path):
    narx_accuracy.main(["--seeds", "1", "--out", str(tmp_path)])
    table = pd.read_csv(tmp_path / "accuracy.csv")
    assert len(table) == 3 and (table["modes_right"] > table["true_model"] - 2).all()


def test_ablation(tmp_path):
    narx_ablation.main(["--seeds", "1", "--out", str(tmp_path)])
    table = pd.read_csv(tmp_path / "ablation.csv", index_col=[0, 1])
    assert set(table.index.get_level_values(1)) == {"default", *narx_ablation.VARIANTS}
    for _, rows in table.groupby(level=0):
        assert rows["search_seconds"].idxmin()[1] == "default"


def test_heuristics_ablation(tmp_path):
    arguments = ["--study", "heuristics", "--problems", "levels", "alternating", "--seeds", "1"]
    narx_ablation.main([*arguments, "--out", str(tmp_path)])
    table = pd.read_csv(tmp_path / "heuristics.csv", index_col=0)
    assert set(table.index) == {"tied levels", "alternation"}
    assert (table["seconds_without"] > 0).all()


def test_real_data_optimum(tmp_path):
    narx_real_optimum.main(["--seeds", "1", "--out", str(tmp_path)])
    table = pd.read_csv(tmp_path / "optimum.csv", index_col=0)
    assert table.loc["areturns", "min"] == pytest.approx(-745.798, abs=0.005)


def test_our_likelihood_at_statas_parameters(tmp_path, capsys):
    peer = fed.TestFedFundsConstL1
    peer.setup_class()
    stay, enter, *coefficients, variance = peer.true["params"]
    stata = {
        "first_row_modelled": 1,
        "regressors": ["1", "y[t-1]"],
        "coef": [coefficients[0::2], coefficients[1::2]],
        "variance": variance,
        "transition": [[stay, 1 - stay], [enter, 1 - enter]],
        "loglik_stata": peer.true["llf"],
    }
    table = pd.DataFrame({"fedfunds": fed.fedfunds, "ogap": fed.ogap, "inf": fed.inf})
    found = fed_funds.compare_with_stata(table, stata, n_seeds=2)
    assert found["ours at its parameters"] == pytest.approx(peer.true["llf"], abs=1e-4)
    table.to_csv(tmp_path / "fedfunds.csv")
    (tmp_path / "stata.json").write_text(json.dumps([stata]))
    fed_funds.main(["--data", str(tmp_path), "--seeds", "1"])
    assert "-264.71" in capsys.readouterr().out
