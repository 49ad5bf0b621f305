import tritonclient.grpc as triton
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
tokens = tokenizer(["Triton serves this sentence.", "And this one."], padding=True, return_tensors="np")
inputs = [
    triton.InferInput(name, tokens[name].shape, "INT64").set_data_from_numpy(tokens[name])
    for name in ("input_ids", "attention_mask")
]
embeddings = triton.InferenceServerClient("localhost:8001").infer("minilm", inputs).as_numpy("embedding")
print(embeddings.shape, embeddings[0, :3])
