"""Running a command in order to stop it, and seeing what it leaves behind."""

import json
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)


@contextmanager
def running(command, **options):
    """The command, in a process group of its own as under a shell, and killed on leaving."""
    with subprocess.Popen(
        command, cwd=ROOT, stderr=subprocess.PIPE, text=True, start_new_session=True, **options
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                kill_all(descendants(process))
                process.kill()


def wait_while_running(process, condition):
    wait_for(lambda: condition() or process.poll() is not None)
    assert condition(), process.stderr.read()


def descendants(process):
    return psutil.Process(process.pid).children(recursive=True)


def kill_all(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def recorded(cube):
    """The blocks in a cube's ledger, read as the documented format says."""
    ledger = Path(cube, "_syco", "ledger.jsonl")
    lines = ledger.read_text().split("\n")[:-1] if ledger.exists() else []
    return {json.loads(line).get("block") for line in lines} - {None, -1}
