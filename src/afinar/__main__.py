"""`python -m afinar`."""

import sys

from afinar.cli import program

sys.exit(program())
