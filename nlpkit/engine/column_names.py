"""Headers that people commonly give columns, beside those that each task declares."""

import re
from typing import Any

ID_NAMES = {"id", "index", "idx", "no", "qid", "unnamed:_0", "序号", "编号"}
LABEL_NAMES = {
    *("label", "labels", "tag", "tags", "category", "class", "sentiment", "intent", "topic"),
    *("topics", "score", "rating", "标签", "类别", "分类", "情感", "意图", "分数", "评分"),
}
TEXT_NAMES = {
    *("text", "text_a", "text_b", "sentence", "sentence1", "sentence2", "content", "title"),
    *("question", "question1", "question2", "answer", "message", "review", "comment", "summary"),
    *("source", "instruction", "response", "reply", "disguised", "restored"),
    *("文本", "内容", "正文", "原文", "标题", "摘要", "句子", "问题", "问句", "相似问", "答案"),
    *("回答", "评论", "短信", "评论内容", "短信内容", "文本内容"),
}
METADATA_NAMES = {"date", "time", "url", "author", "note", "notes", "split", "日期", "时间", "备注"}
COMMON_NAMES = ID_NAMES | LABEL_NAMES | TEXT_NAMES | METADATA_NAMES

_ID_OF = re.compile(r"(.+)_(?:id|idx|index)|(.+?)(?:编号|序号)|([^\0-\x7f]+)id")


def key(name: Any) -> str:
    """A header as it is compared: in lower case, with underscores between words."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def role(name: str) -> str | None:
    """What a header's key says that its column holds: an id, a label, text or metadata."""
    if found := _ID_OF.fullmatch(name):
        return "label" if found[found.lastindex or 0] in LABEL_NAMES else "id"
    roles = {"id": ID_NAMES, "label": LABEL_NAMES, "text": TEXT_NAMES, "metadata": METADATA_NAMES}
    return next((role for role, names in roles.items() if name in names), None)
