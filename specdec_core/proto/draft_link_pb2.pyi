from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class TargetMessage(_message.Message):
    __slots__ = ("hello", "round", "close", "heartbeat", "tokenizer")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    CLOSE_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FIELD_NUMBER: _ClassVar[int]
    hello: Hello
    round: RoundRequest
    close: Close
    heartbeat: Heartbeat
    tokenizer: Tokenizer
    def __init__(self, hello: _Optional[_Union[Hello, _Mapping]] = ..., round: _Optional[_Union[RoundRequest, _Mapping]] = ..., close: _Optional[_Union[Close, _Mapping]] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., tokenizer: _Optional[_Union[Tokenizer, _Mapping]] = ...) -> None: ...

class DraftMessage(_message.Message):
    __slots__ = ("welcome", "round", "heartbeat", "push", "tokenizer_request")
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    PUSH_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_REQUEST_FIELD_NUMBER: _ClassVar[int]
    welcome: Welcome
    round: RoundReply
    heartbeat: Heartbeat
    push: Push
    tokenizer_request: TokenizerRequest
    def __init__(self, welcome: _Optional[_Union[Welcome, _Mapping]] = ..., round: _Optional[_Union[RoundReply, _Mapping]] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., push: _Optional[_Union[Push, _Mapping]] = ..., tokenizer_request: _Optional[_Union[TokenizerRequest, _Mapping]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("protocol_version", "tokenizer_fingerprint", "vocab_size", "release")
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    protocol_version: int
    tokenizer_fingerprint: str
    vocab_size: int
    release: str
    def __init__(self, protocol_version: _Optional[int] = ..., tokenizer_fingerprint: _Optional[str] = ..., vocab_size: _Optional[int] = ..., release: _Optional[str] = ...) -> None: ...

class TokenizerRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Tokenizer(_message.Message):
    __slots__ = ("json", "config_json")
    JSON_FIELD_NUMBER: _ClassVar[int]
    CONFIG_JSON_FIELD_NUMBER: _ClassVar[int]
    json: str
    config_json: str
    def __init__(self, json: _Optional[str] = ..., config_json: _Optional[str] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("model", "revision", "vocab_size", "context_length", "device", "dtype", "kv_dtype", "kernel", "num_threads", "placement", "local_socket")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    KV_DTYPE_FIELD_NUMBER: _ClassVar[int]
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    NUM_THREADS_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    LOCAL_SOCKET_FIELD_NUMBER: _ClassVar[int]
    model: str
    revision: str
    vocab_size: int
    context_length: int
    device: str
    dtype: str
    kv_dtype: str
    kernel: str
    num_threads: int
    placement: Placement
    local_socket: LocalSocket
    def __init__(self, model: _Optional[str] = ..., revision: _Optional[str] = ..., vocab_size: _Optional[int] = ..., context_length: _Optional[int] = ..., device: _Optional[str] = ..., dtype: _Optional[str] = ..., kv_dtype: _Optional[str] = ..., kernel: _Optional[str] = ..., num_threads: _Optional[int] = ..., placement: _Optional[_Union[Placement, _Mapping]] = ..., local_socket: _Optional[_Union[LocalSocket, _Mapping]] = ...) -> None: ...

class LocalSocket(_message.Message):
    __slots__ = ("name", "secret", "grpc_port")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    GRPC_PORT_FIELD_NUMBER: _ClassVar[int]
    name: str
    secret: bytes
    grpc_port: int
    def __init__(self, name: _Optional[str] = ..., secret: _Optional[bytes] = ..., grpc_port: _Optional[int] = ...) -> None: ...

class Placement(_message.Message):
    __slots__ = ("device_id", "cores", "num_cores", "num_threads")
    DEVICE_ID_FIELD_NUMBER: _ClassVar[int]
    CORES_FIELD_NUMBER: _ClassVar[int]
    NUM_CORES_FIELD_NUMBER: _ClassVar[int]
    NUM_THREADS_FIELD_NUMBER: _ClassVar[int]
    device_id: str
    cores: _containers.RepeatedScalarFieldContainer[int]
    num_cores: int
    num_threads: int
    def __init__(self, device_id: _Optional[str] = ..., cores: _Optional[_Iterable[int]] = ..., num_cores: _Optional[int] = ..., num_threads: _Optional[int] = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RoundRequest(_message.Message):
    __slots__ = ("round_id", "orders", "share")
    ROUND_ID_FIELD_NUMBER: _ClassVar[int]
    ORDERS_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    round_id: int
    orders: _containers.RepeatedCompositeFieldContainer[Order]
    share: float
    def __init__(self, round_id: _Optional[int] = ..., orders: _Optional[_Iterable[_Union[Order, _Mapping]]] = ..., share: _Optional[float] = ...) -> None: ...

class Order(_message.Message):
    __slots__ = ("handle", "opening", "base_length", "new_ids", "depth", "min_confidence", "ahead", "usual_depth", "only_cached")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    OPENING_FIELD_NUMBER: _ClassVar[int]
    BASE_LENGTH_FIELD_NUMBER: _ClassVar[int]
    NEW_IDS_FIELD_NUMBER: _ClassVar[int]
    DEPTH_FIELD_NUMBER: _ClassVar[int]
    MIN_CONFIDENCE_FIELD_NUMBER: _ClassVar[int]
    AHEAD_FIELD_NUMBER: _ClassVar[int]
    USUAL_DEPTH_FIELD_NUMBER: _ClassVar[int]
    ONLY_CACHED_FIELD_NUMBER: _ClassVar[int]
    handle: int
    opening: Opening
    base_length: int
    new_ids: _containers.RepeatedScalarFieldContainer[int]
    depth: int
    min_confidence: float
    ahead: Lookahead
    usual_depth: int
    only_cached: bool
    def __init__(self, handle: _Optional[int] = ..., opening: _Optional[_Union[Opening, _Mapping]] = ..., base_length: _Optional[int] = ..., new_ids: _Optional[_Iterable[int]] = ..., depth: _Optional[int] = ..., min_confidence: _Optional[float] = ..., ahead: _Optional[_Union[Lookahead, _Mapping]] = ..., usual_depth: _Optional[int] = ..., only_cached: _Optional[bool] = ...) -> None: ...

class Lookahead(_message.Message):
    __slots__ = ("num_tokens", "num_branches")
    NUM_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NUM_BRANCHES_FIELD_NUMBER: _ClassVar[int]
    num_tokens: int
    num_branches: int
    def __init__(self, num_tokens: _Optional[int] = ..., num_branches: _Optional[int] = ...) -> None: ...

class Opening(_message.Message):
    __slots__ = ("num_prompt_tokens", "cache_salt", "temperature", "top_k", "top_p", "min_p", "seed", "choice_index", "presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "min_tokens", "stop_token_ids", "grammar")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    NUM_PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    CHOICE_INDEX_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    num_prompt_tokens: int
    cache_salt: str
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    choice_index: int
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    min_tokens: int
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    grammar: str
    def __init__(self, num_prompt_tokens: _Optional[int] = ..., cache_salt: _Optional[str] = ..., temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., seed: _Optional[int] = ..., choice_index: _Optional[int] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., min_tokens: _Optional[int] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., grammar: _Optional[str] = ...) -> None: ...

class RoundReply(_message.Message):
    __slots__ = ("round_id", "guesses", "elapsed_s", "num_steps", "num_caught_up", "catch_up_s")
    ROUND_ID_FIELD_NUMBER: _ClassVar[int]
    GUESSES_FIELD_NUMBER: _ClassVar[int]
    ELAPSED_S_FIELD_NUMBER: _ClassVar[int]
    NUM_STEPS_FIELD_NUMBER: _ClassVar[int]
    NUM_CAUGHT_UP_FIELD_NUMBER: _ClassVar[int]
    CATCH_UP_S_FIELD_NUMBER: _ClassVar[int]
    round_id: int
    guesses: _containers.RepeatedCompositeFieldContainer[Guess]
    elapsed_s: float
    num_steps: int
    num_caught_up: int
    catch_up_s: float
    def __init__(self, round_id: _Optional[int] = ..., guesses: _Optional[_Iterable[_Union[Guess, _Mapping]]] = ..., elapsed_s: _Optional[float] = ..., num_steps: _Optional[int] = ..., num_caught_up: _Optional[int] = ..., catch_up_s: _Optional[float] = ...) -> None: ...

class Guess(_message.Message):
    __slots__ = ("handle", "base_length", "token_ids", "confidences", "num_read", "second_ids", "second_confidences", "is_refused")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    BASE_LENGTH_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    CONFIDENCES_FIELD_NUMBER: _ClassVar[int]
    NUM_READ_FIELD_NUMBER: _ClassVar[int]
    SECOND_IDS_FIELD_NUMBER: _ClassVar[int]
    SECOND_CONFIDENCES_FIELD_NUMBER: _ClassVar[int]
    IS_REFUSED_FIELD_NUMBER: _ClassVar[int]
    handle: int
    base_length: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    confidences: _containers.RepeatedScalarFieldContainer[float]
    num_read: int
    second_ids: _containers.RepeatedScalarFieldContainer[int]
    second_confidences: _containers.RepeatedScalarFieldContainer[float]
    is_refused: bool
    def __init__(self, handle: _Optional[int] = ..., base_length: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., confidences: _Optional[_Iterable[float]] = ..., num_read: _Optional[int] = ..., second_ids: _Optional[_Iterable[int]] = ..., second_confidences: _Optional[_Iterable[float]] = ..., is_refused: _Optional[bool] = ...) -> None: ...

class Push(_message.Message):
    __slots__ = ("growths", "step_s")
    GROWTHS_FIELD_NUMBER: _ClassVar[int]
    STEP_S_FIELD_NUMBER: _ClassVar[int]
    growths: _containers.RepeatedCompositeFieldContainer[Growth]
    step_s: float
    def __init__(self, growths: _Optional[_Iterable[_Union[Growth, _Mapping]]] = ..., step_s: _Optional[float] = ...) -> None: ...

class Growth(_message.Message):
    __slots__ = ("handle", "base_length", "nodes")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    BASE_LENGTH_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    handle: int
    base_length: int
    nodes: _containers.RepeatedCompositeFieldContainer[Node]
    def __init__(self, handle: _Optional[int] = ..., base_length: _Optional[int] = ..., nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ...) -> None: ...

class Node(_message.Message):
    __slots__ = ("path", "token_ids", "confidences")
    PATH_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    CONFIDENCES_FIELD_NUMBER: _ClassVar[int]
    path: _containers.RepeatedScalarFieldContainer[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    confidences: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, path: _Optional[_Iterable[int]] = ..., token_ids: _Optional[_Iterable[int]] = ..., confidences: _Optional[_Iterable[float]] = ...) -> None: ...

class Close(_message.Message):
    __slots__ = ("handle",)
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    handle: int
    def __init__(self, handle: _Optional[int] = ...) -> None: ...
