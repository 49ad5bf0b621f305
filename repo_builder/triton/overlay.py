"""The user's own config fields: read, checked, and pinned in the search. `folders` lays them over ours."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from repo_builder.domain import Reference, ServerInfo, ServingConfig, Signature, TensorSpec
from repo_builder.errors import UnavailableError, UsageError
from repo_builder.options import BuildOptions
from repo_builder.system import files
from repo_builder.triton import config, fields, own_warmup
from repo_builder.triton.fields import Fields

_MOST_BYTES = 1 << 20
_THREADS = ("intra_op_thread_count", "INTRA_OP_THREAD_COUNT")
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
        """The label files, by output."""
        labelled = [tensor for tensor in self.stated.get("output", ()) if tensor.get("label_filename")]
        return {tensor["name"]: Path(tensor["label_filename"]) for tensor in labelled}

    @property
    def warmups(self) -> list[Fields]:
        return list(self.stated.get("model_warmup", ()))

    @property
    def key(self) -> str:
        """All that it adds to a model's folder, wherever the label and warm-up files lie. Empty if nothing."""
        if not self.stated:
            return ""
        by_content: Fields = {"output": []}
        for name, file in self.labels.items():
            if file.is_file():
                by_content["output"].append({"name": name, "label_filename": file.name + files.sha256(file)})
        if self.warmups:
            data = [files.sha256(file) for file in own_warmup.data_files(self.warmups) if file.is_file()]
            by_content["model_warmup"] = [*own_warmup.as_stored(self.warmups), *data]
        return json.dumps(fields.merged(self.stated, by_content), sort_keys=True)

    def apply_to_options(self, options: BuildOptions) -> BuildOptions:
        """The options, with what these fields imply. Refuses those that no model could take."""
        if not self.stated:
            return options
        if fault := next(self._field_faults(options.name), None) or next(self._file_faults(), None):
            raise UsageError(f"the config cannot set {fault}.")
        options = replace(options, config=(json.dumps(self.stated),))
        if {group.get("kind") for group in self.stated.get("instance_group", ())} == {"KIND_CPU"}:
            options = replace(options, device="cpu")
        preferred = self.stated.get("dynamic_batching", {}).get("preferred_batch_size", ())
        largest = self.stated.get("max_batch_size", max([options.max_batch, *preferred]))
        if largest == 0:
            return replace(options, unbatched="the config sets max_batch_size to 0")
        if max(preferred, default=0) > largest:
            raise UsageError(f"the config prefers batches of {max(preferred)}, over its max_batch_size. Lower that.")
        smaller = [size for size in options.batch_sizes if size < largest]
        return replace(options, batch_sizes=(*smaller, largest))

    def _field_faults(self, name: str) -> Iterator[str]:
        stated = self.stated
        for key, why in _DECIDED.items():
            if key in stated:
                yield f"{key}: {why}"
        if stated.get("name", name) != name:
            yield f"name to {stated['name']}, since the model is {name}. Use --name"
        if stated.get("max_batch_size", 0) < 0:
            yield "max_batch_size below 0"
        if "specific" in stated.get("version_policy", ()):
            yield "version_policy to specific versions, since each release gets a new number. Use latest or all"
        if "decoupled" in stated.get("model_transaction_policy", ()):
            yield "decoupled, which follows from the model. Leave it out"
        for key in stated.get("parameters", ()):
            if key.startswith(config.OUR_PREFIX):
                yield f"{key}, which is build-repo's own"
        if any("name" not in tensor for side in ("input", "output") for tensor in stated.get(side, ())):
            yield "an input or output with no name. Name the tensor that it is for"

    def _file_faults(self) -> Iterator[str]:
        for file in self.labels.values():
            if not file.is_file():
                yield f"the label file {file}, which does not exist"
        for file in own_warmup.data_files(self.warmups):
            if not file.is_file():
                yield f"the warm-up file {file}, which does not exist"

    def refuse_for_server(self, server: ServerInfo) -> None:
        groups = self.stated.get("instance_group", ())
        if server.device != "gpu" and any(group.get("kind") == "KIND_GPU" or "gpus" in group for group in groups):
            raise UnavailableError(
                "the config's instance_group needs a GPU, to be checked on. Build where there is one."
            )

    def refuse_for_model(self, reference: Reference) -> None:
        """What would change an answer, or the tensors that were checked."""
        signature = reference.signature
        if not signature.batched:
            self._refuse_batching(signature)
        for key, why in signature.kind.refused_fields.items():
            if key in self.stated:
                raise UsageError(f"the config cannot set {key}, {why}.")
        if "state" in self.stated.get("sequence_batching", ()):
            raise UsageError("the config cannot set sequence_batching's state. Use --state.")
        if self.stated.get("response_cache", {}).get("enable"):
            _refuse_response_cache(reference)
        self._refuse_other_tensors("input", signature.on_the_wire(signature.inputs), signature.batched)
        self._refuse_other_tensors("output", signature.on_the_wire(signature.outputs), signature.batched)

    def _refuse_batching(self, signature: Signature) -> None:
        if "dynamic_batching" in self.stated:
            key = "dynamic_batching"
        elif self.stated.get("max_batch_size"):
            key = "max_batch_size"
        else:
            return
        raise UsageError(f"the config cannot set {key}: batching is off because {signature.batching}. Leave it out.")

    def _refuse_other_tensors(self, side: str, specs: Sequence[TensorSpec], is_batched: bool) -> None:
        ours = {spec.name: config.Tensor.of(spec, is_batched).as_fields() for spec in specs}
        for tensor in self.stated.get(side, ()):
            name = tensor["name"]
            if name not in ours:
                raise UsageError(f"the config names the {side} {name}. Choose from: {', '.join(ours)}.")
            for key in tensor.keys() - {"label_filename", "format"}:
                if tensor[key] != ours[name].get(key, False):
                    form = f"{ours[name]['data_type']}, dims [{', '.join(ours[name]['dims'])}]"
                    raise UsageError(
                        f"the config cannot set {key} of {name}, since the model's answers hold for its "
                        f"own tensors alone ({form}). Leave it out."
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
        if "max_batch_size" in self.stated:
            serving = replace(serving, max_batch_size=self.stated["max_batch_size"])
        counts = [group.get("count") for group in self.stated.get("instance_group", ())]
        if counts and all(counts):
            serving = replace(serving, instances=sum(counts))
        if (threads := self._threads()) is not None:
            serving = replace(serving, threads=threads)
        batching = self.stated.get("dynamic_batching", {})
        if "max_queue_delay_microseconds" in batching:
            serving = replace(serving, queue_delay_us=int(batching["max_queue_delay_microseconds"]))
        if batching.get("preferred_batch_size"):
            serving = replace(serving, preferred_batch=max(batching["preferred_batch_size"]))
        cuda = self.stated.get("optimization", {}).get("cuda", {})
        if "graphs" in cuda:
            serving = replace(serving, cuda_graphs=cuda["graphs"])
        return serving

    def _threads(self) -> int | None:
        for key in _THREADS:
            count = self.stated.get("parameters", {}).get(key, {}).get("string_value", "")
            if count.isdecimal():
                return int(count)
        return None


def _refuse_response_cache(reference: Reference) -> None:
    why = reference.signature.kind.no_response_cache
    if not why and reference.random_outputs:
        why = "since equal requests may get other answers"
    if why:
        raise UsageError(f"the config cannot enable response_cache, {why}.")


def _read(given: str) -> Fields:
    """From JSON, or from the file that it names. Label and warm-up files lie beside that."""
    if given.startswith("{"):
        stated = _from_json(given)
        home = Path.cwd()
    else:
        stated = _from_file(given)
        home = Path(given).parent
    for tensor in stated.get("output", ()):
        if tensor.get("label_filename"):
            tensor["label_filename"] = str(home / tensor["label_filename"])
    own_warmup.resolve(stated.get("model_warmup", ()), home)
    return stated


def _from_json(text: str) -> Fields:
    try:
        return fields.checked(json.loads(text), "config")
    except (ValueError, RecursionError) as error:
        raise UsageError(f"--config is neither a file nor JSON ({error}). Give it a .pbtxt file.") from None


def _from_file(path: str) -> Fields:
    try:
        if Path(path).stat().st_size > _MOST_BYTES:
            raise UsageError(f"--config {path} is over the limit of 1 MiB. Give it a config.pbtxt.")
        return fields.from_text(Path(path).read_bytes(), path)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"--config {path} cannot be read ({error}). Give it a .pbtxt file, in UTF-8.") from None
