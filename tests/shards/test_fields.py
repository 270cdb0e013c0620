"""`map_overlap` on several fields: dicts on every library, and Datasets."""

import re

import dask
import dask.array as da
import jax
import jax.numpy as jnp
import numpy as np
import pint
import pytest
import torch
import xarray as xr
from effort import examples
from fields import beside
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from jobs import COPYING, EVERY, chunked, distinct, jobs
from libraries import CONVERTERS, assert_close, assert_same
from meshes import sharded, sharded_jobs
from stencils import laplacian

from anypad import Dirichlet, Pole, Robin, map_overlap, pad

FIELDS = jobs(EVERY, ranks=(1, 3), sizes=(1, 6), widths=(0, 4)).flatmap(beside)
U, V = distinct((6, 8)), distinct((6, 8), 1)
LAZY = pytest.mark.parametrize(
    "split", [np.asarray, lambda x: da.from_array(x, 3)], ids=["np", "da"]
)


def run(case, fields):
    return map_overlap(case.function, fields, case.widths, case.modes, trim=False)


def assert_results(found, expected):
    assert [*found] == [*expected]
    for name in expected:
        assert_close(found[name], expected[name])


@pytest.mark.parametrize("library", [name for name in CONVERTERS if name != "xarray"])
@examples(0.2)
@given(FIELDS)
def test_every_library_that_numbers_its_axes(library, case):
    asarray = CONVERTERS[library]
    fields = {name: asarray(x if name != "n" else x * 1.0) for name, x in case.data().items()}
    assert_results(run(case, fields), case.expected())


@given(FIELDS, st.data())
def test_dask_in_chunks_that_differ(case, data):
    fields = {name: data.draw(chunked(x)) for name, x in case.data().items()}
    if data.draw(st.booleans()):
        fields["k"] = case.data()["k"]
    found = run(case, fields)
    assert all(isinstance(y, da.Array) for y in found.values())
    assert_results(dask.compute(found)[0], case.expected())


def test_dask_calls_the_function_once_for_all_results():
    calls = []

    def both(blocks):
        calls.append(1)
        return {"sum": blocks["u"] + blocks["v"], "difference": blocks["u"] - blocks["v"]}

    found = map_overlap(both, {"u": da.from_array(U, 4), "v": da.from_array(V, 4)}, 1)
    calls.clear()
    assert_results(dask.compute(found)[0], {"sum": U + V, "difference": U - V})
    assert len(calls) == 4


def test_dask_names_differ_where_any_field_does():
    u = da.from_array(U, 4)
    found = [
        map_overlap(dict, {"u": u, "v": v}, 1, {"u": 0, "v": fill})
        for v in (u, u + 1)
        for fill in (0, 1)
    ]
    assert len({y.name for each in found for y in each.values()}) == 8


@LAZY
@pytest.mark.parametrize(
    ("options", "of_u", "of_v"),
    [
        ({"mode": {"u": "wrap", "v": ["edge", "wrap"]}}, "wrap", ["edge", "wrap"]),
        ({"mode": {0: "edge", 1: "wrap", "v": {0: 5}}}, ["edge", "wrap"], [5, "wrap"]),
        ({"value": {"v": 7}}, 0, 7),
        ({"mode": {"u": "edge", "v": "constant"}, "value": 2}, "edge", 2),
        ({"mode": Dirichlet({"u": 1, "v": 2})}, Dirichlet(1), Dirichlet(2)),
        ({"mode": Robin({"u": 1.0, "v": 2.0}, 3, 4)}, Robin(1, 3, 4), Robin(2, 3, 4)),
        (
            {"mode": [Pole(-1, sign={"v": -1}), "wrap"]},
            [Pole(1), "wrap"],
            [Pole(1, sign=-1), "wrap"],
        ),
    ],
)
def test_a_key_that_names_a_field_gives_it_its_own(split, options, of_u, of_v):
    def each(blocks):
        return {name: laplacian(block) for name, block in blocks.items()}

    found = map_overlap(each, {"u": split(U), "v": split(V)}, 1, **options, trim=False)
    assert_results(found, each({"u": pad(U, 1, of_u), "v": pad(V, 1, of_v)}))


