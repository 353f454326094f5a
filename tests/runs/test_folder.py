import os
import subprocess
import sys

import pytest

from steadyrl.core.documents import Document
from steadyrl.core.errors import InputError
from steadyrl.runs.folder import RunFolder


def test_a_moved_run_reads_back(tmp_path):
    run = RunFolder.create(tmp_path / "new" / "a")
    run.write_config({"lr": 1e-5})
    run.write_summary({"return_mean": float("nan")})
    run.metrics.append({"steps": 1})
    run.checkpoints.save(1, "state", keep=1)
    run.close()
    moved = RunFolder.open(run.path.rename(tmp_path / "b"), write=False)
    assert Document.read(moved.config_path).data == {"lr": 1e-5}
    assert (moved.read_summary(), moved.metrics.read()) == ({"return_mean": None}, [{"steps": 1}])
    assert moved.checkpoints.load(1) == "state"


def test_a_log_survives_a_torn_row_and_is_cut_back(tmp_path):
    log = RunFolder(tmp_path).metrics
    log.append({"steps": 1})
    size = log.size
    with log.path.open("a") as file:
        file.write('{"ste')
    assert log.read() == [{"steps": 1}]
    log.append({"steps": 2})
    log.truncate(10_000)
    assert log.read() == [{"steps": 1}, {"steps": 2}]
    log.truncate(size)
    assert log.read() == [{"steps": 1}]


def test_create_overwrites_nothing(tmp_path):
    RunFolder.create(tmp_path / "run").close()
    (tmp_path / "config.yaml").write_text("mine")
    for name, message in [("run", "--resume"), ("config.yaml", "is a file"), (".", "has config.yaml")]:
        with pytest.raises(InputError, match=message):
            RunFolder.create(tmp_path / name)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.yaml", "run"]
    assert not RunFolder.open(tmp_path / "run").is_being_written()


def test_open_explains_what_is_no_run(tmp_path):
    run = RunFolder.create(tmp_path / "lander")
    run.write_config({})
    run.close()
    for name, message in [("lnder", "Did you mean lander"), (".", "holds some"), ("lander/config.yaml", "a part of")]:
        with pytest.raises(InputError, match=message):
            RunFolder.open(tmp_path / name)
    (run.path / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="version 99"):
        RunFolder.open(run.path)


def test_one_process_cannot_write_a_run_twice(tmp_path):
    run = RunFolder.create(tmp_path)
    assert RunFolder.open(tmp_path).is_being_written()
    with pytest.raises(InputError, match="being written"):
        RunFolder.open(tmp_path, write=True)
    run.close()
    RunFolder.open(tmp_path, write=True).close()


WRITER = """
import os, sys
from steadyrl.runs.folder import RunFolder
run = RunFolder.create(sys.argv[1])
if os.fork() == 0:
    run.close()
    os._exit(0)
os.wait()
if os.fork() == 0:
    print("ready", flush=True)
sys.stdin.read()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_lock_names_its_holder_and_ends_with_it_whatever_its_children_do(tmp_path):
    command = [sys.executable, "-c", WRITER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline() == b"ready\n"
        with pytest.raises(InputError, match=f"process {writer.pid} on"):
            RunFolder.open(tmp_path, write=True)
        writer.kill()
        writer.wait()
        assert not RunFolder.open(tmp_path).is_being_written()
        RunFolder.open(tmp_path, write=True).close()
