"""With this folder on PYTHONPATH, `reelq serve` sees eight GPUs, which share the real ones."""

import sys
from dataclasses import replace

if "serve" in sys.orig_argv:
    from reelq.worker.hardware import Machine
    from reelq.worker.placement import Site

    real, plans = Machine.detect(), Site.plans
    Machine.detect = lambda with_gpus=True: replace(real, gpus=(real.gpus * 8)[:8])
    Site.plans = lambda site, card: [
        replace(plan, gpus=tuple(gpu % len(real.gpus) for gpu in plan.gpus))
        for plan in plans(site, card)
    ]
