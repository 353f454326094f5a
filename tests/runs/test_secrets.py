"""Secrets stay in the run's own config, and reach nothing that is made to be shared."""

import base64
import gzip
import re
import shutil

import pytest
from support import small, train
from support.commands import call
from support.envs import Walk

import steadyrl as rl
from steadyrl import tune
from steadyrl.core.secrets import Secrets

SECRET = "hunter2hunter"


@pytest.mark.parametrize(
    "config",
    [
        {"password": SECRET},
        {"db": {"apiKey": SECRET}},
        {"AWS_SECRET_ACCESS_KEY": SECRET},
        {"credentials": {"$tuple": ["me", SECRET]}},
        {"simulator_key": SECRET},
        {"headers": {"Authorization": f"Bearer {SECRET}"}},
        {"headers": [["X-Api-Key", SECRET]]},
        {"url": f"postgres://me:{SECRET}@db/x"},
        {"url": f"https://{SECRET}@host/repo"},
        {"url": f"https://host/feed?a=1&access_token={SECRET}&b=2"},
        {"connection": f"Server=a;Password={SECRET};"},
        {"json": f'{{"token": "{SECRET}"}}'},
        {"command": ["sim", "--token", SECRET]},
        {"command": ["sim", f"--password={SECRET}"]},
        {"command": ["sh", "-c", f"sim --api-key {SECRET} --fast"]},
        {"token": SECRET, "note": f"log in with {SECRET}"},
    ],
    ids=repr,
)
def test_a_secret_is_found_by_its_name_or_its_form(config):
    secrets = Secrets(config)
    assert SECRET not in repr(secrets.hidden(config)) + secrets.scrubbed(f"The server refused {SECRET}.")


def test_ordinary_settings_are_left_as_they_are():
    config = {"max_tokens": 5, "pad_token": "<pad>", "tokenizer": "gpt2", "obs_key": "pixels", "key_color": "red"}
    config |= {"url": "http://host:80/a@b?x=1", "author": "me", "use_password": False, "passengers": "many"}
    config |= {"env": "code/0a1b2c3d/env.py:make", "command": ["sim", "--level", "3"], "keys": ["a", "b"]}
    assert Secrets(config).hidden(config) == config


def test_a_secret_from_the_environment_is_hidden_under_any_name(monkeypatch):
    monkeypatch.setenv("BROKER_TOKEN", SECRET)
    assert Secrets().hidden({"login": SECRET}) == {"login": "<hidden>"}


def data_of(report):
    return gzip.decompress(base64.b64decode(min(re.findall(r"H4sI[\w+/=]{200,}", report.html), key=len))).decode()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_neither_the_first_nor_a_later_secret_is_shared(tmp_path, monkeypatch):
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setattr("sys.argv", ["train.py", f"env_config.token=first-{SECRET}"])

    class Talkative:
        def on_report(self, run, row):
            if run.steps == 64:
                run._run.emit("note", f"Connected with first-{SECRET}.")

    def make(token, level):
        return Walk()

    patient = {"closing_seconds": 300}
    store = {"tracking_uri": f"sqlite:///{tmp_path / 'mlflow.db'}"}
    monkeypatch.chdir(tmp_path)
    config = small(make, env_config={"token": f"first-{SECRET}", "level": "alpine"}, callbacks=[Talkative])
    train(config | {"stop": {"steps": 64}}, run := tmp_path / "run")
    first = shutil.copytree(run, tmp_path / "first")
    loggers = {"tensorboard": patient, "mlflow": patient | store, "wandb": patient | {"mode": "offline"}}
    later = {"env_config.token": f"second-{SECRET}", "stop.steps": 128, "loggers": loggers, "callbacks": [Talkative]}
    rl.Trainer.resume(run, later, env=make).run()

    assert f"second-{SECRET}" in (run / "config.yaml").read_text()
    for pattern in ("run/tensorboard/*", "run/wandb/**/*", "mlflow.db", "mlruns/**/*"):
        content = b"".join(path.read_bytes() for path in tmp_path.glob(pattern) if path.is_file())
        assert (b"alpine" in content, SECRET.encode() in content) == (True, False), pattern
    for text in (data_of(rl.make_report(first, run)), call("doctor", first, run).stdout):
        assert ("env_config.token" in text, SECRET in text) == (True, False)


def test_a_studys_report_has_none(tmp_path):
    def trial(config):
        if config["api_key"].endswith("b"):
            raise ValueError(f"{config['api_key']} and {config['password']} were refused")
        return {"score": 1}

    space = {"api_key": tune.grid_search([f"{SECRET}a", f"{SECRET}b"]), "password": f"x{SECRET}"}
    tune.run(trial, space, metric="score", out=tmp_path)
    text = data_of(rl.make_report(tmp_path))
    assert ("were refused" in text, SECRET in text) == (True, False)


@pytest.mark.parametrize(
    "settings",
    [
        {"text": "user: me\n  password: hunter22\n"},
        {"proxy": "me:hunter22@proxy.invalid:8080"},
        {"dbpass": "hunter22"},
        {"login": ("me", "hunter22")},
    ],
    ids=lambda it: next(iter(it)),
)
def test_a_password_is_found_in_its_less_usual_places(settings):
    assert "hunter22" not in str(Secrets(settings).hidden(settings))
