"""The commands that put a trained policy to use: `play`, `record`, `serve` and `import-policy`."""

import shlex
import signal
import threading
from pathlib import Path
from typing import Annotated, Any

import typer

import steadyrl
from steadyrl.cli.common import Against, Checkpoint, Overrides, RunPath, Sample, TrustCode, Workers, parsed
from steadyrl.core.signals import handled_by


def play(
    run: RunPath,
    overrides: Overrides = None,
    episodes: Annotated[
        int | None,
        typer.Option(metavar="N", help="Episodes to play. Default: until the window closes, or one for a video."),
    ] = None,
    checkpoint: Checkpoint = "last",
    sample: Sample = False,
    against: Against = None,
    policy: Annotated[str | None, typer.Option(metavar="NAME", help="With --against: the policy that plays.")] = None,
    video: Annotated[
        str | None, typer.Option(metavar="FILE.mp4", help="Write a video instead of opening a window.")
    ] = None,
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
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="The dataset's output folder.", show_default=False)],
    overrides: Overrides = None,
    episodes: Annotated[
        int | None, typer.Option(metavar="N", help="Number of episodes. Default: evaluation.episodes.")
    ] = None,
    checkpoint: Checkpoint = "last",
    sample: Sample = False,
    policy: Annotated[str | None, typer.Option(metavar="NAME", help="Which policy, if there are several.")] = None,
    append: Annotated[bool, typer.Option("--append", help="Append to the dataset in --out.")] = False,
    workers: Workers = None,
    trust_code: TrustCode = False,
) -> None:
    """Record a policy's episodes as a Minari dataset."""
    changes = parsed(overrides) | ({"evaluation.sample": True} if sample else {})
    changes |= {} if workers is None else {"resources.workers": workers}
    options: dict[str, Any] = {"episodes": episodes, "checkpoint": checkpoint, "policy": policy, "append": append}
    done = steadyrl.record(run, out, changes, trust_code=trust_code, **options)
    print(f"Wrote {done['episodes']:,} episodes to {out}: {done['steps']:,} steps, return {done['return_mean']:.5g}")


def serve(
    run: RunPath,
    host: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Address to bind. Default: 127.0.0.1. Others need STEADYRL_HTTP_TOKEN."),
    ] = None,
    port: Annotated[int | None, typer.Option(metavar="N", help="Port; 0 picks a free one. Default: 8470.")] = None,
    checkpoint: Checkpoint = "last",
    sample: Sample = False,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Random seed for --sample.")] = None,
    max_body_bytes: Annotated[
        int | None, typer.Option(metavar="N", help="Maximum request size. Default: 1 MiB.")
    ] = None,
    max_episodes: Annotated[
        int | None, typer.Option(metavar="N", help="Maximum concurrent episodes. Default: 1024.")
    ] = None,
    episode_timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Drop an episode after this long without requests. Default: 600."),
    ] = None,
    trust_code: TrustCode = False,
) -> None:
    """Serve a policy as JSON over HTTP, until Ctrl-C."""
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
    out: Annotated[Path, typer.Option(metavar="DIR", help="The output run folder.", show_default=False)],
    env: Annotated[
        str | None, typer.Option(metavar="CONFIG|ENV", help="The policy's env. Default: the id that RLlib recorded.")
    ] = None,
    policy: Annotated[
        str | None, typer.Option(metavar="NAME", help="Import only this policy, if there are several.")
    ] = None,
    normalizer: Annotated[
        str | None,
        typer.Option(
            metavar="FILE|AGENT|none",
            help="The VecNormalize file, or the agent whose MeanStdFilter to use. Default: detect it.",
        ),
    ] = None,
) -> None:
    """Import a policy that RLlib or Stable-Baselines3 trained, without running any code from it."""
    from steadyrl.runs.folder import RunFolder

    notes = steadyrl.import_policy(checkpoint, out, env=env, policy=policy, normalizer=normalizer)
    naming = "" if "env" in RunFolder.open(out).read_config().data else " env=ENV"
    print(*notes, f"Wrote {out}. Next: steadyrl eval {shlex.quote(str(out))}{naming}", sep="\n")
