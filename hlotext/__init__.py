"""A compiler and workbench for XLA's textual HLO."""
