"""A sweep's outputs: the report, the model card, and the winner's test score, sweep file and signature."""

from collections.abc import Callable

import torch

from headsweep.core.errors import InputError, SweepError
from headsweep.core.user_code import trainer_code
from headsweep.reporting.charts import build_best_score_curve
from headsweep.reporting.findings import build_findings
from headsweep.reporting.importance import estimate_importance
from headsweep.reporting.leaderboard import build_leaderboard
from headsweep.reporting.pages import ReportData, render_model_card, render_report
from headsweep.reporting.winner import Winner
from headsweep.source.trainer_source import PARENT_PLACEHOLDER
from headsweep.state.rng import preserve_global_rng_state
from headsweep.storage.sweep_store import FINDINGS, SweepFolder
from headsweep.trainer.base import Split, Trainer
from headsweep.trainer.plots import Picture


def write_summary(
    sweep_directory: SweepFolder, log: Callable[[str], None], latest: tuple[Trainer, Split] | None = None
) -> None:
    """Write report.html, README.md, winner.yaml and the findings into `sweep_directory`.

    `latest` is the current trainer and split, if they are already loaded. The test scores, the plots and the MLflow
    model are omitted if the winner's code or data cannot be loaded.
    """
    configurations = sweep_directory.read_configurations()
    rows = build_leaderboard(sweep_directory, configurations)
    winner = Winner(sweep_directory, rows)
    trainer_and_split = latest if winner.has_latest_split else None
    try:
        trainer_and_split = trainer_and_split or winner.open_data()
    except SweepError as error:
        log(f"The report has no pictures of the winner: {error}")
    for name, reason in winner.secret_files.items():
        log(f"{name.replace(PARENT_PLACEHOLDER, '..')} is not stored with the sweep, because {reason}.")
    pictures: list[Picture] = []
    if trainer_and_split:
        for missing_output, write_output in {
            "no test score": lambda: winner.evaluate_test_split(*trainer_and_split),
            "no pictures": lambda: pictures.extend(winner.create_pictures(*trainer_and_split)),
            "no MLflow model": lambda: winner.write_model_metadata(*trainer_and_split),
        }.items():
            try:
                with trainer_code("Creating this output"), torch.no_grad(), preserve_global_rng_state():
                    write_output()
            except InputError as error:
                log(f"The winner has {missing_output}. {error}")
    trainer, objective = trainer_and_split[0] if trainer_and_split else Trainer, sweep_directory.read_objective()
    effects = estimate_importance(configurations, objective)
    by_id = {configuration.id: configuration for configuration in configurations}
    trainer_class = type(trainer_and_split[0]) if trainer_and_split else winner.load_trainer_class()
    report_data = ReportData(
        sweep_directory.name,
        winner.manifest,
        rows,
        [by_id[row["trial"]] for row in rows],
        build_findings(rows, winner.manifest, trainer_class, effects),
        f"trials/{winner.row['dir'].rpartition('/')[2]}/best.pt",
        effects,
        build_best_score_curve(configurations, objective),
        pictures,
    )
    sweep_directory.files.write("report.html", render_report(report_data).encode())
    sweep_directory.files.write("README.md", render_model_card(report_data, trainer.terms, trainer.usage).encode())
    sweep_directory.files.write("winner.yaml", winner.render_sweep_file().encode())
    sweep_directory.files.write_json(FINDINGS, report_data.findings)
