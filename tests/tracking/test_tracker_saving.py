"""A loaded tracker continues with bit-identical results. The data are synthetic."""

import contextlib
import copy
import pickle
import random
from pathlib import Path

import numpy as np
import pytest
from archives import iterate_entries, read_members, write_members
from flight_data import TIME_CONVERTERS, generate_flight
from numpy.testing import assert_allclose, assert_array_equal
from tracker_reference import feed_samples

import polylsq as pls

OPTIONS = [
    {"sigma": 1, "gate": 0.999, "bound": 0.1},
    {"half_life": 6, "fractions": [1, 0.9, 0.5], "gate": 0.999},
    {"sigma": 1, "process_noise": 0.01, "unit": 2},
    {"window": 20, "gate": 0.999},
    {"span": 20, "sigma": 1, "gate": 0.999},
]
# The options of the version 1 files, each of which was saved during a manoeuvre.
VERSION_1_OPTIONS = {
    "fading": {"half_life": "4s", "gate": 0.999, "sigma": [0.5, 2], "epoch": "ms"},
    "window": {"window": 6, "gate": 0.999, "sigma": 0.5, "epoch": "ms"},
}


def save_and_load(tracker):
    tracker.save("k.polylsq")
    return pls.load("k.polylsq")


@pytest.mark.parametrize("axes", [(), (10,)])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_serializing_after_every_sample_changes_nothing(options, axes):
    t, z = generate_flight(axes)
    reference, tracker = pls.Tracker(2, **options), save_and_load(pls.Tracker(2, **options))
    for row, sample in enumerate(zip(t[:110], z, strict=False)):
        assert tracker.update(*sample) == reference.update(*sample)
        tracker = save_and_load(tracker) if row % 9 == 0 else pickle.loads(pickle.dumps(tracker))
        for name in ("state", "cov", "innovation", "n", "dof", "sigma", "t", "status"):
            assert_array_equal(getattr(tracker, name), getattr(reference, name), f"{name}, {row}")


@pytest.mark.parametrize("time_type", TIME_CONVERTERS)
def test_time_type_is_preserved(time_type):
    to_time, epoch = TIME_CONVERTERS[time_type], time_type if len(time_type) < 3 else None
    tracker = pls.Tracker(1, span=np.timedelta64(5, "s"), unit="min", epoch=epoch)
    feed_samples(tracker, [to_time(0), to_time(1)], [1, 3], weights=[1, 2])
    loaded = save_and_load(tracker)
    for instance in (tracker, loaded):
        instance.update(to_time(3), 4, weights=1)
    assert repr(loaded) == repr(tracker)


def test_copy_is_independent():
    feed_samples(tracker := pls.Tracker(1), [0, 1], [1, 3])
    copy.copy(tracker).update(2, 100)
    assert_array_equal(tracker.state, [3, 2])


def create_manoeuvre():
    k = np.arange(24)
    z = np.c_[k + (7 * k * k % 5) / 10, 3 - k / 2] + 40 * (k >= 12)[:, None]
    return 1_800_000_000_000 + 1000 * k + k * k, z


@pytest.mark.parametrize("name", VERSION_1_OPTIONS)
def test_files_of_version_1_still_load(name):
    t, z = create_manoeuvre()
    tracker = pls.load(Path(__file__).with_name(f"version_1_{name}.polylsq"))
    status, state, stderr = feed_samples(tracker, t[15:], z[15:])
    expected = feed_samples(pls.Tracker(1, **VERSION_1_OPTIONS[name]), t, z)
    assert list(status[:3]) == ["outlier", "reacquired", "accepted"]
    assert_allclose([state, stderr], [part[15:] for part in expected[1:]], rtol=1e-12)


@pytest.mark.parametrize("is_resaved", [False, True])
@pytest.mark.parametrize("name", VERSION_1_OPTIONS)
def test_edited_file_raises_or_is_usable(name, is_resaved, trial_count=300):
    path = Path(__file__).with_name(f"version_1_{name}.polylsq")
    if is_resaved:
        pls.load(path).save(path := "current.polylsq")
    original = read_members(path)
    rng, error_count, (t, z) = random.Random(name), 0, create_manoeuvre()
    for _ in range(trial_count):
        header, members = copy.deepcopy(original)
        if rng.random() < 0.6:
            node, key = rng.choice(list(iterate_entries(header)))
            node[key] = rng.choice([None, True, 0, -1, 3, 10**12, 10**400, 0.5, "", "x", [], {}])
        elif len(array := np.frombuffer(members[member := rng.choice(list(members))]).copy()):
            array[rng.randrange(len(array))] = rng.choice([np.nan, np.inf, -1, 0, 1e300, 1e-320])
            members[member] = array.tobytes()
        write_members("edited.polylsq", header, members)
        try:
            tracker = pls.load("edited.polylsq")
        except pls.DataError:
            error_count += 1
            continue
        with contextlib.suppress(pls.DataError):
            repr(tracker)
            feed_samples(tracker, t[15:], z[15:])
    assert error_count > trial_count // 3
