"""Loads and calls: on a card through CuPy, or on the simulator."""
