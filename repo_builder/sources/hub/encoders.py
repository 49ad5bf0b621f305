"""The tasks of sentence-transformers. A model is converted only if all that prepares its input is known here."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping

import sentence_transformers
import torch
import transformers
from sentence_transformers.base.model import BaseModel
from sentence_transformers.base.modules import Router, Transformer
from sentence_transformers.sentence_transformer.modules import Pooling, StaticEmbedding
from sentence_transformers.sparse_encoder.modules import SpladePooling

from repo_builder.errors import UsageError
from repo_builder.interfaces import Input
from repo_builder.options import ModelOptions
from repo_builder.runtime import hub_calls as calls
from repo_builder.runtime import hub_networks as networks
from repo_builder.runtime import hub_stages as stages
from repo_builder.runtime.hub_texts import LongTexts
from repo_builder.runtime.structure import Arrays
from repo_builder.sources.hub import contents, limits, padding, probes, towers
from repo_builder.sources.hub.service import (
    SENTENCES,
    TEXT,
    TEXT_PAIR,
    TOKEN_TENSORS,
    TOKENIZER_ARGUMENTS,
    Service,
    Split,
    Unconvertible,
    allow_only,
    replaced_methods,
)

# The public attributes of each class that the conversion follows, or that do not reach `encode` and `predict`.
# Of a Transformer, only what prepares the input matters: the network runs the module itself.
_MODEL_SETTINGS = {
    *("prompts", "default_prompt_name", "truncate_dim", "max_active_dims", "activation_fn", "module_kwargs"),
    *("backend", "use_kernels", "kernel_config", "keep_in_fp32_modules", "is_hpu_graph_enabled"),
    *("trust_remote_code", "model_card_data", "fetched_from"),
}
_TRANSFORMER_SETTINGS = {
    *("processor", "processing_kwargs", "do_lower_case", "input_formatter", "modality_config", "can_flatten_inputs"),
    *("transformer_task", "backend", "model_forward_params", "module_output_name", "query_length", "document_length"),
}
_STATIC_SETTINGS = {"tokenizer", "num_embeddings", "embedding_dim", "base_model"}
_SPLADE_SETTINGS = {"pooling_strategy", "activation_function", "chunk_size", "embedding_dimension"}
_LOADING_METHODS = {"load", "save", "get_config_dict"}
_Call = calls.Encode | calls.Predict


def _stock_class(model: BaseModel) -> type:
    """The library's class that the model is, or is derived from."""
    stock_classes: list[type] = [sentence_transformers.CrossEncoder, sentence_transformers.SparseEncoder]
    default: type = sentence_transformers.SentenceTransformer
    return next((stock for stock in stock_classes if isinstance(model, stock)), default)


def _check_stock(module: torch.nn.Module, stock: type, settings: set[str]) -> None:
    """It must be the library's class in all that it does, with no setting but these."""
    name = type(module).__name__
    if not isinstance(module, stock):
        raise Unconvertible(f"its input is prepared by a {name}")
    if replaced := sorted(set(replaced_methods(module, stock)) - _LOADING_METHODS):
        raise Unconvertible(f"its {name} has its own {replaced[0]}()")
    # The network runs a Transformer with its hooks, and stands in for all the others.
    if stock is not Transformer and (module._forward_hooks or module._forward_pre_hooks):
        raise Unconvertible(f"its {name} has a forward hook")
    stated = {key for key in vars(module) if not key.startswith("_") and key != "training"}
    allow_only(stated, settings, f"its {name}")


def _choices(model: BaseModel) -> dict[str, tuple[str, ...]]:
    """What a request can name, where that changes an answer. The library gives every model two empty prompts."""
    choices = {}
    if any(model.prompts.values()):
        choices["prompt_name"] = tuple(model.prompts)
    tasks: list[str] = []
    for module in model.modules():
        if isinstance(module, Router):
            tasks += [*module.sub_modules, *(task for task, _ in module.route_mappings if task)]
        elif isinstance(module, Transformer) and (module.query_length or module.document_length):
            tasks += ["query", "document"]
    if tasks:
        choices["task"] = tuple(dict.fromkeys(tasks))
    return choices


