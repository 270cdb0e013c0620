"""PyTorch's DTensors, whose shards exchange only the cells that they need."""