@LAZY
def test_a_field_that_is_the_same_at_each_longitude_crosses_the_pole(split):
    fields = {"u": split(U), "area": split(V[:, :1]), "dt": 0.5}
    modes = [Pole(1), "wrap"]
    found = map_overlap(
        lambda b: laplacian(b["u"] * b["area"]) * b["dt"], fields, 1, modes, trim=False
    )
    assert_close(found, laplacian(pad(U * V[:, :1], 1, modes)) / 2)


@LAZY
def test_free_axes_may_differ_and_be_left_out(split):
    wind, tracers = distinct((2, 6, 8)), distinct((5, 6, 8), 1)

    def step(b):
        return {"speed": (b["wind"] ** 2).sum(0), "tracers": b["tracers"] * b["wind"][0]}

    found = map_overlap(step, {"wind": split(wind), "tracers": split(tracers)}, 1, axes=(1, 2))
    assert_results(found, step({"wind": wind, "tracers": tracers}))


def test_one_array_may_give_several_with_new_axes(asarray):
    found = map_overlap(lambda u: {"same": u, "deep": u[None, None, ...]}, asarray(U), 1)
    assert_results(found, {"same": U, "deep": U[None, None]})


@LAZY
def test_each_field_and_result_has_its_own_unit(split):
    units = pint.get_application_registry()
    fields = {"way": units.Quantity(split(U), "m"), "time": units.Quantity(V, "s"), "n": split(U)}
    found = map_overlap(lambda b: {"speed": b["way"] / b["time"], "n": b["n"]}, fields, 1, "edge")
    assert found["speed"].units == units("m/s")
    assert_results({"speed": found["speed"].magnitude, "n": found["n"]}, {"speed": U / V, "n": U})


@LAZY
@pytest.mark.parametrize(
    ("fields", "options", "error", "message"),
    [
        ({}, {}, ValueError, "at least one field"),
        ({0: U}, {}, TypeError, "with strings"),
        ({"u": U, "v": V[1:]}, {}, ValueError, r"axis 0 is padded.* \[6, 5\]"),
        ({"u": U, "v": V[:, 0]}, {}, ValueError, "matched from the last"),
        ({"u": U}, {"mode": {"w": "wrap"}}, ValueError, "mode names 'w'"),
        ({"u": U}, {"value": {"w": 1}}, ValueError, "value names 'w'"),
        ({"u": U, "v": V}, {"mode": {"u": "wrap"}}, ValueError, "(?s)no entry.*field 'v'"),
        ({"u": U, "n": U > 0}, {"mode": Dirichlet(1)}, TypeError, "field 'n'"),
        ({"u": U, "v": V}, {"mode": Robin({"u": 1}, 1, 0)}, ValueError, "not for 'v'"),
        ({"u": U}, {"widths": -1}, ValueError, "widths of 0 or more"),
        ({"u": U, "row": V[0]}, {}, ValueError, r"\(\d+,\) for 'row'"),
        ({"u": U}, {"function": lambda b: {}}, ValueError, "at least one array"),
        ({"u": U}, {"function": lambda b: (b["u"],)}, TypeError, "a dict of arrays"),
    ],
)
def test_errors(split, fields, options, error, message):
    fields = {name: split(x) for name, x in fields.items()}
    with pytest.raises(error, match=message):
        map_overlap(**{"function": dict, "x": fields, "widths": 1, **options})


def test_a_result_cannot_leave_out_an_axis_that_is_split():
    with pytest.raises(ValueError, match="neither padded nor split"):
        map_overlap(lambda u: u.mean(0), da.from_array(U, 3), {1: 1})


@pytest.mark.parametrize(
    "split", [da.from_array, lambda x: xr.DataArray(x).chunk(), lambda x: sharded(x, (2,), P("a"))]
)
def test_a_list_of_split_arrays_is_refused(split):
    for given_list in [U, split(V)], ([split(U)], [split(V)]):
        with pytest.raises(TypeError, match="as a dict"):
            map_overlap(lambda block: block, given_list, 1)


