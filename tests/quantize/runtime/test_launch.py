import socket
import sys

import onnx
import pytest

from quantize.cli import main
from tests.support import small_cnn

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs the launcher's socket")

EXPORT = ["quantize", "model.onnx", "-o", "out.onnx"]


@pytest.fixture(autouse=True)
def launched(folder, monkeypatch):
    """As under mpiexec, but any attempt to start MPI is an error."""
    onnx.save(small_cnn(), "model.onnx")
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setenv("PMI_SIZE", "2")


@pytest.mark.parametrize("line", ["--help", "train --help", "--version"])
def test_help_needs_no_mpi_and_is_printed_once(monkeypatch, capsys, line):
    for rank in range(2):
        monkeypatch.setenv("PMI_RANK", str(rank))
        with pytest.raises(SystemExit, match="0"):
            main(line.split())
        assert bool(capsys.readouterr().out) == (rank == 0)


def test_a_command_without_the_launchers_socket_runs_alone(folder, monkeypatch, capsys):
    monkeypatch.setenv("PMI_RANK", "1")
    with (folder / "model.onnx").open() as other_file:
        monkeypatch.setenv("PMI_FD", str(other_file.fileno()))
        assert main(EXPORT) == 0
    assert "Wrote" in capsys.readouterr().out


def test_once_mpi_has_ended_only_rank_0_works(folder, monkeypatch, capsys):
    ours, launchers = socket.socketpair()
    monkeypatch.setenv("PMI_FD", str(ours.fileno()))
    monkeypatch.setenv("PMI_RANK", "1")
    with ours:
        assert main(EXPORT) == 2
        launchers.close()
        assert (main(EXPORT), (folder / "out.onnx").exists()) == (0, False)
        monkeypatch.setenv("PMI_RANK", "0")
        assert (main(EXPORT), (folder / "out.onnx").exists()) == (0, True)
    assert capsys.readouterr().err.startswith("warning: rank 0 works alone")
