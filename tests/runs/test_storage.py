"""Runs and studies in an object store. Those that need S3 have a real server on loopback."""

import json
import os
import shutil
import signal
import threading
import uuid
import warnings
from pathlib import Path

import fsspec
import pytest
from support import PROJECT, events, off_policy, outcome, same_bits, small, train, wait_for
from support.commands import call
from support.stores import SECRET, MinIO

import steadyrl as rl
from steadyrl import tune
from steadyrl.core.errors import Damaged, InputError, RunError
from steadyrl.runs import storage, store
from steadyrl.runs.folder import RunFolder
from steadyrl.runs.listing import find
from steadyrl.runs.outputs import write_output

pytestmark = pytest.mark.filterwarnings("ignore:.*(was last written by|is not as this machine)")
CARTPOLE = small("CartPole-v1", checkpoint={"every": 64, "keep": 2})


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not shutil.which("minio"):
        pytest.skip("MinIO is not on the path")
    with MinIO(tmp_path_factory.mktemp("minio")) as minio, pytest.MonkeyPatch.context() as patch:
        for name, value in minio.variables.items():
            patch.setenv(name, value)
        yield minio
    fsspec.get_filesystem_class("s3").clear_instance_cache()


@pytest.fixture
def s3(server):
    return f"s3://runs/{uuid.uuid4().hex}/run"


@pytest.fixture
def memory():
    return f"memory://{uuid.uuid4().hex}/run"


@pytest.fixture(autouse=True)
def new_machine(tmp_path, monkeypatch):
    """Calling it moves to an empty disk."""

    def move():
        monkeypatch.setenv("STEADYRL_CACHE", str(disk := tmp_path / uuid.uuid4().hex))
        return disk

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STEADYRL_LEASE_SECONDS", "0.3")
    move()
    return move


def downloaded(url):
    storage.download(url, folder := Path(uuid.uuid4().hex))
    return folder


def stored(url):
    return store.Store(url).manifest()


def write(url, **files):
    lock = storage.writer_lock(url)
    for name, text in files.items():
        (storage.working_path(url) / name).write_text(text)
    return lock


def kill_uploader(lock):
    os.kill(lock._uploader.pid, signal.SIGKILL)


def test_a_run_goes_on_from_s3_on_an_empty_disk_after_a_kill_and_an_outage(server, s3, new_machine):
    config = off_policy("dqn", "CartPole-v1", checkpoint={"every": 64, "keep": 1}, stop={"steps": 64 * 400})
    with rl.Trainer(config, out=s3) as trainer:
        trainer.train()
        server.stop()
        try:
            with pytest.warns(RuntimeWarning, match="cannot be reached.*Training goes on"):
                wait_for(lambda: trainer.save() or events(trainer.out, "upload_failed"))
            trainer.train()
        finally:
            server.start()
        wait_for(lambda: "checkpoints/step-000000000128/state.json" in stored(s3).files)
        kill_uploader(lock := trainer._session.folder._lock)
        lock._end()  # as a kill would leave it: with the lease held

    new_machine()
    with pytest.warns(RuntimeWarning, match="Waiting up to 0.3 s"):
        resumed = rl.Trainer.resume(s3, {"stop.steps": 256})
    assert resumed.steps == 128
    resumed.run()
    train(config | {"stop": {"steps": 256}}, "unbroken")
    assert outcome(downloaded(s3)) == outcome(Path("unbroken"))

    fs, root = fsspec.url_to_fs(s3)
    fs.invalidate_cache()
    keys = {path.removeprefix(f"{root}/") for path in fs.find(root)}
    used = {part.key for parts in stored(s3).files.values() for part in parts}
    assert sorted(key.rpartition("/")[2][-4:] for key in keys - used) == ["beat", "json", "json"]
    assert not any(SECRET.encode() in fs.cat_file(f"{root}/{key}") for key in keys)


def test_a_second_job_is_refused_and_one_that_lost_the_run_overwrites_nothing(s3, new_machine, monkeypatch):
    monkeypatch.setenv("STEADYRL_LEASE_SECONDS", "1.5")
    first = write(s3, file="first")
    kill_uploader(first)  # another takes its place
    first.upload()
    wait_for(lambda: stored(s3).files)
    disk = Path(os.environ["STEADYRL_CACHE"])
    new_machine()
    with pytest.raises(InputError, match=f"is being written by process {os.getpid()}"):
        storage.writer_lock(s3)

    os.kill(paused := first._uploader.pid, signal.SIGSTOP)
    try:
        second = write(s3, file="second")
        for number in range(2):  # until the manifest that the first would write next has been pruned
            (storage.working_path(s3) / "count").write_text(str(number) * (number + 1))
            earlier = stored(s3).number
            second.upload()
            wait_for(lambda: stored(s3).number > earlier)  # noqa: B023
        second.release()
    finally:
        os.kill(paused, signal.SIGCONT)
    next(disk.glob("stores/writing/*/run/file")).write_text("late")
    with pytest.raises(RunError, match="taken over by process"):
        first.release()
    assert (downloaded(s3) / "file").read_text() == "second"


