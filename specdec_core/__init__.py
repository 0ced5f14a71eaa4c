"""Everything in specdec that works without Ray. Only `client`, `llm` and `errors` are public."""
