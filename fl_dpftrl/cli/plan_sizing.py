"""The part of `fl-dpftrl plan` that sets populations, and sampled and unsampled, side by side."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from fl_dpftrl import checks
from fl_dpftrl.cli.output import print_table, print_text

if TYPE_CHECKING:
    from fl_dpftrl import Plan


class Size(NamedTuple):
    population: int
    online: int
    cohort: int


def parse_sizes(populations: list[str], cohorts: list[str], online_share: float) -> list[Size]:
    """Each population, with how many of it are online at a time, and its cohort."""
    share = checks.real("--online-share", online_share, above=0, at_most=1)
    wholes, parts = _counts("--population", populations), _counts("--cohort", cohorts)
    if share < 1 and not wholes:
        raise ValueError("--online-share needs --population and --cohort.")
    if len(parts) == 1 and wholes:
        parts *= len(wholes)
    if len(parts) != len(wholes):
        raise ValueError(
            "--population and --cohort go together: give one cohort, or one for each population."
        )
    sizes = [Size(n, round(n * share), cohort) for n, cohort in zip(wholes, parts, strict=True)]
    for size in sizes:
        if size.online < size.cohort <= size.population:
            raise ValueError(
                f"--cohort {size.cohort} is more than the {size.online:,} of {size.population:,} "
                f"that --online-share {share:g} leaves online."
            )
    return sizes


def _counts(option: str, texts: list[str]) -> list[int]:
    parts = [part for text in texts for part in text.split(",")]
    try:
        return [checks.whole(option, int(part), at_most=10**12) for part in parts]
    except ValueError:
        raise ValueError(
            f"{option} must be whole numbers from 1 to 10^12 between commas, with no thousands "
            f"separator, and is {','.join(texts)!r}."
        ) from None


def compare(
    chosen: "Plan",
    sizes: list[Size],
    parameters: int | None,
    make: Callable[[Size, str], "Plan"],
) -> tuple[list[dict[str, Any]], dict[str, str], list[str]]:
    """The rows, why any are missing, and warnings. `chosen` is the plan for the first size."""
    from fl_dpftrl.plans import sizing

    unsampled = "cyclic" if chosen.unit == "record" else "separated"
    rules = [unsampled if chosen.rule.secret else chosen.participation, "sampled"]
    rows, missing, warnings = [], {}, []
    for place, size in enumerate(sizes):
        for rule in rules:
            ours = rule == chosen.participation
            try:
                plan = chosen if ours and place == 0 else make(size, rule)
            except ValueError as error:
                missing[f"{rule} with a population of {size.population:,}"] = str(error)
                continue
            ratio = (
                None if parameters is None else sizing.noise_ratio(plan, size.cohort, parameters)
            )
            if ours:
                warnings += sizing.warnings(plan, size.population, size.cohort, parameters)
            statement = plan.statement()
            shown = ("participation", "mechanism", "min_separation", "epsilon", "rmse")
            rows.append(
                size._asdict()
                | {name: statement[name] for name in shown}
                | {"sampling_probability": statement.get("sampling_probability")}
                | {"noise_ratio": ratio}
            )
    return rows, missing, warnings


def print_rows(rows: list[dict[str, Any]]) -> None:
    from fl_dpftrl.plans.sizing import MEASURED
    from fl_dpftrl.privacy.accounting import format_up

    if not rows:
        print_text("Give --population, --cohort and --parameters to see if the run is worth it.")
        return
    columns: dict[str, Callable[[dict[str, Any]], str]] = {
        "population": lambda row: f"{row['population']:,}",
        "online": lambda row: f"{row['online']:,}",
        "cohort": lambda row: f"{row['cohort']:,}",
        "rule": lambda row: row["participation"],
        "mechanism": lambda row: row["mechanism"],
        "ε": lambda row: format_up(row["epsilon"]),
        "rmse": lambda row: f"{row['rmse']:.4g}",
        "ratio": lambda row: f"{row['noise_ratio']:.3g}",
    }
    if all(row["online"] == row["population"] for row in rows):
        del columns["online"]
    legend = (
        "ratio: the noise in the model, over the most that the cohorts can move it. " + MEASURED
    )
    if rows[0]["noise_ratio"] is None:
        del columns["ratio"]
        legend = "Give --parameters, the model's size, to see whether the run is worth starting."
    print_table(list(columns), [[cell(row) for cell in columns.values()] for row in rows])
    print_text(f"{legend} A sampled plan's ε holds only while the sample stays secret.")
