from nlpkit.engine.data.row_store import RowStore

Spool = RowStore
