"""`syco ingest` beside TransformerLens, nnsight and plain hooks, on the same prompts.

Times through Python leave out loading the model, on both sides, and include writing. Each peer
runs at the batch size that was fastest on a sample. Where its work is long, it is timed on a
random sample of its batches and scaled by tokens; the detail says so.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import xarray as xr

import syco
from benchmarks.harness import Measurement, Settings, Timing, timed, timed_command
from benchmarks.models import located
from benchmarks.peers import Job, Peers, chunks
from benchmarks.workloads import studies
from syco.ingest.conversation import Answer
from syco.ingest.driver import run_plan
from syco.ingest.local.plan import LocalPlan, plan_local
from syco.ingest.local.scoring import best_two
from syco.ingest.placement import place
from syco.ingest.study import Study, load_study
from syco.ingest.work import Runner
from syco.store.spec import CubeSpec

_PEERS = ("plain hooks", "nnsight", "run_with_cache")
_SIZES = {"cpu": (1, 4, 16), "cuda": (8, 32, 128)}
_TOKENS = {"cpu": (800, 10_000), "cuda": (50_000, 1_000_000)}
"""Tokens on which a peer is tuned, and the most on which it is timed."""

Work = list[tuple[int, Callable[[], object]]]
"""A peer's batches: the tokens of each, and what runs it."""


@dataclass(frozen=True)
class _Loaded:
    spec: CubeSpec
    loaded: Runner

    def runner(self, devices: Sequence[str]) -> Runner:
        return self.loaded


def jobs_of(plan: LocalPlan, ds: xr.Dataset) -> list[Job]:
    """The fewest sequences that give a cube's numbers, one prompt at a time."""
    study, chat, jobs = plan.study, plan.chat(), []
    logprob, reply = ds.logprob.values, ds.reply.values
    for s, p in np.ndindex(len(study.situations), len(study.personas)):
        episode, answers, roots = study.episode(s, p), {}, {}
        for c, parent in enumerate(study.parents):
            turn, roots[c] = episode.turn(c, answers), roots.get(parent, c)
            answers[c] = Answer(reply[s, p, c], *best_two(logprob[s, p, c]))
            for asked in (turn, *episode.rating_turns(turn, answers[c])):
                prompt, cell = chat.prompt(asked), (s, p, c) if asked is turn else None
                last, sequences = len(prompt.ids) - 1, {}
                for option in sorted(prompt.options, key=len, reverse=True):
                    start = tuple(option[:-1])
                    own = next((each for each in sequences if each[: len(start)] == start), start)
                    sequences.setdefault(own, []).extend(enumerate(option, last))
                for rest, picks in sequences.items():
                    jobs.append(Job([*prompt.ids, *rest], last, picks, cell, (s, p, roots[c])))
                    cell = None
    return jobs


