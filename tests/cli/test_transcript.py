"""Which records a full and a brief transcript print, and which the log file keeps."""

import re

import pytest

from detbench import console
from detbench.console import ProgressBar, log, tell, transcript

STAMP = re.compile(r"^\S+ \S+ detbench [A-Z]+: ", re.MULTILINE)


def messages(text):
    assert len(STAMP.findall(text)) == len(text.splitlines())
    return STAMP.sub("", text).splitlines()


@pytest.fixture
def printed(capsys, tmp_path):
    def log_each_kind(*, brief):
        with transcript(brief=brief) as handler:
            log.info("detail")
            log.info("both", extra={"brief": True})
            log.info("long", extra={"brief": "short"})
            handler.path = tmp_path / "log.txt"
            tell("told")
            log.warning("careful")
            log.warning("again", extra={"file_only": True})
        kept = messages(handler.path.read_text())
        assert kept == ["detail", "both", "long", "told", "careful", "again"]
        return capsys.readouterr()

    return log_each_kind


def test_a_brief_transcript_prints_marked_lines_and_warnings(printed):
    assert tuple(printed(brief=True)) == ("both\nshort\ntold\n", "Warning: careful\n")


def test_a_full_transcript_leaves_out_what_is_told(printed):
    out, err = printed(brief=False)
    assert (messages(out), messages(err)) == (["detail", "both", "long"], ["careful"])


@pytest.mark.parametrize(
    ("brief", "seconds", "expected"),
    [(True, 0, "training: 5/20, loss 1.5\n"), (True, 60, ""), (False, 0, "")],
)
def test_piped_progress_is_a_short_line_now_and_then(brief, seconds, expected, capsys, monkeypatch):
    monkeypatch.setattr(console, "_BRIEF_SECONDS", seconds)
    with transcript(brief=brief), ProgressBar("training", 20, done=4) as bar:
        bar.note("loss 1.5")
        bar.advance()
    assert capsys.readouterr().out == expected
