"""The commands that put a trained policy to use: `play`, `record`, `serve` and `import-policy`."""

import shlex
import signal
import threading
from pathlib import Path
from typing import Annotated, Any

import typer

import steadyrl
from steadyrl.cli.common import Checkpoint, Overrides, RunPath, Sample, TrustCode, Workers, parsed
from steadyrl.core.signals import handled_by


def play(
    run: RunPath,
    overrides: Overrides = None,
    episodes: Annotated[
        int | None, typer.Option(metavar="N", help="Default: until the window is closed, or one in a video.")
    ] = None,
    checkpoint: Checkpoint = "last",
    sample: Sample = False,
    against: Annotated[
        str | None, typer.Option(metavar="WHO", help="random, a player, last, best, a step, RUN or RUN@CHECKPOINT.")
    ] = None,
    policy: Annotated[str | None, typer.Option(metavar="NAME", help="With --against: the policy that plays.")] = None,
    video: Annotated[str | None, typer.Option(metavar="FILE.mp4", help="Write a video, and open no window.")] = None,
    trust_code: TrustCode = False,
) -> None:
    """Watch a policy play in a window. Where there is no display, write a video."""
    from steadyrl.runs.folder import RunFolder
    from steadyrl.runs.videos import Window, check_video_name
    from steadyrl.saved_run import Video

    name = RunFolder.open(run).path.resolve().name  # a wrong path is refused before torch is imported
    changes = parsed(overrides) | ({"evaluation.sample": True} if sample else {})
    if video is None and not Window.has_display():
        video = f"{name}.mp4"
        print("There is no display, so this makes a video.", flush=True)
    check_video_name(video)
    from steadyrl.evaluating import film, show

    options: dict[str, Any] = {"episodes": episodes, "checkpoint": checkpoint, "against": against, "policy": policy}
    if video is None:
        print("To stop, close the window or press Esc in it.", flush=True)
        show(run, changes, title=name, trust_code=trust_code, **options)
    else:
        Video(film(run, changes, trust_code=trust_code, **options)).save(video)
        print(f"Wrote {video}")


def record(
    run: RunPath,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="Where to write the data set.", show_default=False)],
    overrides: Overrides = None,
    episodes: Annotated[int | None, typer.Option(metavar="N", help="Default: evaluation.episodes.")] = None,
    checkpoint: Checkpoint = "last",
    sample: Sample = False,
    policy: Annotated[str | None, typer.Option(metavar="NAME", help="Which policy, if there are several.")] = None,
    append: Annotated[bool, typer.Option("--append", help="Add to the data set that is in --out.")] = False,
    workers: Workers = None,
    trust_code: TrustCode = False,
) -> None:
    """Write a policy's episodes as a Minari data set."""
    changes = parsed(overrides) | ({"evaluation.sample": True} if sample else {})
    changes |= {} if workers is None else {"resources.workers": workers}
    options: dict[str, Any] = {"episodes": episodes, "checkpoint": checkpoint, "policy": policy, "append": append}
    done = steadyrl.record(run, out, changes, trust_code=trust_code, **options)
    print(f"Wrote {done['episodes']:,} episodes to {out}: {done['steps']:,} steps, return {done['return_mean']:.5g}")


def serve(
    run: RunPath,
    host: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Default: 127.0.0.1. Others need STEADYRL_HTTP_TOKEN.")
    ] = None,
    port: Annotated[int | None, typer.Option(metavar="N", help="Default: 8470. 0 takes a free one.")] = None,
    checkpoint: Checkpoint = "last",
    sample: Sample = False,
    seed: Annotated[int | None, typer.Option(metavar="N", help="For --sample.")] = None,
    max_body_bytes: Annotated[int | None, typer.Option(metavar="N", help="Default: 1 MiB.")] = None,
    max_episodes: Annotated[int | None, typer.Option(metavar="N", help="Open at once. Default: 1024.")] = None,
    episode_timeout: Annotated[
        float | None, typer.Option(metavar="SECONDS", help="A silent episode is dropped. Default: 600.")
    ] = None,
    trust_code: TrustCode = False,
) -> None:
    """Answer requests for a policy's actions, as JSON over HTTP, until Ctrl-C."""
    limits = {"max_body_bytes": max_body_bytes, "max_episodes": max_episodes, "episode_timeout": episode_timeout}
    given = {"host": host, "port": port, "checkpoint": checkpoint, "sample": sample, "seed": seed, **limits}
    options: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    stopped = threading.Event()
    with (
        steadyrl.serve(run, trust_code=trust_code, **options) as server,
        handled_by(lambda *_: stopped.set(), (signal.SIGINT, signal.SIGTERM)),
    ):
        print(f"Serving {run} at {server.url}", flush=True)
        while not stopped.wait(1):  # Windows delivers no signal during a wait
            pass


def import_policy(
    checkpoint: Annotated[
        Path, typer.Argument(metavar="PATH", help="RLlib's checkpoint folder, or Stable-Baselines3's zip.")
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The run to write.", show_default=False)],
    env: Annotated[
        str | None, typer.Option(metavar="CONFIG|ENV", help="What it acts in. Default: the id that RLlib recorded.")
    ] = None,
    policy: Annotated[str | None, typer.Option(metavar="NAME", help="Only this one, if there are several.")] = None,
    normalizer: Annotated[
        str | None,
        typer.Option(metavar="FILE|AGENT|none", help="Its VecNormalize, or whose MeanStdFilter. Default: look for it."),
    ] = None,
) -> None:
    """Import a policy that RLlib or Stable-Baselines3 trained, without running any code from it."""
    from steadyrl.runs.folder import RunFolder

    notes = steadyrl.import_policy(checkpoint, out, env=env, policy=policy, normalizer=normalizer)
    naming = "" if "env" in RunFolder.open(out).read_config().data else " env=ENV"
    print(*notes, f"Wrote {out}. Next: steadyrl eval {shlex.quote(str(out))}{naming}", sep="\n")
