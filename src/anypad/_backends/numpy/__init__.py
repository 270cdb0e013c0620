"""NumPy's arrays, their subclasses, and stored arrays that are read into them."""
