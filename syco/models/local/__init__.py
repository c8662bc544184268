"""Running a study on a model whose weights are at hand.

These run on the host, and need no torch:

    workload, backend, exchange   turn each request into rounds of token sequences
    scheduler, tree, batch        put sequences in a radix tree over one pool of slots, and cut its
                                  new tokens into passes. A pass is launched before the last one is
                                  awaited, and its makeup never depends on timing
    stand_in                      answers passes without a model, for dry runs

These hold the model:

    source, loading, model, adapters   pin it and load it
    engine, selfcheck, sizing          choose the fastest path that gives its own numbers
    model_runner, passes, hooks        launch a pass. Its state stays behind three custom
                                       operators, so one compiled graph serves all layers
    attention, kernel, recurrent       attention over the pool, and recurrent layers' states
    tracing, trace_pass                run the last tokens again, with spans hidden
    readout, lens, sampler             edit, read and sample on the device
    linear, transfer                   products, and copies that never wait
    plain                              whole sequences: the reference, and the last resort
    entailment                         the default reader
    training/                          a LoRA's steps over the same tree, with gradients
"""
