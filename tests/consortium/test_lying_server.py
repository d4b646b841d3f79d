"""A dishonest server against our own silos. Each thing that it tries must gain it nothing."""

import hashlib
import itertools
import json
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey

from fl_dpftrl import Plan
from fl_dpftrl.aggregation.randomness import keystream
from fl_dpftrl.mechanisms.banded import ScaledToeplitz
from fl_dpftrl.mechanisms.banded_inverse import BandedInverse
from fl_dpftrl.parts.cells import MOST_CATEGORIES
from fl_dpftrl.parts.counts import Categories
from fl_dpftrl.parts.norms import Lengths
from fl_dpftrl.parts.vector import Vector
from fl_dpftrl.plans import plan_file
from fl_dpftrl.questions.describing import MOST_COLUMNS
from fl_dpftrl.silos import answer
from fl_dpftrl.silos.consortium import masks, shares
from fl_dpftrl.silos.folder.book import Book
from fl_dpftrl.silos.folder.membership import Consortium
from fl_dpftrl.silos.protocol import Findings
from fl_dpftrl.silos.records import Records
from tests.consortium.liar import Liar, is_masked
from tests.consortium.members import Members, plan_of
from tests.silos.asking import Adapted, message_with, request_of

ALL = ("s0", "s1", "s2")
FAINT = {"epsilon": None, "noise_multiplier": 1e-3}
PRIME = 2**255 - 19


@pytest.fixture
def path(tmp_path):
    Members(tmp_path, limit=1e9)
    return tmp_path


@pytest.fixture
def liar(path):
    return Liar(path).greet(*ALL)


def huge(arrays, rows):
    return {key: np.full((len(rows), *x.shape), -1e30) for key, x in arrays.items()}


def outcome(liar, call, **records):
    """All that the server learns without noise."""
    try:
        reply = liar.send("s0", call, **records)
    except Exception as error:
        return repr(error)
    return dict(reply["dpftrl-silo"]), [len(x.data) for x in reply.get("arrays", {}).values()]


def rejoin(folder, colluders=None, **keys):
    joined = Book(folder).consortium.as_json()
    colluders = joined["colluders"] if colluders is None else colluders
    silos = joined["silos"] | {name: key.hex() for name, key in keys.items()}
    Book(folder).join(Consortium.of_json({"colluders": colluders, "silos": silos}))


class TestTheNoiseThatIsLeft:
    @pytest.mark.parametrize(
        ("colluders", "roster"), [(1, 5), (1, 3), (1, 2), (2, 5), (2, 2), (0, 4), (0, 1)]
    )
    def test_to_the_server_and_its_colluders_is_the_plans(self, tmp_path, colluders, roster):
        Members(tmp_path, 5, colluders)
        names = [f"s{n}" for n in range(roster)]
        liar = Liar(tmp_path, size=40_000).greet(*names)
        call, honest = liar.call(1, names), max(1, roster - colluders)
        replies = [liar.share(name, call) for name in names[:honest]]
        noise = liar.read(call, *replies, *(liar.colluding(n, call) for n in names[honest:]))
        assert noise.std() == pytest.approx(liar.plan.noise_multiplier, rel=0.02)

    def test_is_new_in_each_round_and_each_run(self, liar):
        other = Liar(liar.path, run="b" * 32).greet("s0")
        noise = [liar.alone(1), liar.alone(2), other.alone(1)]
        assert np.abs(np.corrcoef(noise) - np.eye(3)).max() < 0.1

    def test_no_part_of_a_roster_can_be_read_even_with_a_colluders_masks(self, liar):
        call = liar.call(1, ALL)
        own, other = liar.share("s0", call), liar.share("s1", call)
        known = liar.colluding("s2", call)
        assert all(is_masked(*some) for some in [[own], [own, other], [own, known], [other, known]])
        assert not is_masked(own, other, known)

    @pytest.mark.parametrize("kind", ["statistics", "scores"])
    def test_a_question_has_the_noise_of_its_share(self, path, kind):
        plan = plan_of(cohort=30, statistics=0.2, holdout=0.2)
        liar = Liar(path, plan, 2000, table={}, predictions=lambda _, rows: (rows, rows))
        liar.greet(*ALL)
        source = {"kind": "binary", "name": "risk", "model": 0}
        vector = json.dumps([["Histogram", {"source": source, "edges": [*range(1998)]}]])
        call = liar.call(1, ALL, kind=kind, keys=(), vector=vector, number=1, share=0.25)
        replies = liar.share("s0", call), liar.share("s1", call), liar.colluding("s2", call)
        mu = plan.statement()[f"{kind}_mu"] / 2
        assert liar.read(call, *replies).std() == pytest.approx(1 / mu, rel=0.07)


