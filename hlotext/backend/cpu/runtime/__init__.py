"""Loads generated code into this process, and calls it."""
