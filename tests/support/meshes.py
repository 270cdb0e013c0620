"""JAX arrays that are split over the CPU's devices."""

import jax
from hypothesis import strategies as st
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jobs import EVERY, grid_jobs, jobs

SPLITS = [((4,), ["a"]), ((2, 2), ["a", "b"]), ((2, 2), ["b", "a"]), ((2, 2), [("b", "a")])]
SPLITS += [((2, 2), ["b"])]


def sharded(x, mesh, spec, kind=AxisType.Auto):
    mesh = jax.make_mesh(mesh, ("a", "b")[: len(mesh)], axis_types=(kind,) * len(mesh))
    return jax.device_put(x, NamedSharding(mesh, spec))


@st.composite
def sharded_jobs(draw, names=EVERY, *, grids=True):
    mesh, entries = draw(st.sampled_from(SPLITS))
    count = 4 if len(mesh) == 1 or isinstance(entries[0], tuple) else 2

    def axes(job):
        return [axis for axis, size in enumerate(job.shape) if size % count == 0]

    # XLA takes many seconds to compile faces that are cut into four.
    faces = grid_jobs(names, ranks=(3, 4), least=0, edges=(3, 1, 2))
    others = [name for name in names if name != "grid"]
    halos = jobs(others, ranks=(1, 3), sizes=(2, 8), widths=(0, 5))
    halos = halos | faces if grids else halos
    job = draw(halos.filter(lambda job: len(axes(job)) >= len(entries)))
    chosen = dict(zip(draw(st.permutations(axes(job))), entries, strict=False))
    return job, mesh, P(*map(chosen.get, range(len(job.shape))))
