"""Tool-call formats, with their parsers and schemas."""
