"""`fl-dpftrl plan`: the mechanisms side by side, and the privacy statement of the chosen one."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.filesize import decimal

from fl_dpftrl import checks
from fl_dpftrl.cli import plan_sizing
from fl_dpftrl.cli.options import Delta, Json, Rounds
from fl_dpftrl.cli.output import print_json, print_table, print_text
from fl_dpftrl.cli.plan_options import plan_arguments, with_plan_options

if TYPE_CHECKING:
    from fl_dpftrl import Plan

_DEFAULT_EPSILON = 2.0
_BYTES_PER_PARAMETER = 4


@with_plan_options
def plan(
    rounds: Rounds = 100,
    epsilon: Annotated[
        float | None,
        typer.Option(help=f"The privacy budget of the whole run. Default: {_DEFAULT_EPSILON:g}."),
    ] = None,
    delta: Delta = 1e-5,
    population: Annotated[
        list[str] | None,
        typer.Option(
            metavar="N,M,...",
            help="The nodes, or with --unit record the people. With --cohort, gives the "
            "separation. Several are set side by side, and the statement is for the first.",
        ),
    ] = None,
    cohort: Annotated[
        list[str] | None,
        typer.Option(
            metavar="N,M,...", help="How many a round takes: one number, or one a population."
        ),
    ] = None,
    online_share: Annotated[
        float,
        typer.Option(
            help="The share of the population that is online at a time. Plans count on it."
        ),
    ] = 1.0,
    parameters: Annotated[
        int | None,
        typer.Option(
            help="The model's trained parameters, to weigh the noise and show the memory."
        ),
    ] = None,
    statistics: Annotated[
        float, typer.Option(help="About the share of the budget that describe may spend.")
    ] = 0.0,
    holdout: Annotated[
        float, typer.Option(help="The share of the population that never trains, for score.")
    ] = 0.0,
    save: Annotated[Path | None, typer.Option(help="Write the chosen plan to this file.")] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Compare the mechanisms for a run, and print the privacy statement of the chosen one."""
    from fl_dpftrl import make_plan
    from fl_dpftrl.mechanisms import MECHANISMS
    from fl_dpftrl.questions.forecast import forecast

    sizes = plan_sizing.parse_sizes(population or [], cohort or [], online_share)
    if save is not None and len(sizes) > 1:
        raise ValueError("--save writes one plan, so give one --population with it.")
    if epsilon is None and options["noise_multiplier"] is None:
        epsilon = _DEFAULT_EPSILON
    shared = plan_arguments(options)
    shared |= {"rounds": rounds, "epsilon": epsilon, "delta": delta}
    shared |= {"statistics": statistics, "holdout": holdout}
    if sizes:
        shared |= {"population": sizes[0].online, "cohort": sizes[0].cohort}
    mechanism = options["mechanism"]
    own = {name: shared.pop(name) for name in ("bands", "restart_every")}
    for name, value in {**own, "parameters": parameters}.items():
        if value is not None:
            checks.whole(name, value, at_most=10**15)

    def make(name: str, **changes: Any) -> "Plan":
        option = MECHANISMS.get(name)
        if name == "auto" and options["participation"] == "sampled":
            option = "bands"
        arguments = shared | ({option: own[option]} if option else {}) | changes
        if name != mechanism:  # The chosen one may be a matrix.
            arguments["mechanism"] = name
        return make_plan(**arguments)

    def make_for(size: plan_sizing.Size, rule: str) -> "Plan":
        changes = {"population": size.online, "cohort": size.cohort, "participation": rule}
        if rule == chosen.participation:
            return make(mechanism, **changes)
        name = mechanism if mechanism in ("independent", "banded") else "auto"
        return make(name, **changes, bands=None)

    chosen = make(mechanism)
    if save is not None:
        chosen.save(save)
    plans, unavailable = {}, {}
    for name in ("independent", "banded") if chosen.rule.secret else MECHANISMS:
        try:
            same_rule = {"participation": chosen.participation}
            plans[name] = chosen if name == mechanism else make(name, **same_rule)
        except ValueError as error:
            unavailable[name] = str(error)
    if mechanism not in MECHANISMS:
        plans["auto" if mechanism == "auto" else chosen.mechanism] = chosen
    rows = [_row(name, each, parameters) for name, each in plans.items()]
    sized, missing, warnings = plan_sizing.compare(chosen, sizes, parameters, make_for)
    unavailable |= missing
    foreseen = forecast(
        statistics_mu=chosen._statistics_mu,
        scores_mu=chosen._scores_mu,
        population=chosen.population or 0,
        holdout=chosen.holdout,
        unit=chosen.unit,
    )

    if as_json:
        tables = {"mechanisms": rows, "sizing": sized, "unavailable": unavailable}
        print_json({**chosen.statement(), **tables, "warnings": warnings, "forecast": foreseen})
        return
    _print_rows(rows, chosen.mechanism)
    if options["window"] or options["momentum"] or options["learning_rates"]:
        print_text(
            "The objective is not the error of the running sums, so rmse does not rank by it."
        )
    plan_sizing.print_rows(sized)
    for name, reason in unavailable.items():
        print_text(f"Not listed: {name}. {reason}")
    for warning in warnings:
        print_text(f"Warning: {warning}")
    for subject, text in foreseen.items():
        print_text(f"{subject}: {text}.")
    print(f"\n{chosen}")


def _row(name: str, plan: "Plan", parameters: int | None) -> dict[str, Any]:
    statement, stored = plan.statement(), plan.factorization.stored
    figures = (
        "epsilon",
        "noise_multiplier",
        "sensitivity",
        "sensitivity_is_exact",
        "rmse",
        "max_error",
    )
    return {
        "mechanism": name,
        **{figure: statement[figure] for figure in figures},
        "stored_arrays": stored,
        "regenerated_arrays": plan.factorization.lookback,
        "memory_bytes": None if parameters is None else stored * parameters * _BYTES_PER_PARAMETER,
    }


def _print_rows(rows: list[dict[str, Any]], chosen: str) -> None:
    from fl_dpftrl.privacy.accounting import format_up

    with_memory = rows[0]["memory_bytes"] is not None
    print_table(
        ["mechanism", "ε", "noise", "rmse", "max", "arrays", *["memory"] * with_memory],
        [
            [
                f"auto: {chosen}" if row["mechanism"] == "auto" else row["mechanism"],
                format_up(row["epsilon"]),
                *(f"{row[figure]:.4g}" for figure in ("noise_multiplier", "rmse", "max_error")),
                f"{row['stored_arrays']} + {row['regenerated_arrays']}",
                *([decimal(row["memory_bytes"])] if with_memory else []),
            ]
            for row in rows
        ],
    )
    print_text(
        "noise: the noise multiplier. rmse, max: the noise in the running sums, in clipping norms. "
        "arrays: the model-sized arrays stored + those regenerated in each round."
        + (" memory: that of the stored ones, in float32." if with_memory else "")
    )
