"""The link's gRPC settings, for both ends: limits, keep-alive, the token and TLS."""

import hmac
import re
from dataclasses import dataclass
from pathlib import Path

import grpc

from specdec_core.errors import ConfigError

# Covers the meaning of the messages and the sampling noise.
PROTOCOL_VERSION = 2
# gRPC's own 4 MB would break the stream when a full batch of long prompts is opened after a reconnection.
MAX_MESSAGE_BYTES = 128 * 2**20
MAX_REPLY_BYTES = 16 * 2**20  # a draft sends only guesses
MAX_STREAMS = 4  # on one connection. A target opens one at a time
# A peer that vanishes without closing its socket is dropped after two of these, and its sequences are freed.
KEEPALIVE_MS = 10_000
# How far and how widely a draft runs ahead of one sequence, whatever is asked. They bound the guesses at both ends.
MAX_TOKENS_AHEAD = 64
MAX_BRANCHES = 16
# Messages that either end lets pile up for the other. Past this, a target gathers its commits into one, and a draft
# drops its pushes and reads no more orders.
MAX_BACKLOG = 64

_BOTH_ENDS = [
    ("grpc.keepalive_time_ms", KEEPALIVE_MS),
    ("grpc.keepalive_timeout_ms", KEEPALIVE_MS),
    ("grpc.http2.ping_timeout_ms", KEEPALIVE_MS),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]
SERVER_OPTIONS = [
    *_BOTH_ENDS,
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),  # a stream is read only once its token is checked
    ("grpc.max_concurrent_streams", MAX_STREAMS),
    # By default a server hangs up on a client that pings more than once in five minutes.
    ("grpc.http2.min_ping_interval_without_data_ms", KEEPALIVE_MS // 2),
    ("grpc.so_reuseport", 0),  # or a taken port would be shared silently
]
CLIENT_OPTIONS = [
    *_BOTH_ENDS,
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_REPLY_BYTES),
    ("grpc.enable_http_proxy", 0),  # a proxy meant for the model hub must not see the token
    # By default a draft that was down for long, or has moved, would be found again only after minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 2000),
    ("grpc.use_local_subchannel_pool", 1),
]


@dataclass(frozen=True, kw_only=True)
class LinkTls:
    """PEM files. The draft needs the certificate and its key; the target trusts `ca_file`, or else the certificate."""

    cert_file: str | None = None
    key_file: str | None = None
    ca_file: str | None = None
    server_name: str | None = None  # the name in the certificate, if the draft is reached by another or by address

    def server_credentials(self) -> grpc.ServerCredentials:
        if not self.cert_file or not self.key_file:
            raise ConfigError("a draft server with TLS needs a certificate file and a key file")
        return grpc.ssl_server_credentials([(_read(self.key_file), _read(self.cert_file))])

    def channel_credentials(self) -> grpc.ChannelCredentials:
        trusted = self.ca_file or self.cert_file
        return grpc.ssl_channel_credentials(_read(trusted) if trusted else None)


def open_channel(address: str, tls: LinkTls | None) -> grpc.Channel:
    if tls is None:
        return grpc.insecure_channel(address, CLIENT_OPTIONS)
    name = [("grpc.ssl_target_name_override", tls.server_name)] if tls.server_name else []
    return grpc.secure_channel(address, tls.channel_credentials(), [*CLIENT_OPTIONS, *name])


def authorization(token: str) -> tuple[str, str]:
    """The metadata entry that carries the token."""
    if not re.fullmatch(r"[!-~]+", token):
        raise ConfigError("the draft link needs a token (SPECDEC_LINK_TOKEN) of ASCII characters without spaces")
    return "authorization", f"Bearer {token}"


def is_authorized(context: grpc.aio.ServicerContext, expected: tuple[str, str]) -> bool:
    key, value = expected
    given = dict(iter(context.invocation_metadata() or ())).get(key, "")
    return hmac.compare_digest(str(given).encode(), value.encode())


def _read(path: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read the link's TLS file {path}: {error.strerror}") from None
