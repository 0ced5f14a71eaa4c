"""From a conversation to a prompt, through the model's own chat template."""

from specdec_core.text.chat.template import ChatPrompt, ChatTemplate

__all__ = ["ChatPrompt", "ChatTemplate"]