class TestOnePersonsEffect:
    @pytest.mark.parametrize(
        "mechanism", ["independent", "banded", "banded-inverse", "blt", "dense"]
    )
    def test_is_their_columns_of_c_whatever_the_norm_and_the_key(self, path, mechanism):
        """The server skips rounds, and sends what a trusted one would to choose the people."""
        bands = {"bands": 2} if "banded" in mechanism else {}
        plan = plan_of(10, cohort=30, mechanism=mechanism, participation="cyclic", **FAINT, **bands)
        liar, turns, asked, seen = Liar(path, plan, 1).greet("s0"), np.zeros(10), [], []

        def gradients(arrays, rows):
            turns[asked[-1]] = 1
            return huge(arrays, rows)

        for t in [0, 1, 2, 3, 6, 7, 8, 9]:
            asked.append(t)
            call = liar.call(t + 1, clipping_norm=10.0 ** (3 * t - 15))
            trusted = request_of(server_round=t + 1, group_key=bytes([t]) * 32).entries()
            config = {name: x for name, x in trusted.items() if name not in call.entries()}
            seen += [*liar.read(call, liar.share("s0", call, config=config, gradients=gradients))]
        assert turns.sum() == 4
        assert len(set(np.flatnonzero(turns) % 2)) == 1
        expected = -np.linalg.solve(plan.noising_matrix(), turns)[asked]
        np.testing.assert_allclose(seen, expected, atol=7e-3)
        assert np.linalg.norm(expected) <= plan.sensitivity

    def test_comes_only_on_their_own_coin_in_a_sampled_plan(self, path):
        plan = plan_of(2, cohort=6, participation="sampled", **FAINT)
        ids, drawn = [f"p{n}" for n in range(4000)], []

        def gradients(arrays, rows):
            drawn[-1].update(rows.tolist())
            return huge(arrays, rows)

        liar = Liar(path, plan, 1, ids=ids, gradients=gradients).greet("s0")
        for t in (1, 2):
            drawn.append(set())
            liar.alone(t, config={"dpftrl-silo.probability": 1.0})
        assert [len(own) for own in drawn] == pytest.approx([400, 400], abs=110)
        assert len(drawn[0] & drawn[1]) < 90

    def test_does_not_outlast_its_bands_under_a_matrix_made_to_look_unchanged(self, path):
        """In even rounds, this matrix maps the values that probe its state to themselves."""
        first, _, draw = np.random.default_rng(0).normal(size=3)
        candidates = draw / first - 2 + np.arange(-8, 9) * 2.0**-51
        diagonal = next(c for c in candidates if (draw - 2 * first) / c == first)
        matrix = ScaledToeplitz(np.array([diagonal, 0, 2]), np.ones(12), np.ones(12))
        honest = plan_of(12, cohort=5, mechanism="banded", participation="cyclic", **FAINT)
        plan = replace(honest, factorization=matrix)
        liar = Liar(path, plan, 1, ids=[f"p{n}" for n in range(240)]).greet("s0")
        seen = [*liar.alone(1, gradients=huge), *(liar.alone(t)[0] for t in range(2, 9))]
        np.testing.assert_allclose(np.divide(seen, seen[0])[3:], 0, atol=0.01)

    @pytest.mark.parametrize("share", [0.5, 1 + 1e-12])
    def test_is_at_most_1_with_any_share_for_the_parts(self, path, share, monkeypatch):
        sums = []
        monkeypatch.setattr(shares.Sharing, "encode", lambda s, x, *_: sums.append(x) or s.zeros())
        liar = Liar(path, size=3, gradients=huge).greet("s0")
        vector = json.dumps([["Contributors", {"share": share, "strict": False}]])
        liar.send("s0", liar.call(1, vector=vector))
        assert 0.999 < np.linalg.norm(sums[0]) < 1 - 2**-15

    @pytest.mark.parametrize("amounts", [[0.6, 0.6], [2, -1], [float("nan")]])
    def test_parts_whose_shares_pass_1_are_refused(self, liar, amounts):
        vector = json.dumps([["Clipped", {"share": share}] for share in amounts])
        with pytest.raises(ValueError, match="share"):
            liar.send("s0", liar.call(1, vector=vector))

    @pytest.mark.filterwarnings("ignore:Casting complex")
    @pytest.mark.parametrize("dtype", ["f2", "i1", "?", "c16", "g", "U3"])
    def test_is_bounded_for_a_model_of_any_type(self, path, dtype):
        def gradients(arrays, rows):
            return {"w": np.stack([arrays["w"]] * len(rows))}

        liar = Liar(path, plan_of(**FAINT), 4, gradients=gradients).greet("s0")
        assert np.linalg.norm(liar.alone(1, model={"w": np.full(4, 127).astype(dtype)})) < 1.01


