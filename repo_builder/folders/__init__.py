"""The only code that lays out a model's folder as Triton reads it.

`servable_of` says what a candidate is served as, `write` puts that on disk, and `read` gets it back.
"""

from repo_builder.folders.config_file import save_config
from repo_builder.folders.naming import step_name
from repo_builder.folders.reading import read, steps_of, tuned_models
from repo_builder.folders.servables import servable_of, stage_steps, within_stages
from repo_builder.folders.writing import stamp_release, take_out_warmup, write, write_step

__all__ = [
    "read",
    "save_config",
    "servable_of",
    "stage_steps",
    "stamp_release",
    "step_name",
    "steps_of",
    "take_out_warmup",
    "tuned_models",
    "within_stages",
    "write",
    "write_step",
]
