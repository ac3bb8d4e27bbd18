"""`python -m torch_fp4`."""

import sys

from torch_fp4._cli import main

if __name__ == "__main__":
    sys.exit(main())