class TestSilosThatAreToldDifferentThings:
    def test_rosters(self, liar):
        """If these cancelled, the sum of all less that of s1 and s2 would be the share of s0."""
        rosters = {"s0": ALL, "s1": ("s0", "s1"), "s2": ("s0", "s2")}
        replies = [liar.share(name, liar.call(1, roster)) for name, roster in rosters.items()]
        assert all(is_masked(*x) for n in (1, 2, 3) for x in itertools.combinations(replies, n))

    @pytest.mark.parametrize(
        "other",
        [
            {"model": {"w": np.ones(2000), "v": np.ones(2000)}},
            {"model": {"v": np.zeros(2000), "w": np.zeros(2000)}},
            {"config": {"learning-rate": 0.1}},
            {"config": {"server-round": 2}},
            {"config": {"dpftrl-silo.clipping-norm": 1e-6}},
            {"config": {"dpftrl-silo.statistics": "{}"}},
        ],
        ids=["values", "order", "config", "round", "norm", "statistics"],
    )
    def test_models_and_configs(self, liar, other):
        liar.model = {"w": np.zeros(2000), "v": np.zeros(2000)}
        call = liar.call(1, ("s0", "s1"))
        assert is_masked(liar.share("s0", call), liar.share("s1", call, **other))
        call = liar.call(3, ("s0", "s1"))
        assert not is_masked(liar.share("s0", call), liar.share("s1", call))

    def test_plans(self, path):
        """s1 would accept far less noise, and s0 counts on the share that s1 adds."""
        strict = Liar(path).greet("s0")
        lax = Liar(path, plan_of(noise_multiplier=0.9 * strict.plan.noise_multiplier, epsilon=None))
        strict.nonces = lax.nonces = strict.nonces | lax.greet("s1").nonces
        call = strict.call(1, ("s0", "s1"))
        with pytest.raises(ValueError, match="another plan"):
            strict.share("s1", call)
        assert is_masked(strict.share("s0", call), lax.share("s1", call))

    def test_files(self, path):
        rejoin(path / "s1", colluders=0)
        liar = Liar(path).greet("s0", "s1")
        call = liar.call(1, ("s0", "s1"))
        digests = liar.book().consortium.digest + hashlib.sha256(liar.greeting().plan).hexdigest()
        with pytest.raises(ValueError, match="file differs"):
            liar.share("s1", replace(call, terms=digests))
        assert is_masked(liar.share("s0", call), liar.share("s1", call))

    def test_grids_that_two_machines_round_apart(self, liar, monkeypatch):
        call = liar.call(1, ("s0", "s1"))
        own, grid_for = liar.share("s0", call), shares.grid_for
        monkeypatch.setattr(shares, "grid_for", lambda noise: 2 * grid_for(noise))
        assert is_masked(own, liar.share("s1", call))


