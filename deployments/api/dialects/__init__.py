"""OpenAI's Responses API and Anthropic's Messages API, as translations from and to a chat request's terms."""
