import math

import pytest
from caches import forget_everything
from ranks import Ranks


@pytest.fixture(scope="package")
def groups():
    groups = {2: Ranks(2), 4: Ranks(4)}
    yield groups
    for group in groups.values():
        group.close()


@pytest.fixture
def on_mesh(groups):
    """Calls `function(mesh, *arguments)` on each rank of a mesh of some shape."""
    for group in groups.values():
        if group.pools:
            group(forget_everything)
    return lambda function, mesh, *arguments: groups[math.prod(mesh)](function, mesh, *arguments)
