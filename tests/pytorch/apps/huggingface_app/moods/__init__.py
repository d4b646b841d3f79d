"""A tiny BERT reads the mood of made-up sentences. It is scored only on its nodes."""
