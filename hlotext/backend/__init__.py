"""The devices that run a module, and what they share."""
