"""`/v1/rerank` and `/v2/rerank`. One form of request and of answer suits both Cohere's clients and Jina's."""

import contextlib
import uuid
from collections.abc import Sequence

from despina import Client
from despina.plugins.errors import NotFound, quote
from despina_openai.errors import Refusal
from despina_openai.rows import Tally, floats, in_batches
from despina_openai.schema import Object, RerankRequest, parse
from despina_openai.target import Target

# Every document is sent with a copy of the query.
_MAX_QUERY_COPIES = 32_000_000


class Rerank:
    """One request, checked when it is made. The route then calls `whole`."""

    stream = False

    def __init__(self, client: Client, body: bytes, trace: str) -> None:
        self._request = request = parse(body, RerankRequest)
        self._texts = [_text(each, index, request.rank_fields) for index, each in enumerate(request.documents)]
        if len(request.query) * len(self._texts) > _MAX_QUERY_COPIES:
            message = f"the query's length times the number of documents is over {_MAX_QUERY_COPIES:,} characters"
            raise Refusal(message, "query")
        self._target = target = Target(client, request.model or _only_reranker(client), trace)
        if not target.reranks:
            needs = "one that does has the text inputs 'query' and 'document', and the output 'score'"
            raise target.refuse_task("does not rerank", needs)
        self._options = target.options(
            max_tokens_per_doc=("max_document_tokens", request.max_tokens_per_doc),
            truncation=("truncate", request.truncation),
        )
        if target.is_hugging_face:
            self._options["activation"] = "none" if request.raw_scores else "sigmoid"
        self._tally = Tally(target)

    async def whole(self) -> Object:
        request, target = self._request, self._target
        rows = await in_batches(self._texts, max(1, target.max_rows), self._score) if self._texts else []
        results = [{"index": index, **row} for index, row in enumerate(rows)]
        results = sorted(results, key=lambda each: -each["relevance_score"])[: request.top_n]
        if request.return_documents:
            for result in results:
                document = request.documents[result["index"]]
                result["document"] = {"text": self._texts[result["index"]]}
                result["document"] |= document if isinstance(document, dict) else {}
        meta: Object = {"tokens": {"input_tokens": self._tally.tokens}}
        if cut := sum("truncated" in row for row in rows):
            meta["warnings"] = [f"{cut} of the {len(rows)} documents were too long, and were scored by their start"]
        usage = self._tally.usage()
        return {"id": str(uuid.uuid4()), "model": target.id, "results": results, "meta": meta, "usage": usage}

    async def _score(self, batch: Sequence[str]) -> list[Object]:
        target = self._target
        inputs = {
            "query": target.column("query", [self._request.query] * len(batch)),
            "document": target.column("document", batch),
        }
        response = await target.infer(inputs, "score", self._tally.outputs, self._options)
        rows = [{"relevance_score": score} for score in floats(response["score"]).reshape(len(batch)).tolist()]
        self._tally.add(response, rows)
        return rows


def _text(document: str | Object, index: int, fields: list[str]) -> str:
    if isinstance(document, str):
        return document
    for field in fields:
        if not isinstance(document.get(field), str):
            message = f"document {index} has no text under {quote(field)}; name the fields to read in 'rank_fields'"
            raise Refusal(message, "documents")
    if len(fields) == 1:
        return str(document[fields[0]])
    return "\n".join(f"{field}: {document[field]}" for field in dict.fromkeys(fields))


def _only_reranker(client: Client) -> str:
    """In Cohere's first API, the model is optional."""
    names = []
    for name in dict.fromkeys(row["name"] for row in client.index(ready=True)):
        with contextlib.suppress(NotFound):  # Unloaded meanwhile.
            if Target(client, name).reranks:
                names.append(name)
    if len(names) != 1:
        raise Refusal(f"field 'model' is required, since {len(names)} of the loaded models rerank", "model")
    return names[0]
