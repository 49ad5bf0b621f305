"""Make a release of a model as it was written: with a transcript to judge it by, or else unchecked."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

from tritonclient.grpc.model_config_pb2 import ModelConfig

from repo_builder import folders
from repo_builder.backends import original
from repo_builder.commands.adoption import ordering, talking
from repo_builder.commands.adoption.survey import Survey
from repo_builder.domain import ORIGINAL_BACKEND, ServingConfig
from repo_builder.errors import UnavailableError, UsageError, brief
from repo_builder.options import GateOptions
from repo_builder.release import interface, promote, transcripts
from repo_builder.release.history import Release
from repo_builder.release.manifest import Manifest
from repo_builder.release.transcripts import Transcript
from repo_builder.system import files
from repo_builder.system.cache import key_of
from repo_builder.triton import config, fields, talks, versions, written
from repo_builder.triton.fields import Fields

AS_IT_IS = f"{ORIGINAL_BACKEND}-fp32"
UNCHECKED = "unchecked"  # in the place of a candidate's name


@dataclass(frozen=True)
class Heard:
    """A transcript of the original, or why none can judge it."""

    transcript: Transcript | None = None
    obstacle: str | None = None  # it follows "since"


def hear(survey: Survey, name: str) -> Heard:
    if obstacle := survey.obstacle(name):
        return Heard(obstacle=obstacle)
    originals = survey.originals
    requests = survey.samples.of(name)
    entries = talking.listen(originals, name, talking.talks_for(originals, survey.calls, name, requests.items))
    transcript = Transcript(tuple(entries), survey.samples.options.part(GateOptions))
    if not any(reply.responses and not reply.error for reply in transcript.replies):
        return Heard(obstacle=_silence(transcript, name, survey.samples.files.get(name)))
    # A step with several instances keeps no order, even if it has happened to so far.
    is_fed = any(ordering.fed_by_a_stream(survey, one) for one in survey.calls.with_callees([name]))
    transcript = replace(transcript, in_any_order=is_fed)
    fault = _disagreement(transcript, survey, name)
    if fault and talking.is_streamed(originals.configs[name]) and not transcript.in_any_order:
        transcript = replace(transcript, in_any_order=True)
        fault = _disagreement(transcript, survey, name)
    if fault:
        return Heard(obstacle=f"the original answers otherwise each time ({fault})")
    return Heard(transcript)


def _disagreement(transcript: Transcript, survey: Survey, name: str) -> str | None:
    """Of the original with itself."""
    try:
        return transcript.check(talking.client_of(survey.originals), name).fault
    except (talks.UnfinishedError, UnavailableError) as error:
        return str(error)


def _silence(transcript: Transcript, name: str, file: Path | None) -> str:
    error = next((brief(reply.error, 200).rstrip(".") for reply in transcript.replies if reply.error), None)
    if file and error:
        raise UsageError(f"{name} answers no sample in {file.name}: {error}. Make the samples match what it takes.")
    return f"it answers none of the samples ({error or 'it sends nothing'}). Give it some with --dataloader"


def with_requires(completed: Fields, requires: dict[str, str]) -> Fields:
    """A server hands out only a model's config. In there, the ids also make a new release when a callee changes."""
    if not requires:
        return completed
    parameter = {config.REQUIRES_PARAMETER: {"string_value": json.dumps(requires)}}
    return completed | {"parameters": completed["parameters"] | parameter}


def as_written(survey: Survey, name: str, folder: Path, requires: dict[str, str], transcript: Transcript) -> Release:
    """`folder` is the model's within the draft, under the name that it is promoted as."""
    original.link_files(survey.originals.repository / name, folder)
    completed = with_requires(survey.originals.configs[name], requires)
    folders.save_config(folder, fields.message(completed | {"name": folder.name}))
    folders.stamp_release(folder)
    parsed = config.read(folder)
    draft = folder.parents[1]
    transcripts.save(draft / "samples", transcript)
    record = _describe(survey, name, folder, parsed, requires)
    return Release.at(draft, replace(record, release_id=interface.release_id(parsed) or ""))


def unchecked(survey: Survey, name: str, folder: Path, requires: dict[str, str], reason: str) -> Release:
    untouched = survey.originals.copies[name].untouched
    if folder.name != name:
        raise UsageError(f"{name} can only be carried over untouched, since {reason}. Leave out --name.")
    original.link_files(untouched, folder)
    text = None
    if (untouched / config.FILE).is_file():
        files.link(untouched / config.FILE, folder / config.FILE)
        text = (folder / config.FILE).read_bytes()
    parsed = interface.parse(text, newer_fields=True) or ModelConfig()
    record = _describe(survey, name, folder, parsed, requires)
    # What is in brackets may quote a sample, and a manifest is published.
    return Release.at(folder.parents[1], replace(record, candidate=UNCHECKED, unchecked=reason.partition(" (")[0]))


def _describe(survey: Survey, name: str, folder: Path, parsed: ModelConfig, requires: dict[str, str]) -> Manifest:
    hashes = files.hashes(folder)
    served = versions.served(fields.of(parsed), versions.in_folder(folder)) or (1,)
    instances = sum(group.count or 1 for group in parsed.instance_group) or 1
    return Manifest(
        model=folder.name,
        version=served[-1],
        release_id=key_of(hashes, requires)[:16],
        created=promote.now(),
        candidate=AS_IT_IS,
        backend=ORIGINAL_BACKEND,
        precision="fp32",
        serving=ServingConfig(parsed.max_batch_size, instances, threads=0),
        signature=written.signature_of(parsed),
        gate=survey.samples.options.part(GateOptions),
        checks=(),
        trial=None,
        speedup=None,
        server=survey.originals.launcher.info,
        hardware=promote.hardware(),
        tools=promote.tools(),
        files=hashes,
        kept_versions=served,
        requires=requires,
        adopted_from=survey.originals.copies[name].digest,
        holds_no_samples=True,
    )
