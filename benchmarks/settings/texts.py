"""WordNet's definitions: as words to predict, and as the pretrained model MiniLM sees them.

WordNet 3.0 is by Princeton University, and MiniLM by Sentence Transformers. Only MiniLM needs
PyTorch and Transformers.
"""

import os
import random
import re
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.settings.data import Rows
from benchmarks.settings.layers import Values

MODEL, WIDTH, TOKENS, TEXTS = "sentence-transformers/all-MiniLM-L6-v2", 384, 16, 6000
# WordNet's own numbers for six kinds of noun and eight kinds of verb.
KINDS = {"noun": (4, 5, 6, 13, 18, 20), "verb": (29, 30, 31, 32, 35, 38, 40, 41)}
WORDS, CONTEXT = 100, 2


@cache
def words() -> Rows:
    """The common words of the nouns' definitions, each with the one-hot tokens before it.

    The vocabulary comes from the adjectives, which no unit holds.
    """
    counts = Counter(word for text, _ in _definitions("adj") for word in _split(text))
    numbers = {word: i for i, (word, _) in enumerate(counts.most_common(WORDS))}
    tokens = [
        numbers.get(word, WORDS)
        for text, _ in _definitions("noun")[:12_000]
        for word in _split(text)
    ]
    windows = sliding_window_view(np.array(tokens), CONTEXT + 1)
    windows = windows[windows[:, -1] < WORDS]
    return Rows(np.eye(WORDS + 1, dtype=np.float32)[windows[:, :-1]], windows[:, -1])


def embeddings(part: str) -> Rows:
    """MiniLM's embedding of each definition, of length 1, and its kind."""
    return _encoded(part)[0]


def first_tokens(part: str) -> Rows:
    """What MiniLM's last feed-forward block is given for each definition's first token."""
    return _encoded(part)[1]


def last_block() -> list[tuple[Values, Values]]:
    """The weight and the bias of that block's two layers."""
    layer = _minilm().encoder.layer[-1]
    return [
        (part.dense.weight.numpy().T.copy(), part.dense.bias.numpy())
        for part in (layer.intermediate, layer.output)
    ]


@cache
def _encoded(part: str) -> tuple[Rows, Rows]:
    from transformers import AutoTokenizer

    kinds, tokenizer, model = KINDS[part], AutoTokenizer.from_pretrained(MODEL), _minilm()
    chosen = [(text, kinds.index(kind)) for text, kind in _definitions(part) if kind in kinds]
    texts, labels = zip(*chosen[:TEXTS], strict=True)
    firsts, sums = [], []
    with model.encoder.layer[-1].intermediate.register_forward_pre_hook(
        lambda _, inputs: firsts.append(inputs[0][:, 0].numpy().copy())
    ):
        for start in range(0, len(texts), 200):
            batch = list(texts[start : start + 200])
            tokens = tokenizer(
                batch, padding=True, truncation=True, max_length=TOKENS, return_tensors="pt"
            )
            hidden = model(**tokens).last_hidden_state
            sums.append((hidden * tokens["attention_mask"][..., None]).sum(1).numpy())
    pooled = np.concatenate(sums)
    pooled /= np.linalg.norm(pooled, axis=1, keepdims=True)
    return Rows(pooled, np.array(labels)), Rows(np.concatenate(firsts), np.array(labels))


@cache
def _minilm() -> Any:
    from transformers import AutoModel

    return AutoModel.from_pretrained(MODEL, add_pooling_layer=False).requires_grad_(False)


def _definitions(part: str) -> list[tuple[str, int]]:
    file = Path(os.environ.get("WNSEARCHDIR", "/usr/share/wordnet")) / f"data.{part}"
    found = [
        (line.partition("| ")[2].partition(";")[0].strip(), int(line[9:11]))
        for line in file.read_text(encoding="utf-8").splitlines()
        if line[0].isdigit()
    ]
    random.Random(0).shuffle(found)
    return found


def _split(text: str) -> list[str]:
    return re.findall("[a-z]+", text.lower())
