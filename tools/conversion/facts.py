"""What a variable's name and attributes say of it. The scripts read these facts, and no names."""

import re
from collections.abc import Sequence

from common import Json

from . import quantities

# For each direction: how a standard or a long name begins a component's, and its usual short names.
COMPONENTS = {
    "north": (r"northward|meridional|(^|_)y_|\bv[ -](wind|component)", r"v(a|as|o|wnd|\d+m?)"),
    "east": (r"eastward|zonal|(^|_)x_|\bu[ -](wind|component)", r"u(a|as|o|wnd|\d+m?)"),
}
MAXIMA = {"tasmin": "tasmax", "tmin": "tmax", "tn": "tx", "mn2t": "mx2t"}
NEVER_NEGATIVE = r"precipitation|rainfall|snowfall|wind_speed|humidity|_thickness$|snow_amount"
FRACTION = r"_area_fraction|^(surface|planetary)_albedo$"
SIGNED = r"anomaly|tendency|change|difference|bias|error"


def direction_of(channel: Json) -> str | None:
    """For a vector's component: "north", "east", or "unknown" if it may as well be a scalar."""
    stem = channel["name"].partition("_")[0].lower()
    units = channel.get("units")
    may_be_speed = units is None or quantities.of_one_kind(units, "m s-1")
    standard_name = channel.get("standard_name", "unknown")
    for direction, (words, short_names) in COMPONENTS.items():
        if standard_name != "unknown":
            if re.search(words, standard_name):
                return direction
        elif may_be_speed:  # "zonal mean temperature" is no component
            named = re.search(words, f"{channel.get('long_name')} {channel['name']}".lower())
            if re.fullmatch(short_names, stem) or (named and units):
                return direction
            if stem == short_names[0]:  # a bare u or v, as the concentrations of a reaction are too
                return direction if units else "unknown"
    return None


def bounds_of(channel: Json) -> list[float | None] | None:
    """From CF's standard name, in the channel's own units."""
    name = channel.get("standard_name", "")
    if re.search(SIGNED, f"{name} {channel.get('long_name')}".lower()):
        return None
    if re.search(FRACTION, name):
        whole = {quantities.in_si("1"): 1.0, quantities.in_si("%"): 100.0}.get(
            channel.get("si", "")
        )
        return [0.0, whole]
    return [0.0, None] if re.search(NEVER_NEGATIVE, name) else None


def add_facts(channels: Sequence[Json]) -> None:
    by_name = {channel["name"]: channel for channel in channels}
    for name, channel in by_name.items():
        stem = name.partition("_")[0]  # as in tasmin_before1
        maximum = MAXIMA[stem] + name.removeprefix(stem) if stem in MAXIMA else None
        if maximum in by_name and by_name[maximum].get("si") != channel.get("si"):
            maximum = None
        facts: Json = {
            "points": direction_of(channel),
            "bounds": bounds_of(channel),
            "at_most": maximum,
        }
        facts["angle"] = quantities.nature(channel) == "direction"
        channel |= {key: fact for key, fact in facts.items() if fact}


def drop_false_bounds(channel: Json, low: float, high: float) -> None:
    """Anomalies often keep their variable's name, and fractions and percentages are mixed up."""
    floor, ceiling = channel.get("bounds", (None, None))
    slack = 0.01 * (high - low)  # regridding and packing overshoot a little
    if (floor is not None and low < floor - slack) or (
        ceiling is not None and high > ceiling + slack
    ):
        del channel["bounds"]
