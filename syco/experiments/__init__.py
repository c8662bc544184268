"""What needs both a model and queries. Every experiment is built from the same parts:

    experiment   the source cube, its study and model found again, and where the model runs
    splits       the cells that are chosen, fitted on and held out
    folder       an output folder: its lock, and resuming only the same design
    trials       a cube's trials, asked again to be patched or traced

`ingest.launcher` runs any plan with the user's options. `queries.controls` compares edited
models with the unedited one, and with random controls.
"""
