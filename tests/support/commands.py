import pytest

from claret.session.cli import app


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs a command line in this process and in `tmp_path`. Gives its exit code or message, and what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("gc.set_threshold", lambda _: None)

    def run(line):
        monkeypatch.setattr("sys.argv", ["claret", *(line.split() if isinstance(line, str) else line)])
        monkeypatch.setattr("warnings.formatwarning", None)
        with pytest.raises(SystemExit) as ending:
            app.main()
        return ending.value.code, capsys.readouterr().out

    return run
