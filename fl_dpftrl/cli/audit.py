"""`fl-dpftrl audit`: measures a strategy's ε from outside, and probes its assumptions."""

import itertools
import sys
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from typing import Annotated, Any

import typer

from fl_dpftrl import checks
from fl_dpftrl.cli.options import Json
from fl_dpftrl.cli.output import print_json, progress_bars
from fl_dpftrl.cli.plan_options import plan_arguments, with_plan_options

_DEFAULTS: dict[str, Any] = {"rounds": 12, "epsilon": 2.0, "delta": 1e-5, "cohort": 250}
_COHORTS = 8  # In the population of a plan that needs one.


@with_plan_options
def audit(
    context: typer.Context,
    strategy: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:FUNCTION",
            help="Builds a new strategy at each call. Default: ours, under the plan options.",
        ),
    ] = None,
    claimed_epsilon: Annotated[
        float | None, typer.Option(help="The claim to test. Default: its privacy_spent().")
    ] = None,
    canaries: Annotated[
        int | None, typer.Option(help="How many to pool. Default: enough for an error of 2%.")
    ] = None,
    array: Annotated[
        list[str] | None, typer.Option(help="Names an array of the stand-in model. Repeat it.")
    ] = None,
    metric: Annotated[
        list[str] | None, typer.Option(help="Names a metric that the nodes report. Repeat it.")
    ] = None,
    rounds: Annotated[
        int | None, typer.Option(help="The number of rounds. Default: 12, or the strategy's own.")
    ] = None,
    delta: Annotated[
        float | None, typer.Option(help="The claim's delta. Default: the strategy's, or 1e-5.")
    ] = None,
    population: Annotated[
        int | None,
        typer.Option(help="The nodes that can be counted on. With --cohort, gives the separation."),
    ] = None,
    cohort: Annotated[int | None, typer.Option(help="The nodes in a round.")] = None,
    epsilon: Annotated[float | None, typer.Option(help="The plan's budget. Default: 2.")] = None,
    statistics: Annotated[
        float, typer.Option(help="The plan's share for describe, which is then probed too.")
    ] = 0.0,
    holdout: Annotated[
        float, typer.Option(help="The share that never trains. With records, score is probed too.")
    ] = 0.0,
    consortium: Annotated[
        int | None,
        typer.Option(metavar="SILOS", help="With --unit record, a consortium of so many silos."),
    ] = None,
    colluders: Annotated[int, typer.Option(help="How many of them side with the server.")] = 1,
    seed: Annotated[
        int | None, typer.Option(help="Seeds the audit, and the noise unless --strategy is given.")
    ] = None,
    json: Json = False,
    **options: Any,
) -> None:
    """Measure a strategy's epsilon with canary nodes. Exits 1 if the claim or a probe fails."""
    from fl_dpftrl.simulations.audit.procedure import ARRAYS, METRICS
    from fl_dpftrl.simulations.audit.procedure import audit as run_audit
    from fl_dpftrl.simulations.user_functions import load_function

    plan_only = {"cohort": cohort, "epsilon": epsilon} | plan_arguments(options)
    plan_only |= {"statistics": statistics, "holdout": holdout}
    members = {"consortium": consortium, "colluders": colluders}
    # A strategy's own prints must not end up in the JSON.
    with redirect_stdout(sys.stderr), ExitStack() as stack:
        if strategy is None:
            shared = {"rounds": rounds, "delta": delta, "population": population}
            make_strategy, population, silo = _our_strategy(
                plan_only | shared, seed, consortium, colluders, stack
            )
        else:
            _refuse_plan_options(context, [*plan_only, *members])
            make_strategy, silo = load_function(strategy, "--strategy"), None
        bars = progress_bars()
        task = bars.add_task("Canaries")

        def show(done: int, total: int) -> None:
            bars.start()  # Not before, so that a refusal stays one line.
            bars.update(task, completed=done, total=total)
            if done == total:
                bars.stop()

        try:
            report = run_audit(
                make_strategy,
                rounds=rounds,
                claimed_epsilon=claimed_epsilon,
                delta=delta,
                population=population,
                canaries=canaries,
                arrays=array or ARRAYS,
                metrics=metric or METRICS,
                seed=seed,
                progress=show,
                silo=silo,
            )
        finally:
            bars.live.stop()
    if json:
        print_json(report.as_json())
    else:
        print(report)
    raise typer.Exit(0 if report.passed else 1)


def _our_strategy(
    arguments: dict[str, Any], seed: int | None, silos: int | None, colluders: int, stack: ExitStack
) -> tuple[Callable[[], Any], int, Callable[..., Any] | None]:
    """A function that builds our strategy, the population that it needs, and what its silos run."""
    from fl_dpftrl import make_plan
    from fl_dpftrl.aggregation.randomness import new_key
    from fl_dpftrl.silos import answer
    from fl_dpftrl.silos.folder.membership import MOST_MEMBERS
    from fl_dpftrl.simulations.audit.trials.subject import MAX_COHORT, MAX_ROUNDS
    from fl_dpftrl.simulations.network.folders import founded
    from fl_dpftrl.strategies import DPFTRL, SiloDPFTRL

    given = {name: value for name, value in arguments.items() if value is not None}
    settings = arguments | _DEFAULTS | given
    checks.whole("rounds", settings["rounds"], at_most=MAX_ROUNDS)
    cohort = checks.whole("cohort", settings["cohort"], at_most=MAX_COHORT)
    records = settings["unit"] == "record"
    if records or settings["participation"] == "sampled":
        settings["population"] = given.get("population", _COHORTS * cohort)
    elif "population" not in given:
        del settings["cohort"]
    if "noise_multiplier" in given:
        settings["epsilon"] = arguments["epsilon"]
    plan = make_plan(**settings)
    calls = itertools.count()
    nodes: dict[str, Any] = {"num_sampled_clients": cohort, "min_available_nodes": cohort}
    if silos is None and colluders != 1:
        raise ValueError("--colluders goes with --consortium.")
    if silos is not None:
        if not records:
            raise ValueError("--consortium goes with --unit record.")
        silos = checks.whole("consortium", silos, at_most=MOST_MEMBERS)
        checks.whole("colluders", colluders, at_least=0, at_most=max(1, silos - 1))
        nodes = {"consortium": stack.enter_context(founded(silos, colluders, plan)).file}
    elif records:
        nodes = {"min_available_nodes": 2}

    def next_seed() -> int | None:
        return None if seed is None else int.from_bytes(new_key(seed, "audit", next(calls)))

    def make_strategy() -> Any:
        return (SiloDPFTRL if records else DPFTRL)(
            plan,
            clipping_norm=1.0,
            server_momentum=settings["momentum"],
            server_learning_rate=settings["learning_rates"],
            cohort_timeout=0,
            seed=next_seed(),
            **nodes,
        )

    def silo(message: Any, **table: Any) -> Any:
        return answer(message, **table, seed=next_seed())

    population = plan.population if plan.rule.turns else None
    return make_strategy, population or cohort, silo if records else None


def _refuse_plan_options(context: typer.Context, names: list[str]) -> None:
    for name in names:
        source = context.get_parameter_source(name)
        if source and source.name != "DEFAULT":
            raise ValueError(
                f"--{name.replace('_', '-')} sets up our own strategy, and does not go with "
                "--strategy. To state a claim, use --claimed-epsilon."
            )
