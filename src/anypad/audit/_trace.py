"""What the audit reads from a trace: the model's layers, its total stride and its reach."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from anypad._types import Pair, Shape
from anypad.audit._layers import Layer, describe
from anypad.nn._layers.sliding import Sliding
from anypad.nn._model.footprints import Footprint, follow
from anypad.nn._model.graph import Graph, Node
from anypad.nn._model.places import spatial_places
from anypad.nn._model.trace import Trace

_LAYERS = "convolution", "transposed", "max", "average", "norm", "adaptive"


class UnevenError(BaseException):
    """Ends a run early. A model's own `except Exception` does not stop it."""


class LayerTrace(Trace):
    def __init__(self, model: nn.Module, is_uneven: Callable[[Layer], bool] | None = None) -> None:
        super().__init__(model)
        self.layers: list[Layer] = []
        self.ends: list[Node] = []  # The output of each layer.
        self._is_uneven = is_uneven

    def _layer_name(self, module: nn.Module) -> str:
        return self.module or type(module).__name__

    def _on_node(self, node: Node) -> None:
        if isinstance(node.what, Sliding) and node.what.kind in _LAYERS and not node.is_constant:
            self.layers.append(describe(node, node.what))
            self.ends.append(node)
            if self._is_uneven is not None and self._is_uneven(self.layers[-1]):
                raise UnevenError


class Geometry(NamedTuple):
    """Each field has an entry for each spatial axis."""

    footprints: list[dict[Node, Footprint]]
    ends: list[list[Footprint]]  # Those of the outputs.

    @property
    def stride(self) -> Shape:
        return tuple(math.lcm(*[footprint.stride for footprint in ends]) for ends in self.ends)

    @property
    def reach(self) -> tuple[Pair | None, ...]:
        return tuple(
            (
                max(footprint.reach[0] for footprint in ends),
                max(footprint.reach[1] for footprint in ends),
            )
            if all(footprint.is_bounded for footprint in ends)
            else None
            for ends in self.ends
        )

    @property
    def is_dense(self) -> bool:
        """True if the model gives an image as fine as its input, or finer."""
        return all(first.dim is not None and first.step <= 1 for first, *_ in self.ends)


def geometry_of(graph: Graph, space: tuple[int, ...]) -> Geometry:
    places = spatial_places(graph, dims=space)
    footprints = [follow(graph, places, dim) for dim in space]
    ends = []
    for found in footprints:
        of_outputs = [found[node] for node in graph.outputs if node in found]
        ends.append(of_outputs or [found[graph.inputs[0]]])
    return Geometry(footprints, ends)
