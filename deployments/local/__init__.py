"""A Ray of our own, on one machine."""
