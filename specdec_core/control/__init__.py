"""Depth control: from measurements to a plan for each round. It reads no clock and holds no tensors."""
