"""Passes that write the long tail of HLO in terms of the core ops, which every backend runs."""
