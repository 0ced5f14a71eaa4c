"""The HTTP routes of every dialect."""

from deployments.api.anthropic import routes as anthropic
from deployments.api.openai import routes as openai
from deployments.api.responses import routes as responses

ROUTERS = (openai.router, responses.router, anthropic.router)