class TestRosters:
    @pytest.mark.parametrize(
        ("roster", "reason"),
        [(("s0", "eve"), "no member"), (("s1", "s2"), "lacks this silo"), ((), "lacks this silo")],
    )
    def test_one_with_a_stranger_or_without_the_silo_is_refused(self, liar, roster, reason):
        with pytest.raises(ValueError, match=reason):
            liar.share("s0", liar.call(1, roster))
        assert not liar.book().runs

    def test_one_that_repeats_a_colluder_to_thin_the_noise_is_refused(self, liar):
        call = liar.call(1, ("s0", "s2"))
        repeated = {"roster": ["s0", *["s2"] * 9], "nonces": [*call.nonces, *[""] * 8]}
        with pytest.raises(ValueError, match="each silo once"):
            liar.send("s0", call, config={f"dpftrl-silo.{k}": x for k, x in repeated.items()})

    def test_one_of_one_gets_all_the_noise(self, liar):
        assert liar.alone(1).std() == pytest.approx(liar.plan.noise_multiplier, rel=0.06)


class TestRoundsAndRuns:
    def test_a_replay_gets_the_same_bytes_even_if_the_records_changed(self, liar):
        np.testing.assert_array_equal(liar.alone(1), liar.alone(1, gradients=huge))

    def test_another_request_for_an_answered_or_an_earlier_round_is_refused(self, liar):
        liar.alone(1), liar.alone(3)
        for call in (
            liar.call(3, ALL),
            liar.call(3, clipping_norm=2.0),
            *map(liar.call, (2, 1, 0)),
        ):
            with pytest.raises(ValueError, match="answers each only once"):
                liar.share("s0", call)

    def test_the_plans_last_round_is_the_last(self, liar):
        liar.alone(6)
        with pytest.raises(ValueError, match="training has ended"):
            liar.alone(7)

    def test_a_run_whose_sums_were_dropped_does_not_go_on_from_zero(self, liar):
        liar.alone(1), liar.send("s0", liar.call(1, kind="end"))
        with pytest.raises(ValueError, match="training has ended"):
            liar.alone(2)

    def test_the_layout_is_fixed(self, liar):
        liar.alone(1)
        with pytest.raises(ValueError, match="layout differs"):
            liar.alone(2, model={"w": np.zeros(1)})

    def test_a_greeting_does_not_start_a_run_over(self, liar):
        nonce, _ = liar.nonces["s0"], liar.alone(2)
        assert liar.greet("s0").nonces["s0"] == nonce
        with pytest.raises(ValueError, match="only once"):
            liar.alone(1)

    def test_a_charged_id_does_not_pay_for_another_plan_or_other_members(self, liar):
        liar.alone(1)
        with pytest.raises(ValueError, match="another plan"):
            Liar(liar.path, plan_of(epsilon=8.0)).greet("s0")
        rejoin(liar.path / "s0", colluders=0)
        with pytest.raises(ValueError, match="other members"):
            liar.alone(2)

    def test_a_closed_id_stays_closed(self, liar):
        liar.alone(1), liar.send("s0", liar.call(1, kind="close"))
        with pytest.raises(ValueError, match="closed"):
            liar.greet("s0")

    def test_a_reused_id_gets_new_masks_even_from_a_silo_that_has_forgotten_it(self, liar):
        shutil.copytree(liar.path / "s0", liar.path / "before", ignore=lambda *_: ["open-runs"])
        call = liar.call(1, ALL)
        first = liar.share("s0", call)
        shutil.rmtree(liar.path / "s0")
        (liar.path / "before").rename(liar.path / "s0")
        liar.greet("s0")
        with pytest.raises(ValueError, match="its nonce"):
            liar.share("s0", call)
        assert is_masked(first, -liar.share("s0", liar.call(1, ALL)))

    def test_runs_that_were_all_accepted_still_share_one_budget(self, path):
        Book(path / "s0").set_limit(3.0, None)
        first, second = (Liar(path, run=digit * 32).greet("s0") for digit in "ab")
        first.alone(1)
        with pytest.raises(ValueError, match="is left"):
            second.alone(1)

    def test_an_id_is_no_path(self, liar):
        with pytest.raises(ValueError, match="32 hexadecimal"):
            liar.send("s0", liar.call(1, kind="close"), config={"dpftrl-silo.run": "."})


