"""The shapes of operands are checked in `fills`."""

from anypad._spec.fills import fitting_spans as fitting_spans
