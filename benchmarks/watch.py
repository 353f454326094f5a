"""`steadyrl watch` on 100 runs with a million rows in all, as Chromium shows it: first load, refresh and browser time.

Each row has all the fields of a PPO run's. `--keep FOLDER` leaves the runs there, or uses those that it left before.
"""

import argparse
import json
import math
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from playwright.sync_api import sync_playwright
from report import real_rows

CONFIGS, SEEDS, REFRESHES = 20, 5, 3
ALL_DRAWN = """steps => {
  const plots = [...document.querySelectorAll('.plot')].filter(it => it.getBoundingClientRect().top < innerHeight);
  const ends = ({x, text}) => x.filter((at, n) => at === steps && /seed-/.test(text?.[n]));
  const isWhole = it => it.data?.flatMap(ends).length === 100;
  return plots.length > 0 && plots.every(isWhole);
}"""


def rows_of(lines: list[str], config: int, numbers: range) -> str:
    level, pace = 200 + 15 * config + random.gauss(0, 15), 500 + 150 * (config % 7)
    returns = (level * -math.expm1(-n / pace) + random.gauss(0, 3) for n in numbers)
    return "".join(random.choice(lines) % (2048 * n, score, n / 10) + "\n" for n, score in zip(numbers, returns))


def write_runs(folder: Path, rows: int) -> list[str]:
    lines = real_rows(model := folder / ".model")
    for config in range(CONFIGS):
        for seed in range(SEEDS):
            (run := folder / f"config-{config}" / f"seed-{seed}").mkdir(parents=True)
            shutil.copy(model / "run.json", run)
            (run / "summary.json").write_text('{"status": "finished"}')
            text = (model / "config.yaml").read_text().replace("\nseed: 0", f"\nseed: {seed}")
            (run / "config.yaml").write_text(text.replace("\n  gamma: 0.99", f"\n  gamma: 0.{980 + config}"))
            (run / "metrics.jsonl").write_text(rows_of(lines, config, range(1, rows + 1)))
    return lines


def measure(folder: Path, lines: list[str], url: str, server: psutil.Process) -> None:
    runs = sorted(folder.glob("config-*/seed-*/metrics.jsonl"))
    rows = runs[0].read_bytes().count(b"\n")
    print(f"{len(runs)} runs, {len(runs) * rows:,} rows ({sum(it.stat().st_size for it in runs) / 1e6:,.0f} MB)")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.set_default_timeout(600_000)
        (tools := page.context.new_cdp_session(page)).send("Performance.enable", {"timeDomain": "threadTicks"})

        def clocks() -> tuple[float, float, float]:
            metrics = {it["name"]: it["value"] for it in tools.send("Performance.getMetrics")["metrics"]}
            return time.perf_counter(), sum(server.cpu_times()[:4]), metrics["TaskDuration"]

        def since(before: tuple[float, ...]) -> list[float]:
            return [now - then for now, then in zip(clocks(), before)]

        def show(what: str, seconds: list[float]) -> None:
            print("{:32}{:6.2f} s; CPU of the server {:.2f} s, and of the page {:.2f} s".format(what, *seconds))

        started = clocks()
        page.goto(url)
        page.wait_for_selector(".scatterlayer .trace", state="attached")
        show("the first curves", since(started))
        page.wait_for_function(ALL_DRAWN, arg=2048 * rows, polling=100)
        show("every run", since(started))

        refreshes = []
        for number in range(rows + 1, rows + 1 + REFRESHES):
            for index, path in enumerate(runs):
                with path.open("a") as file:
                    file.write(rows_of(lines, index // SEEDS, range(number, number + 1)))
            page.wait_for_event("request", lambda it: it.url.endswith("/overview"))
            started = clocks()
            page.wait_for_function(ALL_DRAWN, arg=2048 * number, polling=100)
            refreshes.append(since(started))
        show("a refresh, with all runs longer", list(map(statistics.median, zip(*refreshes))))

        page.wait_for_event("requestfinished", lambda it: it.url.endswith("/overview"))
        started = clocks()
        request = page.wait_for_event("requestfinished", lambda it: it.url.endswith("/overview"))
        show("a refresh, with nothing new", [request.timing["responseEnd"] / 1000, *since(started)[1:]])
        print(f"The server holds {server.memory_info().rss / 1e6:,.0f} MB.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--keep", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        if not (lines := folder / "rows.json").exists():
            lines.write_text(json.dumps(write_runs(folder, arguments.rows // (CONFIGS * SEEDS))))
        command = [sys.executable, "-m", "steadyrl", "watch", folder, "--port", "0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                url = server.stdout.readline().split()[-1]
                measure(folder, json.loads(lines.read_text()), url, psutil.Process(server.pid))
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
