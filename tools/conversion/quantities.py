"""Units, by UDUNITS, with water as a mass or as a depth."""

import functools
import re
from typing import Any

import cf_units
import numpy as np

from common import Array, InputError, require

WATER = cf_units.Unit("1000 kg m-3")
MONTHS_OR_YEARS = r"\b(mon(ths?)?|years?|yr)\b"
DIFFERENCES = r"_anomaly$|^change_over_time_in_|^difference_|_difference$| standard_error$"
TRACE = {"mm": 1e-3, "mm/day": 1e-3}  # less rain than this, below 0, is rounding


@functools.cache
def parse(units: str) -> Any:
    """The unit, or None if UDUNITS does not know it."""
    try:
        with cf_units.suppress_errors():
            unit = cf_units.Unit(re.sub(r"^(deg|degrees?) ", r"\1_", units))
    except ValueError:
        return None
    return None if unit.is_unknown() or unit.is_no_unit() else unit


def in_si(units: str) -> str:
    """One spelling for all the names of a unit. A kg m-2 of water is a mm."""
    unit = parse(units)
    if unit is None:
        return units
    if any(unit.is_convertible(mass) for mass in ("kg m-2", "kg m-2 s-1")):
        unit = unit / WATER
    return str(unit.definition)


@functools.cache
def _like(old: str, new: str) -> Any:
    """The unit `old`, in a form that converts to `new`, if there is one."""
    if parse(old) is None or parse(new) is None:
        return None
    forms = [parse(old)]
    for water, power in {"kg m-2": -1, "kg m-2 s-1": -1, "m": 1, "m s-1": 1}.items():
        if "lg(" not in in_si(old) and parse(old).is_convertible(water):
            forms.append(parse(old) * WATER**power)
    for form in forms:  # UDUNITS also converts a unit to its reciprocal
        if form.is_convertible(parse(new)) and form.convert(2.0, parse(new)) > form.convert(
            1.0, parse(new)
        ):
            return form
    return None


def on_the_calendar(units: str, when: Any) -> str:
    """With a month or a year as long as the one that holds `when`. UDUNITS takes their mean."""
    if not re.search(MONTHS_OR_YEARS, units):
        return units
    require(hasattr(when, "calendar"), f"'{units}' needs dates, as months and years vary in length")
    start = when.replace(month=1, day=1)
    days = {"m": when.daysinmonth, "y": (start.replace(year=when.year + 1) - start).days}
    return re.sub(MONTHS_OR_YEARS, lambda word: f"({days[word[0][0]]} day)", units)


def of_one_kind(old: str, new: str) -> bool:
    known = parse(old) is not None and parse(new) is not None
    return old == new or (known and bool(parse(old).is_convertible(parse(new))))


def convert(x: Array, old: str, new: str, where: object) -> Array:
    if old == new:
        return x
    if _like(old, new) is None:
        fix = "correct the file's units, or give --scale, --offset and --units"
        raise InputError(f"{where} is in '{old}', which does not convert to '{new}'; {fix}")
    return np.asarray(_like(old, new).convert(x.astype(np.float64), parse(new)))


def is_difference(attrs: dict[str, Any]) -> bool:
    """Whether CF's attributes call it a difference, for which 1 K is 1 °C with no offset."""
    if "units_metadata" in attrs:
        return "difference" in str(attrs["units_metadata"])
    named = re.search(DIFFERENCES, str(attrs.get("standard_name")))
    return bool(named or re.search(r": (range|standard_deviation)", str(attrs.get("cell_methods"))))


def without_negative_traces(x: Array, attrs: dict[str, Any]) -> Array:
    """Set slightly negative precipitation to 0, so that a `log` model keeps its floor."""
    units = str(attrs.get("units"))
    if "precipitation" in str(attrs.get("standard_name")):
        for usual, trace in TRACE.items():
            if _like(usual, units) is not None:
                return np.where((x < 0) & (x > -convert(np.array(trace), usual, units, "")), 0, x)
    return x


def nature(attrs: dict[str, Any]) -> str:
    """How to average a variable: as a "class", a "direction", a "flux" or a "state".

    A flux is an amount or a rate for each unit of area, whose total must be kept.
    """
    units = str(attrs.get("units", ""))
    names = f"{attrs.get('standard_name')} {attrs.get('long_name')}".lower().replace("_", " ")
    classes = r"area type|soil type|land cover|binary mask|code table"
    if {"flag_values", "flag_masks"} & attrs.keys() or re.search(
        classes, f"{names} {units.lower()}"
    ):
        return "class"
    if re.fullmatch(r"(?i)deg(ree)?s?([ _](true|t))?", units) and re.search(
        "direction|azimuth", names
    ):
        return "direction"
    named = re.search(r"precipitation|\brain|snowfall|flux|runoff", names)
    per_area = ("kg m-2 s-1", "kg m-2", "W m-2", "J m-2")
    slow = in_si(units) in map(in_si, ("mm/day", "mm/h"))  # unlike a wind
    by_area = parse(units) is not None and any(map(parse(units).is_convertible, per_area))
    return "flux" if named or slow or by_area else "state"
