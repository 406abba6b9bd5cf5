import sys

import pytest

from stepwell.cli.main import main


@pytest.fixture
def data_cache(monkeypatch, tmp_path_factory):
    """Keeps tokens and unpacked files out of the user's own cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", folder)
    return folder / "stepwell"


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs the command in this process, in a new folder. Gives its exit code, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["stepwell", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_:
            main()
        return exit_.value.code, *capsys.readouterr()

    return run
