"""Stubs, and a copy of the public API's proto. scripts/generate_stubs.py makes all of them from protos/."""
