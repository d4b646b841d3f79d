import codecs
import json
import math
import tracemalloc
from io import BytesIO
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest

from fl_dpftrl import Plan, make_plan
from fl_dpftrl.plans import plan_file
from tests.mechanisms.oracles import largest_sum, revealed_gram

FILES = Path(__file__).parent / "plan_files"
SAMPLES = sorted(FILES.glob("format-1-*.json"))
PLAN = make_plan(rounds=12, min_separation=4, epsilon=2, delta=1e-5, mechanism="blt")
TEXT = plan_file.dumps(PLAN).decode()


def edited(text=TEXT, *, sign=False, **changes):
    document = {**json.loads(text), **changes}
    if sign:
        del document["sha256"]
        document["sha256"] = plan_file._checksum(document)
    return json.dumps(document).encode()


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_a_file_of_format_1_still_opens_with_its_guarantee(path):
    plan = Plan.load(path)
    assert (plan.rounds, plan.min_separation, plan.epsilon) == (12, 4, 2)
    revealed = largest_sum(revealed_gram(plan.noising_matrix(), 12), plan.rule.limits)
    assert 0.8 * plan.sensitivity < revealed**0.5 <= plan.sensitivity


@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: path.stem)
def test_a_plan_of_format_1_is_written_again_without_loss(path):
    stored, written = json.loads(path.read_text()), json.loads(plan_file.dumps(Plan.load(path)))
    assert {key for key in stored if stored[key] != written[key]} <= {"format", "sha256"}


def test_an_unsampled_plan_of_nodes_has_the_arguments_that_state_folders_hold():
    stored = Plan.load(FILES / "format-1-blt.json").arguments
    options = {"rounds": 12, "epsilon": 2, "delta": 1e-5, "mechanism": "blt"}
    assert make_plan(**options, population=40, cohort=10, unit="node").arguments == stored


@pytest.mark.parametrize(
    ("name", "unit", "groups", "probability"),
    [
        ("sampled-nodes", "node", 2, 0.5),
        ("sampled-records", "record", 1, 0.25),
        ("cyclic-records", "record", 4, 1),
    ],
)
def test_a_file_of_format_2_still_opens_with_its_guarantee(name, unit, groups, probability):
    plan = Plan.load(FILES / f"format-2-{name}.json")
    assert (plan.unit, plan.participation, plan.cohort) == (unit, name.split("-")[0], 10)
    assert (plan.rule.turns.groups, plan.rule.turns.probability) == (groups, probability)
    assert plan.epsilon == pytest.approx(2, rel=1e-4)
    written = plan_file.dumps(plan)
    assert (json.loads(written)["format"], plan_file.loads(written, "p", Plan)) == (3, plan)


def test_a_file_of_format_3_opens_with_its_budgets_for_questions():
    plan = Plan.load(FILES / "format-3-questions.json")
    assert (plan.unit, plan.cohort, plan.statistics, plan.holdout) == ("record", 200, 0.1, 0.2)
    statement = plan.statement()
    assert plan.epsilon == pytest.approx(4, rel=1e-4)
    assert math.hypot(statement["statistics_mu"], statement["scores_mu"]) == pytest.approx(
        0.925, abs=1e-3
    )


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("sampled-nodes", {"format": 1}),
        ("sampled-nodes", {"population": 30}),
        ("sampled-nodes", {"population": 19}),
        ("sampled-nodes", {"min_separation": 1, "max_participations": 12}),
        ("sampled-nodes", {"participation": "cyclic"}),
        ("sampled-nodes", {"unit": "silo"}),
        ("cyclic-records", {"max_participations": 2}),
        ("cyclic-records", {"participation": "sampled"}),
    ],
    ids=str,
)
def test_a_new_checksum_does_not_make_another_rule_true(name, change):
    text = (FILES / f"format-2-{name}.json").read_text()
    with pytest.raises(ValueError, match=r"plan\.json was edited or damaged"):
        plan_file.loads(edited(text, sign=True, **change), "plan.json", Plan)


def test_every_form_has_a_sample():
    sampled = {type(Plan.load(path).factorization) for path in SAMPLES}
    assert sampled == {form for forms in plan_file.FORMS.values() for form in forms}


@pytest.mark.parametrize(
    "data",
    [
        TEXT.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + TEXT.encode(),
        TEXT.encode("utf-16"),
        json.dumps(json.loads(TEXT), indent="\t", sort_keys=True).encode(),
        TEXT.replace("2.0,", "2,").replace("1e-05", "0.00001").encode(),
    ],
    ids=["crlf", "bom", "utf-16", "reindented", "numbers respelled"],
)
def test_a_file_survives_checkouts_and_editors(data):
    assert plan_file.loads(data, "plan.json", Plan) == PLAN


def test_a_plan_without_noise_can_be_saved(tmp_path):
    make_plan(rounds=3, noise_multiplier=0, delta=0.1, mechanism="tree").save(tmp_path / "p.json")
    assert Plan.load(str(tmp_path / "p.json")).epsilon == math.inf


