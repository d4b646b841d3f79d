"""The handlers of docs/how-to/silo-recipes.md, run as they are written."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from opacus.validators import ModuleValidator
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.data import TensorDataset
from transformers import BertConfig, BertForSequenceClassification, BertTokenizer

from benchmarks.pytorch import silo_survival as survival
from fl_dpftrl.frameworks import pytorch
from fl_dpftrl.silos import answer
from fl_dpftrl.silos.protocol import read_sum
from tests.pytorch.test_adapter import agree, one_by_one
from tests.silos.asking import OPENER, clipped_sum, message_with, request_of
from tests.strategies.federation import flat

PAGE = Path(__file__).parents[2] / "docs" / "how-to" / "silo-recipes.md"
START, OPACUS, HUGGING_FACE, SURVIVAL = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def recipe(code):
    """Its `load` gives whatever is passed as the context."""
    names = {"load": lambda context: context}
    exec(START + code, names)
    return names


def sum_from(code, model, *loaded):
    arrays = pytorch.arrays(model)
    message = message_with(arrays, request_of(arrays, clipping_norm=0.1).entries())
    reply = recipe(code)["train"](message, (model, *loaded))
    return read_sum(reply.content, OPENER, flat(arrays).size)


def test_a_model_that_was_fixed_for_opacus_gives_its_clipped_sum():
    layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(16, 3)]
    model = ModuleValidator.fix(nn.Sequential(*layers))
    dataset = TensorDataset(torch.randn(8, 1, 4, 4), torch.arange(8) % 3)
    each = list(one_by_one(model, nn.CrossEntropyLoss(), dataset))
    assert agree(sum_from(OPACUS, model, dataset, range(8)), clipped_sum(each, range(8), 0.1))


def test_so_does_a_transformer_with_lora_on_tokenised_texts(caplog):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    tokenizer = BertTokenizer({word: n for n, word in enumerate(words)})
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = BertConfig(vocab_size=8, intermediate_size=32, **sizes, **dropout)
    model = get_peft_model(BertForSequenceClassification(config), LoraConfig("SEQ_CLS", r=2))
    texts, authors = ["good film", "bad", "a good good film", "bad film"], list("abca")
    reviews = [
        {"text": x, "label": int("good" in x), "author": a}
        for x, a in zip(texts, authors, strict=True)
    ]
    pairs = [
        ({k: torch.tensor(x) for k, x in tokenizer(row["text"]).items()}, row["label"])
        for row in reviews
    ]
    each = one_by_one(model, lambda x, y: nn.functional.cross_entropy(x.logits, y), pairs)
    expected = clipped_sum(list(each), authors, 0.1)
    assert agree(sum_from(HUGGING_FACE, model, tokenizer, reviews), expected)
    assert not caplog.text


def test_the_hazard_is_the_likelihood_of_the_periods_that_a_patient_was_seen_in():
    outcomes = torch.tensor([[3.0, 1], [3, 0], [20, 0], [30, 1], [9999, 1]])
    lived, died = -np.log(0.75), -np.log(0.25)
    logits, edges = torch.full((1, 6), 0.25).logit(), torch.tensor(survival.EDGES["support2"])
    for loss in (recipe(SURVIVAL)["hazard_loss"], partial(survival.hazard_loss, edges)):
        found = [loss(logits, outcome[None]).item() for outcome in outcomes]
        assert found == pytest.approx([died, 0, 2 * lived, 2 * lived + died, 6 * lived])


def test_a_private_hazard_ranks_patients_almost_as_a_pooled_cox_model_does():
    names, (train, test) = recipe(SURVIVAL), survival.split("support2")
    model = names["Hazards"](train.tensors[0].shape[1])

    def handler(message, rows, ids, seed):
        names["answer"] = partial(answer, seed=seed)
        return names["train"](message, (rows, ids))

    survival.train_in_silos(model, handler, train, epsilon=8, silos=2)
    cox = survival.concordance(survival.pooled_cox(train), test)
    assert cox > 0.65
    assert survival.concordance(model.risk, test) > cox - 0.015
