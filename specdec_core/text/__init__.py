"""Text to tokens and back: chat templates, grammars, stop strings, reasoning and tool calls."""
