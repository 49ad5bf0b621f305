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
        found, is_open = [], False
        for tag, (start, end) in zip(tags, offsets.tolist(), strict=True):
            mark, _, kind = labels[tag].partition("-")
            if kind and end > start:  # padding has no width
                if not (is_open and found[-1]["type"] == kind and (mark == "I" or start == found[-1]["end"])):
                    found.append({"type": kind, "start": start})
                found[-1].update(end=end, word=text[found[-1]["start"] : end])
            is_open = bool(kind and end > start)
        return found

    return lambda logits, text, offset_mapping: list(map(spans, text, np.argmax(logits, -1), offset_mapping))
