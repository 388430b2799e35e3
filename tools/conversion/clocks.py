"""Dates, on any CF calendar: reading them, choosing among them, and giving them to a network."""

import datetime
import functools
import math
import re
import sys
from typing import Any

import cf_units
import cftime
import numpy as np
import pandas as pd
import xarray as xr

from common import Array, InputError, require

DAY = 86400
ISO_DATE = r"\d{4}-\d\d-\d\d([ T_]\d\d(:\d\d){0,2}(\.\d+)?(Z|[+-]\d\d:?\d\d)?)?"
GREGORIAN = ("standard", "gregorian", "proleptic_gregorian")


def warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def is_dated(times: Any) -> bool:
    return bool(times.dtype.kind in "MO")


def from_text(texts: Any, calendar: str = "standard") -> Array:
    """ISO 8601, or WRF's form of it. A time with an offset becomes UTC."""
    stamps = pd.to_datetime([str(t).replace("_", "T") for t in texts], format="ISO8601", utc=True)
    return np.array([_whole_seconds(stamp, calendar) for stamp in stamps])


def _from_number(number: float, units: str, calendar: str) -> Any:
    """For the units that cftime lacks: dates as digits, and months or years of uneven length."""
    whole = math.floor(number)
    if units.startswith("day as"):
        start = cftime.datetime(whole // 10000, whole // 100 % 100, whole % 100, calendar=calendar)
        return start + datetime.timedelta(days=number - whole)
    if units.startswith("month as"):
        return cftime.datetime(whole // 100, whole % 100, 15, calendar=calendar)
    unit, _, origin = units.partition(" since ")
    first = cftime.num2date(0, f"days since {origin}", calendar)
    months = 12 if unit.startswith("year") else 1

    def after(count: int) -> Any:
        year, month = divmod(12 * first.year + first.month - 1 + count * months, 12)
        start = first.replace(year=year, month=month + 1, day=1)
        return start.replace(day=min(first.day, start.daysinmonth))

    return after(whole) + (after(whole + 1) - after(whole)) * (number - whole)


def decode(numbers: Array, units: str, calendar: str) -> Array:
    """Dates to the second, with one name for the Gregorian calendar, so that files compare."""
    calendar = calendar.lower()
    if units.startswith("nanoseconds"):  # as xarray may write
        numbers = numbers / 1e9
        units = units.removeprefix("nano")
    if bare_hour := re.fullmatch(r"(.* since \S+-\d+)([ T]+\d+(?:Z| .*)?)", units.strip()):
        # cftime would ignore a time of day that has no colon, as in "since 2001-01-01 12".
        midnight = "seconds since 2000-01-01"
        seconds = cf_units.Unit(midnight + bare_hour[2]).convert(0.0, cf_units.Unit(midnight))
        return decode(numbers, bare_hour[1], calendar) + datetime.timedelta(seconds=round(seconds))
    if re.match(r"day as %Y%m%d|month as %Y%m|(month|year)s? since", units):
        dates = [_from_number(float(number), units, calendar) for number in numbers.flat]
    else:
        dates = cftime.num2date(numbers.ravel(), units, calendar)
    if calendar in GREGORIAN and all(date.year > 1582 for date in dates):
        calendar = "standard"
    rounded = (date + datetime.timedelta(seconds=0.5) for date in dates)
    return np.array([_whole_seconds(date, calendar) for date in rounded]).reshape(numbers.shape)


def _whole_seconds(date: Any, calendar: str) -> Any:
    """As the calendar's own class, which xarray wants and num2date gives."""
    kind = type(_epoch(calendar))
    return kind(date.year, date.month, date.day, date.hour, date.minute, date.second)


@functools.cache
def _epoch(calendar: str) -> Any:
    return cftime.num2date(0, "days since 2000-01-01", calendar)


def decode_times(dataset: xr.Dataset, where: object, calendar: str | None) -> xr.Dataset:
    """Every coordinate that holds dates. A mean that is stamped at its end moves to its middle."""
    if "Times" in dataset and dataset["Times"].dtype.kind in "SU":  # WRF
        dates = from_text(dataset["Times"].values.astype(str))
        return dataset.assign_coords({dataset["Times"].dims[0]: dates}).drop_vars("Times")
    raw = dataset
    all_bounds = [x.encoding.get("bounds", x.attrs.get("bounds")) for x in raw.variables.values()]
    for name, x in raw.data_vars.items():  # dates that no variable names as its coordinate
        if x.ndim < 2 and re.search(r"\bsince \d", str(x.attrs.get("units"))):
            dataset = dataset.set_coords(name)
    for name, clock in [each for each in dataset.coords.items() if each[0] not in all_bounds]:
        if clock.dtype.kind in "SUO" and clock.ndim == 1 and clock.size:
            texts = clock.values.astype(str)
            fresh = not hasattr(clock.values[0], "calendar")
            if fresh and all(re.fullmatch(ISO_DATE, text) for text in texts):
                dataset = dataset.assign_coords({name: (clock.dims, from_text(texts))})
        units = str(clock.attrs.get("units", ""))
        if not re.search(r"\bsince\b|^(day|month) as ", units) or clock.dtype.kind not in "iuf":
            continue
        own = calendar or str(clock.attrs.get("calendar", "standard"))
        require(np.isfinite(clock.values).all(), f"{where}: {name} has a missing time")
        try:
            dates = decode(clock.values, units, own)
            bounds = clock.encoding.get("bounds", clock.attrs.get("bounds"))
            if bounds in dataset.variables and clock.ndim == 1:
                start, end = np.sort(decode(raw[bounds].values, units, own)).T
                long = end - start >= datetime.timedelta(days=1)
                dates = np.where(long & (dates == end), start + (end - start) / 2, dates)
        except (ValueError, OverflowError) as error:
            cause = f"{where}: cannot read {name}, in '{units}' on the calendar '{own}' ({error})"
            fix = "if the calendar is the cause, give CF's name, as in --assume-calendar 360_day"
            raise InputError(f"{cause}; {fix}") from None
        attrs = {k: v for k, v in clock.attrs.items() if k not in ("units", "calendar", "bounds")}
        dataset = dataset.assign_coords({name: (clock.dims, dates, attrs)})
    return dataset


def spacings(times: Array) -> Array:
    """The steps between values, in seconds if they are dates."""
    differences = np.diff(times)
    if not is_dated(times):
        return differences.astype(float)
    return np.asarray(differences.astype("m8[s]").astype(float))


def step_of(times: Array) -> float | None:
    """The usual spacing of dates, in seconds."""
    return float(np.quantile(spacings(times), 0.5, method="lower")) if len(times) > 1 else None


def gaps_in(times: Array, step: float | None) -> list[int]:
    """The rows that follow a gap."""
    return list((np.flatnonzero(spacings(times) > 1.5 * step) + 1).tolist()) if step else []


def labels(times: Array, step: float | None) -> list[Any]:
    """The period that each sample stands for. Producers stamp a day or a month at any time."""
    if not is_dated(times):
        return list(times.tolist())
    length = {1: 10, 28: 7, 29: 7, 30: 7, 31: 7}.get(int((step or 0) // DAY))
    texts = [date.isoformat() for date in times]
    if (
        length == 7
        and len({text[:7] for text in texts}) < len({text[:10] for text in texts})
        and step == 30 * DAY
    ):
        length = 10  # steps of 30 days are not the calendar's months
    return [text[:length] for text in texts]


def from_labels(texts: list[str], calendar: str) -> Array:
    """The dates of `labels`. A month is stamped on its 15th day."""
    whole = (f"{text}-15" if len(text) == len("2001-01") else text for text in texts)
    return np.array([cftime.num2date(0, f"days since {text}", calendar) for text in whole])


def choose_rows(times: Array, span: str) -> Array:
    """START/END: dates, both included, or for undated samples the rows from START and below END."""
    start, slash, end = span.partition("/")
    require(slash, f"--split {span}: expected NAME=START/END, as in train=2000-01/2018-12")
    rows = xr.DataArray(np.arange(len(times)), {"time": times})
    try:
        if is_dated(times):
            rows = rows.sel(time=slice(start or None, end or None))
        else:
            rows = rows[int(start or 0) : int(end or len(times))]
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"--split {span}: {error}; the data is {times[0]}/{times[-1]}") from None
    require(len(rows), f"--split {span} selects nothing; the data is {times[0]}/{times[-1]}")
    return np.asarray(rows)


def warn_of_gaps(times: Array) -> None:
    if gaps := gaps_in(times, step_of(times)):
        first = f"the first from {times[gaps[0] - 1]} to {times[gaps[0]]}"
        warn(f"{len(gaps)} gaps in time, {first}; no window of a sequence prior will span one")


def neighbours(times: Array, lag: int) -> Array:
    """Each row's row `lag` steps later, or the nearest to it on this side of any gap."""
    rows = np.arange(len(times))
    edges = np.array([0, *gaps_in(times, step_of(times)), len(times)])
    run = np.searchsorted(edges, rows, "right")
    return np.asarray((rows + lag).clip(edges[run - 1], edges[run] - 1))


def regular(text: str, count: int) -> Array:
    """START/STEP, as in 2019-03-01T12/1h."""
    start, _, step = text.partition("/")
    try:
        return xr.date_range(start, periods=count, freq=step or "?", use_cftime=True).values
    except ValueError as error:
        raise InputError(f"--dates {text}: {error}; write it as 2019-03-01T12/1h") from None


def calendar_features(times: Array, drift: list[float] | None = None) -> dict[str, Array]:
    """The sine and cosine of the day of the year and of the hour, without what does not vary.

    With `drift`, then the year, held between those two.
    """
    require(is_dated(times), "--calendar needs dates, and these samples have none")
    clock = xr.DataArray(times).dt
    seconds = (3600 * clock.hour + 60 * clock.minute + clock.second).values
    turns = {"day": ((clock.dayofyear - 0.5) / clock.days_in_year).values}
    if (step_of(times) or 0) < DAY:
        turns["hour"] = seconds / DAY
    features = {}
    for name, turn in turns.items():
        if np.ptp(turn):
            features[f"sin_{name}"] = np.sin(2 * np.pi * turn)
            features[f"cos_{name}"] = np.cos(2 * np.pi * turn)
    if drift:
        require(drift[0] <= drift[1], "--drift takes the first year, and then the last")
        features["year"] = (clock.year.values + turns["day"]).clip(*drift)
    require(features, "--calendar: neither the day of the year nor the hour varies; leave it out")
    return features