def test_of_two_commits_on_one_manifest_only_the_first_counts_even_once_it_is_pruned(s3):
    place = store.Store(s3)
    first, second = (store.Writer(copy_id=it, epoch=1, name=it, lease_seconds=1) for it in "ab")
    newest = place.commit(store.Manifest(), first, {})
    assert place.commit(store.Manifest(), second, {}).writer == first
    for _ in range(3):
        newest = place.commit(newest, first, {})
    place.prune(newest, [])
    assert len(place.names("manifests")) == 2
    assert place.commit(store.Manifest(), second, {}).writer == first


def test_wrong_credentials_or_a_missing_bucket_are_refused_without_showing_the_key(server, monkeypatch):
    with pytest.raises(InputError, match="bucket"):
        storage.writer_lock("s3://absent/run")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret-0123456789")
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    result = call("eval", "s3://runs/any")
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    assert (result.returncode, "credentials" in result.stderr, "wrong-secret" in result.stderr) == (2, True, False)


@pytest.mark.parametrize(
    "url", ["sftp://me:hunter2@127.0.0.1/run", "memory://runs/a?sig=hunter2", "https://hunter2@127.0.0.1:1/a"]
)
def test_a_url_with_a_password_is_refused_and_not_shown(url):
    for arguments in (["train", "CartPole-v1", "--out", url], ["eval", url], ["resume", url], ["report", url]):
        result = call(*arguments)
        assert result.returncode == 2
        assert "holds a password" in result.stderr
        assert "hunter2" not in result.stderr + result.stdout


def test_everything_that_takes_a_run_takes_its_url(memory, new_machine):
    config = CARTPOLE | {"evaluation": {"every": 128, "episodes": 1}}
    train(config, memory), train(config, "local")
    new_machine()
    for checkpoint in ("last", "best", 192):
        ours, theirs = (rl.load_policy(it, checkpoint=checkpoint).state_dict() for it in (memory, "local"))
        assert same_bits(ours, theirs)
        assert bool(list(Path().glob("*/stores/reading/*/run/checkpoints"))) == (checkpoint == 192)
    assert same_bits(rl.load_policy(f"{memory}/policy/").state_dict(), rl.load_policy("local").state_dict())
    assert rl.evaluate(Path(memory), episodes=2) == rl.evaluate("local", episodes=2)
    with (
        rl.Trainer(CARTPOLE | {"initial_weights": f"{memory}@192"}) as ours,
        rl.Trainer(CARTPOLE | {"initial_weights": "local@192"}) as theirs,
    ):
        assert same_bits(ours.weights(), theirs.weights())
    assert rl.Config(f"{memory}/config.yaml").seed == rl.Config("local/config.yaml").seed
    parent = memory.removesuffix("/run")
    for arguments in (["doctor", memory], ["report", parent], ["export", memory, "--state-dict", f"{parent}/w"]):
        assert call(*arguments).returncode == 0
    assert Path("report.html").is_file()
    with rl.Trainer(CARTPOLE | {"initial_weights": f"{parent}/w"}) as ours:
        assert same_bits(ours.weights(), {name: rl.load_policy("local").state_dict()[name] for name in ours.weights()})

    for arguments, message in {
        ("train", "CartPole-v1", "--out", memory): f"{memory} already holds a run",
        ("resume", f"{parent}/rum"): "Did you mean run?",
        ("eval", parent): f"such as {memory}",
        ("resume", f"{memory}/policy"): f"Give the run's folder: {memory}\n",
        ("set", memory, "lr=0"): "not training on this machine",
        ("eval", "nosuch://a/b"): "Protocol not known",
    }.items():
        result = call(*arguments)
        assert (result.returncode, message in result.stderr) == (2, True), result.stderr
    assert not list(Path().glob("*:"))
    with pytest.raises(InputError, match="is not empty"):
        storage.download(memory, "local")


def test_a_run_that_was_copied_into_a_store_file_by_file_is_read_and_resumed(memory):
    train(CARTPOLE | {"stop": {"steps": 128}}, "local")
    fsspec.filesystem("memory").put("local/", memory, recursive=True)
    assert same_bits(rl.load_policy(memory).state_dict(), rl.load_policy("local").state_dict())
    for run in (memory, "local"):
        rl.Trainer.resume(run, {"stop.steps": 192}).run()
    assert outcome(downloaded(memory)) == outcome(Path("local"))


