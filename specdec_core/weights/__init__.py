"""From a model's files to its tensors, one at a time and under our own names."""
