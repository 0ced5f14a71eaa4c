"""Chooses how deep to draft. Start at controller.py; docs/controller.md explains the whole."""
