"""A `ModelSpec` in plain torch. It runs on any device, and faster kernels plug into it."""
