from html.parser import HTMLParser

import numpy as np

from benchmarks.questions import scored, simulated, units_of
from fl_dpftrl import make_plan
from fl_dpftrl.questions.card import model_card
from fl_dpftrl.questions.describing import describe
from fl_dpftrl.questions.scoring import score

MARKUP = '"></td></svg><script src="x">&amp;'
RISKS = np.linspace(0.01, 0.99, 2000)
OUTCOMES = np.random.default_rng(0).random(2000) < RISKS


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def report(**budget):
    plan = make_plan(rounds=4, population=40, cohort=2, delta=1e-5, **budget)
    return {"rounds_done": 3, "rounds": 4, "statement": plan.statement()}


def test_the_card_shows_the_numbers_the_plots_and_the_statement_and_users_text_stays_text():
    table = {MARKUP: [MARKUP] * 2000, "x": RISKS}
    facts = describe(simulated(units_of(table), 1.0, 0), {MARKUP: [MARKUP], "x": (0, 1)})
    inquiry = simulated(scored(OUTCOMES, RISKS, RISKS), 1.0, 0)
    scores = score(inquiry, "binary", [MARKUP, "b"])
    written = report(epsilon=2.0)
    written["statement"]["assumptions"].append(MARKUP)
    page = Page(model_card(written, facts, [(MARKUP, own) for own in scores]))
    assert page.tags.count("svg") == 4
    assert "script" not in page.tags
    assert not page.attributes & {"src", "href"}
    assert page.text.count(MARKUP) == 7
    for words in (scores[0]["auc"], facts["x"]["std"], "3 of 4 rounds", "ε = 2 at", "Not covered"):
        assert str(words) in page.text


def test_a_run_without_questions_or_noise_has_a_card_that_says_so():
    page = Page(model_card(report(noise_multiplier=0, mechanism="independent"), None, []))
    assert "The run released no scores" in page.text
    assert "NO privacy guarantee" in page.text
    assert "covered by" not in page.text
