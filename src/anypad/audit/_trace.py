"""A trace that also lists a model's layers."""

from collections.abc import Callable

from torch import nn

from anypad.audit._layers import Layer, describe
from anypad.nn._layers.sliding import Sliding
from anypad.nn._model.graph import Node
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
            self.layers.append(describe(node))
            self.ends.append(node)
            if self._is_uneven is not None and self._is_uneven(self.layers[-1]):
                raise UnevenError
