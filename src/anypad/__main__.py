"""`python -m anypad`."""

import sys

from anypad._cli import main

if __name__ == "__main__":
    sys.exit(main())
