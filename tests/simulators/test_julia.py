import shutil

import numpy as np
import pytest
from faulty import recorded
from processes import is_gone, wait_until
from support import PROJECT, events, outcome, small, train

import steadyrl as rl
from steadyrl.core.envs import EnvError
from steadyrl.core.errors import InputError
from steadyrl.envs.opening import open_envs
from steadyrl.envs.source import EnvSource
from steadyrl.tasks import Spacecraft

needs_julia = pytest.mark.skipif(not shutil.which("julia"), reason="Julia is not on the path")

BOARD = """
include("parts/board.jl")
println("Loading, on standard output")
observation_space(board) = (cells=Box(0, 1000, (2, 3)), luck=Box(0, 1))
action_space(board) = Discrete(3)
action_mask(board) = [true, board.time != 1, true]
observe(board) = (cells=board.scale * [11 12 13; 21 22 23], luck=rand())
reset!(board) = (board.time = 0; observe(board))
function step!(board, action)
    println("Stepping")
    action == board.fatal && misbehave(board)
    board.time += 1
    info = Dict("metrics" => (number=board.number,), "is_success" => true)
    observe(board), [10, 20, 30][action], board.time == 3, false, info
end
"""
PARTS = """
mutable struct Board; scale::Float64; number::Int; time::Int; fatal::Int; end
make(; scales, env_index, fatal=0) = Board(sum(scales), env_index, 0, fatal)
misbehave(board) = sqrt(-board.scale)
"""
# It kills its own process once, at a step that no other episode has.
MORTAL = """
mutable struct Mortal; folder::String; number::Int; steps::Int; place::Float64; end
function make(; folder, env_index)
    open(file -> println(file, getpid()), joinpath(folder, "pids"), "a")
    Mortal(folder, env_index, 0, 0)
end
observation_space(env) = Box(-Inf, Inf, 1)
action_space(env) = Discrete(2)
reset!(env) = env.place = randn()
function step!(env, action)
    if (env.steps += 1) == 21 && env.number == 1 && isfile(joinpath(env.folder, "doomed"))
        rm(joinpath(env.folder, "doomed"))
        println("the last words")
        flush(stdout)
        ccall(:kill, Cint, (Cint, Cint), getpid(), 9)
    end
    (env.place += action - 1.5 + randn()), -abs(env.place), rand() < 0.1, false
end
"""


def opened(env, config, folder, numbers):
    return open_envs(EnvSource.find(env, config, folder), numbers, 0, isolate_all=False)


@needs_julia
def test_settings_matrices_actions_masks_seeds_metrics_and_errors_cross_the_bridge(tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/board.jl").write_text(PARTS)
    (tmp_path / "sim.jl").write_text(BOARD)
    source = EnvSource.find("sim.jl", {"scales": [1.5, 0.5], "fatal": 2}, tmp_path)
    shutil.rmtree(tmp_path / "parts")  # as on another machine, it must run what it was sent
    envs = open_envs(source, range(5, 8), 0, isolate_all=False)
    try:
        envs.reset([0, 1, 2], [7, 8, 7])
        turn = envs.time_steps["agent"]
        assert str(turn.spaces.action) == "Discrete(3, start=1)"
        assert turn.obs["cells"][1].tolist() == [[22, 24, 26], [42, 44, 46]]
        for which in ([0, 1], [2]):
            envs.step(which, {"agent": {"action": np.array([1, 1, 3])}})
        assert turn.reward.tolist() == [10, 10, 30] and turn.obs["action_mask"][0].tolist() == [True, False, True]
        assert turn.obs["luck"][0] == turn.obs["luck"][2] != turn.obs["luck"][1]
        for _ in range(2):
            envs.step([1], {"agent": {"action": np.array([1, 1, 1])}})
        assert turn.end.tolist() == [0, 1, 0] and turn.info[1] == {"metrics": {"number": 6}, "is_success": True}
        with pytest.raises(EnvError, match=r"(?s)Env 7 failed in step.*DomainError.*misbehave.*board\.jl:4"):
            envs.step([0, 2], {"agent": {"action": np.array([1, 1, 2])}})
    finally:
        envs.close()


@needs_julia
def test_the_spacecraft_flies_alike_in_julia_and_in_python():
    start = [-0.03, 0.02, 0.01, 0.004, -0.002, 0.008]
    julia, python = opened("spacecraft.jl", {"start": start}, PROJECT / "examples", range(1)), Spacecraft(start=start)
    random, endings = np.random.default_rng(0), set()
    try:
        for flight in range(20):
            julia.reset([0], [flight])
            turn, (obs, info) = julia.time_steps["agent"], python.reset()
            while not info:
                assert turn.obs["obs"][0] == pytest.approx(obs, abs=1e-6)
                homing = np.float32([*np.clip(-8 * obs[:3] - 2 * obs[3:6], -1, 1), 1, 0])
                action = homing if flight % 2 else random.uniform(-1, 1, 5).astype(np.float32)
                julia.step([0], {"agent": {"action": action[None]}})
                obs, reward, terminated, _, info = python.step(action)
                assert (turn.reward[0], turn.end[0]) == (pytest.approx(reward, abs=1e-5), terminated)
            assert turn.info[0]["metrics"] == pytest.approx(info["metrics"], abs=1e-6)
            endings |= {name for name in ("arrival", "impact") if info["metrics"][name]}
    finally:
        julia.close()
    assert endings == {"arrival", "impact"}


@needs_julia
def test_the_example_learns_to_arrive(tmp_path):
    config = rl.Config(PROJECT / "examples/spacecraft.yaml", numerics={"threads": 1})
    assert train(config, tmp_path / "run")["reason"] == "stop.custom.arrival = 0.9"


@needs_julia
def test_a_killed_julia_changes_nothing(tmp_path):
    (tmp_path / "sim.jl").write_text(MORTAL)
    env = {"julia": str(tmp_path / "sim.jl"), "project": str(tmp_path), "executable": shutil.which("julia")}
    config = small(env, env_config={"folder": str(tmp_path)})
    train(config, tmp_path / "calm")
    (tmp_path / "doomed").touch()
    train(tmp_path / "calm/config.yaml", tmp_path / "stormy", workers=1)
    assert outcome(tmp_path / "stormy") == outcome(tmp_path / "calm")
    (restart,) = events(tmp_path / "stormy", "restart")
    assert "SIGKILL" in restart["message"] and "the last words" in restart["message"]
    pids = set(recorded(tmp_path, "pids"))
    assert len(pids) == 3
    wait_until(lambda: all(is_gone(int(pid)) for pid in pids))


def test_without_julia_the_message_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"needs the program 'julia'.*julialang\.org"):
        rl.Trainer(PROJECT / "examples/spacecraft.yaml", out=tmp_path / "run")
