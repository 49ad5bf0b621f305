"""A named-entity tagger, whose postprocess function asks for the text and the offsets."""

from transformers import AutoConfig, AutoModelForTokenClassification, AutoTokenizer

NAME = "dslim/bert-base-NER"


def get_model():
    return AutoModelForTokenClassification.from_pretrained(NAME)


def get_dataloader():
    return [["The Red Cross has its seat in Geneva."], ["Nothing here.", "Oslo is far from Lima."]]


def get_preprocess():
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    return lambda text: tokenizer(text, padding=True, truncation=True, return_offsets_mapping=True, return_tensors="np")


def get_postprocess():
    labels = AutoConfig.from_pretrained(NAME).id2label

    def spans(logits, text, offset_mapping):
        return [
            [
                {"word": t[a:b], "type": labels[k], "start": int(a), "end": int(b)}
                for k, (a, b) in zip(row, offsets, strict=False)
                if k and b > a
            ]
            for t, row, offsets in zip(text, logits.argmax(-1), offset_mapping, strict=False)
        ]

    return spans