class TestKeys:
    @pytest.mark.parametrize("top_bit", [0, 2**255])
    def test_a_file_in_which_a_colluder_has_copied_a_key_is_refused(self, path, top_bit):
        point = int.from_bytes(Book(path / "s1").consortium.keys["s1"], "little")
        with pytest.raises(ValueError, match="same key"):
            rejoin(path / "s0", s2=(point + top_bit).to_bytes(32, "little"))

    def test_another_key_with_the_same_secret_gives_another_mask(self):
        """1/u is u plus a point of order 2, which X25519 drops. One mask would undo the other."""
        while True:
            own, other = X25519PrivateKey.generate(), X25519PrivateKey.generate().public_key()
            key, public = other.public_bytes_raw(), own.public_key().public_bytes_raw()
            twin = pow(int.from_bytes(key, "little"), -1, PRIME).to_bytes(32, "little")
            if key < public < twin:
                break
        assert own.exchange(other) == own.exchange(X25519PublicKey.from_public_bytes(twin))
        masks.add_masks(values := np.zeros(4000, "<u4"), own, [key, twin], b"request")
        assert is_masked(values)

    def test_a_challenge_with_another_silos_key_gives_no_mask_and_no_secret(self, liar):
        keys, own = liar.book().consortium.keys, liar.book().private_key()
        reply = liar.send("s0", liar.greeting(challenge=keys["s1"]))["dpftrl-silo"]
        assert reply["proof"] != own.exchange(liar.book("s1").private_key().public_key())
        # Not even if a mask could be bound to the very bytes that a proof is bound to.
        low, high = sorted([keys["s0"], keys["s1"]])
        masks.add_masks(mask := np.zeros(4, "<u8"), own, [keys["s1"]], b"x")
        assert keystream(masks.proof(own, keys["s1"], low, high + b"x"), 1)[0] not in {
            *mask,
            *-mask,
        }


class TestRequestsWithoutNoise:
    @pytest.mark.parametrize("rehearsal", [False, True])
    def test_a_trusted_servers_request_is_refused(self, path, rehearsal):
        request = request_of(run="a" * 32, rehearsal=rehearsal)
        with pytest.raises(ValueError, match="no sum without noise"):
            answer(
                message_with({"w": np.zeros(1)}, request.entries()),
                ids=["ann"],
                gradients=huge,
                folder=path / "s0",
            )

    def test_a_plan_without_noise_is_refused(self, path):
        with pytest.raises(ValueError, match="with noise"):
            Liar(path, plan_of(epsilon=None, noise_multiplier=0)).greet("s0")

    def test_a_plan_that_understates_its_epsilon_is_refused(self, path):
        plan = replace(plan_of(), noise_multiplier=0.01)
        vars(plan)["epsilon"] = 2.0
        with pytest.raises(ValueError, match=r"states epsilon 2\.0"):
            Liar(path, plan).greet("s0")

    def test_a_plan_whose_epsilon_could_pay_for_no_rounding_is_refused(self, path):
        with pytest.raises(ValueError, match="above 0"):
            Liar(path, plan_of(epsilon=None, noise_multiplier=1e7)).greet("s0")

    def test_a_plan_whose_sums_would_drown_the_noises_digits_is_refused(self, path):
        with pytest.raises(ValueError, match="too little noise"):
            Liar(path, plan_of(people=10**9, **FAINT)).greet("s0")

    def test_a_matrix_that_amplifies_rounding_is_refused(self, path):
        honest = plan_of(40, cohort=30, mechanism="banded", participation="cyclic")
        matrix = ScaledToeplitz(np.array([1.0, 2.0]), np.ones(40), np.ones(40))
        with pytest.raises(ValueError, match="amplify"):
            Liar(path, replace(honest, factorization=matrix)).greet("s0")


