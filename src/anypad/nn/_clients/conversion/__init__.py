"""How a model gets another boundary.

`convert` swaps layers for anypad's (`layers`), and wraps a module's own methods (`subclasses`) so
that a function mode sees the calls that they make (`interception`). Each such call goes to its
module's `boundary`, which holds the modes (`setting`).

No call says which of its axes are spatial. So the first one that needs to know has the model traced
on a copy, and each module keeps the answers for its own calls (`learning`, `deciding`). They serve
until the model takes another branch (`routes`). With them, `rewriting` carries out the call in the
new mode.

Apart from that are the check of an example (`checking`), FX graphs (`graphs`), and the models that
release 0.2.0 pickled (`stored`).
"""
