"""Runs a model on items of different sizes, as one padded batch.

The model's code runs on a stand-in for one item, and its calls are recorded. Each call is then
carried out once for all the items, on tensors that have a further first axis. So the code sees a
batch of one, with plain sizes, as it would in a loop.

One recording serves every item, until the code reads a size or a value in which they differ. Then
each size gets a recording of its own, and the recordings are merged.

From the top down: `run` makes the recordings, `batch` goes through them, `calls` carries out one
call, and `operations` one of its operations. All work on the tensors of `ragged`.
"""
