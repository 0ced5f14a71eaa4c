"""The output file. It is also the only record of a run, so a run that is killed at any point can go on from it."""

import fcntl
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from deployments.batch.requests import ID_PREFIX, BadLine, BatchRequest, Line
from deployments.batch.target import BatchTarget
from specdec_core.errors import ConfigError

_LINE_START = f'{{"id": "{ID_PREFIX}'.encode()


class OutputFile:
    """Lines are added as they finish, and put in the input's order at the start and at the end of a run.

    Only the user can read the file. An earlier run's answers are kept.
    Its error lines are not, since their causes may have been put right.
    """

    def __init__(self, path: Path, lines: Sequence[Line], target: BatchTarget) -> None:
        self._path = path
        self._target = target
        self._ids = [line.id for line in lines]
        self._offsets: dict[str, int] = {}  # by id
        self._locks = ExitStack()
        self.failures: dict[int, str] = {}  # by line number

    def __enter__(self) -> "OutputFile":
        with self._as_config_errors(), ExitStack() as on_failure:
            on_failure.push(self._locks)
            self._real_path = self._path.expanduser().resolve()
            if self._real_path.exists() and not self._real_path.is_file():
                raise ConfigError(f"{self._path}: --out should be a plain file")
            self._file = self._lock(self._real_path)
            self._find_answers()
            self.put_in_order()
            on_failure.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._as_config_errors():
            self._locks.close()

    def __len__(self) -> int:
        return len(self._offsets)

    def __contains__(self, line: Line) -> bool:
        return line.id in self._offsets

    def add_response(
        self, request: BatchRequest, status_code: int, request_id: str | None, body: dict[str, Any]
    ) -> None:
        response = {"status_code": status_code, "request_id": request_id or request.id, "body": body}
        self._add(request, response=response, error=None, target=self._target.record())
        if status_code != 200:
            self.failures[request.number] = body["error"]["message"]

    def add_bad_line(self, line: BadLine) -> None:
        error = {"code": line.code, "message": f"line {line.number}: {line.problem}", "line": line.number}
        self._add(line, response=None, error=error)
        self.failures[line.number] = line.problem

    def put_in_order(self) -> None:
        with self._as_config_errors():
            scratch = self._real_path.with_name(f".{self._real_path.name}.tmp")
            ordered, offsets = self._lock(scratch), {}
            ordered.truncate(0)
            ordered.seek(0)
            for line_id in filter(self._offsets.__contains__, self._ids):
                self._file.seek(self._offsets[line_id])
                offsets[line_id] = ordered.tell()
                ordered.write(self._file.readline().rstrip() + b"\n")
            ordered.flush()
            os.fsync(ordered.fileno())
            scratch.replace(self._real_path)
            self._file, self._offsets = ordered, offsets

    def _add(self, line: Line, **fields: Any) -> None:
        with self._as_config_errors():
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(json.dumps({"id": line.id, "custom_id": line.custom_id, **fields}).encode() + b"\n")
            self._file.flush()
            self._offsets[line.id] = offset

    def _find_answers(self) -> None:
        known, end = set(self._ids), self._file.seek(0)
        for number, text in enumerate(self._file, 1):
            offset, end = end, end + len(text)
            match _parse(text):
                case {"id": str(line_id), "response": {"status_code": 200}} as answer if line_id in known:
                    if difference := self._target.difference_from(answer):
                        problem = f"was answered by another target: {difference}"
                        raise ConfigError(f"{self._path}:{number}: {problem}; choose another --out")
                    self._offsets[line_id] = offset
                case {"id": str(), "custom_id": custom_id, "response": {"status_code": 200}}:
                    problem = f"answers a request that the input does not hold, or holds changed ({custom_id!r})"
                    raise ConfigError(f"{self._path}:{number}: {problem}; delete that line, or choose another --out")
                case {"id": str(), "custom_id": _, "response": _, "error": _}:
                    pass
                case None if _LINE_START.startswith(text.strip()[: len(_LINE_START)]):
                    pass  # a kill cut it short
                case _:
                    raise ConfigError(f"{self._path}:{number}: is not a batch's output; choose another --out")

    def _lock(self, path: Path) -> BinaryIO:
        """Open and lock a file. The lock is held even after it is replaced, since another run may have opened it."""
        file = self._locks.enter_context(open(path, "a+b", opener=_open_private))  # noqa: SIM115
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"{self._path}: another run is writing to it") from None
        return file

    @contextmanager
    def _as_config_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigError(f"{self._path}: {error.strerror}") from None


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _parse(text: bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
