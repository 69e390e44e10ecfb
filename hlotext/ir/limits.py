"""What hlotext refuses at once. Each is far above what a real module needs."""

MAX_FILE_BYTES = 1 << 31
MAX_RANK = 32
MAX_NESTING = 64
"""Of tuples, of operands written in place, and of computations that call each other."""
MAX_ELEMENTS = 1 << 62
MAX_TUPLE_ELEMENTS = 1 << 18
"""At all levels together. A few lines can double a tuple forty times."""
MAX_DEVICES = 1 << 20
"""That a replica group or a sharding names."""
MAX_INSTRUCTIONS = 1_000_000
"""To compile, with each callee written out at each use. A few lines can double it forty times."""
