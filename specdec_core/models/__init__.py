"""What is known of a model before its weights are loaded: its files, its limits, its tokenizer and its draft."""
