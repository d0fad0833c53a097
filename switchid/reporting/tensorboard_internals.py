"""The only uses of TensorBoard's private modules.

The public writers append from a background thread, where a full disk ends in a printed traceback
and cannot be handled. They also cannot create a file exclusively. The public `hparams.api` module
imports TensorFlow.
"""

import time
from collections.abc import Mapping
from typing import BinaryIO

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.summary.writer.record_writer import RecordWriter

type Hyperparameter = bool | int | float | str


def encode_file_version() -> bytes:
    """Return the first event of a file."""
    return Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString()


def encode_hyperparameters(values: Mapping[str, Hyperparameter]) -> bytes:
    # An empty id names the trial after its run. None would merge runs with equal settings.
    summary = hparams_pb(dict(values), trial_id="").SerializeToString()
    # If TensorFlow is installed, hparams_pb returns its Summary class and not this one.
    return Event(wall_time=time.time(), summary=Summary.FromString(summary)).SerializeToString()


def encode_scalars(step: int, scalars: Mapping[str, float]) -> bytes:
    values = [Summary.Value(tag=tag, simple_value=value) for tag, value in scalars.items()]
    event = Event(wall_time=time.time(), step=step, summary=Summary(value=values))
    return event.SerializeToString()


def write_record(file: BinaryIO, event: bytes) -> None:
    """Append `event` to `file` in TFRecord framing, and flush it."""
    RecordWriter(file).write(event)
    file.flush()