@pytest.mark.slow
def test_a_dict_of_tensors_compiles_and_has_gradients():
    def step(u, k):
        fields, modes = {"u": u, "k": k}, {"u": Dirichlet(1.0), "k": "edge"}
        return map_overlap(lambda b: laplacian(b["u"] * b["k"]), fields, 1, modes, trim=False)

    inputs = [torch.tensor(x, requires_grad=True) for x in (U, V[0])]
    assert torch.autograd.gradcheck(step, inputs)
    assert_close(torch.compile(step, backend="eager", fullgraph=True)(*inputs), step(*inputs))


@pytest.mark.slow
@examples(0.15)
@given(sharded_jobs([*COPYING, "dirichlet", "robin", "mean", "pole"], grids=False), st.data())
def test_jax_shards_have_values_and_gradients(placed, data):
    job, mesh, spec = placed
    case = data.draw(beside(job))
    u, k, n = (case.data()[name] for name in "ukn")

    def loss(u, k, n, upstream):
        found = run(case, {"n": n, "k": k, "u": u})
        return (found["product"] * upstream).sum(), found

    split = [sharded(x, mesh, spec, AxisType.Explicit) for x in (u, n, case.upstream())]
    with jax.set_mesh(split[0].sharding.mesh):
        gradients, found = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(split[0], k, *split[1:])
    assert_results({name: found[name] for name in case.expected()}, case.expected())
    assert found["stacked"].sharding.is_equivalent_to(
        split[0].sharding.update(spec=P(None, None, *spec)), u.ndim + 2
    )
    whole = [torch.tensor(x, requires_grad=True) for x in (u, k)]
    loss(*whole, torch.tensor(n), torch.tensor(case.upstream()))[0].backward()
    for gradient, leaf in zip(gradients, whole, strict=True):
        assert_close(gradient, leaf.grad)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_jax_outside_jit(kind):
    fields = {"u": sharded(U, (2,), P("a"), kind), "k": V[:, :1], "v": jnp.asarray(V)}
    found = map_overlap(lambda b: jnp.stack([b["u"] * b["k"], b["v"]]), fields, 1, "wrap")
    assert_close(found, np.stack([U * V[:, :1], V]))
    assert found.sharding.shard_shape(found.shape) == (2, 3, 8)


def test_jax_fields_share_their_messages():
    def count(names):
        fields = dict.fromkeys(names, sharded(U, (2, 2), P("a", "b"), AxisType.Explicit))
        step = jax.jit(lambda f: map_overlap(lambda b: sum(b.values()), f, 1, "wrap"))
        return len(re.findall("collective_permute", step.lower(fields).as_text()))

    assert count("uvw") == count("u") == 3


def test_jax_refuses_fields_that_are_split_differently():
    fields = {"u": sharded(U, (2,), P("a")), "v": sharded(V, (2,), P(None, "a"))}
    with pytest.raises(ValueError, match="split differently"):
        map_overlap(dict, fields, 1)


def weather():
    """Variables that lack dimensions, have them in another order, or are vectors."""
    labels = {
        "time": [10, 20],
        "lat": ("lat", np.linspace(-75, 75, 6), {"units": "degrees_north"}),
        "lon": ("lon", np.arange(8) * 45.0, {"units": "degrees_east"}),
    }
    variables = {
        "ps": (("time", "lat", "lon"), distinct((2, 6, 8), 1), {"units": "Pa"}),
        "u": (
            ("time", "level", "lat", "lon"),
            distinct((2, 3, 6, 8)),
            {"standard_name": "eastward_wind", "actual_range": [-9, 9]},
        ),
        "land": (("lon", "lat"), distinct((8, 6), 2, "bool")),
        "area": ("lat", distinct(6, 3)),
        "crs": ((), 4326),
    }
    return xr.Dataset(variables, labels, {"title": "weather"})


GLOBE = {"lat": 1, "lon": 1}, {"lat": Pole("lon"), "lon": "wrap"}


