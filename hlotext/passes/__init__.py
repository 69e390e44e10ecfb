"""Passes that simplify a module and bring it into the core form that the backends run."""
