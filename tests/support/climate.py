"""A small Dataset with the labels that climate models write."""

import numpy as np
import xarray as xr
from jobs import distinct

UNITS = {"units": "hours since 2000-01-01"}


def gaussian(count):
    return np.degrees(np.arcsin(np.polynomial.legendre.leggauss(count)[0]))


def months(start, count, calendar="noleap"):
    return xr.date_range(start, periods=count, freq="MS", calendar=calendar, use_cftime=True).values


def pairs(edges):
    return np.stack([edges[:-1], edges[1:]], 1)


def climate():
    lat, lon, edges = gaussian(6), np.arange(8) * 45.0, months("2001-07-01", 4)
    field = ("time", "level", "lat", "lon")
    return xr.Dataset(
        {
            "t": (field, distinct((3, 3, 6, 8)) + 200, {"units": "K"}),
            "u": (field[::-1], distinct((8, 6, 3, 3))),
            "zonal": (("time", "lat"), distinct((3, 6))),
            "co2": ((), 400.0),
            "time_bnds": (("time", "nv"), pairs(edges)),
            "lat_edges": (("lat", "nv"), pairs(np.r_[-90, (lat[1:] + lat[:-1]) / 2, 90])),
        },
        {
            "time": ("time", edges[:-1] + np.diff(edges) / 2, {"bounds": "time_bnds"}, UNITS),
            "level": [850, 500, 300],
            "lat": ("lat", lat, {"units": "degrees_north", "bounds": "lat_edges"}),
            "lon": ("lon", lon, {"units": "degrees_east"}),
            "lon_bnds": (("nv", "lon"), np.stack([lon - 22.5, lon + 22.5])),
            "area": (("lat", "lon"), distinct((6, 8))),
            "basin": (("lon", "lat"), np.arange(48, dtype="int16").reshape(8, 6)),
            "zone": ("lon", list("abcdefgh")),
            "run": 3,
        },
        {"title": "a model"},
    )
