"""`python -m policysample` is the `policysample` command."""

import sys

from policysample.cli import main

if __name__ == "__main__":
    sys.exit(main())
