"""Runs a command beside a private SeaweedFS and Valkey. tests/faults/fleet.cpp reads the two variables."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from s3_server import S3Server
from valkey_server import ValkeyServer

with (
    tempfile.TemporaryDirectory() as work,
    S3Server(Path(work, "s3")) as bucket,
    ValkeyServer(Path(work, "valkey")) as directory,
):
    settings = bucket.settings("faults") | {"directory": directory.url}
    # No daemon may find the credentials of whoever runs this.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    environment["FAULTS_S3_URL"] = settings.pop("s3_url")
    environment["FAULTS_SERVERS"] = "".join(f'{name} = "{value}"\n' for name, value in settings.items())
    sys.exit(subprocess.call(sys.argv[1:], env=environment))
