"""Runs `specdec` as a user does, and keeps track of every process that it starts."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

SPECDEC = str(Path(sys.executable).with_name("specdec"))


class Command:
    def __init__(self, process, stderr_path):
        self.process = process
        self.descendants = set()
        self._stderr_path = stderr_path

    @property
    def stderr(self):
        return self._stderr_path.read_text()

    def wait_until(self, condition):
        while True:
            has_ended = self.process.poll() is not None
            with suppress(psutil.NoSuchProcess):
                self.descendants.update(self.process.children(recursive=True))
            if result := condition():
                return result
            assert not has_ended, self.stderr
            time.sleep(0.05)

    def wait_for(self, pattern):
        return self.wait_until(lambda: re.search(pattern, self.stderr))

    def stop(self, signal_number):
        """Signal it as a terminal does, with its whole group, and return its exit status."""
        os.killpg(self.process.pid, signal_number)
        self.wait_until(lambda: self.process.poll() is not None)
        return self.process.returncode

    def kill(self):
        """End it and all that it started."""
        self.wait_until(lambda: True)
        for leftover in [self.process, *self.survivors()]:
            with suppress(psutil.NoSuchProcess):
                leftover.kill()
        self.process.communicate()

    def survivors(self):
        alive = []
        for process in self.descendants:
            with suppress(psutil.NoSuchProcess):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive


@contextmanager
def running(folder, *arguments, env=None):
    stderr_path = folder / f"{arguments[0]}.stderr"
    with stderr_path.open("w") as stderr:
        process = psutil.Popen(
            [SPECDEC, *arguments], stdout=subprocess.PIPE, stderr=stderr, text=True, env=env, start_new_session=True
        )
    command = Command(process, stderr_path)
    try:
        yield command
    finally:
        command.kill()


def run(*arguments, **options):
    return subprocess.run([SPECDEC, *arguments], capture_output=True, text=True, **options)
