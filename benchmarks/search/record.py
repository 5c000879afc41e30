"""Train every configuration of a grid in tables/, and write the learning curves to a CSV file there.

python benchmarks/search/record.py NAME ...
"""

import csv
import json
import math
import sys
import tempfile

from tasks import TABLES, TableTask

import headsweep
from headsweep.storage.sweep_store import SweepFolder

for table in map(TableTask, sys.argv[1:]):
    with tempfile.TemporaryDirectory() as storage, (TABLES / f"{table.name}.csv").open("w") as file:
        headsweep.run(TABLES / f"{table.name}.yaml", {"storage": storage, "precision": "fp32"})
        sweep_store, writer = SweepFolder(f"{storage}/{table.name}"), csv.writer(file, lineterminator="\n")
        objective = sweep_store.read_objective()
        writer.writerow([*table.parameters, objective.metric])
        for trial in sorted(sweep_store.read_trials(), key=lambda trial: json.dumps(trial.params)):
            costs = [objective.compute_costs(epoch)[0] for epoch in trial.history]
            costs += [math.inf] * (trial.params["epochs"] - len(costs))  # Pad the curve of a diverged trial.
            writer.writerow([*table.make_key(trial.params), " ".join(f"{cost:.5g}" for cost in costs)])
