import math

import pytest
from ranks import Ranks


@pytest.fixture(scope="package")
def on_mesh():
    """Calls `function(mesh, *arguments)` on each rank of a mesh of some shape."""
    groups = {2: Ranks(2), 4: Ranks(4)}
    yield lambda function, mesh, *arguments: groups[math.prod(mesh)](function, mesh, *arguments)
    for group in groups.values():
        group.close()
