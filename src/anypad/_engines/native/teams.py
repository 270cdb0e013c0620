"""The threads of a native job are chosen in `engine`."""

from anypad._engines.native.engine import Team as Team
from anypad._engines.native.engine import array_team as array_team
from anypad._engines.native.engine import tensor_team as tensor_team
