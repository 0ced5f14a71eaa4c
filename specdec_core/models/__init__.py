"""What is known of a model before it runs: its files, its tokenizer, and the drafts that suit it."""
