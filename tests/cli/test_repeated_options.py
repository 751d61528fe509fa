"""A repeated option either uses all of its values or is a usage error."""

import json
from pathlib import Path

import pytest

import polylsq as pls


@pytest.fixture(autouse=True)
def data_file(working_directory):
    Path("two.csv").write_text("t,a,b\n" + "".join(f"{t},{t},{5 * t}\n" for t in range(6)))


def test_each_y_is_fitted(run_cli):
    result = json.loads(run_cli("fit two.csv -y a -y b -d 1 --json").stdout)
    assert result["coef"] == [[0, 1], [0, 5]]
    assert pls.fit("t", ["a", "b"], 1, data="two.csv").coef.tolist() == result["coef"]


def test_several_y_compose_with_outputs_and_totals(run_cli):
    run_cli("fit two.csv -x t -y a -y b --diagnose --residuals r.csv --plot p.png --save total")
    assert {"residual_a", "leverage_b"} <= set(Path("r.csv").read_text().split()[0].split(","))
    with Path("two.csv").open("a") as file:
        file.write("6,6,30\n")
    run_cli("fit total two.csv --save total")
    assert pls.load("total").n.tolist() == [7, 7]
    assert "contradicts" in run_cli("fit total two.csv -y a", status=1).stderr


@pytest.mark.parametrize(("step", "slope"), [("0.5", 10), ("10ms", 500)])
def test_step_replaces_x(run_cli, step, slope):
    arguments = f"fit two.csv --step {step} -y b -d 1 --json --residuals r.csv --save total"
    assert json.loads(run_cli(arguments).stdout)["coef"] == [0, slope]
    assert "--step" in run_cli(f"fit total two.csv --step {step}", status=2).stderr


@pytest.mark.parametrize(
    "arguments",
    [
        "fit two.csv -x t -y b -d 1 --degree=2",
        "smooth two.csv -x t -y a --window 3 --window 5",
        "track two.csv -x t -y a -o a.csv -o b.csv",
        "approximate two.csv -x t -y a -y b -d 1",
    ],
)
def test_a_repeated_single_valued_option_is_a_usage_error(run_cli, arguments):
    assert "takes one value, but is given 2 times" in run_cli(arguments, status=2).stderr
