"""Every known family on a CPU, by kernels in C that are compiled for this processor on first use."""
