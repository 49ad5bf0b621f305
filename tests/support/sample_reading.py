"""Read a file of samples in this process, for a model that is only its inputs."""

from pathlib import Path

import numpy as np

from repo_builder.inspection.loading import sample_files
from repo_builder.interfaces import GivenSamples, Input, Interface, LoadedModel
from repo_builder.options import make_options
from repo_builder.sources import function

COLUMNS = (Input("age", "number", (-1,)), Input("fee", "number", (-1,)), Input("city", "str", (-1,)))


def model_with_samples(name, content=None, inputs=COLUMNS, model=lambda **_: None, rows=1, **options):
    if content is not None:
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    loaded_model = LoadedModel(model, function.SOURCE, io=Interface(inputs=inputs), samples=GivenSamples((), rows=rows))
    return sample_files.readings(Path(name), loaded_model, make_options({"name": "m", **options}))[0]


def read(*args, **kwargs):
    return list(model_with_samples(*args, **kwargs).samples.loader)


def samples(*args, **kwargs):
    return [sample for _, sample, _ in read(*args, **kwargs)]


def seen(*args, **kwargs):
    """All rows of the first input."""
    columns = [next(iter(sample.values())) for sample in samples(*args, **kwargs)]
    return [row for column in columns for row in np.asarray(column).tolist()]


def frame_of(name, **options):
    """What an estimator is given."""
    frames = []
    loaded_model = LoadedModel(
        None, function.SOURCE, samples=GivenSamples((), with_table=lambda frame, _: frames.append(frame))
    )
    sample_files.as_table(Path(name), loaded_model, make_options({"name": "m", **options}))
    return frames[0]
