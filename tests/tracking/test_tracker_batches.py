"""`Tracker.update_many`, `follow` and `configure`, on synthetic data."""

import gzip
import io
import pickle
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from flight_data import FLIGHT_TABLE, T, Z
from numpy.testing import assert_array_equal
from polars.testing import assert_frame_equal

import polylsq as pls
import polylsq.io

INPUT_OPTIONS = [
    {"t": "t", "z": "east"},
    {"t": "t", "z": ["east", "north"], "sigma": "s", "ahead": 2},
    {"t": "t", "z": "east", "weights": "1/x", "x_range": [(5, 30.5), (40, None)]},
    {"t": "t", "z": "key", "sigma": 2, "missing_values": [1]},
    {"t": "date", "z": "east", "ahead": timedelta(seconds=1.5)},
    {"t": "ms", "z": "east", "epoch": "ms", "x_range": ("2027-01-15 08:00:09.25Z", None)},
    {"t": 0.1, "z": "east"},
    {"t": timedelta(milliseconds=10), "z": "east"},
]


def reload_tracker(tracker):
    tracker.save("saved.polylsq")
    return pls.load("saved.polylsq")


@pytest.mark.parametrize("sigma", [None, 2, (1, 3)])
def test_batches_and_single_samples_equal_one_track(sigma):
    tracker = pls.Tracker(2, half_life=5, gate=0.999, sigma=sigma)
    first = tracker.update_many(T[:40], Z[:40])
    tracker.update(T[40], Z[40])
    last = reload_tracker(tracker).update_many(T[41:], Z[41:])
    row_sigma = np.broadcast_to(sigma, Z.shape) if isinstance(sigma, tuple) else sigma
    expected = pls.track(T, Z, 2, half_life=5, gate=0.999, sigma=row_sigma)
    assert_array_equal(first.state, expected.state[:40])
    assert_array_equal(last.state, expected.state[41:])
    assert_array_equal(last.stderr, expected.stderr[41:])


def test_rows_are_sorted_and_those_older_than_the_tracker_are_late():
    tracker = pls.Tracker(1)
    tracker.update_many([0, 2], [0, 4])
    track = tracker.update_many([4, 1, 3], [8, 99, 6])
    assert list(track.status) == ["accepted", "late", "accepted"]
    assert track.status_counts == {"accepted": 2, "late": 1}
    assert_array_equal(tracker.state, [8, 2])


@pytest.mark.parametrize("source", ["frame", "file", "stream"])
@pytest.mark.parametrize("options", INPUT_OPTIONS, ids=str)
def test_saved_tracker_inherits_input_options(options, source):
    def update_tracker(tracker, rows, **keywords):
        rows.write_csv("rows.csv")
        if source == "stream":
            with Path("rows.csv").open("rb") as file:
                return pl.concat(tracker.follow(file, **keywords)).drop(rows.columns)
        data = rows if source == "frame" else "rows.csv"
        return tracker.update_many(data=data, **keywords).to_columns()

    first = update_tracker(tracker := pls.Tracker(1), FLIGHT_TABLE[:42], **options)
    second = update_tracker(reload_tracker(tracker), FLIGHT_TABLE[42:])
    resumed = pl.concat([first, second])
    assert resumed.equals(update_tracker(pls.Tracker(1), FLIGHT_TABLE, **options))
    # `Tracker` uses nanoseconds and `track` uses the column's unit, so rounding differs.
    expected = pls.track(degree=1, data=FLIGHT_TABLE, **options).to_columns()
    assert_frame_equal(resumed, expected, rel_tol=1e-12, abs_tol=0)


def test_saved_tracker_inherits_read_options():
    Path("a.csv").write_text("t;z\n0;1,500\n1;ERR\n2;-9\n")
    Path("b.csv").write_text("t;z\n3;4,500\n4;ERR\n5;-9\n")
    tracker = pls.Tracker(1)
    tracker.update_many(data="a.csv", decimal=",", missing_values=["ERR", -9])
    tracker = reload_tracker(tracker)
    assert tracker.read_options == {"decimal": ",", "missing_values": ("ERR", -9)}
    assert list(tracker.update_many(data="b.csv").status) == ["accepted", "missing", "missing"]
    assert_array_equal(tracker.state, [6.5, 1])


def test_arrays_do_not_inherit_or_erase_column_names():
    tracker = pls.Tracker(1)
    tracker.update_many("t", "east", data=FLIGHT_TABLE[:10], weights="s")
    tracker.update_many(T[10:20], Z[10:20, 0], weights=FLIGHT_TABLE["s"][10:20].to_numpy())
    expected = pls.track("t", "east", 1, data=FLIGHT_TABLE, weights="s")
    assert_array_equal(tracker.update_many(data=FLIGHT_TABLE[20:]).state, expected.state[20:])