def test_resuming_the_working_copy_reaches_the_store_and_what_was_not_sent_is_kept(memory):
    with rl.Trainer(CARTPOLE, out=memory) as trainer:
        trainer.train()
        wait_for(lambda: "policy/state.json" in stored(memory).files)
        trainer._session.folder._lock.upload = lambda: None
        trainer.train()
        trainer._session.folder._lock._end()
    assert RunFolder.open(memory).checkpoints.steps() == [64]
    with rl.Trainer.resume(trainer.out) as resumed:
        assert resumed.steps == 128
    assert RunFolder.open(memory).checkpoints.steps() == [64, 128]


@pytest.mark.parametrize("fate", ["emptied", "thinned", "emptied after a kill", "an old image"])
def test_a_working_copy_that_has_lost_something_does_not_replace_the_store(memory, fate):
    copy = storage.working_path(memory)
    write(memory, log="old").release()
    shutil.copytree(copy, "image")
    (copy / "inner").mkdir()
    write(memory, **{"log": "new", "inner/file": "kept"}).release()
    (copy / "inner/file").unlink()
    if fate.startswith("emptied"):
        (copy / "log").unlink()
    if fate == "emptied after a kill":
        (copy / ".all-sent").unlink()
    if fate == "an old image":
        (copy / "inner/file").write_text("old")
        shutil.copytree("image", copy, dirs_exist_ok=True)
    assert "log" in storage.stored_files(memory)
    write(memory).release()
    assert [(downloaded(memory) / name).read_text() for name in ("log", "inner/file")] == ["new", "kept"]


def test_a_cache_that_is_cleared_during_training_leaves_the_stored_run_whole(memory):
    trainer = rl.Trainer(CARTPOLE, out=memory)
    trainer.train()
    wait_for(lambda: "policy/state.json" in stored(memory).files)
    shutil.rmtree(os.environ["STEADYRL_CACHE"], ignore_errors=True)
    with pytest.raises(RunError, match="was deleted"):
        trainer.run()
    with rl.Trainer.resume(memory) as resumed:
        assert resumed.steps == 64


def test_a_job_that_ends_in_an_outage_waits_for_the_store(memory, monkeypatch):
    lock, is_back, put = write(memory, file="last"), threading.Event(), store.Store.put

    def failing(*arguments, **options):
        if not is_back.is_set():
            raise ConnectionError("down")
        put(*arguments, **options)

    monkeypatch.setattr(store.Store, "put", failing)
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: "Waiting for it" in str(message) and is_back.set()
        lock.release()
    assert is_back.is_set()
    assert (downloaded(memory) / "file").read_text() == "last"


def test_a_file_that_is_written_to_a_url_destroys_nothing(s3):
    write(s3, **{"run.json": "{}", "own": "own"}).release()
    write_output(weights := f"{s3}/weights.pt", b"\0first")
    with pytest.warns(RuntimeWarning, match="kept as weights.earlier-1.pt"):
        write_output(weights, "text")
    write_output(weights, "other text")
    place = store.Store(s3)
    assert {name: place.get(name) for name in place.names() if "weights" in name} == {
        "weights.earlier-1.pt": b"\0first",
        "weights.pt": b"other text",
    }
    store.Store(copied := f"{s3}-copied").put("run.json", b"{}")
    for url, problem in {s3: "is a folder", f"{s3}/own": "is among", f"{copied}/run.json": "is among"}.items():
        with pytest.raises(InputError, match=problem):
            write_output(url, "report")


def test_a_run_does_not_start_on_top_of_a_study_or_of_a_folder_of_runs(memory):
    write(memory, **{"study.json": "{}"}).release()
    parent = memory.removesuffix("/run")
    for place, problem in {memory: "holds a study", downloaded(memory): "holds a study", parent: "holds runs"}.items():
        with pytest.raises(InputError, match=problem):
            RunFolder.create(place)
    RunFolder.create(f"{parent}/another").close()


def test_a_name_may_be_long_or_in_any_script_and_follow_two_slashes(memory):
    for name in ("実験" * 20, "実験" * 50):
        write(f"{memory}//{name}", file=name).release()
        assert (storage.local_path(f"{memory}/{name}") / "file").read_text() == name
    assert storage.working_path(f"{memory}/é").name == "é"


def test_a_stores_objects_on_a_disk_are_told_from_a_run(tmp_path):
    RunFolder.create(f"file://{tmp_path}/synced").close()
    with pytest.raises(InputError, match="Give it as file://") as error:
        RunFolder.open("synced")
    RunFolder.open(url := str(error.value).rpartition(" as ")[2])
    with pytest.raises(InputError, match=r"run\.json/inner cannot be written"):
        storage.download(url, downloaded(url) / "run.json/inner")


