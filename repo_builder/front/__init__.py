"""The OpenAI API, and Cohere's and Jina's rerank, in front of a Triton. It translates, and Triton does the work."""
