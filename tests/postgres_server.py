"""A temporary PostgreSQL server on a loopback port, for tests and benchmarks."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path


def find_postgres_programs():
    """Return the directory of `initdb` and `pg_ctl`, which Debian keeps off the PATH, or None."""
    candidates = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))]
    return next((Path(path).resolve().parent for path in candidates if path), None)


@contextmanager
def reserve_port():
    """Yield a loopback port that refuses connections, and that no other process can bind."""
    with socket.socket() as reservation:
        reservation.bind(("127.0.0.1", 0))
        yield reservation.getsockname()[1]


@contextmanager
def run_postgres():
    """Start a server that requires a password, and yield its URL."""
    programs = find_postgres_programs()
    user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root.
    password = secrets.token_hex(8)
    with tempfile.TemporaryDirectory() as directory:

        def run_program(name, *arguments):
            command = [programs / name, "-D", "data", *arguments]
            subprocess.run(command, cwd=directory, user=user, check=True, stdout=subprocess.DEVNULL)

        Path(directory, "password").write_text(password)
        if user is not None:
            for path in (directory, Path(directory, "password")):
                shutil.chown(path, user)
        run_program(
            "initdb",
            *("--username=scorer", "--pwfile=password", "--auth=scram-sha-256"),
            *("--no-sync", "--encoding=UTF8", "--locale=C"),
        )
        with reserve_port() as port:
            options = f"-h 127.0.0.1 -p {port} -k '' -F"
        run_program("pg_ctl", "start", "--wait", "--log=log", "-o", options)
        try:
            yield f"postgresql://scorer:{password}@127.0.0.1:{port}/postgres"
        finally:
            run_program("pg_ctl", "stop", "--mode=immediate")
