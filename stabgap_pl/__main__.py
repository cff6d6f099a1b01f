import sys

from stabgap_pl.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
