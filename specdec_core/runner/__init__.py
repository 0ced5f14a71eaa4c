"""The model runner: a ragged batch goes in, logits come out, and each sequence can be cut back."""
