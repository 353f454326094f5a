"""`steadyrl serve` gives the actions of `load_policy`, to many clients at once, and refuses all else clearly."""

import http.client
import json
import socket
import subprocess
import sys
import time

import numpy as np
import pytest
from gymnasium import spaces
from support import PROJECT, off_policy, small, train
from support.commands import call
from support.crowds import OnlyRightSees
from support.envs import AnySpaces

import steadyrl as rl
from steadyrl.client import Client, ClientError, EpisodeLost, Unavailable

TOKEN = "a-token-for-this-test-only"
JSON = {"Content-Type": "application/json"}
SEEN = spaces.Dict(
    {
        "place": spaces.Box(-1, 1, (2,)),
        "more": spaces.Tuple([spaces.Discrete(3, start=2), spaces.Sequence(spaces.Box(-1, 1, (2,)))]),
        "word": spaces.Text(4),
        "action_mask": spaces.Box(1, 1, (3,), np.int8),
    }
)
DONE = spaces.Dict({"which": spaces.Discrete(3, start=4), "force": spaces.Box(2, 6, (2,))})


def trained(tmp_path_factory, config):
    train(config | {"stop": {"steps": 64}}, run := tmp_path_factory.mktemp("run"))
    return run


@pytest.fixture(scope="module")
def cartpole(tmp_path_factory):
    return trained(tmp_path_factory, off_policy("dqn", "CartPole-v1"))


@pytest.fixture(scope="module")
def remembering(tmp_path_factory):
    config = small(AnySpaces, env_config={"observation_space": SEEN, "action_space": DONE})
    return trained(tmp_path_factory, config | {"model": {"memory": "gru", "hidden": [8]}, "observations": STACK})


STACK = {"frame_stack": 2}


@pytest.fixture
def server(cartpole):
    with rl.serve(cartpole, port=0, compile=False, max_body_bytes=2000, max_episodes=2) as server:
        yield server


def send(server, path, body=None, headers=JSON, method=None):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    content = json.dumps(body) if isinstance(body, dict) else body
    connection.request(method or ("GET" if body is None else "POST"), path, content, headers)
    with connection.getresponse() as response:
        answer = response.status, json.loads(response.read())
    connection.close()
    return answer


def test_interleaved_episodes_each_get_the_actions_of_a_policy_of_their_own(remembering):
    SEEN.seed(0)
    twins, masks = [rl.load_policy(remembering) for _ in range(3)], np.eye(3, dtype=int)
    with rl.serve(remembering, port=0, compile=False) as server, Client(server.url) as client:
        episodes = [client.start() for _ in twins]
        for turn in np.random.default_rng(0).integers(3, size=20):
            obs = SEEN.sample() | {"action_mask": 1 - masks[turn]}
            action, expected = episodes[turn].act(obs), twins[turn].act(obs)
            episodes[turn].step -= 1  # as if the answer had been lost. Memory must not take the observation in again
            assert episodes[turn].act(obs) == action
            assert action["which"] == expected["which"] != 4 + turn
            assert np.allclose(action["force"], expected["force"], atol=1e-6)
        assert client.health()["actions"] == 20
        with pytest.raises(ClientError, match="has memory"):
            client.act(obs)
        for mask, problem in ((None, "mask is missing"), ([0, 0, 0], "allows no action"), ([1, 2, 1], "one list of 3")):
            with pytest.raises(ClientError, match=problem):
                episodes[0].act(obs | {"action_mask": mask})
        with pytest.raises(ClientError, match="nothing at more/1"):
            episodes[0].act(obs | {"more": [2]})


def test_an_agent_gets_its_own_policy_and_no_global_state_is_asked_for(tmp_path_factory):
    run = trained(tmp_path_factory, small(OnlyRightSees, policies={"left": {}, "right": {}}, central_critic=True))
    with rl.serve(run / "policy", port=0, compile=False) as server, Client(server.url) as client:
        for name in client.spaces()["agents"]:
            policy = rl.load_policy(run, name)
            policy.observation_space.seed(0)
            for obs in (policy.observation_space.sample() for _ in range(8)):
                assert client.act(obs, agent=name) == client.act(obs, policy=name) == policy.act(obs)
        with pytest.raises(ClientError, match="several policies"):
            client.start()


