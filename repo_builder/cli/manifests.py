"""Write a KServe InferenceService, or a Deployment, Service and autoscaler, for
promoted releases. With no --name, one server gets every model in the
repository. Publish them first, with `build-repo deploy --to`."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from repo_builder.cli import release_flags
from repo_builder.cli.output import Output
from repo_builder.cli.parsing import Parser
from repo_builder.cli.quoting import command
from repo_builder.errors import UsageError
from repo_builder.options.values import above_zero, checked, path, positive

if TYPE_CHECKING:
    from repo_builder.release.history import Release


def add_flags(parser: Parser) -> None:
    release_flags.add_model(parser, repeated=True)
    add = parser.add_argument
    add("--together", metavar="NAME", help="one server of this name for all the chosen models, not one for each")
    add("--kind", choices=("kserve", "kubernetes"), type=str.lower, required=True)
    add("--storage-uri", metavar="URI", required=True, help="the published repository: s3://, gs://, as:// or pvc://")
    add(
        "--target-throughput",
        metavar="[MODEL=]N",
        action="append",
        help="samples a second to size the replicas for: of each model, or of this one (repeatable)",
    )
    release_flags.add_number(parser, "cpus", positive, "cores for each replica (default: its instances times threads)")
    release_flags.add_number(parser, "gpus", positive, "GPUs for each replica (default: 1, if it uses any)")
    add("--image", help="(default: the one that checked the release, else NVIDIA's)")
    add("--api-image", metavar="IMAGE", help="add the OpenAI API beside Triton, from an image with the [api] extra")
    add("--behind-gateway", action="store_true", help="that API asks for no key, since a gateway guards it")
    add("--service-account", metavar="NAME", help="one that may read the store")
    add("--output-path", metavar="FILE", type=path, help="(default: standard output)")


def run(parser: Parser, words: list[str], output: Output) -> None:
    arguments = release_flags.parse_words(parser, words)
    several = release_flags.wants_several(parser, arguments) and not arguments.together
    output["kind"] = arguments.kind

    from repo_builder.release import cluster
    from repo_builder.system import stored

    servers = _servers(arguments)
    models = {release.manifest.model for releases in servers.values() for release in releases}
    arguments.target_throughput = _rates(arguments.target_throughput or (), sorted(models))
    request = cluster.Request(**{field.name: getattr(arguments, field.name) for field in fields(cluster.Request)})
    cluster.refuse_clashing_names(list(servers))
    entries: list[dict[str, Any]] = []
    for name, releases in servers.items():
        rendered = cluster.render(name, releases, request)
        versions = {release.manifest.model: release.manifest.version for release in releases}
        entries.append(
            {
                "model": name,
                "version": versions.get(name),
                "serves": versions,
                "image": rendered.image,
                "image_checked": rendered.image_checked,
                "replicas": rendered.replicas,
                "notes": list(rendered.notes),
                "yaml": rendered.text,
            }
        )
    text = "---\n".join(entry["yaml"] for entry in entries)
    if several:
        output.update(models=entries, yaml=text)
    else:
        output.update(entries[0])
    if arguments.output_path:
        arguments.output_path.parent.mkdir(parents=True, exist_ok=True)
        stored.write_atomically(arguments.output_path, text)
        output.say(f"Next: {command('kubectl', 'apply', '-f', arguments.output_path)}", stderr=True)
    elif not arguments.json:
        print(text, end="")
    for entry in entries:
        label = f"{entry['model']}: " if several else ""
        output.say(*(label + note for note in entry["notes"]), stderr=True)


def _servers(arguments: argparse.Namespace) -> dict[str, list[Release]]:
    """The releases that each server loads, by its name."""
    from repo_builder.release import history

    repository = arguments.repository
    together = arguments.together
    if arguments.name or arguments.all:
        names = [workspace.name for workspace in release_flags.workspaces(arguments)]
    else:
        names = history.models_in(repository)
        if len(names) > 1 and not together:
            together = repository.resolve().name
    if together:
        return {together: _with_their_callees(names, arguments)}
    return {name: _with_their_callees([name], arguments) for name in names}


def _with_their_callees(names: Sequence[str], arguments: argparse.Namespace) -> list[Release]:
    """Each after the models that it requires."""
    from repo_builder.release import history
    from repo_builder.workspace import Workspace

    releases: dict[str, Release] = {}
    for name in names:
        release = releases.get(name) or history.promoted(Workspace(arguments.repository, name))
        for callee in release.manifest.requires:
            if callee not in releases:
                releases[callee] = history.promoted(Workspace(arguments.repository, callee))
        releases[name] = release
    return list(releases.values())


def _rates(stated: Sequence[str], models: Sequence[str]) -> dict[str, float]:
    """By model. One that is given for every model has an empty name."""
    rates = {}
    for text in stated:
        model, _, rate = text.rpartition("=")
        if model and model not in models:
            raise UsageError(f"--target-throughput names {model}. Choose from: {', '.join(models)}.")
        rates[model] = checked("target_throughput", rate, above_zero)
    return rates
