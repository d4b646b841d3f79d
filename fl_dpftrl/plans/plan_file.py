"""Plans as JSON files.

The checksum is over the values and not the bytes, so a file survives other line ends, a byte-order
mark and reindenting. It catches accidents and is no signature. What keeps a loaded plan honest is
that its sensitivity and ε are computed again from its matrix.

Format 1 has only unsampled plans of nodes. Format 2 adds the unit, the rule's name, the population
and the cohort, for the other plans. Format 3 has those for every plan, and the questions' budgets.
"""

import base64
import hashlib
import json
import math
import zlib
from dataclasses import asdict, fields
from typing import Any, TypeVar

import numpy as np

from fl_dpftrl import checks
from fl_dpftrl.mechanisms import MAX_ROUNDS, OWN_MATRIX
from fl_dpftrl.mechanisms.banded import ScaledToeplitz
from fl_dpftrl.mechanisms.banded_inverse import BandedInverse
from fl_dpftrl.mechanisms.blt import BufferedToeplitz
from fl_dpftrl.mechanisms.contract import Doubles, Mechanism
from fl_dpftrl.mechanisms.independent import Independent
from fl_dpftrl.mechanisms.matrix import Matrix
from fl_dpftrl.mechanisms.prefix import Prefix
from fl_dpftrl.mechanisms.tree import Tree
from fl_dpftrl.plans.guarantee import Guarantee
from fl_dpftrl.privacy.participation import Participation
from fl_dpftrl.rules.contract import Rule
from fl_dpftrl.rules.grouped import UNITS, Grouped, Sampled
from fl_dpftrl.rules.separated import Separated

FORMATS = (1, 2, 3)
MAX_BYTES = 2**27
_KIND = "fl-dpftrl plan"
_MAX_ENTRIES = 4096**2

FORMS: dict[str, tuple[type[Mechanism], ...]] = {
    "independent": (Independent,),
    "prefix": (Prefix,),
    "tree-plain": (Tree,),
    "tree": (Tree,),
    "blt": (BufferedToeplitz,),
    "banded": (Matrix, ScaledToeplitz),
    "banded-inverse": (BandedInverse,),
    "dense": (Matrix,),
    OWN_MATRIX: (Matrix,),
}
"""The classes of each mechanism. Files hold their names and their fields, so neither may change."""

_Plan = TypeVar("_Plan", bound=Guarantee)


def dumps(plan: Guarantee) -> bytes:
    matrix: Any = plan.factorization
    rule = plan.rule
    document = {
        "kind": _KIND,
        "format": FORMATS[-1],
        "mechanism": plan.mechanism,
        "rounds": plan.rounds,
        **asdict(rule.limits),
        "unit": rule.unit,
        "participation": rule.name,
        "population": rule.population,
        "cohort": rule.cohort,
        "holdout": rule.holdout,
        "statistics_mu": _finite(plan._statistics_mu),
        "scores_mu": _finite(plan._scores_mu),
        "epsilon": _finite(plan.epsilon),
        "delta": plan.delta,
        "noise_multiplier": plan.noise_multiplier,
        "sensitivity": plan.sensitivity,
        "arguments": json.loads(plan._arguments),
        "form": type(matrix).__name__,
        "parameters": {
            field.name: _encode(getattr(matrix, field.name)) for field in fields(matrix)
        },
    }
    return json.dumps({**document, "sha256": _checksum(document)}, indent=2).encode() + b"\n"


def loads(data: bytes, name: str, kind: type[_Plan]) -> _Plan:
    """The plan in `data`, as a `kind`. `name` is what errors call the file."""
    if len(data) > MAX_BYTES:
        raise ValueError(f"{name} is not a plan file: it is larger than {MAX_BYTES >> 20} MiB.")
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is damaged, or is not a plan file: {error}.") from None
    if not isinstance(document, dict) or document.get("kind") != _KIND:
        raise ValueError(f"{name} is not a plan file. Write one with Plan.save.")
    if document.get("format") not in FORMATS:
        raise ValueError(
            f"{name} has plan format {document.get('format')!r}, and this version of fl-dpftrl "
            "reads formats 1 to 3. A file of a newer format needs a newer fl-dpftrl."
        )
    if document.pop("sha256", None) != _checksum(document):
        raise ValueError(f"{name} was edited or damaged: its checksum does not match its values.")
    try:
        return _restore(document, kind)
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        zlib.error,
    ) as error:
        raise ValueError(f"{name} was edited or damaged: {error}") from None


