"""The `cuslab` command. The program itself lies in this package, beside its preload library."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    # Python ignores these two, and the programs that the command starts would inherit that.
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    os.execv(Path(__file__).with_name("cuslab"), ["cuslab", *sys.argv[1:]])


if __name__ == "__main__":
    main()
