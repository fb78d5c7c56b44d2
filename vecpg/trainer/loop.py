"""The training loop: collect, update, report."""

from collections.abc import Generator

from vecpg.trainer.job import Job
from vecpg.trainer.report import Report
from vecpg.trainer.run import Run


def training_loop(run: Run) -> Generator[Report]:
    """Train until the run is done. However the loop ends, `run.session` saves what it can."""
    if run.is_finished:
        return
    schedule = run.schedule
    with run.session() as signals:
        while not schedule.is_done:
            with run.training():
                while not schedule.is_report_due:
                    rollout = run.rollouts.collect()
                    with signals.deferred():
                        losses = run.learner.update(rollout, schedule.progress)
                        run.finish_update(losses, signals)
                evaluation = run.evaluator.periodic() if schedule.is_evaluation_due else None
                with signals.deferred():
                    report = run.report(evaluation)
            yield report


def train_to_the_end(job: Job) -> Run:
    run = Run(job, caller_runs_between_reports=False)
    for _ in training_loop(run):
        pass
    return run
