"""Runs a study: calibrate every contender, tune it on validation data, train it with each seed."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rich.progress import Progress

from fl_dpftrl.simulations.data import load_federation
from fl_dpftrl.simulations.learners.apps.app import App
from fl_dpftrl.simulations.learners.apps.learner import AppLearner, load_app
from fl_dpftrl.simulations.learners.built_in.clients import Clients
from fl_dpftrl.simulations.learners.built_in.scattering import scattered
from fl_dpftrl.simulations.learners.built_in.silos import Silos
from fl_dpftrl.simulations.learners.contract import Learner, Metric
from fl_dpftrl.simulations.learners.folders.learner import FolderLearner
from fl_dpftrl.simulations.learners.folders.project import Project, read_project
from fl_dpftrl.simulations.network.engines import running_on
from fl_dpftrl.simulations.studies import results, tuning
from fl_dpftrl.simulations.studies.contenders import Contender, make_contenders
from fl_dpftrl.simulations.studies.deployment import why_useless, write_deployments
from fl_dpftrl.simulations.studies.hyperparameters import Hyperparameters, median_update
from fl_dpftrl.simulations.studies.progress import Ticker
from fl_dpftrl.simulations.studies.saved_runs import SavedRuns, inputs_of
from fl_dpftrl.simulations.studies.settings import Study, is_folder
from fl_dpftrl.simulations.studies.training import Trainer, nodes_of, world_of


def run(
    study: Study,
    out: Path | None = None,
    progress: Progress | None = None,
    app: App | Project | None = None,
) -> dict[str, Any]:
    """Return the results document. With `out`, runs are kept there and never repeated."""
    if study.save_models and out is None:
        raise ValueError("save_models needs a folder to save them in. Give out too.")
    learner = learner_of(study, app)
    contenders = make_contenders(study, world_of(study, learner), learner.own)
    baseline = learner.baseline(study.seed, study.rounds)
    metric = Metric.among(baseline[1], study.metric, study.minimize)
    learner.initial_arrays(study.seed)  # A model that cannot be built is refused before any run.
    notes, update_norm = list(learner.notes), None
    if "flower-dp" in study.strategy and study.clipping_norm is None:
        update_norm = median_update(study, learner)
        contenders = make_contenders(study, world_of(study, learner), learner.own, update_norm)
    if study.tune:
        validation = learner.for_validation()
        Metric.among(validation.baseline(study.seed, study.rounds)[1], metric.name, None)
        notes.append(validation.notes[-1])
        # Where whole users are held out, a smaller cohort keeps the separation.
        cohort = max(1, study.cohort * validation.population // learner.population)
        smaller = replace(study, cohort=cohort)
        entrants = make_contenders(smaller, world_of(smaller, validation), learner.own, update_norm)
        entrants = [each for each in entrants if not each.is_own]

    saved = SavedRuns(out)
    progress = progress or Progress(disable=True)
    ticker = Ticker(progress, study, contenders)
    chosen = {each.key: each.default for each in contenders}
    runs: list[dict[str, Any]] = []
    useful = []
    with progress:
        if study.tune:
            with _runner(smaller, validation, metric, saved, ticker, final=False) as trial:
                chosen |= tuning.tune(entrants, trial, metric, study.tune, validation.one_step)
        with _runner(study, learner, metric, saved, ticker, final=True) as final:
            for each in contenders:
                row = [final(each, chosen[each.key], study.seed + i) for i in range(study.seeds)]
                row = [run | {"useless": why_useless(run, metric, baseline)} for run in row]
                runs += row
                ticker.complete(each)
                if not any(run["useless"] for run in row):
                    useful.append((each, chosen[each.key]))
    if out is not None:
        write_deployments(out, study, useful)
    strategies = [(each, each.prepare(chosen[each.key])) for each in contenders]
    return results.document(study, learner, metric, baseline, notes, strategies, runs)


def learner_of(study: Study, app: App | Project | None = None) -> Learner:
    if study.app is not None:
        if app is None and is_folder(study.app):
            app = read_project(study.app, study.run_config)
        if isinstance(app, Project):
            if not study.population:
                raise ValueError("An app's folder needs population: the number of its nodes.")
            people = study.population if study.silos else None
            nodes = study.silos or study.population
            return FolderLearner(app, nodes, people, study.rounds, study.score, study.holdout)
        app = app or load_app(study.app)
        if study.unit == "record":
            return AppLearner(app, study.population)
        if study.population not in (None, app.nodes):
            raise ValueError(
                f"population is {study.population:,}, and the app has {app.nodes:,} nodes. Set "
                "their number in the App."
            )
        return AppLearner(app)
    # An app's study does without scikit-learn.
    from fl_dpftrl.simulations.learners.built_in.learner import KerasLearner

    federation = load_federation(study)
    if study.model == "scattering":
        federation = scattered(federation)
    kind = Silos if study.unit == "record" else Clients
    return KerasLearner(kind(federation, study.model, study.local_epochs, study.batch_size))


@contextmanager
def _runner(
    study: Study, learner: Learner, metric: Metric, saved: SavedRuns, ticker: Ticker, final: bool
) -> Iterator[tuning.Runner]:
    """Lend a function that gives a run's record, from the saved runs if it is there."""
    common = inputs_of(study) | {"digest": learner.digest(), "versions": results.versions(learner)}
    keep_model = final and study.save_models

    def find_or_train(contender: Contender, settings: Hyperparameters, seed: int) -> dict[str, Any]:
        inputs = common | asdict(settings)
        inputs |= {"strategy": contender.name, "epsilon": contender.target_epsilon, "seed": seed}
        ticker.begin(contender)
        record = saved.find(inputs, with_model=keep_model)
        if record is None or not _still_holds(record, contender, settings, metric):
            outcome = trainer.run(contender, settings, seed, ticker.advance)
            record = outcome.record
            # A failure may have been the machine's, so a resumed study tries that run again.
            if not record["failure"]:
                saved.keep(inputs, record, learner.exported(outcome.arrays) if keep_model else None)
        if keep_model and not record["failure"]:
            saved.hand_over_model(inputs, f"{contender.file_name}-seed-{seed}")
        score = "failed" if record["failure"] else f"{record['metrics'][metric.name]:.4g}"
        ticker.end(f"{f'seed {seed}' if final else 'tuning'}, {metric.name} {score}")
        return record

    with running_on(study.engine, nodes_of(study, learner)) as train:
        trainer = Trainer(study, learner, train, metric.name, curve_points=20 if final else 1)
        yield find_or_train


def _still_holds(
    record: dict[str, Any], contender: Contender, settings: Hyperparameters, metric: Metric
) -> bool:
    """A saved run may have followed another metric, or come from an earlier version."""
    ready = contender.prepare(settings)
    return (
        record["usable_replies"] is not None
        and record["metrics"].get(metric.name) is not None
        and metric.name in record["metrics_by_round"]
        and record["plan"] == ready.plan_arguments
        and math.isclose(record["noise_multiplier"], ready.noise_multiplier, rel_tol=1e-6)
    )
