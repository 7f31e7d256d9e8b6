"""Decide who waited for whom, and what that cost. `report`, `diagnose` and `trace` all ask here.

Everything is a pure function of arrays, which have a row for each rank and a column for each step
unless they say otherwise. A rank is a row's position, and its caller knows its number.

    calls       the time for which collectives held a rank, and each call's transfer
    pauses      waiting for a peer's section or profiler, which is no one's fault
    window      what the profiled steps say about the others, where collectives were not timed
    work        a rank's own work: its steps less the time that it was held
    stragglers  which ranks have more work than the rest, throughout or for a while
    episodes    whether standing out in some steps is more than chance
    delays      what the steps would gain without each cause
    stages      what a pipeline's stage has more than the others, which is no rank's fault
    replay      how much of a slow stage's extra work a pipeline feels
    arrivals    the same questions for logs, which show only when hosts issued their calls
    repeats     whom to name for a cost that recurs over epochs and runs
"""