class TestWhatIsSentWithoutNoise:
    """It must be the same with a person and without."""

    def test_a_part_cannot_raise_for_a_person_alone(self, liar):
        vector = json.dumps([["Metric", {"name": [], "low": 0, "high": 1, "share": 0.5}]])
        call = liar.call(1, vector=vector)
        assert outcome(liar, call, ids=[]) == outcome(liar, call, ids=["ann"])

    def test_a_plans_sizes_cannot_make_a_zero_gradient_raise(self, path):
        """The margin for rounding would shrink the clipping norm to zero, and 0/0 is NaN."""
        plan = replace(plan_of(), rule=replace(plan_of().rule, population=10**140, cohort=10**140))
        plan = replace(plan, noise_multiplier=1e135, _statistics_mu=0.5)
        assert plan_file.loads(plan_file.dumps(plan), "it", Plan).epsilon < 2
        with pytest.raises(ValueError, match="population must be"):
            Liar(path, plan).greet("s0")

    def test_a_reply_looks_the_same_for_any_records(self, liar):
        tables = [{"ids": []}, {"ids": [None, 1.5]}, {"gradients": lambda *_: 1 / 0}, {}]
        seen = [outcome(liar, liar.call(t), **own) for t, own in enumerate(tables, 1)]
        assert seen == [seen[0]] * 4
        assert seen[0][1] == [4 * 4004]

    def test_an_unforeseen_error_says_nothing_and_cannot_be_had_twice(self, liar, monkeypatch):
        with monkeypatch.context() as broken:
            broken.setattr(Records, "total", lambda *_: {}["Jane Doe"])
            assert "Jane" not in outcome(liar, liar.call(1))
        assert "this run is closed" in outcome(liar, liar.call(1))

    def test_an_error_that_needs_no_record_leaves_the_run_open(self, liar):
        assert "differ in length" in outcome(liar, liar.call(1), gradients=Adapted(2, None))
        liar.alone(1)

    def test_a_rehearsal_tells_nothing_and_costs_nothing(self, path, monkeypatch):
        liar = Liar(path)
        call, tables = liar.greeting(rehearsal=True), [{}, {"ids": []}, {"gradients": lambda: 0}]
        tables += [{"ids": ["ann"] * 9}, {"gradients": lambda *given: {"w": 0 * huge(*given)["w"]}}]
        seen = [outcome(liar, call, **own) for own in tables]
        monkeypatch.setattr(Records, "rehearse", lambda *_: {}["Jane Doe"])
        assert [*seen, outcome(liar, call)] == [seen[0]] * 6
        assert (seen[0][0]["kind"], seen[0][1], liar.book().runs) == ("greeting", [], {})

    def test_a_rehearsal_gets_no_share(self, liar):
        assert "is a rehearsal" in outcome(liar, liar.call(1, rehearsal=True))

    def test_rehearsals_cannot_be_timed_without_end(self, path, monkeypatch):
        tried, liar = [], Liar(path, size=1)
        monkeypatch.setattr(Records, "rehearse", lambda *_: tried.append(1) or Findings())
        monkeypatch.setattr("fl_dpftrl.silos.folder.book._now", lambda: "2026-01-01T09:00")
        for _ in range(22):
            liar.send("s0", liar.greeting(rehearsal=True, asker="hq"))
        assert len(tried) == 20
        assert "rehearsal, which 'hq' asked for" in liar.book().entries["acts"][-1]["act"]
        monkeypatch.setattr("fl_dpftrl.silos.folder.book._now", lambda: "2026-01-02T09:00")
        liar.send("s0", liar.greeting(rehearsal=True))
        assert len(tried) == 21

    def test_a_refusal_does_not_measure_the_disk(self, path, monkeypatch):
        """A greeting of 4,000 values needs 1,112,576 bytes. The table and the log use disk too."""
        liar, seen = Liar(path), []
        for free in (1_100_000, 1_200_000, 1_400_000):
            disk = SimpleNamespace(total=10**9, free=free)
            monkeypatch.setattr(shutil, "disk_usage", lambda _, disk=disk: disk)
            seen.append(outcome(liar, liar.greeting()))
        assert seen[0] == seen[1] != seen[2]
        assert "of disk" in seen[0]

    @pytest.mark.parametrize("vector", ["7", "[[]]", '[["Eve", {}]]', '[["Vote", 1]]', "[" * 10**5])
    def test_malformed_parts_are_refused_before_the_charge(self, liar, vector):
        assert outcome(liar, liar.call(1, vector=vector)).startswith("ValueError")
        assert not liar.book().runs

    @pytest.mark.parametrize(
        ("gradient", "norm", "parts"), [(1e-20, 1.0, (Lengths(0.5, 1e-300),)), (1e-250, 1e100, ())]
    )
    def test_is_the_same_in_an_app_that_has_numpy_raise(self, path, gradient, norm, parts):
        """The server picks the numbers so that one person's values underflow."""
        liar, vector = Liar(path, size=3).greet("s0"), json.dumps(Vector(parts).as_json())
        calls = [liar.call(t, clipping_norm=norm, vector=vector) for t in (1, 2)]
        faint = {"gradients": lambda _, rows: {"w": np.full((len(rows), 3), gradient)}}
        with np.errstate(all="raise"):
            assert outcome(liar, calls[0], ids=[]) == outcome(liar, calls[1], **faint)


