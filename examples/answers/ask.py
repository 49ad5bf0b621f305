"""Answer a question about a folder of texts: python ask.py texts "How long does a loan last?"

It needs only the openai package, and the three models of build-repo.toml behind `build-repo serve --api-port 9000`.
"""

import os
import sys
from pathlib import Path

from openai import OpenAI

folder, question = sys.argv[1:]
client = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:9000/v1"),
    api_key=os.environ.get("BUILD_REPO_API_KEY") or "none",
)

texts = [file.read_text(encoding="utf-8") for file in sorted(Path(folder).glob("*.txt"))]
passages = [paragraph.strip() for text in texts for paragraph in text.split("\n\n") if paragraph.strip()]

# The embedder is quick, so it sees every passage. Its vectors have length 1, so a dot product is their cosine.
asked, *vectors = (
    item.embedding for item in client.embeddings.create(model="embedder", input=[question, *passages]).data
)
closeness = [sum(a * b for a, b in zip(asked, vector, strict=True)) for vector in vectors]
shortlist = [passage for _, passage in sorted(zip(closeness, passages, strict=True), reverse=True)[:5]]

# The reranker reads each of those together with the question. OpenAI has no such endpoint, so the client has no method.
request = {"model": "reranker", "query": question, "documents": shortlist, "top_n": 2}
ranked = client.post("/rerank", body=request, cast_to=object)
context = "\n".join(result["document"]["text"] for result in ranked["results"])
print(f"{context}\n")

messages = [
    {"role": "system", "content": "Answer the question from the passages, in one sentence."},
    {"role": "user", "content": f"{context}\n\nQuestion: {question}"},
]
for chunk in client.chat.completions.create(model="chat", messages=messages, max_completion_tokens=60, stream=True):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
