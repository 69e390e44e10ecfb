"""Modules from whatever people hold."""
