"""sentence-transformers behind FastAPI, as most people write it: each request is one call of the library."""

import base64
import importlib
import sys
from typing import Any

from fastapi import FastAPI

library, uvicorn = importlib.import_module("sentence_transformers"), importlib.import_module("uvicorn")
torch = importlib.import_module("torch")

app = FastAPI()
embedder, reranker = library.SentenceTransformer(sys.argv[2]), library.CrossEncoder(sys.argv[3])


# The handlers are async, so requests take turns, and each has every core.
@app.post("/v1/embeddings")
async def embed(body: dict[str, Any]) -> dict[str, Any]:
    vectors = embedder.encode(body["input"], batch_size=8)
    return {
        "data": [{"index": n, "embedding": base64.b64encode(it.tobytes()).decode()} for n, it in enumerate(vectors)]
    }


@app.post("/v1/rerank")
async def rerank(body: dict[str, Any]) -> dict[str, Any]:
    pairs = [(body["query"], document) for document in body["documents"]]
    scores = reranker.predict(pairs, batch_size=8, activation_fn=torch.nn.Sigmoid()).tolist()
    results = [{"index": n, "relevance_score": score} for n, score in enumerate(scores)]
    return {"results": sorted(results, key=lambda each: -each["relevance_score"])}


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
