"""A real S3 server on loopback, which can be stopped and started again."""

import os
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

KEY, SECRET = "dummy-key", "dummy-secret-0123456789"


class MinIO:
    """It has the bucket `runs`. `variables` are what a client needs, and keep it from asking any other host."""

    def __init__(self, folder):
        self._folder, self._process = Path(folder), None
        (self._folder / "data" / "runs").mkdir(parents=True)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self._address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://{self._address}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
            "no_proxy": "127.0.0.1",
        }

    def start(self):
        quiet = dict.fromkeys(("MINIO_UPDATE", "MINIO_BROWSER", "MINIO_CALLHOME_ENABLE"), "off")
        own = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(self._folder), "MINIO_CI_CD": "1"}
        command = ["minio", "server", "--quiet", "--address", self._address, str(self._folder / "data")]
        with (self._folder / "log").open("a") as log:
            self._process = subprocess.Popen(command, env=os.environ | quiet | own, stdout=log, stderr=log)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while self._process.poll() is None:
            try:
                return direct.open(f"http://{self._address}/minio/health/cluster", timeout=5).close()
            except OSError:
                time.sleep(0.05)
        raise RuntimeError((self._folder / "log").read_text())

    def stop(self):
        self._process.kill()
        self._process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *details):
        self.stop()
