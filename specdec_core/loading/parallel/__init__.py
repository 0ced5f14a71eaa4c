"""Tensor parallelism. Rank 0 schedules and samples; the others repeat each call that it makes to its runners."""
