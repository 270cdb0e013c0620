"""`python -m anypad`."""

import sys

from _anypad_launcher import main

if __name__ == "__main__":
    sys.exit(main())
