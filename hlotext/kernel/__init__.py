"""A fusion as loops over scalar expressions, for every target.

HLO's corner cases, complex numbers and narrow types are spelled out here, once. A backend maps
the loops of a `program.Kernel` to lanes, tiles and threads, and renders the ops of `expr`.
"""
