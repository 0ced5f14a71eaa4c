"""From a validated request to sequences of token ids, and from their tokens to events."""
