"""In a build for a GPU, replace a network's reference answers with those that it gives there.

It has been probed on the host by then. There a bad probe raises an ordinary error, where on a GPU it would break CUDA
or read out of bounds unnoticed. So the GPU is asked only what the model is known to take.
"""

from dataclasses import replace

from repo_builder.accuracy.gate import Gate
from repo_builder.domain import Case, Reference
from repo_builder.inspection.loading import native_gpu
from repo_builder.inspection.loading.native_gpu import NativeGpu
from repo_builder.interfaces import Network
from repo_builder.options import BuildOptions
from repo_builder.runtime.structure import Arrays
from repo_builder.worker.forks import Lost


def remake(network: Network, gate: Gate, options: BuildOptions) -> tuple[Reference, list[str]]:
    """The reference, without the probes whose answers depend on the device, and notes. It runs in the worker."""
    reference = gate.reference
    if network.loaded_model.source.tensors != "torch":  # no other code can be moved, here or on the server
        return reference, []
    gpu = NativeGpu.of(network.native.model, gate.store.folder, options, forks=network.forkable)
    native = replace(network.native, device=native_gpu.DEVICE)
    answers = gpu.ask(lambda case: native(gate.store.inputs(case)), reference.cases)
    notes = native_gpu.notes_on(answers, reference.coarsest_float)

    kept: list[Case] = []
    dropped = dict(reference.dropped_probes)
    differences: list[str] = []
    for case, answer in zip(reference.cases, answers, strict=True):
        if isinstance(answer, Lost):
            kept.append(case)
            continue
        difference = _difference_from_the_host(gate, case, answer)
        if difference and case.is_probe:
            dropped[case.title] = "the native model answers it differently on the GPU and on the CPU"
            continue
        if difference:
            differences.append(difference)
        gate.store.save(case, gate.store.inputs(case), answer)
        kept.append(case)
    if differences:
        notes.append(f"The model answers otherwise on the GPU than on the CPU, so exports may fail: {differences[0]}.")
    return replace(reference, cases=tuple(kept), dropped_probes=dropped), notes


def _difference_from_the_host(gate: Gate, case: Case, answer: Arrays) -> str | None:
    return replace(gate, advises=False).check("native", lambda _: answer, [case]).fault
