"""Eight client processes train CartPole through the port, while two are killed and restarted. Then it is served.

Prints the steps to a return of 475, the policy's score in the real env, and for training and for serving, the requests
a second and the latency that clients saw. The clients share the machine with the server.

    python benchmarks/calling_in.py [--seeds 11 12 13] [a.b=value ...]
"""

import argparse
import array
import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import gymnasium as gym
import numpy as np

from steadyrl.client import Client, EpisodeLost

CLIENTS, KILLED_AT_STEPS, SERVED_SECONDS = 8, (3000, 8000), 4
CONFIG = {
    "listen": {
        "port": 0,
        "observation_space": {"type": "box", "shape": [4]},
        "action_space": {"type": "discrete", "n": 2},
    },
    "stop": {"return_mean": 475, "steps": 200_000},
}


def play(url, seed, log):
    """Notes when each request was sent, and when it was answered."""
    env, client, times = gym.make("CartPole-v1"), Client(url), array.array("d")
    env.reset(seed=int(seed))

    def timed(request, *arguments):
        sent, answer = time.time(), request(*arguments)
        times.extend((sent, time.time()))
        return answer

    with Path(log).open("ab", buffering=0) as file:
        while True:
            obs, reward, terminated, truncated = env.reset()[0], None, False, False
            try:
                episode = timed(client.start)
                while not (terminated or truncated):
                    obs, reward, terminated, truncated, _ = env.step(timed(episode.act, obs, reward))
                timed(episode.end, obs, reward, terminated, truncated)
            except EpisodeLost:
                continue
            file.write(times)
            del times[:]


def start(cleanup, *arguments, **options):
    process = subprocess.Popen([sys.executable, *map(str, arguments)], text=True, **options)
    cleanup.callback(process.wait)
    cleanup.callback(process.kill)
    return process


def speed(logs):
    """From when every one of the first clients was at work."""
    each = [np.fromfile(log).reshape(-1, 2) for log in logs]
    times = np.concatenate(each)
    times = times[times[:, 0] >= max(it[0, 1] for it in each)]
    median, late, most = 1000 * np.quantile(times[:, 1] - times[:, 0], [0.5, 0.99, 1])
    rate = len(times) / (times.max() - times.min())
    return f"{rate:,.0f} requests a second; latency {median:.2f} ms, 99th percentile {late:.2f} ms, most {most:.0f} ms"


def listening(process):
    for line in process.stdout:
        if "http://" in line:
            return "http://" + line.partition("http://")[2].split()[0].rstrip(".")
    sys.exit("The server did not start.")


def train(folder, seed, overrides):
    (folder / "config.json").write_text(json.dumps(CONFIG | {"seed": seed}))
    with ExitStack() as cleanup:
        command = "-um", "steadyrl", "train", folder / "config.json", *overrides, "--out", folder / "run"
        url = listening(server := start(cleanup, *command, stdout=subprocess.PIPE))
        logs = [folder / f"train-{it}" for it in range(CLIENTS)]
        clients = [start(cleanup, __file__, "play", url, 100 * seed + it, logs[it]) for it in range(CLIENTS)]
        with Client(url) as watcher:
            for number, steps in enumerate(KILLED_AT_STEPS):
                while watcher.health()["actions"] < steps or not (
                    logs[number].exists() and logs[number].stat().st_size
                ):
                    time.sleep(0.05)
                clients[number].kill()
                start(cleanup, __file__, "play", url, 100 * seed + CLIENTS + number, logs[number])
        server.communicate()
    ending = json.loads((folder / "run" / "summary.json").read_text())
    print(f"seed {seed}: return {ending['return_mean']:.1f} after {ending['steps']:,} steps ({ending['reason']})")
    print(f"  training, {CLIENTS} clients: {speed(logs)}", flush=True)


def serve(folder):
    with ExitStack() as cleanup:
        url = listening(start(cleanup, "-m", "steadyrl", "serve", folder / "run", "--port", 0, stdout=subprocess.PIPE))
        logs = [folder / f"serve-{it}" for it in range(CLIENTS)]
        for count, first in ((1, 0), (CLIENTS, 1)):
            for number in range(first, count):
                start(cleanup, __file__, "play", url, number, logs[number])
            while not all(log.exists() and log.stat().st_size for log in logs[:count]):
                time.sleep(0.05)
            time.sleep(SERVED_SECONDS)
            print(f"  serving, {count} client{'s' * (count > 1)}: {speed(logs[:count])}", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["play"]:
        play(*sys.argv[2:])
    import steadyrl as rl

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[11, 12, 13])
    arguments = parser.parse_args()
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            train(Path(scratch), seed, arguments.overrides)
            score = rl.evaluate(Path(scratch, "run"), {"env": "CartPole-v1"}, episodes=20)["return_mean"]
            print(f"  in the env, over 20 episodes: {score:.1f}", flush=True)
            if seed == arguments.seeds[-1]:
                serve(Path(scratch))
