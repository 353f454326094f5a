"""Each logger is read back with its own library."""

import csv
import json
import socket
import warnings

import pytest
from support import PROJECT, events, outcome, read_lines, rows, small, summary, train

import steadyrl as rl

FINDING = {"code": "stuck", "severity": "warning", "message": "Nothing <b>moves</b>."}


@pytest.fixture(scope="module", autouse=True)
def _nothing_leaves_this_machine(tmp_path_factory):
    home = str(tmp_path_factory.mktemp("wandb"))
    with pytest.MonkeyPatch.context() as patch:
        for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, home)
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        yield


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trained to 256, thrown back to its checkpoint at 128 as a kill would, and resumed to 384."""
    out = tmp_path_factory.mktemp("runs") / "logged"
    patient = {"closing_seconds": 300}
    loggers = [
        "csv",
        {"tensorboard": patient},
        {"wandb": {"project": "poles", "entity": "team", "name": "first", "tags": ["a", "b"], **patient}},
        {"mlflow": {"project": "poles", "name": "first", "tags": {"kind": "test"}, **patient}},
    ]
    evaluation = {"every": 192, "episodes": 2, "video": True, "video_steps": 5}
    config = small("CartPole-v1", loggers=loggers, evaluation=evaluation, checkpoint={"every": 128})
    with rl.Trainer(config, out=out) as trainer:
        trainer.train()
        trainer._session.run.emit("finding", **FINDING)
        trainer.run()
    trainer._session.folder.checkpoints.discard_after(128)
    rl.Trainer.resume(out, {"stop.steps": 384}).run()
    assert not events(out, "logger_failed")
    return out


def returns(run):
    return [(row["steps"], pytest.approx(row["return_mean"])) for row in rows(run) if row["return_mean"] is not None]


def test_loggers_and_video_leave_the_weights_as_they_are(run, tmp_path):
    assert train(small("CartPole-v1", stop={"steps": 384}), tmp_path)["policies"] == summary(run)["policies"]


def test_csv_has_each_row_once_and_the_columns_that_came_late(run):
    with (run / "metrics.csv").open(newline="") as file:
        table = list(csv.DictReader(file))
    assert [(int(row["steps"]), float(row["return_mean"])) for row in table if row["return_mean"]] == returns(run)
    assert [row["steps"] for row in table if row["evaluation.return_mean"]] == ["192", "384"]


def test_tensorboard_has_one_curve_with_config_findings_and_videos(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = EventAccumulator(str(run / "tensorboard")).Reload()
    assert [(it.step, it.value) for it in board.Scalars("return_mean")] == returns(run)
    assert [it.step for it in board.Scalars("evaluation/return_mean")] == [192, 384]
    assert b"env: CartPole-v1" in board.Tensors("config/text_summary")[-1].tensor_proto.string_val[0]
    (finding,) = (it for it in board.Tensors("findings/text_summary") if b"stuck" in it.tensor_proto.string_val[0])
    assert finding.step == 64
    assert b"&lt;b&gt;moves" in finding.tensor_proto.string_val[0]
    assert [(it.step, it.encoded_image_string[:3]) for it in board.Images("video")] == [(192, b"GIF"), (384, b"GIF")]


def test_mlflow_has_one_run_with_config_findings_and_videos(run):
    import mlflow

    client = mlflow.MlflowClient(f"sqlite:///{run.parent / 'mlflow.db'}")
    (logged,) = client.search_runs([client.get_experiment_by_name("poles").experiment_id])
    history = client.get_metric_history(logged.info.run_id, "return_mean")
    assert sorted((it.step, it.value) for it in history) == returns(run)
    assert (logged.info.run_name, logged.info.status, logged.data.tags["kind"]) == ("first", "FINISHED", "test")
    assert logged.data.params["algorithm.minibatch_size"] == "32"
    assert FINDING["message"] in logged.data.tags["finding.stuck"]
    assert len(client.list_artifacts(logged.info.run_id, "videos")) == 2


def wandb_records(path):
    """W&B's log has a header, then 32 KiB blocks of pieces of records, as LevelDB's has."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pieces)
            pieces = b""


def test_wandb_has_one_run_with_steps_as_its_axis(run):
    records = [it for path in sorted(run.glob("wandb/offline-run-*/*.wandb")) for it in wandb_records(path)]
    starts = [it.run for it in records if it.HasField("run")]
    assert len({(it.run_id, it.project, it.entity, it.display_name, tuple(it.tags)) for it in starts}) == 1
    assert (starts[0].project, starts[0].entity, starts[0].display_name, starts[0].tags) == (
        "poles",
        "team",
        "first",
        ["a", "b"],
    )
    assert ("*", "steps") in [(it.metric.glob_name, it.metric.step_metric) for it in records]
    assert ("env", '"CartPole-v1"') in [(it.key, it.value_json) for record in records for it in record.config.update]
    history = [
        {it.key or it.nested_key[0]: json.loads(it.value_json) for it in record.history.item} for record in records
    ]
    assert [(row["steps"], row["return_mean"]) for row in history if "return_mean" in row] == returns(run)
    assert [row["steps"] for row in history if "video" in row] == [192, 384]
    assert any("&lt;b&gt;moves" in path.read_text() for path in run.glob("wandb/offline-run-*/files/media/html/*"))