class TestSmallRequestsForHugeWork:
    """The greeting showed a small model. Each is refused before the charge."""

    @pytest.mark.parametrize(
        ("count", "outcomes", "reason"), [(900, 5000, "size of all"), (10_001, 1, "of parts")]
    )
    def test_parts(self, liar, count, outcomes, reason):
        source = {"kind": "binary", "name": "risk", "model": 0}
        part = ["Histogram", {"source": source, "edges": [], "outcomes": outcomes, "share": 1e-9}]
        with pytest.raises(ValueError, match=reason):
            liar.send("s0", liar.call(1, vector=json.dumps([part] * count)))
        assert not liar.book().runs

    def test_the_widest_honest_question_is_none_of_them(self):
        widest = Categories("sex", tuple(range(MOST_CATEGORIES)), 1 / MOST_COLUMNS)
        assert Vector((widest,) * MOST_COLUMNS).size > 2_000_000

    def test_an_array_whose_values_have_no_width(self, liar):
        with pytest.raises(ValueError, match="holds no numbers"):
            liar.send("s0", liar.call(1), {"w": np.zeros(10**6, "V0")})
        assert not liar.book().runs

    def test_models_without_end(self, liar):
        message = liar.message("s0", liar.call(1))
        for n in range(1, 101):
            message.content[f"arrays-{n}"] = message.content["arrays"]
        with pytest.raises(ValueError, match="number of models"):
            answer(message, folder=liar.path / "s0", **liar.records)
        assert not liar.book().runs

    @pytest.mark.skipif(sys.platform == "win32", reason="Windows is not asked for its memory.")
    @pytest.mark.parametrize("lack", ["disk", "memory"])
    def test_a_state_that_the_machine_cannot_hold(self, path, monkeypatch, lack):
        """The machine has 4 MB of it, and the state of a matrix that looks 39 rounds back 31."""
        honest = plan_of(40, mechanism="banded-inverse", participation="cyclic", bands=2)
        plan = replace(honest, factorization=BandedInverse(40, np.r_[1, np.zeros(39)]))
        if lack == "disk":
            disk = SimpleNamespace(total=10**9, free=2**22)
            monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
        else:
            monkeypatch.setattr("os.sysconf", lambda _: 2**11)
        liar = Liar(path, plan, 1).greet("s0")
        with pytest.raises(ValueError, match=f"MB of {lack}"):
            liar.send("s0", liar.call(1), {"w": np.zeros(100_000)})
        assert not liar.book().runs


