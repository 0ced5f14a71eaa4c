"""CPU kernels in C, compiled for this processor on first use. Without a compiler, torch's stand in."""
