"""The data model of HLO. It imports nothing from the rest of the package."""
