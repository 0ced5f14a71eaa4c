"""From logits to tokens, the same way for the target and for every drafter."""
