"""Imports Keras on TensorFlow, without TensorFlow's start-up chatter."""

import os

os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # Ray's workers need the GPU too.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # Its notice ignores the log level.

import keras
import tensorflow as tf

__all__ = ["keras", "tf"]
