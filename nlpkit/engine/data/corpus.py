from nlpkit.engine.data.row_store import RowStore

Corpus = RowStore
