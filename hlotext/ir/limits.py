"""What hlotext refuses at once. Each is far above what a real module needs."""

MAX_FILE_BYTES = 1 << 31
"""The most that a proto can hold."""
MAX_RANK = 32
"""NumPy has 64 axes, and a rewrite may split each in two."""
MAX_NESTING = 64
"""Of tuples, of operands written in place, and of computations that call each other."""
MAX_ELEMENTS = 1 << 62
"""The sum of two offsets still fits 64 bits."""
MAX_TUPLE_ELEMENTS = 1 << 18
"""At all levels together. A few lines can double a tuple forty times."""
MAX_DEVICES = 1 << 20
"""That a replica group or a sharding names."""
MAX_INSTRUCTIONS = 1_000_000
"""To compile, with each callee written out at each use. A few lines can double it forty times."""