def _choice_inputs(model: BaseModel, choices: Mapping[str, tuple[str, ...]]) -> Iterator[Input]:
    """They are optional, unless a Router cannot tell its route without a task."""
    routers = [module for module in model.modules() if isinstance(module, Router)]
    needs_task = not all(map(_has_a_route_for_text, routers))
    for name, values in choices.items():
        yield Input(name, "str", (-1,), required=name == "task" and needs_task, examples=values, choices=values)


def _has_a_route_for_text(router: Router) -> bool:
    return bool(router.default_route or router.route_mappings or "text" in router.sub_modules)


def _tokenizer_arguments(transformer: Transformer) -> dict[str, object]:
    return {"padding": True, "truncation": "longest_first", **transformer.processing_kwargs.get("text", {})}


def _longest_text(transformer: Transformer) -> int:
    """In tokens, where the library cuts a text."""
    longest: int = transformer.processing_kwargs.get("text", {}).get("max_length") or transformer.max_seq_length
    return longest


def _capacity(first: torch.nn.Module) -> int | None:
    """The length to cut to, if the library would hand its network more tokens than that takes."""
    if not isinstance(first, Transformer) or first.tokenizer is None or first.backend != "torch":
        return None
    if _tokenizer_arguments(first)["truncation"] in (False, "do_not_truncate"):
        return None
    capacity = limits.capacity(first.model)
    if capacity and capacity < _longest_text(first):
        return capacity
    return None


def _text_probes(model: BaseModel, capacity: int | None) -> list[probes.TextProbes]:
    """For each module that tokenises, of which a Router has several."""
    prompt = model.prompts.get(model.default_prompt_name) or ""
    text_probes = []
    for module in model.modules():
        if isinstance(module, StaticEmbedding):
            tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=copy.deepcopy(module.tokenizer))
            truncation = module.tokenizer.truncation
            sizes = {truncation["max_length"]: "max_length"} if truncation else {}
            text_probes.append(probes.TextProbes(tokenizer, sizes, prompt, adds_special_tokens=False))
        elif isinstance(module, Transformer) and module.tokenizer is not None:
            longest = capacity or _longest_text(module)
            sizes = {size: name for name, size in limits.windows(module.config.to_dict()) if size < longest}
            sizes[longest] = "its longest text"
            is_cut = _tokenizer_arguments(module)["truncation"] not in (False, "do_not_truncate")
            text_probes.append(probes.TextProbes(module.tokenizer, sizes, prompt, is_cut=is_cut))
    return text_probes


def _service(
    model: BaseModel,
    text_inputs: tuple[Input, ...],
    call_class: type[_Call],
    split: Callable[[BaseModel, _Call, int | None], Split],
) -> Service:
    choices = _choices(model)
    capacity = _capacity(model[0])
    is_stock = not any(replaced_methods(model, _stock_class(model)))
    cut: dict[str, object] = {}
    if capacity and is_stock:
        cut = {"processing_kwargs": {"text": {"max_length": capacity}}}
    call = call_class(model, choices, cut)
    text_probes = _text_probes(model, capacity)

    def checked_split() -> Split:
        _check_stock(model, _stock_class(model), _MODEL_SETTINGS)
        if "task" in choices:
            raise Unconvertible("a request chooses its route, or its length, by `task`")
        return split(model, call, capacity)

    def unconverted() -> _Call:
        return call_class(model, choices, cut, alone=_padding_changes_answers(call))

    def all_probes(row: Arrays) -> Iterator[probes.Titled]:
        yield from probes.choice_probes(row, choices)
        for of_module in text_probes:
            yield from of_module(row)

    notes = [f"A request may send {name}, which is one of: {', '.join(values)}." for name, values in choices.items()]
    notes += dict.fromkeys(note for of_module in text_probes for note in of_module.notes)
    inputs = (*text_inputs, *_choice_inputs(model, choices))
    return Service(inputs, call, model, checked_split, all_probes, unconverted, notes=tuple(notes))


