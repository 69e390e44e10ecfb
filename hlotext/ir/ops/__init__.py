"""Every opcode of HLO, each declared once with its attributes, traits and shape rule."""

# ruff: noqa: F403
from hlotext.ir.ops.asynchronous import *
from hlotext.ir.ops.base import *
from hlotext.ir.ops.contraction import *
from hlotext.ir.ops.control import *
from hlotext.ir.ops.conversion import *
from hlotext.ir.ops.devices import *
from hlotext.ir.ops.elementwise import *
from hlotext.ir.ops.indexing import *
from hlotext.ir.ops.movement import *
from hlotext.ir.ops.numerical import *
from hlotext.ir.ops.reduction import *
from hlotext.ir.ops.sources import *
