"""The benchmark of `make gpu`."""
