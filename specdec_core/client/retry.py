"""Decides whether a call that failed is made again, and after what pause."""

import time

import grpc

from specdec_core.frontend.wire import OWN_FAILURE

PAUSES_S = (0, 0.25, 0.5, 1, 2, 4, 8, 16)  # before each new turn through the addresses, until a reply comes


class Retry:
    """The failures and the deadline of one request."""

    def __init__(self, num_addresses: int, timeout_s: float | None) -> None:
        self.is_admitted = False  # whether a gateway has taken the request
        self.num_failures = 0  # since the last new reply
        self._num_addresses = num_addresses
        self._deadline_s = None if timeout_s is None else time.monotonic() + timeout_s

    @property
    def left_s(self) -> float | None:
        return None if self._deadline_s is None else max(0.0, self._deadline_s - time.monotonic())

    def has_other_address(self, error: grpc.RpcError) -> bool:
        """Count the failure, and say whether it is the gateway's and another is yet to be tried."""
        self.num_failures += 1
        is_down = error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.INTERNAL) and not _is_own(error)
        return is_down and self.num_failures < self._num_addresses

    def pause_s_after(self, error: grpc.RpcError) -> float:
        """How long to wait before the next call. Raises the error if none is worth making."""
        turn, place = divmod(self.num_failures, self._num_addresses)
        may_pass = self._may_pass(error)
        if not (self.has_other_address(error) or may_pass) or turn == len(PAUSES_S):
            raise error
        pause_s, left_s = 0 if place else PAUSES_S[turn], self.left_s
        return pause_s if left_s is None else min(pause_s, left_s)

    def _may_pass(self, error: grpc.RpcError) -> bool:
        """A wrong address and a full queue fail at once. But a request that had a place waits for another."""
        if _is_own(error):
            return False
        match error.code():
            case grpc.StatusCode.INTERNAL:  # the gateway died with the request in hand
                self.is_admitted = True
                return True
            case grpc.StatusCode.UNAVAILABLE:
                return self.is_admitted
            case grpc.StatusCode.RESOURCE_EXHAUSTED:
                return self.is_admitted and self.num_failures > 0
        return False


def _is_own(error: grpc.RpcError) -> bool:
    """Whether the service itself gave this failure, as it would again."""
    return (error.details() or "").startswith(OWN_FAILURE)
