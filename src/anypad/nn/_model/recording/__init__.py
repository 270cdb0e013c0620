"""Records a model's calls, with all their arguments, so that a client can make them another way.

The model's code runs on a stand-in, which has a shape, a dtype and a device, but no values. So the
code sees plain sizes, and takes the branches that it would take on a real tensor.

`recorder.py` runs the code, and `calls.py` holds what it did. `expansion.py` finds the shapes of
each call's results, which the code needs to go on.
"""
