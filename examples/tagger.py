"""Named entities, as spans of the text. The postprocess function asks for the text and the tokens' offsets."""

import numpy as np
from transformers import AutoConfig, AutoModelForTokenClassification, AutoTokenizer

CHECKPOINT = "dslim/bert-base-NER"


def get_model():
    return AutoModelForTokenClassification.from_pretrained(CHECKPOINT)


def get_dataloader():
    return [
        ["The World Health Organization is based in Geneva."],
        ["It rained all day.", "The Danube flows through Vienna, Budapest and Belgrade."],
        ["Marie Curie moved from Warsaw to Paris."],
    ]


def get_preprocess():
    tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)
    return lambda text: tokenizer(text, padding=True, truncation=True, return_offsets_mapping=True, return_tensors="np")


def get_postprocess():
    labels = AutoConfig.from_pretrained(CHECKPOINT).id2label

    def spans(text, tags, offsets):
        entities = []
        current = None  # the entity that the previous token belongs to
        for tag, (start, end) in zip(tags, offsets.tolist(), strict=True):
            mark, _, kind = labels[tag].partition("-")  # as in B-PER, I-PER or O
            if not kind or end <= start:  # padding has no width
                current = None
                continue
            continues = current and current["type"] == kind and (mark == "I" or start == current["end"])
            if not continues:
                current = {"type": kind, "start": start}
                entities.append(current)
            current.update(end=end, word=text[current["start"] : end])
        return entities

    return lambda logits, text, offset_mapping: list(map(spans, text, np.argmax(logits, -1), offset_mapping))
