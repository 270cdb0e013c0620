"""Runs a model on a clip that arrives in chunks.

The model's code is recorded on a long clip, and its calls become a pipeline of stages. A stage is
*running* if its tensor grows with the clip, and else *fixed*. Pads, crops and joins along the axis
are no stages: they only say which cells a stage reads.

Each stage is named after all that its cells depend on, except the end of the clip. So recordings
at different lengths must have the same names, and that is how a model is checked. At the end, the
code is recorded at the clip's true length, and that pipeline takes over the state by those names.

How many cells each stage has made follows from the number of cells pushed. So the work of a push is
planned with integers alone, and a state is just that number and some tensors, which never change.

The modules, in the order of that work: `recording`, `graph` and `nodes`, `pipeline` with `stages`
and `windows`, `timing`, `schedule`. `plan` leads them, and `stream` holds the state.
"""