def test_a_saved_plan_travels_in_a_flower_app_bundle():
    from flwr.cli.build import build_fab_from_files

    project = b"""
        [project]
        name = "app"
        version = "1.0.0"
        [tool.flwr.app]
        publisher = "test"
        components = {serverapp = "app.server:app", clientapp = "app.client:app"}
    """
    bundle, _ = build_fab_from_files({"pyproject.toml": project, "app/plan.json": TEXT.encode()})
    assert (
        plan_file.loads(ZipFile(BytesIO(bundle)).read("app/plan.json"), "plan.json", Plan) == PLAN
    )


EDITS = [
    {"epsilon": 1.0},
    {"delta": 1e-6},
    {"noise_multiplier": 0.5},
    {"min_separation": 3},
    {"max_participations": 2},
    {"rounds": 13},
    {"sensitivity": 1.0},
    {"mechanism": "tree"},
    {"form": "Prefix"},
    {"parameters": {}},
    {"parameters": {"rounds": 12, "decays": 1, "weights": 1}},
    {"noise_multiplier": math.nan},
    {"epsilon": math.nan},
]


@pytest.mark.parametrize("change", [*EDITS, {"cyclic": True}, {"arguments": {}}], ids=str)
def test_an_edited_value_is_refused(change):
    with pytest.raises(ValueError, match=r"plan\.json was edited or damaged: its checksum"):
        plan_file.loads(edited(**change), "plan.json", Plan)


@pytest.mark.parametrize("change", EDITS, ids=str)
def test_a_new_checksum_does_not_make_an_edit_true(change):
    with pytest.raises(ValueError, match=r"plan\.json was edited or damaged"):
        plan_file.loads(edited(sign=True, **change), "plan.json", Plan)


@pytest.mark.parametrize("decays", [[1.5], [-0.5], [np.nan], [0.5, 0.25, 0.125, 0.75]])
def test_parameters_outside_a_mechanisms_conditions_are_refused(decays):
    parameters = {**json.loads(TEXT)["parameters"], "decays": plan_file._encode(np.array(decays))}
    with pytest.raises(ValueError, match="damaged: decays"):
        plan_file.loads(edited(sign=True, parameters=parameters), "plan.json", Plan)


def test_scales_that_would_hide_an_entry_from_the_sensitivity_are_refused():
    """The square of 1e-162 is zero, and yet that entry of C is 1,000 times the diagonal."""
    arrays = {"coefficients": [2e-9, 1e-162], "row_scales": [2e-9, 4e147]}
    arrays["column_scales"] = arrays["row_scales"][::-1]
    plain = make_plan(rounds=2, min_separation=2, epsilon=2, delta=1e-5, mechanism="independent")
    changes = {"mechanism": "banded", "form": "ScaledToeplitz"}
    changes["parameters"] = {key: plan_file._encode(np.array(x)) for key, x in arrays.items()}
    changes |= {key: 1.6e130 * getattr(plain, key) for key in ("sensitivity", "noise_multiplier")}
    with pytest.raises(ValueError, match="must be below 1e9"):
        plan_file.loads(edited(plan_file.dumps(plain), sign=True, **changes), "plan.json", Plan)


@pytest.mark.parametrize("trick", ["arrays that no form has", "a shape that repeats text"])
def test_a_small_file_cannot_take_much_memory(trick):
    zeros = plan_file._encode(np.zeros(2**17))
    many = {str(n): zeros for n in range(30)}
    parameters = many if "arrays" in trick else {"decays": zeros | {"shape": ["ab", 2**24]}}
    data = edited(sign=True, parameters=parameters)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="damaged"):
            plan_file.loads(data, "plan.json", Plan)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_more_bands_than_the_separation_are_not_taken_for_orthogonal():
    text = next(path for path in SAMPLES if "scaled" in path.name).read_text()
    with pytest.raises(ValueError, match="bands=4 is more than min_separation=3"):
        plan_file.loads(edited(text, sign=True, min_separation=3), "plan.json", Plan)


@pytest.mark.parametrize(
    "data", [b"", b"\x80\x04pickle", b"[]", b"{}", b"[" * 100_000, TEXT[:-40].encode()], ids=len
)
def test_a_damaged_or_foreign_file_is_refused_by_name(data, tmp_path):
    (tmp_path / "mine.json").write_bytes(data)
    with pytest.raises(ValueError, match=r"mine\.json is .*not a plan file"):
        Plan.load(tmp_path / "mine.json")


def test_a_newer_format_is_refused_by_name():
    with pytest.raises(ValueError, match=r"plan\.json has plan format 4.*newer"):
        plan_file.loads(edited(format=4), "plan.json", Plan)


@pytest.mark.slow
def test_the_largest_dense_plan_fits_an_app_bundle():
    from flwr.common.constant import FAB_MAX_SIZE

    plan = make_plan(rounds=1024, epsilon=1, delta=1e-5, mechanism="dense")
    assert len(plan_file.dumps(plan)) < 0.6 * FAB_MAX_SIZE
