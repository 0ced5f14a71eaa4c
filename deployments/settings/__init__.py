"""The config file: its schema, how it is read, its errors, and the checks before a start."""
