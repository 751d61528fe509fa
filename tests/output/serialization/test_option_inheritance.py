"""The rule by which saved options combine with given ones."""

from polylsq._core.options import inherit_options


def test_given_value_overrides_saved_value_even_if_falsy():
    options = inherit_options({"degree": 0, "unit": None}, {"degree": 2, "unit": 5, "origin": 1})
    assert options == {"degree": 0, "unit": 5, "origin": 1}


def test_given_option_discards_saved_alternatives():
    saved, groups = {"sigma": 0.5, "x": "t"}, [("sigma", "weights"), ("x", "step")]
    assert inherit_options({"weights": "w"}, saved, groups) == {"weights": "w", "x": "t"}
