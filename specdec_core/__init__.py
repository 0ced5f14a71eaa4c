"""Everything in specdec that works without Ray. Only `specdec_core.client` is public."""
