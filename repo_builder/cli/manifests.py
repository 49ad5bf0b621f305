"""Write a KServe InferenceService, or a Deployment, Service and autoscaler, for the
promoted release of each model. Publish it first, with `build-repo deploy --to`."""

from dataclasses import fields
from typing import Any

from repo_builder.cli import release_flags
from repo_builder.cli.output import Output
from repo_builder.cli.parsing import Parser
from repo_builder.cli.quoting import command
from repo_builder.options.values import above_zero, path, positive


def add_flags(parser: Parser) -> None:
    release_flags.add_model(parser, repeated=True)
    add = parser.add_argument
    add("--kind", choices=("kserve", "kubernetes"), type=str.lower, required=True)
    add("--storage-uri", metavar="URI", required=True, help="the published repository: s3://, gs://, as:// or pvc://")
    release_flags.add_number(parser, "target_throughput", above_zero, "samples a second to size the replicas for")
    release_flags.add_number(parser, "cpus", positive, "cores for each replica (default: its instances times threads)")
    release_flags.add_number(parser, "gpus", positive, "GPUs for each replica (default: 1, if it uses any)")
    add("--image", help="(default: the one that checked the release, else NVIDIA's)")
    add("--service-account", metavar="NAME", help="one that may read the store")
    add("--output-path", metavar="FILE", type=path, help="(default: standard output)")


def run(parser: Parser, words: list[str], output: Output) -> None:
    arguments = release_flags.parse_words(parser, words)
    several = release_flags.wants_several(parser, arguments)
    workspaces = release_flags.workspaces(arguments)
    output["kind"] = arguments.kind
    if not several:
        output["model"] = workspaces[0].name

    from repo_builder.release import cluster, history
    from repo_builder.system import stored

    request = cluster.Request(**{field.name: getattr(arguments, field.name) for field in fields(cluster.Request)})
    cluster.refuse_clashing_names([workspace.name for workspace in workspaces])
    entries: list[dict[str, Any]] = []
    for workspace in workspaces:
        release = history.promoted(workspace)
        rendered = cluster.render(release, request)
        entries.append(
            {
                "model": workspace.name,
                "version": release.manifest.version,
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