def _restore(document: dict[str, Any], kind: type[_Plan]) -> _Plan:
    rounds = checks.whole("rounds", document["rounds"], at_most=MAX_ROUNDS)
    limits = Participation(
        checks.whole("min_separation", document["min_separation"]),
        checks.whole("max_participations", document["max_participations"], at_most=rounds),
        bool(document["cyclic"]),
    )
    name = checks.choice("mechanism", document["mechanism"], FORMS)
    forms: dict[str, Any] = {form.__name__: form for form in FORMS[name]}
    form = forms[checks.choice("form", document["form"], forms)]
    for key in document["parameters"]:  # Before any is unpacked, which can take 128 MiB.
        checks.choice("a parameter", key, [field.name for field in fields(form)])
    matrix: Mechanism = form(**{key: _decode(x) for key, x in document["parameters"].items()})
    if matrix.rounds != rounds:
        raise ValueError(f"it states {rounds:,} rounds, and its matrix has {matrix.rounds}.")
    plan = kind(
        name,
        checks.real("noise_multiplier", document["noise_multiplier"], at_least=0),
        checks.real("delta", document["delta"], above=0, below=1),
        matrix,
        _rule(document, limits),
        json.dumps(dict(document["arguments"])),
        *(_mu(name, document.get(name, 0)) for name in ("statistics_mu", "scores_mu")),
    )
    # A sampled ε goes through a Fourier transform, whose rounding differs between machines.
    for figure, slack in (("sensitivity", 1e-7), ("epsilon", 2e-3 if plan.rule.secret else 1e-7)):
        stated = math.inf if document[figure] is None else document[figure]
        if not math.isclose(stated, getattr(plan, figure), rel_tol=slack, abs_tol=1e-12):
            raise ValueError(
                f"it states {figure} {stated}, and its matrix gives {getattr(plan, figure)}."
            )
    return plan


def _rule(document: dict[str, Any], limits: Participation) -> Rule:
    if document["format"] == 1:
        return Separated(limits, "node")
    unit = checks.choice("unit", document["unit"], UNITS)
    kind = Grouped if unit == "record" else Separated
    kind = Sampled if document["participation"] == "sampled" else kind
    if kind is not Separated:
        checks.whole("cohort", document["cohort"])
    rule = kind(
        limits, unit, document["population"], document["cohort"], document.get("holdout", 0)
    )
    checks.choice("participation", document["participation"], [rule.name])
    return rule


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _mu(name: str, value: object) -> float:
    return math.inf if value is None else checks.real(name, value, at_least=0)


def _checksum(document: dict[str, Any]) -> str:
    # Some formatters write 2.0 as 2, so whole numbers are hashed as floats.
    values = json.loads(json.dumps(document), parse_int=float)
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _encode(value: Doubles | int) -> dict[str, Any] | int:
    if not isinstance(value, np.ndarray):
        return value
    packed = zlib.compress(value.astype("<f8").tobytes())
    return {"shape": value.shape, "float64_zlib_base64": base64.b64encode(packed).decode()}


def _decode(value: dict[str, Any] | int) -> Doubles | int:
    if isinstance(value, int):
        return value
    sides = (checks.whole("an array's size", n, at_most=_MAX_ENTRIES) for n in value["shape"])
    entries = checks.whole("an array's size", math.prod(sides), at_most=_MAX_ENTRIES)
    packed = base64.b64decode(value["float64_zlib_base64"])
    raw = zlib.decompressobj().decompress(packed, max_length=8 * entries)
    return np.frombuffer(raw, "<f8").astype(np.float64).reshape(value["shape"])
