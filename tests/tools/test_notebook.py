"""Training in a real Jupyter kernel."""

import os
import signal
import threading

import nbformat
import pytest
from support import PROJECT, events, outcome, summary, wait_for
from support.kernels import execute, kernel_in, shown

DEFINITIONS = """
import os, time
import torch
import steadyrl as rl
from support import small
from support.envs import Walk

class Held(Walk):
    '''Waits in its 40th step for as long as the test wants.'''
    taken = 0
    def step(self, action):
        self.taken += 1
        while self.taken == 40 and os.path.exists("hold"):
            open("waiting", "w").close()
            time.sleep(0.01)
        return super().step(action)

class Body(torch.nn.Module):
    def __init__(self, observation_space):
        super().__init__()
        self.layer = torch.nn.Linear(observation_space.shape[0], 8)
    def forward(self, obs):
        return self.layer(obs).tanh()

config = small(lambda: Held(), model={"encoder": Body}, stop={"steps": 512})
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("notebook")


@pytest.fixture(scope="module")
def kernel(folder):
    with kernel_in(folder) as client:
        execute(client, DEFINITIONS)
        assert execute(client, "rl.Trainer(config, out='whole', verbose=False).run();") == []
        yield client


def test_an_interrupted_run_is_saved_and_goes_on_to_the_same_bits(kernel, folder):
    def interrupt():
        wait_for((folder / "waiting").exists)
        os.killpg(kernel.km.provisioner.pgid, signal.SIGINT)  # as Jupyter does
        (folder / "hold").unlink()

    (folder / "hold").touch()
    threading.Thread(target=interrupt, daemon=True).start()
    cell = "trainer = rl.Trainer(config, out='broken', workers=2)\ntrainer.run()"
    curve, error = execute(kernel, cell, raises="KeyboardInterrupt")
    assert (ending := summary(folder / "broken"))["status"] == "interrupted" and 128 < ending["steps"] < 512
    assert f"interrupted at step {ending['steps']}" in curve.data["text/plain"] and "image/png" in curve.data
    assert error.traceback == [
        f"Interrupted. The run is saved at step {ending['steps']}, and the trainer's run() goes on with it."
    ]

    assert shown(execute(kernel, "trainer.evaluate(episodes=1)['steps']"), "text/plain") == [str(ending["steps"])]
    (later,) = execute(kernel, "trainer.run();")
    assert "finished at step 512" in later.data["text/plain"] and later.data["image/png"] != curve.data["image/png"]
    assert outcome(folder / "broken") == outcome(folder / "whole")
    assert events(folder / "broken", "restart") == []


def test_a_cell_that_is_run_again_goes_on_or_says_how_to(kernel, folder):
    cell = "again = rl.Trainer(config, out='again', resume=True)\nfor _ in range(3): again.train()"
    for steps in (192, 384):  # the first trainer is still open, and each cell's last report comes too soon to be drawn
        (curve,) = execute(kernel, cell)
        assert f"running at step {steps}" in curve.data["text/plain"]
    *_, error = execute(kernel, "rl.Trainer(config, out='again')", raises="InputError")
    assert "resume=True" in error.evalue
    execute(kernel, "again.run();")
    assert outcome(folder / "again") == outcome(folder / "whole")
    assert "finished at step 512" in shown(execute(kernel, cell.partition("\n")[0]), "text/plain")[0]


def test_the_example_trains_plots_compares_and_shows_a_video(tmp_path):
    cells = [it.source for it in nbformat.read(PROJECT / "examples/notebook.ipynb", 4).cells if it.cell_type == "code"]
    assert len("\n".join(cells).splitlines()) < 25
    with kernel_in(tmp_path) as client:
        trained, plotted, compared, filmed = (execute(client, cell) for cell in cells)
        (score,) = shown(execute(client, "trainer.evaluate()['return_mean']"), "text/plain")
    assert float(score) > 100  # a random policy has about 22
    assert [len(shown(it, "image/png")) for it in (trained, plotted, compared)] == [1, 1, 1]
    assert "lr 1e-3 is better than lr 1e-5" in "".join(shown(compared, "text/html"))
    assert not any("\x1b[1A" in it.get("text", "") for it in compared)  # a notebook's cursor cannot move up
    assert shown(filmed, "text/html")[0].startswith("<video")
