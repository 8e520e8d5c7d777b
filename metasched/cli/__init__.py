"""The `metasched` command."""

import io
import os
import sys
import warnings

from metasched.cli.commands import app
from metasched.cli.display import print_message
from metasched.errors import Error


def main() -> None:
    warnings.showwarning = lambda message, *_, **__: print_message("warning", str(message))
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may lack the letters of a user's label
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="metasched")
    except Error as error:
        print_message("error", str(error))
        sys.exit(2)
    except BrokenPipeError:  # as when the output goes to `head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