def _padding_changes_answers(call: _Call) -> bool:
    def answer(texts: list[str]) -> Arrays:
        if isinstance(call, calls.Predict):
            return call(texts, [SENTENCES[1]] * len(texts))
        return call(texts)

    return padding.changes_answers(answer, padding.TEXTS, call.model.dtype or torch.float32)


def _prompts(model: BaseModel, call: _Call) -> stages.Prompts:
    """The library makes a call for each prompt. Rows that name several are one batch only if padding is harmless."""
    mixes = True
    if "prompt_name" in _choices(model):
        mixes = not _padding_changes_answers(call)
    return stages.Prompts({name: text or "" for name, text in model.prompts.items()}, model.default_prompt_name, mixes)


def _admitting(prompts: stages.Prompts) -> Callable[..., object]:
    """A check that raises for a request whose prompts the stage would refuse."""
    return lambda text, text_pair=None, prompt_name=None: prompts.of_rows(len(text), prompt_name)


def _transformer_input(
    model: BaseModel, example: object, capacity: int | None
) -> tuple[dict[str, object], dict[str, object]]:
    """The arguments for its tokenizer, and what the library adds to that one's tensors."""
    first = model[0]
    _check_stock(first, Transformer, _TRANSFORMER_SETTINGS)
    if first.backend != "torch":
        raise Unconvertible(f"its backend is {first.backend}")
    if "message" in first.modality_config:
        raise Unconvertible("it puts a text in a chat template")
    if first.processor is not first.tokenizer:
        raise Unconvertible(f"its input is prepared by a {type(first.processor).__name__}")
    allow_only((key for key, value in first.processing_kwargs.items() if value), ("text",), "its processing_kwargs")
    settings = _tokenizer_arguments(first)
    allow_only(settings, TOKENIZER_ARGUMENTS, "its processing_kwargs")
    features = dict(model.preprocess([example]))
    if "attention_mask" not in features and _prompt_lengths(model):
        raise Unconvertible("its pooling leaves out a prompt, and it has no attention mask")
    allow_only(features, {*TOKEN_TENSORS, "modality", "logits_to_keep"}, "its tokenising")
    if capacity:
        settings["max_length"] = capacity
    return settings, {name: value for name, value in features.items() if not torch.is_tensor(value)}


def _prompt_lengths(model: BaseModel) -> dict[str, int]:
    """The tokens of each prompt, if the pooling leaves them out."""
    if all(module.include_prompt for module in model if isinstance(module, Pooling)):
        return {}
    prompts = filter(None, model.prompts.values())
    return {prompt: int(model.preprocess(["a"], prompt=prompt)["prompt_length"]) for prompt in prompts}


def _later_step(module: torch.nn.Module, model: BaseModel, *, has_pooled_mask: bool) -> torch.nn.Module:
    """A module after the first runs as it is, unless an export could not follow its code."""
    name = type(module).__name__
    is_from_library = type(module).__module__.startswith("sentence_transformers.")
    if not is_from_library and any(model.prompts.values()):
        raise Unconvertible(f"its {name} may read the length of a prompt")
    keywords = getattr(module, "forward_kwargs", None)
    if keywords and not isinstance(module, Transformer):
        allow_only(keywords, ("task", "modality"), f"its {name}")
    if type(module) is SpladePooling:
        with contextlib.suppress(Unconvertible):
            return _pool_terms(module)
    if isinstance(module, Pooling) and has_pooled_mask and not module.include_prompt:
        if "weightedmean" in module.pooling_mode:
            raise Unconvertible("its pooling weighs tokens by a position that counts the prompt")
        return networks.PoolAfterPrompt(module)
    return module


def _pool_terms(pooling: SpladePooling) -> networks.PoolTerms:
    _check_stock(pooling, SpladePooling, _SPLADE_SETTINGS)
    stated = [pooling.pooling_strategy, pooling.activation_function]
    allow_only(stated, ("max", "sum", "relu", "log1p_relu"), "its pooling")
    return networks.PoolTerms(pooling.pooling_strategy, pooling.activation_function)