@pytest.mark.parametrize(
    ("t", "z", "options", "message"),
    [
        ([2], [[1, 2]], {}, "has 1 axes, but there are 2"),
        ([2], [1], {"weights": [1]}, "cannot continue with"),
        ([2], [np.inf], {}, "inf"),
        ([2], [1], {"ahead": -1}, "ahead"),
        (0.5, [1], {}, "another even step"),
        (np.array(["2020-01-01"], "M8[D]"), [1], {}, "date"),
    ],
)
def test_invalid_batch_leaves_the_tracker_unchanged(t, z, options, message):
    (tracker := pls.Tracker(1)).update_many([0, 1], [0, 1])
    before = pickle.dumps(tracker)
    with pytest.raises(ValueError, match=message):
        tracker.update_many(t, z, **options)
    assert pickle.dumps(tracker) == before


def test_axis_sigmas_must_match_the_columns():
    with pytest.raises(pls.DataError, match="each of 2 axes"):
        pls.Tracker(1, sigma=[1, 2]).update_many([0, 1], [0, 1])


def test_configure_changes_options_only_before_the_first_reading():
    (tracker := pls.Tracker(2)).configure(degree=1, half_life="60s")
    tracker.update(timedelta(0), 1)
    tracker.configure(degree=1, half_life="1min")
    with pytest.raises(ValueError, match="started with degree=1"):
        tracker.configure(half_life="1min", degree=2)
    assert tracker.degree == 1


def test_follow_updates_the_tracker_as_chunks_arrive():
    tracker, messages = pls.Tracker(1), []
    chunks = [b"t,z\n0,1\n1,", b"", b"3\n", b"oops\n", b"2,5"]
    stream = tracker.follow(chunks, on_warning=messages.append, keep_rows=True)
    assert next(stream).is_empty()
    steps = [(rows["status"].item(), tracker.t) for rows in stream]
    assert steps == [("starting", 0), ("accepted", 1), ("unreadable", 1), ("accepted", 2)]
    assert len(messages) == 1 and "line 4" in messages[0]
    assert stream.status_counts == {"starting": 1, "accepted": 2, "unreadable": 1}
    assert_array_equal(stream.to_track().state, pls.track([0, 1, 2], [1, 3, 5], 1).state)


def test_interrupted_stream_discards_its_incomplete_line():
    def generate_chunks():
        yield b"t,z\n0,1\n1,3\n2,5"
        raise InterruptedError

    tracker = pls.Tracker(1)
    assert len(pl.concat(tracker.follow(generate_chunks()))) == 2
    assert_array_equal(tracker.state, [3, 2])


def test_follow_by_group_leaves_the_tracker_unchanged():
    tracker = pls.Tracker(1)
    rows = pl.concat(tracker.follow([FLIGHT_TABLE.write_csv().encode()], "t", "east", by="key"))
    assert_array_equal(
        rows["state1"], pls.track("t", "east", 1, data=FLIGHT_TABLE, by="key").state[:, 1]
    )
    assert tracker.t is None
    tracker.update(0, 1)
    with pytest.raises(ValueError, match="already follows one target"):
        tracker.follow([b"t,z,key\n1,2,a\n"], by="key")


@pytest.mark.parametrize(
    ("stream", "error", "message"),
    [
        ("rows.csv", TypeError, "binary file"),
        (io.StringIO("0,1\n"), TypeError, "binary file"),
        ([], pls.DataError, "is empty"),
        ([gzip.compress(b"0,1\n")], pls.DataError, "line by line"),
    ],
)
def test_follow_rejects_unreadable_streams(stream, error, message):
    with pytest.raises(error, match=message):
        pls.Tracker().follow(stream)


def test_to_track_needs_keep_rows():
    with pytest.raises(ValueError, match="keep_rows=True"):
        pls.Tracker().follow([b"0,1\n"]).to_track()


def test_python_writes_the_same_table_as_the_command(run_cli):
    FLIGHT_TABLE.write_csv("rows.csv")
    table = polylsq.io.open_table("rows.csv")
    result = pls.smooth("t", ["east", "north"], data=table, window=9)
    with polylsq.io.Transaction() as transaction:
        transaction.write_table("out.csv", polylsq.io.join_results(table, [result.to_columns()]))
    expected = run_cli("smooth rows.csv -x t -y east -y north --window 9").stdout
    assert Path("out.csv").read_text() == expected


def test_raise_if_empty_gives_the_cause():
    pls.track([0, 1], [0, 1], 1).raise_if_empty()
    with pytest.raises(pls.DataError, match="2 starting; degree 2 needs measurements at 3"):
        pls.track([0, 1], [0, 1], 2).raise_if_empty()


def test_follow_rejects_text_lines():
    with pytest.raises(TypeError, match="must yield bytes"):
        pls.Tracker(1).follow(["t,z\n", "1,2\n"])


def test_configure_rejects_an_unknown_option():
    with pytest.raises(TypeError, match="unexpected keyword argument 'memory'"):
        pls.Tracker(1).configure(memory=1)