def test_a_server_that_never_answers_neither_stalls_nor_changes_training(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        logger = {"tracking_uri": f"http://127.0.0.1:{silent.getsockname()[1]}", "closing_seconds": 0.1}
        with rl.Trainer(small("CartPole-v1", loggers={"mlflow": logger}), out=tmp_path / "logged") as trainer:
            silent.settimeout(300)
            connection, _ = silent.accept()  # from here on the logger hangs
            with connection, pytest.warns(RuntimeWarning, match="mlflow logger is behind.*steadyrl resume"):
                trainer.run()
    train(small("CartPole-v1"), tmp_path / "plain")
    assert outcome(tmp_path / "logged") == outcome(tmp_path / "plain")


def test_a_logger_that_was_down_gets_everything_on_a_resume(tmp_path):
    (blocked := tmp_path / "metrics.csv").mkdir()
    with pytest.warns(RuntimeWarning, match="csv logger is behind.*metrics.csv"):
        assert train(small("CartPole-v1", loggers="csv"), tmp_path)["status"] == "finished"
    blocked.rmdir()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is nothing left to do")
        rl.Trainer.resume(tmp_path)
    assert len(blocked.read_text().splitlines()) == 1 + len(read_lines(tmp_path / "metrics.jsonl")) == 5


@pytest.mark.parametrize(
    "written", ["CSV, wandb", ["wandb", "csv"], {"csv": None, "wandb": True, "mlflow": False}, ["csv", {"wandb": {}}]]
)
def test_loggers_may_be_written_in_several_ways(written):
    assert sorted(dict(rl.Config(env="CartPole-v1", loggers=written).loggers)) == ["csv", "wandb"]


@pytest.mark.parametrize(
    ("written", "message"),
    [
        (["tensorbord"], "Did you mean tensorboard"),
        ([{"wandb": {"projet": "a"}}], r"wandb\.projet is not.*mean project"),
        (3, "must name"),
    ],
)
def test_a_mistake_under_loggers_is_named(written, message):
    with pytest.raises(rl.InputError, match=message):
        rl.Config(env="CartPole-v1", loggers=written)


def test_the_ape_x_example_sends_curves_and_a_video_of_pong_to_wandb(tmp_path):
    brief = {
        "num_envs": 2,
        "stop": {"steps": 128},
        "report_every": 64,
        "resources.workers": 0,
        "numerics.compile": False,
    }
    brief |= {"algorithm.learning_starts": 64, "algorithm.replay.capacity": 200, "loggers.wandb.closing_seconds": 300}
    brief |= {"evaluation": {"every": 128, "episodes": 1, "max_episode_steps": 9, "video": True, "video_steps": 9}}
    train(rl.Config(PROJECT / "examples" / "apex-wandb.yaml", brief), tmp_path)
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    keys = {it.key or it.nested_key[0] for record in wandb_records(log) for it in record.history.item}
    assert {"steps", "policies/default/td_error", "evaluation/return_mean", "video"} <= keys


def test_wandb_has_each_row_once_after_its_process_was_killed(tmp_path):
    config = small("CartPole-v1", loggers={"wandb": {"closing_seconds": 300}})
    with rl.Trainer(config, out=tmp_path) as trainer:
        trainer.train()
        (logger,) = (hook for hook in trainer._session.run.hooks if type(hook).__name__ == "Logger")
        worker = logger._submit("catch_up")
        while worker.pending:
            worker.result()
        worker.kill()
        logger._worker = None
        trainer.run()
    records = [it for path in tmp_path.glob("wandb/offline-run-*/*.wandb") for it in wandb_records(path)]
    history = [{it.key or it.nested_key[0]: it.value_json for it in record.history.item} for record in records]
    assert [int(row["steps"]) for row in history if "episodes" in row] == [64, 128, 192, 256]


@pytest.mark.filterwarnings("ignore:There is nothing left to do")
def test_mlflow_names_a_deleted_experiment_and_another_project_gets_the_whole_run(tmp_path):
    import mlflow

    client = mlflow.MlflowClient(f"sqlite:///{tmp_path / 'mlflow.db'}")
    train(small("CartPole-v1", loggers={"mlflow": {"project": "old", "closing_seconds": 300}}), tmp_path / "run")
    client.delete_experiment(client.get_experiment_by_name("old").experiment_id)
    with pytest.warns(RuntimeWarning, match=r"old has been deleted.*loggers\.mlflow\.project"):
        rl.Trainer.resume(tmp_path / "run")
    rl.Trainer.resume(tmp_path / "run", {"loggers.mlflow.project": "new"})
    (logged,) = client.search_runs([client.get_experiment_by_name("new").experiment_id])
    assert len(client.get_metric_history(logged.info.run_id, "episodes")) == 4
