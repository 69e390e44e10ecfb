"""HLO text, read and written."""
