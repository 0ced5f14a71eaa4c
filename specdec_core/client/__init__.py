"""A client of the gRPC API. It imports neither Ray nor torch.

with Client("127.0.0.1:9000") as client:
    for reply in client.stream([{"role": "user", "content": "Hello"}], max_tokens=32):
        print(reply.text, end="")
"""

from specdec_core.client.clients import DEFAULT_ADDRESS, AsyncClient, Client
from specdec_core.client.errors import CallFailed
from specdec_core.frontend.arguments import Options, Prompt
from specdec_core.proto.inference_pb2 import GenerateReply, Message, Model, Tool

__all__ = [
    "DEFAULT_ADDRESS",
    "AsyncClient",
    "CallFailed",
    "Client",
    "GenerateReply",
    "Message",
    "Model",
    "Options",
    "Prompt",
    "Tool",
]
