"""The user's own config fields, laid over those that the build writes."""

from __future__ import annotations

import json
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from repo_builder.domain import Reference, ServerInfo, ServingConfig
from repo_builder.errors import UnavailableError, UsageError
from repo_builder.options import BuildOptions
from repo_builder.system import files
from repo_builder.triton import config, fields, own_warmup
from repo_builder.triton.fields import Fields

_MOST_BYTES = 1 << 20
_THREADS = ("intra_op_thread_count", "INTRA_OP_THREAD_COUNT")
#: Of the model that clients call. In an ensemble, all other fields go to the step that does the work.
_OUTER = ("input", "output", "response_cache", "version_policy", "metric_tags", "model_repository_agents")
_DECIDED = {
    **dict.fromkeys(("backend", "platform", "runtime"), "the search chooses it. To narrow that, use --backends"),
    **dict.fromkeys(("default_model_filename", "cc_model_filenames"), "each candidate has its own files"),
    **dict.fromkeys(("batch_input", "batch_output"), "ragged batching is set up wherever it is proved safe"),
    "ensemble_scheduling": "the steps follow from the model's pre- and post-processing",
}


@dataclass(frozen=True)
class Overlay:
    stated: Fields = field(default_factory=dict)  # with each label file's whole path

    @classmethod
    def of(cls, options: BuildOptions) -> Overlay:
        stated: Fields = {}
        for given in options.config:
            stated = fields.merged(stated, _read(given))
        return cls(stated)

    @property
    def labels(self) -> dict[str, Path]:
        return {t["name"]: Path(t["label_filename"]) for t in self.stated.get("output", ()) if t.get("label_filename")}

    @property
    def warmups(self) -> list[Fields]:
        return list(self.stated.get("model_warmup", ()))

    @property
    def key(self) -> str:
        """All that it adds to a model's folder, wherever the label files lie. Empty if nothing."""
        labels = [
            {"name": n, "label_filename": p.name + files.sha256(p)} for n, p in self.labels.items() if p.is_file()
        ]
        placeless: Fields = {"output": labels}
        if self.warmups:
            data = [files.sha256(file) for file in own_warmup.data_files(self.warmups) if file.is_file()]
            placeless["model_warmup"] = [*own_warmup.as_stored(self.warmups), *data]
        return json.dumps(fields.merged(self.stated, placeless), sort_keys=True) if self.stated else ""

    def apply_to_options(self, options: BuildOptions) -> BuildOptions:
        """The options, with what these fields imply. Refuses those that no model could take."""
        if not self.stated:
            return options
        if fault := next(self._faults(options.name), None):
            raise UsageError(f"the config cannot set {fault}.")
        options = replace(options, config=(json.dumps(self.stated),))
        if {group.get("kind") for group in self.stated.get("instance_group", ())} == {"KIND_CPU"}:
            options = replace(options, device="cpu")
        preferred = self.stated.get("dynamic_batching", {}).get("preferred_batch_size", ())
        if (largest := self.stated.get("max_batch_size", max([options.max_batch, *preferred]))) == 0:
            return replace(options, unbatched="the config sets max_batch_size to 0")
        if max(preferred, default=0) > largest:
            raise UsageError(f"the config prefers batches of {max(preferred)}, over its max_batch_size. Lower that.")
        return replace(options, batch_sizes=(*(size for size in options.batch_sizes if size < largest), largest))

    def _faults(self, name: str) -> Iterator[str]:
        stated = self.stated
        yield from (f"{key}: {why}" for key, why in _DECIDED.items() if key in stated)
        if stated.get("name", name) != name:
            yield f"name to {stated['name']}, since the model is {name}. Use --name"
        if stated.get("max_batch_size", 0) < 0:
            yield "max_batch_size below 0"
        if "specific" in stated.get("version_policy", ()):
            yield "version_policy to specific versions, since each release gets a new number. Use latest or all"
        if "decoupled" in stated.get("model_transaction_policy", ()):
            yield "decoupled, which follows from the model. Leave it out"
        yield from (f"{key}, which is build-repo's own" for key in stated.get("parameters", ()) if _is_ours(key))
        yield from (f"the label file {p}, which does not exist" for p in self.labels.values() if not p.is_file())
        absent = [file for file in own_warmup.data_files(self.warmups) if not file.is_file()]
        yield from (f"the warm-up file {file}, which does not exist" for file in absent)
        if any("name" not in tensor for side in ("input", "output") for tensor in stated.get(side, ())):
            yield "an input or output with no name. Name the tensor that it is for"

    def refuse_for_server(self, server: ServerInfo) -> None:
        groups = self.stated.get("instance_group", ())
        if server.device != "gpu" and any(group.get("kind") == "KIND_GPU" or "gpus" in group for group in groups):
            raise UnavailableError(
                "the config's instance_group needs a GPU, to be checked on. Build where there is one."
            )

    def refuse_for_model(self, reference: Reference) -> None:
        """What would change an answer, or the tensors that were checked."""
        stated, signature = self.stated, reference.signature
        wanted = ["dynamic_batching"] * ("dynamic_batching" in stated) + ["max_batch_size"] * bool(
            stated.get("max_batch_size")
        )
        if signature.generates and stated.get("response_cache", {}).get("enable"):
            raise UsageError(
                "the config cannot enable response_cache, since Triton has none for streams. Leave it out."
            )
        if wanted and not signature.batched:
            raise UsageError(
                f"the config cannot set {wanted[0]}: batching is off because {signature.batching}. Leave it out."
            )
        if (other := "dynamic_batching" if signature.states else "sequence_batching") in stated:
            has = "keeps" if signature.states else "keeps no"
            raise UsageError(
                f"the config cannot set {other}, since the model {has} state. Leave it out, or see --state."
            )
        if "state" in stated.get("sequence_batching", ()):
            raise UsageError("the config cannot set sequence_batching's state. Use --state.")
        if stated.get("response_cache", {}).get("enable") and (signature.states or reference.random_outputs):
            raise UsageError("the config cannot enable response_cache, since equal requests may get other answers.")
        for side, specs in (("input", signature.inputs), ("output", signature.outputs)):
            known = {spec.name: config.tensor_fields(spec, signature.batched) for spec in signature.on_the_wire(specs)}
            for tensor in stated.get(side, ()):
                if (own := known.get(tensor["name"])) is None:
                    raise UsageError(f"the config names the {side} {tensor['name']}. Choose from: {', '.join(known)}.")
                for key in tensor.keys() - {"label_filename", "format"}:
                    if tensor[key] != own.get(key, False):
                        raise UsageError(
                            f"the config cannot set {key} of {tensor['name']}, since the model's answers hold for its "
                            f"own tensors alone ({own['data_type']}, dims [{', '.join(own['dims'])}]). Leave it out."
                        )

    def refuse_warmup(self, references: Sequence[Reference]) -> None:
        """It must be for the model that clients call, or for the network between its stages."""
        inputs = [reference.signature.on_the_wire(reference.signature.inputs) for reference in references]
        for specs in inputs:
            required = [spec.name for spec in specs if not spec.optional]
            if own_warmup.fits(self.warmups, required, [spec.name for spec in specs]):
                return
        names = ", ".join(spec.name for spec in inputs[0])
        raise UsageError(f"the config's model_warmup does not give the model's inputs. Give it: {names}.")

    def pin(self, serving: ServingConfig) -> ServingConfig:
        """The search's config, with the user's values wherever there are any."""
        stated, batching = self.stated, self.stated.get("dynamic_batching", {})
        counts = [group.get("count") for group in stated.get("instance_group", ())]
        threads = [
            stated["parameters"][key].get("string_value", "") for key in _THREADS if key in stated.get("parameters", ())
        ]
        values = {
            "max_batch_size": stated.get("max_batch_size"),
            "instances": sum(counts) if counts and all(counts) else None,
            "threads": next((int(count) for count in threads if count.isdecimal()), None),
            "queue_delay_us": int(delay) if (delay := batching.get("max_queue_delay_microseconds")) else None,
            "preferred_batch": max(batching.get("preferred_batch_size", ()), default=None),
            "cuda_graphs": stated.get("optimization", {}).get("cuda", {}).get("graphs"),
        }
        return replace(serving, **{name: value for name, value in values.items() if value is not None})

    def lay_over(self, folder: Path, *, outer: bool, inner: bool, final: bool) -> None:
        """Rewrite a model's config. A trial, which is timed, gets no response cache."""
        if not self.stated:
            return
        own = fields.of(config.read(folder))
        steps = [step["model_name"] for step in own.get("ensemble_scheduling", {}).get("step", ())]
        if steps and inner:
            self.lay_over(folder.with_name(steps[len(steps) // 2]), outer=False, inner=True, final=final)
        over = {k: v for k, v in self.stated.items() if k == "parameters" or (outer if k in _OUTER else not steps)}
        for key in ("name", "max_batch_size", "model_warmup", *(() if final else ("response_cache", "output"))):
            over.pop(key, None)
        if "dynamic_batching" in over:  # the delay comes by `pin`, since the gate may raise it to force a merge
            over["dynamic_batching"] = _without(over["dynamic_batching"], "max_queue_delay_microseconds")
        if "sequence_batching" in over and "direct" in over["sequence_batching"]:
            own["sequence_batching"].pop("oldest", None)
        if "instance_group" in over:
            over["instance_group"] = [_group(group, own.get("instance_group", ())) for group in over["instance_group"]]
        if "output" in over:
            over["output"] = [tensor | _stored(self.labels.get(tensor["name"]), folder) for tensor in over["output"]]
        (folder / "config.pbtxt").unlink()
        (folder / "config.pbtxt").write_text(config.unparse(fields.message(fields.merged(own, over))), encoding="ascii")


def _is_ours(key: str) -> bool:
    return key.startswith("build_repo.")


def _without(table: Fields, key: str) -> Fields:
    return {name: value for name, value in table.items() if name != key}


def _group(stated: Fields, ours: Sequence[Fields]) -> Fields:
    return {
        **(ours[0] if ours else {}),
        **({} if stated.get("kind") == "KIND_AUTO" else stated),
        **_without(stated, "kind"),
    }


def _stored(labels: Path | None, folder: Path) -> dict[str, Any]:
    if labels is None:
        return {}
    name = labels.name
    while name in ("config.pbtxt", "manifest.json") or (
        (folder / name).exists() and ((folder / name).is_dir() or files.sha256(folder / name) != files.sha256(labels))
    ):
        name = f"_{name}"
    if not (folder / name).exists():
        shutil.copyfile(labels, folder / name)
    return {"label_filename": name}


def _read(given: str) -> Fields:
    """From JSON, or from the file that it names. A label file lies beside that."""
    if given.startswith("{"):
        try:
            stated, home = fields.checked(json.loads(given), "config"), Path.cwd()
        except (ValueError, RecursionError) as error:
            raise UsageError(f"--config is neither a file nor JSON ({error}). Give it a .pbtxt file.") from None
    else:
        try:
            if Path(given).stat().st_size > _MOST_BYTES:
                raise UsageError(f"--config {given} is over the limit of 1 MiB. Give it a config.pbtxt.")
            stated, home = fields.from_text(Path(given).read_text("utf-8-sig"), given), Path(given).parent
        except (OSError, UnicodeError) as error:
            raise UsageError(f"--config {given} cannot be read ({error}). Give it a .pbtxt file, in UTF-8.") from None
    for tensor in (tensor for tensor in stated.get("output", ()) if tensor.get("label_filename")):
        tensor["label_filename"] = str(home / tensor["label_filename"])
    own_warmup.resolve(stated.get("model_warmup", ()), home)
    return stated
