"""The page of all measurements, `results.md`. Its opening is `method.md`."""

import ast
import os
import platform
import re
from collections.abc import Iterator
from dataclasses import asdict
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

import psutil
from threadpoolctl import threadpool_info

from benchmarks.harness import Settings

_HERE = Path(__file__).parent
PATH = _HERE / "results.md"

AREAS = {
    "ingest": "Ingest",
    "simulated": "Ingest on a simulated GPU",
    "hybrid": "A hybrid model",
    "long_log": "A long chat log",
    "conversations": "A simulated user",
    "experiments": "Patching and steering",
    "tracing": "Tracing",
    "training": "Training",
    "judge": "The judge",
    "actors": "Ray",
    "study": "Planning and importing",
    "store": "The cube",
    "behaviour": "Behavioural queries",
    "mechanism": "The mechanism's queries",
    "geometry": "Geometric queries",
    "probes": "Probes, the filter and transport",
    "scaling": "Cores, workers and larger studies",
    "facts": "The `facts` cube of an 8B model",
    "large_cube": "An 8B model's cube",
    "report": "The report",
    "commands": "The other commands",
}


_COLUMNS = (
    *("work", "size", "Python: s (peak MB)", "CLI: s (peak MB)"),
    *("peer", "peer: s", "ratio", "target", "detail"),
)


def setting(device: str, model: str) -> str:
    """The machine and the model, in words."""
    cpuinfo = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    parts = [f"{psutil.cpu_count()} cores of {named[1] if named else platform.machine()}"]
    if device != "cpu":
        import torch

        parts.append(torch.cuda.get_device_name(device))
    import_module("numpy")
    blas = threadpool_info()[0]
    parts.append(f"NumPy on {blas['internal_api']} for {blas.get('architecture', 'any processor')}")
    return ", ".join([*parts, f"torch {version('torch')}", model])


def _targets(row: dict) -> Iterator[str]:
    seconds, peak = row["timing"]["seconds"], row["timing"]["peak_mb"]
    checks = []
    if least := row["least_ratio"]:
        checks.append((f"{least:g}x", row["peer_seconds"] / seconds >= least))
    if most := row["most_seconds"]:
        checks.append((f"{_seconds(most)} s", seconds <= most))
    if most := row["most_mb"]:
        checks.append((f"{most:,.0f} MB", peak <= most))
    return (f"{target}: {'met' if met else '**missed**'}" for target, met in checks)


def _seconds(seconds: float) -> str:
    return f"{seconds:.3g}" if seconds < 100 else f"{seconds:,.0f}"


def _cells(row: dict) -> dict[str, str]:
    seconds, peak, peer = row["timing"]["seconds"], row["timing"]["peak_mb"], row["peer_seconds"]
    return {
        "work": row["work"],
        "size": row["size"],
        f"{row['via']}: s (peak MB)": f"{_seconds(seconds)} ({peak:,.0f})",
        "peer": row["peer"],
        "peer: s": _seconds(peer) if peer else "",
        "ratio": f"{peer / seconds:.2f}x" if peer else "",
        "target": "; ".join(_targets(row)),
        "detail": row["detail"],
    }


def _table(rows: list[dict]) -> str:
    """A command that has no peer of its own shares the line of the same work through Python."""
    lines: list[dict[str, str]] = []
    for row in rows:
        cells = {column: text for column, text in _cells(row).items() if text}
        same = [line for line in lines if (line["work"], line.get("size", "")) == _name(row)]
        if same and row["via"] == "CLI" and not row["peer"]:
            for column in cells.keys() - {"work", "size"}:
                same[0][column] = "; ".join(filter(None, [same[0].get(column), cells[column]]))
        else:
            lines.append(cells)
    columns = [column for column in _COLUMNS if any(column in line for line in lines)]
    body = ([line.get(column, "") for column in columns] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in [columns, ["---"] * len(columns), *body])


def _name(row: dict) -> tuple[str, str]:
    return row["work"], row["size"]


def measure(area: str, settings: Settings) -> list[dict]:
    rows = []
    os.environ["DASK_SYCO__DEVICE"] = settings.device
    for measurement in import_module(f"benchmarks.{area}").run(settings):
        rows.append(asdict(measurement))
        print(measurement.via, *filter(None, _cells(rows[-1]).values()), sep=" | ", flush=True)
    return rows


def render(results: dict) -> str:
    parts = [(_HERE / "method.md").read_text().strip()]
    for machine, areas in results.items():
        parts.append(f"## Measured on {machine}")
        for area, title in AREAS.items():
            runs = [run for _, run in sorted(areas.get(area, {}).items())]
            if rows := [row for run in runs for row in run["rows"]]:
                method = ast.get_docstring(ast.parse((_HERE / f"{area}.py").read_text()))
                seeds = ", ".join(dict.fromkeys(str(run["seed"]) for run in runs))
                parts += [f"### {title}", f"{method}\nSeed: {seeds}.", _table(rows)]
    return "\n\n".join(parts) + "\n"