OBS = [0, 0, 0, 0]


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/act", "{", 400, "not JSON"),
        ("/act", b"\xff\x00\xfe", 400, "not JSON"),
        ("/act", "[" * 1900, 400, "not JSON"),
        ("/act", "[1]", 400, "JSON object"),
        ("/act", {"ob": OBS}, 400, "Did you mean obs?"),
        ("/act", {}, 400, "obs is missing"),
        ("/act", {"obs": [0, 0]}, 400, "shape is (2,)"),
        ("/act", {"obs": [0, [0], 0, 0]}, 400, "does not fit"),
        ("/act", {"obs": [0, "0", None, 0]}, 400, "only numbers"),
        ("/act", {"obs": [0, float("nan"), 0, 0]}, 400, "NaN"),
        ("/act", {"obs": [0, 1e300, 0, 0]}, 400, "too large"),
        ("/act", {"obs": [0, 10**30, 0, 0]}, 400, "does not fit"),
        ("/act", {"obs": OBS, "reward": "1"}, 400, "reward"),
        ("/act", {"obs": OBS, "mask": [1, 0]}, 400, "takes no action mask"),
        ("/act", {"obs": OBS, "policy": "other"}, 400, "There are: default"),
        ("/act", {"obs": OBS, "episode": "open"}, 400, "step is missing"),
        ("/act", {"obs": OBS, "episode": "open", "step": 3}, 409, "The next is step 1"),
        ("/act", {"obs": [1, 0, 0, 0], "episode": "open", "step": 0}, 409, "other contents"),
        ("/act", {"obs": OBS, "episode": "other", "step": 0}, 404, "is not open"),
        ("/start", {"episode": "open"}, 409, "begun already"),
        ("/act", {"obs": [0] * 1000}, 413, "2,000 bytes"),
        ("/act", iter([b" " * 1500, b" " * 1500]), 413, "2,000 bytes"),
        ("/act", None, 405, "takes POST"),
        ("/action", {}, 404, "/act"),
    ],
)
def test_nonsense_gets_a_4xx_that_says_why_and_changes_nothing(server, path, body, status, words):
    send(server, "/start", {"episode": "open"})
    send(server, "/act", {"episode": "open", "step": 0, "obs": OBS})
    before = send(server, "/health")
    answer = send(server, path, body)
    assert answer[0] == status and words in answer[1]["error"], answer
    assert send(server, "/health") == before
    assert send(server, "/act", "\ufeff".encode() + b'{"episode": "open", "step": 1.0, "obs": [0,0,0,0]}')[0] == 200


def test_a_request_that_stalls_holds_nobody_up(server):
    with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as stalled:
        stalled.sendall(b"POST /act HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n")
        stalled.sendall(b"Content-Length: 100\r\nExpect: 100-continue\r\n\r\n")
        assert stalled.recv(100).startswith(b"HTTP/1.1 100")
        assert send(server, "/act", {"obs": OBS})[0] == 200


def test_open_episodes_are_limited_until_they_end_or_fall_silent(server, monkeypatch):
    with Client(server.url, timeout=0) as client:
        first, second = client.start(), client.start()
        with pytest.raises(Unavailable, match="max_episodes"):
            client.start()
        first.end()
        first.end()
        with client.start():
            pass
        assert client.health()["open_episodes"] == 1
        monkeypatch.setattr(server._service, "now", lambda: time.monotonic() + 601)
        with pytest.raises(EpisodeLost):
            second.act(OBS)
        assert client.health().items() >= {"status": "ok", "open_episodes": 0, "dropped_episodes": 1}.items()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (JSON | {"Origin": "https://page.example"}, 403),
        (JSON | {"Origin": "null"}, 403),
        (JSON | {"Sec-Fetch-Site": "cross-site"}, 403),
        (JSON | {"Host": "rebound.example:8470"}, 403),
        (JSON | {"Host": "localhost.rebound.example"}, 403),
        ({"Content-Type": "text/plain"}, 415),  # all that a form can send without asking first
        (JSON | {"Host": "localhost:8470"}, 200),
        (JSON | {"Host": "[::1]:8470"}, 200),
    ],
)
def test_a_web_page_cannot_drive_the_server(server, headers, status):
    assert send(server, "/start", {}, headers)[0] == status
    assert send(server, "/health")[1]["open_episodes"] == (status == 200)


def test_another_address_is_refused_without_a_token_before_any_socket_is_made(cartpole, tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it would have listened"))
    monkeypatch.delenv("STEADYRL_HTTP_TOKEN", raising=False)
    for host in ("0.0.0.0", "::", "192.0.2.1", "machine.example"):
        refused = call("serve", cartpole, "--host", host)
        assert refused.returncode == 2 and "STEADYRL_HTTP_TOKEN" in refused.stderr
    monkeypatch.setenv("STEADYRL_HTTP_TOKEN", "short")
    assert "too short" in call("serve", cartpole, "--host", "0.0.0.0").stderr


def test_a_token_is_asked_of_all_but_the_health_check(cartpole, monkeypatch, capfd, caplog):
    monkeypatch.setenv("STEADYRL_HTTP_TOKEN", TOKEN)
    with rl.serve(cartpole, port=0, compile=False) as server:
        assert send(server, "/health") == (200, {"status": "ok"})
        for headers in ({}, {"Authorization": f"Bearer {TOKEN}x"}, {"Authorization": "Bearer é"}):
            assert (
                send(server, "/act", {"obs": OBS}, JSON | headers)[0]
                == send(server, "/spaces", None, headers)[0]
                == 401
            )
        with Client(server.url) as client:
            assert client.act(OBS) in (0, 1)
        with socket.create_connection(("127.0.0.1", int(server.url.rpartition(":")[2]))) as broken:
            broken.sendall(f"GET /health HTTP/1.1\r\nAuthorization Bearer {TOKEN}\r\n\r\n".encode())
            assert b" 400 " in broken.recv(100)
    assert TOKEN not in "".join(capfd.readouterr()) + caplog.text


def test_a_port_that_is_taken_is_bad_input(server, cartpole):
    with pytest.raises(rl.InputError, match="Choose another port"):
        rl.serve(cartpole, port=int(server.url.rpartition(":")[2]), compile=False)


def test_the_client_runs_with_the_standard_library_alone(server):
    code = f"import runpy; print(runpy.run_path('client.py')['Client']('{server.url}').act({OBS}))"
    done = subprocess.run([sys.executable, "-IS", "-c", code], cwd=PROJECT / "src/steadyrl", capture_output=True)
    assert done.stdout.strip() in (b"0", b"1"), done.stderr
