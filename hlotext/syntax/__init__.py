"""Reads HLO text."""
