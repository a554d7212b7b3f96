import shlex

import pytest

from dnnlpy._cli import main


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, and gives its status, output and error output."""

    def cli(command):
        try:
            status = main(shlex.split(command))
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return cli
