"""Images, maps and stacks of planes, which are decoded whole."""
