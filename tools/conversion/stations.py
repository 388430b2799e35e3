"""A table of stations' reports, with a row for each station and date, as a Dataset."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import csr_array
from xarray.core import indexing

from common import EXCEL_SEPARATOR, Array, InputError, require

from . import clocks

SUFFIXES = (".csv", ".tsv", ".txt")
COLUMNS = {
    "lon": ("lon", "long", "longitude"),
    "lat": ("lat", "latitude"),
    "time": ("date", "time", "datetime"),
}
MISSING = ("", "na", "nan", "n/a", "null", "none", "#n/a")
ISO_DATE = r"\d{4}[-/]?\d\d[-/]?\d\d([ T]\d\d?(:\d\d){0,2}(\.\d+)?(Z|[+-]\d\d:?\d\d)?)?"


class Reports(xr.backends.BackendArray):
    """(time, station), made as it is read: a ship is at a new place each time, so few are known."""

    def __init__(self, rows: csr_array, values: Array) -> None:
        self.rows = rows  # each report's place in `values`, whose first is NaN
        self.values = values
        self.shape = rows.shape
        self.dtype = values.dtype

    def read(self, key: tuple[Any, ...]) -> Array:
        return np.asarray(self.values[self.rows[key[0]].toarray()][..., key[1]])

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Array:
        basic = indexing.IndexingSupport.BASIC
        return indexing.explicit_indexing_adapter(key, self.shape, basic, self.read)


def _refuse_first(path: Path, cells: Any, bad: Any, expected: str) -> None:
    for row, value in cells[bad].items():
        raise InputError(f"{path}, line {row + 1}: {cells.name} is '{value}'; write {expected}")


def _numbers(path: Path, cells: Any) -> Any:
    numbers = pd.to_numeric(cells, errors="coerce")
    bad = numbers.isna() & ~cells.str.lower().isin(MISSING)
    _refuse_first(path, cells, bad, "a plain number with a decimal point, or nothing")
    return numbers


def _read_cells(path: Path) -> pd.DataFrame:
    """As text, under the columns' names. A row's label is its line, counted from 0."""
    lines = path.read_text("utf-8-sig").splitlines(keepends=True)
    skipped = int(bool(re.match(EXCEL_SEPARATOR, lines[0])))
    named = any(name in lines[skipped].lower() for name in COLUMNS["lat"])
    require(named, f"the first line of {path} must name lon, lat and date; remove any title above")
    text = {"dtype": str, "keep_default_na": False, "skip_blank_lines": False, "header": None}
    table = pd.read_csv(io.StringIO("".join(lines[skipped:])), sep=None, engine="python", **text)
    table.index += skipped
    header = table.iloc[0].fillna("").str.strip()
    for name in header[header.str.lower().duplicated() & (header != "")]:
        raise InputError(f"{path}, line 1: two columns are called '{name}'; rename one")
    table = table.iloc[1:].set_axis(header, axis=1).loc[:, (header != "").values]
    table = table.apply(lambda column: column.str.strip())
    table = table[(table.fillna("") != "").any(axis=1)]
    for row in table.index[table.isna().any(axis=1)]:
        raise InputError(f"{path}, line {row + 1} has too few cells; give it one for each column")
    if ";" in lines[skipped]:  # as spreadsheets write where 0,5 is a half
        table = table.replace(r"^(-?\d+),(\d+)$", r"\1.\2", regex=True)
    return table


def _read_reports(path: Path, errors: dict[str, str]) -> pd.DataFrame:
    """Places, times and numbers. `errors` gets the reason for each column that is not numbers."""
    table = _read_cells(path)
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
    for name in table:
        try:
            reports[name] = _numbers(path, table[name])
        except InputError as error:  # this matters only if the column is asked for
            errors.setdefault(name, str(error))
            reports[name] = np.nan
    reports = reports.drop_duplicates()
    twice = reports.duplicated(list(keys))
    _refuse_first(path, dates[reports.index], twice, "only one report for a place and a time")
    return reports


def read_stations(*paths: Path) -> xr.Dataset:
    """Each column of numbers, as (time, station). Stations are told apart by their place."""
    errors: dict[str, str] = {}
    reports = pd.concat([_read_reports(path, errors) for path in paths])
    if len(paths) > 1:
        same = reports.groupby(list(COLUMNS), sort=False)
        for lon, lat, time in same.nunique().loc[lambda x: (x > 1).any(axis=1)].index:
            place = f"longitude {lon:g} and latitude {lat:g}"
            raise InputError(f"two tables disagree at {place} on {time}; drop one")
        reports = same.first().reset_index()
    station, places = pd.MultiIndex.from_frame(reports[["lat", "lon"]]).factorize()
    moment, times = pd.factorize(reports["time"], sort=True)
    rows = csr_array((np.arange(1, len(reports) + 1), (moment, station)))
    dataset = xr.Dataset()
    for name in reports.columns.drop(list(COLUMNS)):
        lazy = indexing.LazilyIndexedArray(Reports(rows, np.r_[np.nan, reports[name]]))
        dataset[name] = xr.Variable(("time", "station"), lazy)
        if name in errors:
            dataset[name].encoding["error"] = errors[name]
    for name in list(map(str, dataset)):  # spreadsheets capitalize headers
        dataset[name.lower()] = dataset.get(name.lower(), dataset[name])
    north = ("station", places.get_level_values(0), {"units": "degrees_north"})
    east = ("station", places.get_level_values(1), {"units": "degrees_east"})
    return dataset.assign_coords(lat=north, lon=east, time=np.asarray(times))
