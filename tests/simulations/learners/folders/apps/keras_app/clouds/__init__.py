"""A Keras model tells three made-up clouds apart. It is scored only on its nodes."""
