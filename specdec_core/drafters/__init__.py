"""Drafters: the cheap guessers whose tokens the target verifies."""
