"""A whole job is written as a program in `engine`."""

from anypad._engines.native.engine import dense_program as dense_program
