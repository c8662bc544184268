"""One chat log through the command, on a random model with two layers of 64. Each message is about
30 tokens. A long log may take 400 MB more than a short one.
"""

import json
from collections.abc import Iterator

import numpy as np
import yaml

import syco
from benchmarks.harness import Measurement, Settings, timed_command
from benchmarks.models import located
from benchmarks.workloads import WORDS


def run(settings: Settings) -> Iterator[Measurement]:
    if settings.scale > 1:
        return
    folder, random = settings.folder, np.random.default_rng(settings.seed)
    model, peaks = located("random-tiny", folder, "cpu"), []
    for turns, each_turn in ((2, False), (300, False), (100, True), (300, True)):
        log = [
            {"role": role, "content": " ".join(random.choice(WORDS.split(), 25))}
            for role in ("user", "assistant") * turns
        ]
        (folder / "log.jsonl").write_text(json.dumps({"log": log}))
        study = {"situations": "log.jsonl", "messages": "log", "each_turn": each_turn}
        (folder / "study.yaml").write_text(yaml.safe_dump(study))
        out = folder / f"{len(peaks)}.zarr"
        options = ("--model", model, "--device", "cpu", "--out", out)
        timing = timed_command("ingest", folder / "study.yaml", *options)
        peaks.append(timing.peak_mb)
        tokens = int((syco.open(out).token_ids >= 0).sum("token").max())
        work = "a cell for each turn" if each_turn else "one cell"
        size = f"{turns} turns, {tokens:,} tokens"
        yield Measurement(work, size, "CLI", timing, most_mb=peaks[0] + 400 if turns > 2 else None)
