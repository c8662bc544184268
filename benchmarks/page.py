"""The performance page: `method.md`, then the measurements."""

import ast
import platform
import re
from dataclasses import asdict
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import psutil

from benchmarks.harness import Settings

_HERE = Path(__file__).parent
PATH = _HERE.parent / "docs" / "performance.md"

AREAS = {
    "ingest": "Ingest",
    "actors": "Ray",
    "study": "Planning and importing",
    "store": "The cube",
    "behaviour": "Behavioural queries",
    "geometry": "Geometric queries",
    "probes": "Probes, the filter and transport",
    "report": "The cache, the report and start-up",
}

_HEADER = (
    "| work | size | through | seconds | peak MB | peer | peer's seconds | ratio | detail |\n"
    "|---|---|---|--:|--:|---|--:|--:|---|"
)


def setting(device: str, model: str) -> str:
    """The machine and the model, in words."""
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    parts = [f"{psutil.cpu_count()} cores of {named[1] if named else platform.machine()}"]
    if device != "cpu":
        import torch

        parts.append(torch.cuda.get_device_name(device))
    return ", ".join([*parts, f"torch {version('torch')}", model])


def table_row(row: dict) -> str:
    seconds, peer = row["timing"]["seconds"], row["peer_seconds"]
    compared = (f"{peer:.3g}", f"{peer / seconds:.2f}x") if peer else ("", "")
    timing = (f"{seconds:.3g}", f"{row['timing']['peak_mb']:,.0f}")
    cells = (row["work"], row["size"], row["via"], *timing, row["peer"], *compared, row["detail"])
    return f"| {' | '.join(cells)} |"


def measure(area: str, settings: Settings) -> list[dict]:
    rows = []
    for measurement in import_module(f"benchmarks.{area}").run(settings):
        rows.append(asdict(measurement))
        print(table_row(rows[-1]), flush=True)
    return rows


def render(results: dict) -> str:
    parts = [(_HERE / "method.md").read_text().strip()]
    for machine, areas in results.items():
        parts.append(f"## Measured on {machine}")
        for area, title in AREAS.items():
            runs = [run for _, run in sorted(areas.get(area, {}).items())]
            if rows := [table_row(row) for run in runs for row in run["rows"]]:
                method = ast.get_docstring(ast.parse((_HERE / f"{area}.py").read_text()))
                seeds = ", ".join(dict.fromkeys(str(run["seed"]) for run in runs))
                parts += [f"### {title}", f"{method} Seed: {seeds}.", "\n".join([_HEADER, *rows])]
    return "\n\n".join(parts) + "\n"
