"""`python -m mtmd`."""

import sys

from mtmd.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
