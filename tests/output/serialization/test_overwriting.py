"""A write that would destroy data needs `overwrite`, and a failed write names its cause."""

import errno
import os
from pathlib import Path

import pytest

import polylsq as pls


@pytest.fixture(autouse=True)
def data_files(working_directory):
    for index, name in enumerate("abc"):
        Path(f"{name}.csv").write_text(f"x,y\n0,{index}\n1,3\n2,4\n3,9\n")


@pytest.mark.parametrize(
    ("setup", "arguments", "target"),
    [
        (["track a.csv --save t"], "fit a.csv -d 1 --save t", "t"),
        (["fit a.csv -d 1 --save t"], "track a.csv --save t", "t"),
        (["fit a.csv -d 1 --save t", "fit t b.csv --save t"], "fit c.csv -d 1 --save t", "t"),
        ([], "fit -d 1 --save a.csv b.csv", "a.csv"),
        ([], "fit -d 1 -o a.csv b.csv c.csv", "a.csv"),
        ([], "fit -d 1 --residuals a.csv b.csv", "a.csv"),
        ([], "smooth --window 3 -d 1 -o a.csv b.csv", "a.csv"),
    ],
)
def test_a_destructive_write_needs_overwrite(run_cli, setup, arguments, target):
    for step in setup:
        run_cli(step)
    before = Path(target).read_bytes()
    assert "--overwrite" in run_cli(arguments, status=2).stderr
    assert Path(target).read_bytes() == before
    run_cli(f"{arguments} --overwrite")
    assert Path(target).read_bytes() != before


def test_ordinary_commands_can_be_repeated(run_cli):
    for _ in range(2):
        run_cli("fit a.csv -d 1 --save a -o fit.csv --residuals residuals.csv")
        run_cli("fit b.csv -d 1 --save b")
        run_cli("fit a b --save total")
        run_cli("track a.csv --save tracker -o track.csv")
    run_cli("fit b c.csv --save b")
    run_cli("fit a b --save total")
    assert pls.load("total").n == 12


def test_save_in_python_needs_overwrite():
    fit = pls.fit([0, 1, 2], [1, 3, 4], 1)
    for result in (fit, fit.moments(), pls.Tracker(1)):
        Path("data.csv").write_text("x,y\n")
        with pytest.raises(ValueError, match="overwrite=True"):
            result.save("data.csv")
        result.save("data.csv", overwrite=True)
        assert type(pls.load("data.csv")) is type(result)
    fit.save("total")
    for x in (3, 4):
        (pls.load("total").moments() + pls.moments([x], [8], 1)).save("total")
    with pytest.raises(ValueError, match="merged total"):
        fit.save("total")
    assert pls.load("total").n == 5


@pytest.mark.parametrize(
    ("writer", "option", "path"),
    [("os.fsync", "--save", "total"), ("polylsq._output.tables.write_text", "-o", "out.csv")],
)
def test_a_failed_write_names_its_cause_and_path(run_cli, monkeypatch, writer, option, path):
    def raise_disk_full(*_, **keywords):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(writer, raise_disk_full)
    message = run_cli(f"fit a.csv -d 1 {option} {path} --plot plot.svg", status=1).stderr
    assert f"error: cannot write {path}: {os.strerror(errno.ENOSPC)}" in message
    assert sorted(file.name for file in Path().iterdir()) == ["a.csv", "b.csv", "c.csv"]
