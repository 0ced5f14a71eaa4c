import threading
from types import SimpleNamespace

from deployments.cli import terminal


def test_a_long_step_says_how_long_it_has_taken_since_its_kind_of_wait_began(monkeypatch):
    clock, lines, has_reported = SimpleNamespace(now_s=0.0), [], threading.Event()

    def record(line):
        lines.append(line)
        if line.endswith(" s)"):
            has_reported.set()

    monkeypatch.setattr(terminal, "time", SimpleNamespace(monotonic=lambda: clock.now_s))
    monkeypatch.setattr(terminal, "TICK_S", 0.01)
    monkeypatch.setattr(terminal.console, "print", record)
    with terminal.TerminalProgress() as progress:
        for clock.now_s, step in [(0, "Starting Ray"), (5, "Loading a, b"), (9, "Loading b"), (10, "Loading b")]:
            progress.step(step)
        clock.now_s = 9 + terminal.LINE_PERIOD_S
        has_reported.wait()

    assert lines == ["Starting Ray", "Loading a, b", "Loading b", "Loading b (19 s)"]


def test_a_note_is_shown_once_and_a_link_whenever_it_changes(capsys):
    notes = terminal.ReplicaNotes()
    for state, detail in [("connecting", ""), *[("connecting", "refused")] * 2, ("up", ""), ("late", ""), ("up", "")]:
        link = {"state": state, "address": "spare:9100", "detail": detail}
        notes.show_new([{"id": "t", "notes": ["No compiler.\x1b[2J"], "link": link}])
    assert capsys.readouterr().err.splitlines() == [
        "No compiler.\\x1b[2J",
        "Warning: the draft at spare:9100 cannot be reached (refused). Answers come without it until it is back.",
        "The link to the draft at spare:9100 is up.",
    ]
