import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, BertConfig

WORDS, LENGTH = 24, 8


def bert(width):
    sizes = {"hidden_size": width, "intermediate_size": width, "max_position_embeddings": LENGTH}
    layers = {"num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.2}
    config = BertConfig(vocab_size=WORDS, num_labels=2, **sizes, **layers)
    return AutoModelForSequenceClassification.from_config(config)


def sentences(node, part):
    """A padded batch. Most of a sentence's words are odd, or most are even, by its label."""
    random = np.random.default_rng([node, part])
    labels = random.integers(2, size=16)
    odd = labels[:, None] ^ (random.random((16, LENGTH)) < 0.05)
    mask = np.arange(LENGTH) < random.integers(5, LENGTH + 1, size=(16, 1))
    words = (2 * random.integers(1, WORDS // 2, size=(16, LENGTH)) + odd) * mask
    batch = {"input_ids": words, "attention_mask": mask.astype(int), "labels": labels}
    return {name: torch.tensor(values) for name, values in batch.items()}