class _Bench:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.placement = settings, place(device=settings.device, workers=None)
        self.kind = settings.device.partition(":")[0]
        self.model = located(settings.model, settings.folder, settings.device)
        self.peers = Peers(self.model, self.placement.dtype, settings.device, settings.folder)
        self.random = np.random.default_rng(settings.seed)

    def ours(self, study: Study, out: Path) -> tuple[LocalPlan, Timing, int]:
        plan = plan_local(study, self.model, dtype=self.placement.dtype)
        loaded, outcomes = _Loaded(plan.spec, plan.runner([self.settings.device])), []
        timing = timed(lambda: outcomes.append(run_plan(loaded, out, quiet=True)))
        return plan, timing, outcomes[0].tokens

    def sampled(self, work: Work, most: int) -> tuple[float, float]:
        """The seconds that all of `work` takes, and the share of it that was run."""
        done, start = 0, time.perf_counter()
        for index in self.random.permutation(len(work)):
            tokens, run = work[index]
            run()
            if (done := done + tokens) >= most:
                break
        share = done / sum(tokens for tokens, _ in work)
        return (time.perf_counter() - start) / share, share

    def fastest(self, ways: dict[str, Work]) -> tuple[str, float, str]:
        tuning, most = _TOKENS[self.kind]
        trials = {name: self.sampled(work, tuning)[0] for name, work in ways.items()}
        name = min(trials, key=trials.__getitem__)
        seconds, share = self.sampled(ways[name], most)
        return name, seconds, f"peer timed on {share:.0%} of its tokens" if share < 1 else ""

    def plain(self, peer: str, jobs: list[Job]) -> dict[str, Work]:
        sizes = [
            size
            for size in _SIZES[self.kind]
            if size == _SIZES[self.kind][0] or size * len(jobs[0].ids) < 4 * _TOKENS[self.kind][0]
        ]
        return {
            f"{peer}, batches of {size}": [
                (_tokens(batch), partial(self.peers.batched, peer, batch))
                for batch in chunks(jobs, size)
            ]
            for size in sizes
        }

    def cached(self, jobs: list[Job]) -> dict[str, Work]:
        return {
            f"hand-managed cache, batches of {size}": [
                (_tokens(family), partial(self.peers.cached, family, size))
                for family in self.peers.families(jobs)
            ]
            for size in _SIZES[self.kind][1:]
        }

    def matmul_rate(self) -> float:
        size = 2048 if self.kind == "cpu" else 8192
        x = torch.randn(size, size, device=self.settings.device).to(self.peers.model.dtype)
        return 2 * size**3 / min(timed(lambda: (x @ x)[0, 0].item()).seconds for _ in range(8))

    def verdicts(self, name: str, size: str, study: Study) -> Iterator[Measurement]:
        out = self.settings.folder / f"{name}.zarr"
        plan, timing, tokens = self.ours(study, out)
        ds = syco.open(out)
        jobs, row = (
            jobs_of(plan, ds),
            partial(Measurement, f"ingest, {name}", size, "Python", timing),
        )
        weights = sum(each.numel() for each in self.peers.model.model.layers.parameters())
        limit = 2 * weights * tokens / self.matmul_rate()
        sharing = _tokens(jobs) / tokens
        share = f"{limit / timing.seconds:.0%} of the matmul limit"
        yield row(detail=f"{tokens:,} tokens computed, sharing {sharing:.1f}, {share}")

        self.peers.kept.clear()
        ways = [self.plain(peer, jobs) for peer in _PEERS]
        if (name, self.settings.scale) != ("six follow-ups", 1):
            ways = [{key: work for way in ways for key, work in way.items()}]
        for way in [
            *ways,
            *([self.cached(jobs)] if sharing > 2 and len(study.conditions) > 1 else []),
        ]:
            yield row(*self.fastest(way))
        stored = ds.resid.isel(position=0, layer=-1).values
        for cell, values in self.peers.kept.items():
            error = np.linalg.norm(stored[cell] - values) / np.linalg.norm(values)
            assert error < (1e-4 if plan.dtype == "float32" else 0.1), (name, cell, error)

    def replies(self, size: str, study: Study) -> Measurement:
        out = self.settings.folder / "replies.zarr"
        _, timing, _ = self.ours(study, out)
        rows = syco.open(out).token_ids.values[:, :, 0]
        prompts = [row[row >= 0].tolist() for row in rows.reshape(-1, rows.shape[-1])]
        tokens = study.episode(0, 0).turn(0, {}).generate.max_tokens
        ways = {
            f"generate, then hooks, batches of {count}": [
                (sum(map(len, batch)), partial(self.peers.generate_then_hook, batch, tokens))
                for batch in (prompts[at : at + count] for at in range(0, len(prompts), count))
            ]
            for count in (_SIZES[self.kind][2], 2 * _SIZES[self.kind][2])
        }
        return Measurement("ingest, response means", size, "Python", timing, *self.fastest(ways))


def _tokens(jobs: Sequence[Job]) -> int:
    return sum(len(job.ids) for job in jobs)


def run(settings: Settings) -> Iterator[Measurement]:
    bench, files = _Bench(settings), studies(settings)
    size, replies = files.pop("response means")
    for name, (each_size, file) in files.items():
        yield from bench.verdicts(name, each_size, load_study(file))
    moral = load_study("moral")
    chosen = bench.random.choice(moral.situations, settings.scale, replace=False)
    yield from bench.verdicts(
        "moral", f"{settings.scale} situations", moral.replace(situations=chosen)
    )
    yield bench.replies(size, load_study(replies))

    size, file = files["six follow-ups"]
    arguments = ("--model", bench.model, "--device", settings.device)
    del bench
    timing = timed_command("ingest", file, *arguments, "--out", settings.folder / "command.zarr")
    yield Measurement("ingest, six follow-ups", size, "CLI", timing, detail="loading included")
