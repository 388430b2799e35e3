"""convert.py writes what a file's metadata says into the description, and the scripts obey it."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from launch import ROOT, call, examples_of
from samples import convert, smooth

import common
import train_score

AXIS = np.arange(8.0)
TINY = {"widths": [4], "steps": 1, "batch_size": 2}


def described(rng, variables, values=None):
    x = rng.random((4, 8, 8)) if values is None else values
    convert("x", dict.fromkeys(variables, x), 50 - AXIS, AXIS, **variables)
    return common.read_description("x.npy")["channels"]


@pytest.mark.parametrize(
    ("names", "attrs", "vectors"),
    [
        (("u10", "v10"), {"units": "m s**-1", "standard_name": "unknown"}, ((1, 0),)),
        (("u", "v"), {"units": "cm/s"}, ((1, 0),)),
        (("u", "v"), {"units": "mol m-3"}, ()),
        (("ua", "va"), {"units": "K"}, ()),
    ],
)
def test_components_are_known_by_their_names_and_units(rng, names, attrs, vectors):
    described(rng, dict.fromkeys(names, attrs))
    found, senses = examples_of(train_score, train_data="x.npy", augment=True).vectors["data"]
    assert found == vectors and senses.tolist() == [-1, 1]


def test_a_bare_u_and_v_must_be_declared_before_they_are_turned(rng):
    described(rng, {"u": {}, "v": {}})
    keys = TINY | {"train_data": "x.npy", "augment": True}
    assert "set vectors" in call("train_score", **keys, status=2).err
    call("train_score", **keys, vectors=[[1, 0]])


def test_augment_cannot_join_a_run_whose_wind_was_normalized_as_scalars(rng):
    described(rng, {"u10": {}, "v10": {}})
    call("train_score", **TINY, train_data="x.npy", run_dir="plain")
    keys = TINY | {"train_data": "x.npy", "steps": 2, "augment": True, "status": 2}
    for start in ({"run_dir": "plain"}, {"init_from": "plain"}):
        assert "without augment" in call("train_score", **keys, **start).err


@pytest.mark.parametrize(
    ("attrs", "shift", "bounds"),
    [
        ({"standard_name": "precipitation_flux", "units": "kg m-2 s-1"}, 0, [0, None]),
        ({"standard_name": "precipitation_flux", "units": "kg m-2 s-1"}, -0.5, None),  # anomalies
        ({"standard_name": "sea_ice_area_fraction", "units": "1"}, 0, [0, 1]),
        ({"standard_name": "sea_ice_area_fraction", "units": "1"}, 50, None),  # in truth, percent
        ({"standard_name": "cloud_area_fraction", "units": "%"}, 0, [0, 100]),
        ({"standard_name": "air_temperature", "units": "degC"}, 0, None),
    ],
)
def test_a_standard_name_gives_bounds_that_the_values_respect(rng, attrs, shift, bounds):
    (channel,) = described(rng, {"x": attrs}, shift + rng.random((4, 8, 8)))
    assert channel.get("bounds") == bounds


def test_a_minimum_is_paired_with_a_maximum_in_its_own_units(rng):
    kelvin = {"units": "K"}
    channels = described(
        rng, {"tasmax": kelvin, "tasmin": kelvin, "tn": kelvin, "tx": {"units": "Pa"}}
    )
    assert common.ordered_pairs(channels) == [(1, 0)]


def test_a_direction_is_refused_wherever_it_would_be_averaged(rng):
    described(rng, {"dd": {"units": "degree", "standard_name": "wind_from_direction"}})
    commands = [
        ("train_score", "train_data=x.npy"),
        ("evaluate", "--truth=x.npy", "--pred=x.npy"),
        ("debias", "--reference=x.npy", "--historical=x.npy", "--transform=none", "--output=y.npy"),
        ("change", "x.npy", "x.npy"),
    ]
    for command in commands:
        assert "dd in x.npy is a direction" in call(*command, status=2).err


def test_rain_in_other_units_has_the_same_wet_days(rng):
    rain = (smooth(rng, 8, 8)[:, 0] - 0.5).clip(0)  # mm/day
    attrs = {"standard_name": "precipitation_flux", "units": "kg m-2 s-1"}
    described(rng, {"pr": attrs}, rain / 86400)
    call("evaluate", "--truth=x.npy", "--pred=x.npy", "--json=scores.json")
    (scores,) = json.loads(Path("scores.json").read_text())["channels"]
    assert scores["wet_fraction"] == pytest.approx((rain > 0.1).mean(), abs=0.005)


def test_a_description_of_be097d2_loses_no_fact():
    shutil.copytree(ROOT / "tests/releases/be097d2", ".", dirs_exist_ok=True)
    wind = common.read_description("wind.npy")
    assert [channel["points"] for channel in wind["channels"]] == ["east", "north"]
    assert wind["axes"] == ["south", "east"] and wind["periodic"] == [False, False]
    assert common.ordered_pairs(common.read_description("weather.npy")["channels"]) == [(1, 2)]
