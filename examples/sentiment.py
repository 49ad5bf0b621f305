"""A sentence in, a label and its score out: DistilBERT SST-2 between its tokenizer and a softmax, as one ensemble."""

import numpy as np
from sentences import SENTENCES
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

CHECKPOINT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def get_model():
    return AutoModelForSequenceClassification.from_pretrained(CHECKPOINT)


def get_dataloader():
    return [[sentence] for sentence in SENTENCES]


def get_preprocess():
    tokenizer = AutoTokenizer.from_pretrained(CHECKPOINT)  # loaded here, so it is stored with the stage

    def preprocess(text):
        return tokenizer(text, padding=True, truncation=True, return_token_type_ids=False, return_tensors="np")

    return preprocess


def get_postprocess():
    labels = AutoConfig.from_pretrained(CHECKPOINT).id2label

    def postprocess(logits):
        odds = np.exp(logits - logits.max(-1, keepdims=True))
        return {"label": [labels[best] for best in logits.argmax(-1)], "score": odds.max(-1) / odds.sum(-1)}

    return postprocess