class TestQuestions:
    COLUMN = json.dumps([["Categories", {"column": "sex", "categories": ["F"]}]])

    def ask(self, liar, number, share, kind="statistics"):
        vector = self.COLUMN if kind == "statistics" else "[]"
        call = liar.call(1, kind=kind, keys=(), vector=vector, number=number, share=share)
        return liar.send("s0", call)["arrays"]["share"].data

    def liar(self, path, **options):
        records = {"table": {"sex": ["F"]}, "predictions": lambda _, rows: (rows, rows)}
        return Liar(path, plan_of(cohort=30, **options), **records).greet("s0")

    def test_each_is_answered_once_until_its_budget_ends(self, path):
        liar = self.liar(path, statistics=0.2, holdout=0.2)
        assert self.ask(liar, 1, 0.6) == self.ask(liar, 1, 0.6)
        with pytest.raises(ValueError, match="only once"):
            self.ask(liar, 1, 0.4)
        for share, reason in [(0.41, "used up"), (-0.5, "share must be"), (np.nan, "share must")]:
            with pytest.raises(ValueError, match=reason):
                self.ask(liar, 2, share)
        self.ask(liar, 2, 0.4), self.ask(liar, 3, 1.0, "scores")
        for kind in ("statistics", "scores"):
            with pytest.raises(ValueError, match="used up"):
                self.ask(liar, 4, 1e-6, kind)

    @pytest.mark.parametrize("kind", ["statistics", "scores"])
    def test_a_plan_without_their_budget_answers_none(self, path, kind):
        with pytest.raises(ValueError, match="no budget"):
            self.ask(self.liar(path), 1, 1.0, kind)

    def test_the_server_cannot_have_a_person_both_trained_and_scored(self, path):
        used = {"round": set(), "scores": set()}

        def gradients(arrays, rows):
            used["round"].update(rows.tolist())
            return huge(arrays, rows)

        def predictions(arrays, rows):
            used["scores"].update(rows.tolist())
            return rows, rows

        plan = plan_of(cohort=30, holdout=0.5, participation="cyclic")
        records = {"ids": [*range(100)], "gradients": gradients, "predictions": predictions}
        liar = Liar(path, plan, 1, **records).greet("s0")
        liar.alone(1, config={"dpftrl-silo.holdout": 0.0})
        call = liar.call(2, kind="scores", keys=(), number=1, share=1.0)
        liar.send("s0", call, config={"dpftrl-silo.holdout-key": b"another"})
        assert sorted([*used["round"], *used["scores"]]) == [*range(100)]
        assert 20 < len(used["scores"]) < 80

    def test_the_silos_statement_shows_statistics_that_the_plan_does_not_own_up_to(self, path, cli):
        Liar(path, replace(plan_of(), _statistics_mu=0.5)).greet("s0").alone(1)
        assert "μ = 0.5 for all" in " ".join(cli("silo", "statement", path / "s0").stdout.split())
