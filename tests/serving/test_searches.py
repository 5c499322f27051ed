from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import serving
from support import demo_rows

import nlpkit

ROWS = [
    {"id": n, "text": text, "类": n % 2} for n, text in enumerate(["你好", "红包", "天地", "公司"])
]


def test_an_index_is_filtered_reranked_and_changed_as_in_python(tiny_bert, tmp_path):
    def post(path, **body):
        return server.post(path, json=body).json()

    pairs, judge = demo_rows("sentence-transformer", 20), tmp_path / "judge"
    nlpkit.run("classify", pairs, backbone=tiny_bert, max_steps=1, out=judge)
    (index := nlpkit.Index(tmp_path / "faq", tiny_bert, precision="fp32")).add(ROWS, id="id")
    with serving(index.path, judge, "--set", "writable=true", "--precision", "fp32") as server:
        [hits] = post("/search", query="红包", where={"类": 1}, rerank="judge")["results"]
        wanted = index.search("红包", where={"类": 1}, rerank=nlpkit.load(judge, precision="fp32"))
        assert sorted(hit["text"] for hit in hits) == ["公司", "红包"]
        for field in ("score", "similarity"):
            assert [h[field] for h in hits] == pytest.approx([h[field] for h in wanted], abs=1e-4)
        assert post("/search", query="红包", rerank="other")["error"]["param"] == "rerank"
        assert "column" in post("/search", query="红包", where={"x": 1})["error"]["message"]

        changes = [[{"id": 1, "text": "学习"}], [{"text": "无"}], [{"id": 7, "text": "合同"}]]
        with ThreadPoolExecutor() as pool:
            done = list(pool.map(lambda rows: post("/index", rows=rows), changes))
        assert ["error" in own for own in done] == [False, True, False]
        assert post("/unindex", ids=[0, "2", 9]) == {"model": "faq", "deleted": 2, "rows": 3}
        assert {hit["text"] for hit in index.search("你好")} == {"学习", "公司", "合同"}

        [group] = post("/duplicates", inputs=["红包", "天地人", "红包"], threshold=1)["groups"]
        assert [own["index"] for own in group] == [0, 2]


def test_clients_change_no_index_by_default(tiny_bert, tmp_path):
    (index := nlpkit.Index(tmp_path, tiny_bert)).add(ROWS, id="id")
    with serving(tmp_path) as server:
        assert server.post("/index", json={"rows": [{"id": 9, "text": "天"}]}).status_code == 403
        assert server.post("/unindex", json={"ids": [1]}).status_code == 403
    assert len(index) == 4
