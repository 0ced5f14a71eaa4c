"""The draft's side of the link: its sequences, and one batch for every target that it serves."""
