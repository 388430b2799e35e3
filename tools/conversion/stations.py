"""A table of stations' reports, with a row for each station and date, as a Dataset."""

from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from common import InputError, require

from . import clocks

SUFFIXES = (".csv", ".tsv", ".txt")
COLUMNS = {
    "lon": ("lon", "long", "longitude"),
    "lat": ("lat", "latitude"),
    "time": ("date", "time", "datetime"),
}
MISSING = ("", "na", "nan", "n/a", "null", "none", "#n/a")
ISO_DATE = r"\d{4}[-/]?\d\d[-/]?\d\d([ T]\d\d?(:\d\d){0,2}(\.\d+)?(Z|[+-]\d\d:?\d\d)?)?"


def _refuse_first(path: Path, cells: Any, bad: Any, expected: str) -> None:
    for row, value in cells[bad].items():
        raise InputError(f"{path}, line {row + 2}: {cells.name} is '{value}'; write {expected}")


def _numbers(path: Path, cells: Any) -> Any:
    numbers = pd.to_numeric(cells, errors="coerce")
    bad = numbers.isna() & ~cells.str.lower().isin(MISSING)
    _refuse_first(path, cells, bad, "a plain number with a decimal point, or nothing")
    return numbers


def read_stations(path: Path) -> xr.Dataset:
    """Each column of numbers, as (time, station). Stations are told apart by their place."""
    text = {"dtype": str, "keep_default_na": False, "skip_blank_lines": False, "index_col": False}
    table = pd.read_csv(path, sep=None, engine="python", encoding="utf-8-sig", **text).fillna("")
    table = table.apply(lambda column: column.str.strip()).rename(columns=str.strip)
    table = table[(table != "").any(axis=1)]
    keys = {}
    for key, names in COLUMNS.items():
        found = [column for column in table if column.lower() in names]
        first = f"the first line of {path} must name one column {' or '.join(names)}"
        require(len(found) == 1, f"{first}, but has {list(table)}")
        keys[key] = table.pop(found[0])
    require(len(table), f"{path} has no rows")
    dates = keys["time"]
    _refuse_first(path, dates, ~dates.str.fullmatch(ISO_DATE), "it as 2001-12-31, year first")
    keys["time"] = clocks.from_text(dates.str.replace("/", "-"))
    for key, limit in {"lat": 90, "lon": 360}.items():
        degrees = _numbers(path, keys[key])
        _refuse_first(path, keys[key], ~(degrees.abs() <= limit), "it in decimal degrees")
        keys[key] = degrees.astype(float)

    reports = pd.DataFrame(keys)
    errors = {}
    for name in table:
        try:
            reports[name] = _numbers(path, table[name])
        except InputError as error:  # of no matter unless this column is asked for
            errors[name] = str(error)
    reports = reports.drop_duplicates()
    twice = reports.duplicated(list(keys))
    _refuse_first(path, dates[reports.index], twice, "only one report for a place and a time")
    station, places = pd.MultiIndex.from_frame(reports[["lat", "lon"]]).factorize()
    values = reports.drop(columns=["lat", "lon"]).assign(station=station)
    dataset: xr.Dataset = values.set_index(["time", "station"]).to_xarray().sortby("time")
    for name, message in errors.items():
        dataset[name] = (("time", "station"), [[0] * len(places)] * dataset.sizes["time"])
        dataset[name].encoding["error"] = message
    for name in list(map(str, dataset)):  # spreadsheets capitalize headers
        dataset[name.lower()] = dataset.get(name.lower(), dataset[name])
    north = ("station", places.get_level_values(0), {"units": "degrees_north"})
    east = ("station", places.get_level_values(1), {"units": "degrees_east"})
    return dataset.assign_coords(lat=north, lon=east, time=dataset["time"].values)
