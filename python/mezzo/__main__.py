"""The `mezzo` program."""

import os
import signal
import sys

from . import _native


def main() -> int:
    # Python has taken these over.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return _native.run_program([os.fsencode(argument) for argument in sys.argv])


if __name__ == "__main__":
    sys.exit(main())
