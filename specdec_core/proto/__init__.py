"""Stubs generated from protos/ by scripts/generate_stubs.py."""
