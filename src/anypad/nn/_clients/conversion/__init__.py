"""How a model gets another boundary.

Layers are swapped for anypad's (`layers`), and a module's own methods are wrapped (`subclasses`) so
that a function mode sees the calls that they make (`interception`). No call says which of its axes
are spatial. So the first one that needs to know has the whole run traced on a copy, and each module
keeps the answers for its own calls (`deciding`, `boundary`). With those, `rewriting` carries out
the call in the new mode.
"""