def _static_step(first: StaticEmbedding) -> networks.AverageTokens:
    _check_stock(first, StaticEmbedding, _STATIC_SETTINGS)
    bag = first.embedding
    if (bag.mode, bag.padding_idx, bag.max_norm) != ("mean", None, None) or first.tokenizer.padding:
        raise Unconvertible("its StaticEmbedding is not the plain mean of a text's tokens")
    return networks.AverageTokens(bag.weight)


def _embedding_split(model: BaseModel, call: _Call, capacity: int | None) -> Split:
    first, *rest = model
    before: Callable[..., Arrays]
    extras: dict[str, object] = {}
    prompt_lengths: dict[str, int] = {}
    steps: list[torch.nn.Module]
    if isinstance(first, StaticEmbedding):
        steps = [_static_step(first)]
        prompts = _prompts(model, call)
        before = stages.TokeniseBags(first.tokenizer, prompts)
        long_texts = None  # its work grows only in proportion to a text, so the limits on bytes bound that
    else:
        steps = [first]
        settings, extras = _transformer_input(model, SENTENCES[0], capacity)
        prompts = _prompts(model, call)
        prompt_lengths = _prompt_lengths(model)
        before = stages.TokeniseTexts(first.tokenizer, settings, prompts, prompt_lengths)
        long_texts = _long_texts(first, settings, prompts)
    steps += [_later_step(module, model, has_pooled_mask=bool(prompt_lengths)) for module in rest]
    if isinstance(model, sentence_transformers.SparseEncoder):
        network = networks.Embed(steps, extras, width=None, most_active=_most_active(model, call))
    else:
        network = networks.Embed(steps, extras, width=model.truncate_dim, most_active=None)
    return Split(before, network, admit=_admitting(prompts), long_texts=long_texts)


def _long_texts(first: Transformer, settings: Mapping[str, object], prompts: stages.Prompts) -> LongTexts:
    return contents.long_texts(first.tokenizer, settings, prompts=list(prompts.texts.values()))


def _most_active(model: sentence_transformers.SparseEncoder, call: Callable[..., Arrays]) -> int | None:
    """Its `max_active_dims`, but no more than an embedding has."""
    stated: int | None = model.max_active_dims
    if not stated:
        return stated
    width: int = call(SENTENCES[:1])["embedding"].shape[1]
    return min(stated, width)


def _reranking_split(model: BaseModel, call: _Call, capacity: int | None) -> Split:
    settings, extras = _transformer_input(model, SENTENCES[:2], capacity)
    if _prompt_lengths(model):
        raise Unconvertible("its pooling leaves out the prompt of a pair")
    prompts = _prompts(model, call)
    first, *rest = model
    steps = [first, *(_later_step(module, model, has_pooled_mask=False) for module in rest)]
    network = networks.Rerank(steps, extras, model.activation_fn, model.num_labels == 1)
    before = stages.TokenisePairs(first.tokenizer, settings, prompts, {})
    return Split(before, network, admit=_admitting(prompts), long_texts=_long_texts(first, settings, prompts))


def service_of(model: BaseModel, options: ModelOptions) -> Service:
    if isinstance(model, sentence_transformers.CrossEncoder):
        return _service(model, (TEXT, TEXT_PAIR), calls.Predict, _reranking_split)
    service = _service(model, (TEXT,), calls.Encode, _embedding_split)
    processor = getattr(getattr(model[0], "processor", None), "image_processor", None)
    if processor is None or "image" not in model.modalities:
        if options.task == "image-text-embeddings":
            raise UsageError("--task is image-text-embeddings, and this model takes no images. Leave it out.")
        return service
    assert service.unconverted
    texts = service.unconverted()
    assert isinstance(texts, calls.Encode)
    return towers.with_images(service, calls.EncodeEither(texts), processor, options)
