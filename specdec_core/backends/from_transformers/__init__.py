"""transformers' own code around our attention, for families that have no `ModelSpec`."""
