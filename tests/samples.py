"""Small made-up data sets."""

import numpy as np
import xarray as xr
from launch import call


def smooth(rng, count, side=16):
    k = np.hypot(*np.meshgrid(np.fft.fftfreq(side), np.fft.fftfreq(side)))
    x = np.fft.ifft2(np.fft.fft2(rng.normal(size=(count, 1, side, side))) / (k + 0.05) ** 1.5).real
    return x / x.std()


def blocks(x, area=1.0):
    shape = (*x.shape[:-2], -1, 4, x.shape[-1] // 4, 4)
    sums, areas = (y.reshape(shape).sum((-3, -1)) for y in np.broadcast_arrays(x * area, area))
    return sums / areas


def convert(name, fields, lat, lon, step="1D", **attrs):
    """`fields` are each (T, lat, lon)."""
    count = len(next(iter(fields.values())))
    coords = {"time": xr.date_range("2000", periods=count, freq=step), "lat": lat, "lon": lon}
    variables = {key: (list(coords), x, attrs.get(key, {})) for key, x in fields.items()}
    xr.Dataset(variables, coords).to_netcdf(f"{name}.nc")
    call("convert", f"{name}.nc", "--variables", *fields, "--output", f"{name}.npy")
