"""Put attention, skip-normalisation and GELU in ONNX Runtime's own operators, which are its fast path on a GPU."""

from collections import Counter

import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript import optimizer
from onnxscript.rewriter.ort_fusions import bias_gelu, erfgelu, gelu, sdpa, sdpa_via_mha, skip_normalization

from repo_builder.backends.onnx import FILE, graphs, observed
from repo_builder.backends.onnx.graphs import Nodes
from repo_builder.backends.onnx.half import BIAS, bias_of
from repo_builder.interfaces import Exported, Job, NotApplicable

# ONNX Runtime 1.19, in Triton 24.10, has all that these make. The projections stay outside the attention operator, as
# plain products: its int8 form has one scale for a whole batch, so one request could blur the others.
_FUSIONS = (
    erfgelu.fuse_erfgelu,
    skip_normalization.fuse_skip_layer_normalization,
    sdpa.fuse_sdpa,
    sdpa_via_mha.replace_sdpa_by_mha,
    gelu.fuse_gelu,
    bias_gelu.fuse_bias_gelu,
)


def to_fused(job: Job) -> Exported:
    assert job.base
    source = observed.typed(job.base, job.scratch)
    model = ir.load(source)
    declared = {value: value.shape for value in (*model.graph.inputs, *model.graph.outputs)}
    # Sizes that were equal on two runs are only assumed to be so. They steer the matching, and nothing is folded.
    observed.declare(model, observed.shapes(source, observed.runs(job)))
    for fuse in _FUSIONS:
        fuse(model, apply_shape_inference=False)
    for node in [node for node in model.graph if node.op_type == "MultiHeadAttention"]:
        _spread_bias(model.graph, node)
    for value in (*model.graph.inputs, *graphs.computed_values(model.graph)):
        value.shape = declared.get(value)
    _pass_types_on(model.graph)
    optimizer.inline(model)
    passes.RemoveUnusedNodesPass()(model)
    fused = Counter(node.op_type for node in model.graph if node.domain == "com.microsoft")
    if not fused:
        raise NotApplicable("the graph has no attention, skip-normalisation or GELU in a form that can be fused")
    graphs.save_as(passes.NameFixPass()(model).model, job.signature, job.folder / FILE)
    note = f"It has {', '.join(f'{number} {kind}' for kind, number in fused.items())}."
    return Exported(None, (note,), optimise=job.base.optimise)


def _pass_types_on(graph: ir.Graph) -> None:
    """ONNX cannot infer what ONNX Runtime's operators give, and a lower precision must know."""
    for node in graph:
        keeps_type = node.domain == "com.microsoft" or node.op_type in ("Reshape", "Transpose")
        if keeps_type and node.inputs[0] is not None:
            node.outputs[0].type = node.outputs[0].type or node.inputs[0].type


def _spread_bias(graph: ir.Graph, node: ir.Node) -> None:
    """Before 1.20, the operator takes a bias only as [rows, heads, queries, keys]."""
    query, key, *_ = node.inputs
    bias = bias_of(node)
    if bias is None or query is None or key is None:
        return
    add = Nodes(f"bias_of_{node.name}")
    heads = node.attributes.get_int("num_heads", 1)
    shape = add("Concat", add.size(query, 0), [heads], add.size(query, 1), add.size(key, 1), axis=0)
    node.replace_input_with(BIAS, add("Expand", bias, shape))
    graph.insert_before(node, add.nodes)
