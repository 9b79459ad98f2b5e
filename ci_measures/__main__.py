import sys

from ci_measures.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
