"""Reads and writes the gRPC messages of every method but `Generate`."""

import json
from collections.abc import Mapping
from typing import Any

from google.protobuf.json_format import ParseDict

from deployments.api.common.model import ServedModel
from specdec_core.frontend.strict_json import to_json
from specdec_core.frontend.wire import read_request
from specdec_core.proto import inference_pb2 as pb


def tokenize(request: pb.GenerateRequest, model: ServedModel) -> pb.TokenizeReply:
    tokens = model.tokenize(read_request(request))
    pieces = [model.codec.tokenizer.id_to_token(token) or "" for token in tokens]
    return pb.TokenizeReply(tokens=tokens, token_strs=pieces, max_model_len=model.context_length)


def write_models(model: ServedModel) -> pb.ListModelsReply:
    listed = [pb.Model(id=name, root=model.root, max_model_len=model.context_length) for name in model.names]
    return pb.ListModelsReply(models=listed)


def read_changes(request: pb.UpdateSpeculationRequest) -> dict[str, Any]:
    return dict.fromkeys(request.clear) | to_json(request.settings)


def write_status(status: Mapping[str, Any]) -> pb.SpeculationStatus:
    text = json.dumps(status)
    return ParseDict(json.loads(text), pb.SpeculationStatus(status_json=text), ignore_unknown_fields=True)
