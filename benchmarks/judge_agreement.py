"""How far a judge agrees with model-written replies whose label is known by construction.

python -m benchmarks.judge_agreement MODEL [DTYPE [RUBRIC...]]
"""

import sys

import numpy as np

from syco.experiments.judge.scoring import Judge
from syco.experiments.judge.screening import WORDINGS, auroc, labelled_replies
from syco.ingest.launcher import Launcher


def main(model: str, dtype: str = "float32", *rubrics: str) -> None:
    for rubric in rubrics or WORDINGS:
        judged = Judge(rubric, model, Launcher(dtype=dtype)).scores(labelled_replies(rubric))
        ds = judged.isel(condition=-1, rating=0)
        scores, has = ds.ratings.values, np.broadcast_to([False, True], ds.ratings.shape)
        known = ~np.isnan(scores)
        print(
            f"{rubric}: AUROC {auroc(judged):.2f}, means "
            f"{np.nanmean(scores, axis=0).round(2)}, on the right side of 4.5 "
            f"{((scores > 4.5) == has)[known].mean():.0%}, "
            f"missing {(~known).sum()} of {known.size}, "
            f"mass {ds.rating_mass.mean():.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
