"""The routes that search an index, change its rows, and find duplicates."""

import json
from collections.abc import Callable, Hashable
from typing import Any

from fastapi import Request
from pydantic import AliasChoices, Field
from starlette.exceptions import HTTPException

from nlpkit.core.errors import NlpkitError
from nlpkit.core.task import EmbeddingTask
from nlpkit.engine.data.cells import row_characters
from nlpkit.engine.inference.model import TEXT, read_texts
from nlpkit.engine.inference.search import duplicates, reranking
from nlpkit.engine.inference.search.index import Index
from nlpkit.serving.routes import Body, Reply, if_cut
from nlpkit.serving.service import Service, failure

# Fetching and measuring one hit's row, and reranking it, counted in characters of a query.
_HIT_COST, _RERANKING_COST = 4, 200


class SearchRequest(Body):
    queries: str | list[str] = Field(validation_alias=AliasChoices("queries", "query"))
    k: int = Field(10, ge=1, le=100)
    where: dict[str, Any] | None = Field(
        None, max_length=8, description="Columns, each with a value or a list of values"
    )
    rerank: str | None = Field(None, description="A served cross-encoder")
    candidates: int = Field(reranking.CANDIDATES, ge=1, le=200, description="Hits to rerank")


class SearchResponse(Reply):
    results: list[list[dict[str, Any]]]


class IndexRequest(Body):
    rows: list[str | dict[str, Any]]
    columns: str | None = Field(None, description="The column that holds the text")
    id: str | None = Field(None, description="The ids' column, if the index doesn't know it")


class UnindexRequest(Body):
    ids: list[str | int]
    id: str | None = Field(None, description="The ids' column, if the index doesn't know it")


class DuplicatesRequest(Body):
    inputs: list[str]
    threshold: float = Field(duplicates.THRESHOLD, gt=0, le=1)


class Searches(Service):
    async def search(self, request: SearchRequest, client: Request) -> SearchResponse:
        """Each query's nearest rows, best first."""
        name, index = self._index(request.model)
        options: dict[str, Any] = {"where": request.where, "candidates": request.candidates}
        kind, each = (name, "search", request.k, json.dumps(options)), _HIT_COST * request.k
        if request.rerank:
            _, served = self._choose(request.rerank, lambda own: own.predicts, "rerank")
            options["rerank"] = served.model
            each += _RERANKING_COST * max(request.k, request.candidates)
        elif "candidates" in request.model_fields_set:
            raise NlpkitError('The candidates are for reranking. Name a model as "rerank".')

        def compute(batch: list[Any]) -> list[Any]:
            read = index.model.characters_embedded(batch, "query")
            return list(zip(index.search(batch, request.k, **options), read, strict=True))

        rows = self._rows(request.queries, [TEXT])
        costs = [row_characters(row) + each for row in rows]
        answers = await self._compute(client, (kind, request.rerank), compute, rows, costs)
        return SearchResponse(model=name, results=[hits for hits, _ in answers], **if_cut(answers))

    async def index(self, request: IndexRequest, client: Request) -> dict[str, Any]:
        """Add rows to an index, all or none. A row replaces any that has its id."""
        name, index = self._writable(request.model)
        texts = self._rows(list(read_texts(request.rows, request.columns).rows()), [TEXT])

        def change() -> dict[str, Any]:
            index.add(request.rows, request.columns, id=request.id)
            return {"model": name, "rows": len(index)}

        return await self._whole(client, (name, "change"), change, sum(map(row_characters, texts)))

    async def unindex(self, request: UnindexRequest, client: Request) -> dict[str, Any]:
        """Delete the rows that have these ids, all or none."""
        name, index = self._writable(request.model)

        def change() -> dict[str, Any]:
            deleted = index.delete(request.ids, request.id)
            return {"model": name, "deleted": deleted, "rows": len(index)}

        return await self._whole(client, (name, "change"), change, 1)

    async def duplicates(self, request: DuplicatesRequest, client: Request) -> dict[str, Any]:
        """Groups of the inputs that say nearly the same."""
        name, served = self._choose(
            request.model, lambda own: isinstance(own.model.task, EmbeddingTask)
        )
        cost = sum(map(row_characters, self._rows(request.inputs, [TEXT])))

        def group() -> dict[str, Any]:
            rows = [{"text": text} for text in request.inputs]
            groups = duplicates.duplicates(served.model, rows, threshold=request.threshold)
            return {"model": name, "groups": groups}

        return await self._whole(client, (name, "duplicates"), group, cost)

    def _index(self, model: str | None) -> tuple[str, Index]:
        name, served = self._choose(model, lambda own: own.index is not None)
        if served.index is None:
            raise NlpkitError(f"{name} is not an index. Serve a folder that `nlpkit index` made.")
        return name, served.index

    def _writable(self, model: str | None) -> tuple[str, Index]:
        if not self._limits.writable:
            raise HTTPException(403, "To change an index, serve it with --set writable=true.")
        return self._index(model)

    async def _whole(
        self, client: Request, kind: Hashable, work: Callable[[], dict[str, Any]], cost: int
    ) -> dict[str, Any]:
        """Work that can't be sliced. It never raises, as the batcher would then repeat it."""

        def attempt(job: Callable[[], Any]) -> Any:
            try:
                return job()
            except Exception as error:
                return error

        def compute(jobs: list[Any]) -> list[Any]:
            return list(map(attempt, jobs))

        [outcome] = await self._compute(client, kind, compute, [work], [max(cost, 1)])
        if isinstance(outcome, NlpkitError):
            raise outcome
        if isinstance(outcome, Exception):
            raise failure(outcome) from outcome
        return dict(outcome)
