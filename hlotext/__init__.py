"""A compiler and workbench for XLA's textual HLO."""

from hlotext.api import compile, load, parse
from hlotext.ir.errors import HloError