@pytest.mark.parametrize("chunks", [None, {"time": 1, "lat": 4, "lon": 3}])
def test_a_dataset_is_padded_as_pad_does_it(chunks):
    def northwest(b):
        assert [block.ndim for block in b.values()] == [4, 4, 2, 2, 0]
        moved = {name: b[name][..., 2:, :-2] for name in ("u", "ps")}
        return moved | {"all": (b["u"] * b["land"] * b["area"])[..., :-2, 2:]}

    x = weather()
    y = map_overlap(northwest, x.chunk(chunks) if chunks else x, *GLOBE, trim=False)
    padded = pad(x, *GLOBE)
    assert (y.u.chunks is None) == (chunks is None)
    for name in "u", "ps":
        assert_same(y[name].values, padded[name].values[..., 2:, :-2])
        assert y[name].dims == x[name].dims
    assert_close(y["all"].values, (padded.u * padded.land * padded.area).values[..., :-2, 2:])
    xr.testing.assert_identical(y.coords.to_dataset(), x.coords.to_dataset())
    assert (y.attrs, y.u.attrs, y["all"].attrs) == (x.attrs, {"standard_name": "eastward_wind"}, {})


def test_what_a_dataset_and_a_dict_of_data_arrays_give():
    x = weather()
    one = map_overlap(lambda b: np.stack([b["u"]] * 2), x, *GLOBE)
    assert one.dims == ("dim_0", *x.u.dims) and [*one.coords] == [*x.coords]
    found = map_overlap(lambda b: {"slope": b["ps"][0]}, {"ps": x.ps, "land": x.land}, *GLOBE)
    assert type(found) is dict
    xr.testing.assert_equal(found["slope"], x.ps[0].drop_vars("time"))


def test_a_result_is_not_labelled_by_a_guess():
    x = weather().isel(level=[0, 1]).assign_coords(level=[850, 500])
    with pytest.raises(ValueError, match="could be either"):
        map_overlap(lambda b: b["u"].sum(1), x, *GLOBE)
    y = map_overlap(lambda b: {"column": b["u"].sum(1, keepdims=True)}, x, *GLOBE)
    xr.testing.assert_allclose(y.column, x.u.sum("level"))


def test_results_may_differ_in_their_levels():
    y = map_overlap(lambda b: {"half": b["u"][:, 1:], "u": b["u"]}, weather(), *GLOBE)
    assert (y.sizes["half_level"], y.sizes["level"]) == (2, 3)


def test_a_number_stays_a_number(asarray):
    x = distinct(4, 0, "f4")
    y = map_overlap(lambda b: b["u"] * b["dt"], {"u": asarray(x), "dt": 0.5}, 1)
    assert_same(y, x / 2)


def test_a_profile_lies_as_its_variable_does():
    x = xr.Dataset({"a": (("y", "x"), U[:, :6]), "b": (("x", "y"), V[:, :6])})
    mode = Dirichlet({"b": np.arange(6.0)[:, None]})
    y = map_overlap(lambda b: b["b"][2:], x, {"y": 1}, mode, trim=False)
    assert_close(y.values, pad(x, {"y": 1}, mode).b.values[:, 2:].T)


def test_markers_of_missing_cells_are_not_computed_with():
    x = xr.Dataset({"depth": ("x", np.array([-99, 2, 4], "i2"), {"_FillValue": -99})})
    y = map_overlap(lambda b: b["depth"][:-2], x, {"x": 1}, "mean", trim=False)
    assert_same(y.values, pad(x, {"x": 1}, "mean").depth.values[:-2])


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        (xr.Dataset({"u": (("y", "x"), U), "v": (("y", "xv"), V)}), ValueError, "staggered"),
        (xr.Dataset(coords={"x": [1, 2]}), ValueError, "at least one variable"),
        ({"u": xr.DataArray(U, dims=("y", "x")), "v": V}, TypeError, "all must be"),
        (
            {
                n: xr.DataArray([1, 2], {"x": labels})
                for n, labels in [("u", [0, 1]), ("v", [1, 0])]
            },
            ValueError,
            "exact",
        ),
    ],
)
def test_labelled_errors(x, error, message):
    with pytest.raises(error, match=message):
        map_overlap(dict, x, {"x": 1})
