"""The target: its scheduler, its round loop and the thread that runs them."""
