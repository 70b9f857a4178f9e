"""How a benchmark is run: like `halo`, it tells a fault in one line."""

import sys
from collections.abc import Callable

from halolib import HaloError


def run_command(main: Callable[[], None]) -> None:
    try:
        main()
    except HaloError as error:
        sys.exit(str(error))
