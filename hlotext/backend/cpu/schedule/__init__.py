"""Decides how each kernel runs on a processor: its tiles, lanes and tasks."""
