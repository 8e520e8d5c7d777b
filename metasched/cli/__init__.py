"""The `metasched` command."""

import os
import sys
import warnings

from metasched.cli.commands import app
from metasched.cli.display import print_message
from metasched.errors import Error


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: print_message("warning", str(message))
    try:
        app(prog_name="metasched")
    except Error as error:
        print_message("error", str(error))
        sys.exit(2)
    except BrokenPipeError:  # as when the output goes to `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
