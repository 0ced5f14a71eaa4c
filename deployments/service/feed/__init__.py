"""The feed: one connection between a target and a gateway, which carries all of that gateway's sequences.

A Serve call for each sequence would cost a Ray message for each token. Nothing in here imports Ray.
"""
