import sys

from inductor_mem.cli import main

if __name__ == "__main__":
    sys.exit(main())
