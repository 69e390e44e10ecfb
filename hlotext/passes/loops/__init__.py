"""Passes over while loops and conditionals."""