def test_a_report_does_not_call_a_run_killed_that_trains_on_another_machine(memory, new_machine):
    with rl.Trainer(CARTPOLE, out=memory) as trainer:
        trainer.train()
        wait_for(lambda: "policy/state.json" in stored(memory).files)
        new_machine()
        assert find(memory)[0].status == "running or killed"


def test_only_the_last_part_of_a_log_is_sent_again(memory, monkeypatch):
    monkeypatch.setattr(store, "PART_BYTES", 4)
    write(memory, log="aaaabbbbc").release()
    before = stored(memory).files["log"]
    write(memory, log="aaaabbbbccccd").release()
    after = stored(memory).files["log"]
    assert (after[:2], len(after)) == (before[:2], 4)
    assert (downloaded(memory) / "log").read_text() == "aaaabbbbccccd"


def test_a_damaged_object_or_a_name_that_leads_outside_is_refused(memory):
    write(memory, file="whole").release()
    place, manifest = store.Store(memory), stored(memory)
    place.put(manifest.files["file"][0].key, b"wholf")
    with pytest.raises(Damaged, match="does not match its checksum"):
        downloaded(memory)
    for name in ("../outside", "/outside", ".writer"):
        manifest = place.commit(manifest, manifest.writer, {name: []})
        with pytest.raises(Damaged, match="which no run has"):
            storage.local_path(memory)


def test_code_is_not_trusted_for_having_been_downloaded(memory, new_machine, monkeypatch, tmp_path):
    (tmp_path / "theirs").mkdir()
    (file := tmp_path / "theirs/env.py").write_text("import gymnasium\nmake = lambda: gymnasium.make('CartPole-v1')\n")
    train(small(f"{file}:make", stop={"steps": 64}), memory)
    monkeypatch.setattr("steadyrl.runs.trust._trained_with", set())
    monkeypatch.setenv("XDG_DATA_HOME", str(new_machine()))
    file.unlink()
    # Nor may one downloaded folder vouch for another.
    copy = next(storage.local_path(memory).glob("code/*/env.py"))
    write(other := f"{memory}-other", **{"env.py": copy.read_text()}).release()
    lock, origins = write(memory), {"files": {"env.py": str(storage.local_path(other) / "env.py")}}
    next(storage.working_path(memory).glob("code/*/origins.json")).write_text(json.dumps(origins))
    lock.release()
    for arguments in (["eval", memory], ["resume", memory], ["train", f"{memory}/config.yaml"]):
        assert "--trust-code" in call(*arguments).stderr
    assert call("eval", memory, "--episodes", 1, "--trust-code").returncode == 0


def test_a_repeated_job_may_have_its_files_in_another_folder(memory, new_machine, monkeypatch):
    Path("job-1").mkdir()
    Path("job-1/env.py").write_text("import gymnasium\nmake = lambda: gymnasium.make('CartPole-v1')\n")
    train(small("job-1/env.py:make", stop={"steps": 64}), memory)
    monkeypatch.setattr("steadyrl.runs.trust._trained_with", set())
    monkeypatch.setenv("XDG_DATA_HOME", str(new_machine()))
    Path("job-1").rename("job-2")
    summary = train(small("job-2/env.py:make", stop={"steps": 128}), memory, resume=True)
    assert (summary["steps"], summary["exact"]) == (128, True)


def _square(config):
    start = tune.get_checkpoint() or 0
    tune.report({"score": config["x"] ** 2 + start}, checkpoint=start + 1)


def test_a_study_goes_on_from_its_store(memory, new_machine):
    options = {"config": {"x": tune.uniform(0, 1)}, "metric": "score"}
    tune.run(_square, out=memory, num_samples=2, **options)
    new_machine()
    tune.run(_square, out=memory, num_samples=3, **options)
    new_machine()
    ours, local = tune.load(memory), tune.run(_square, num_samples=3, **options)
    assert [(it.result, it.starts) for it in ours.trials] == [(it.result, 1) for it in local.trials]
    assert ours.checkpoint(ours.best) == 1


def test_a_study_of_a_config_keeps_its_runs_in_its_store(memory, new_machine):
    config = small("CartPole-v1", stop={"steps": 64}, seed=tune.grid_search([1, 2]))
    study = tune.run(config, out=memory, metric="steps")
    new_machine()
    ours, theirs = (rl.load_policy(it).state_dict() for it in (f"{memory}/trials/00001", study.trials[1].folder))
    assert same_bits(ours, theirs)
    assert rl.Config(f"{memory}/best.yaml").seed == study.best.config["seed"]
    assert "is a part of a study" in call("resume", f"{memory}/trials/00001").stderr


def test_the_pages_example_runs(server):
    page = (PROJECT / "docs/storage.md").read_text()
    exec(page.split("```python\n")[1].split("```")[0].replace("s3://bucket/", "s3://runs/"), {})
