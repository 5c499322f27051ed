import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import invoke, real_data

from nlpkit import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.engine.data.outputs import results_of, with_results, write_records
from nlpkit.engine.data.readers import input_dataset, labelled_dataset, labelled_rows
from nlpkit.plugins.tasks.classify.task import Classify
from nlpkit.plugins.tasks.ernie_gen.task import ErnieGen
from nlpkit.plugins.tasks.sentences.task import SentenceTransformer
from nlpkit.plugins.tasks.sms.task import UnilmSms
from nlpkit.plugins.tasks.tag.task import Tag

ROWS = [("伽 薇信，领紅包", "加微信,领红包"), ("007", "NA"), ('他说"好"', "1e5"), ("null", "空;白")]
HEADER = ["", "raw_data", "right_data"]
LONG_NAMES = ["用户收到的原始短信内容（未处理）", "逐条还原之后得到的短信内容"]
NUMBERED = [[n, *row] for n, row in enumerate(ROWS, 1)]


def sheet(rows, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(rows)
    return text.getvalue()


def save(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


FILES = {
    "clean.csv": sheet([HEADER, *NUMBERED]),
    "no-header.csv": sheet(NUMBERED),
    "no-id.csv": sheet(ROWS),
    "gb18030.csv": sheet([HEADER, *NUMBERED]).encode("gb18030"),
    "bom.CSV": sheet([HEADER, *NUMBERED]).encode("utf-8-sig"),
    "unicode-text.txt": sheet([HEADER, *NUMBERED], "\t").encode("utf-16"),
    "semicolons.csv": sheet([HEADER, *NUMBERED], ";"),
    "tabs.csv": sheet(NUMBERED, "\t"),
    "commas.txt": sheet([HEADER, *NUMBERED]),
    "plain.tsv": "\n".join("\t".join(row) for row in ROWS),
    "title.csv": sheet([["短信, 三月"], [], ["导出", "", ""], HEADER, *NUMBERED]),
    "gaps.csv": sheet([[], HEADER, NUMBERED[0], ["", "", ""], *NUMBERED[1:], []]),
    "swapped.csv": sheet([[" Restored", "note", "DISGUISED "], *([t, "x", s] for s, t in ROWS)]),
    "other-names.csv": sheet([["编号", "伪装短信", "还原短信"], *NUMBERED]),
    "trailing-separator.csv": sheet([[*row, ""] for row in NUMBERED]),
    "chinese-names.txt": sheet([["原文", "还原"], *ROWS]),
    "commas-no-header.txt": sheet(ROWS),
    "title-no-header.csv": sheet([["三月的短信", "", ""], ["", "", ""], *NUMBERED]),
    "remarks-no-header.csv": sheet([["# 导出于三月"], ["# 共四条"], *ROWS]),
    "sep.csv": "sep=;\n" + sheet(ROWS, ";"),
    "float-ids.csv": sheet([[f"{n}.0", *row] for n, *row in NUMBERED]),
    "joined.csv": "".join("\ufeff" + sheet([["source ", "target "], row]) for row in ROWS),
    "joined.jsonl": "".join(f"\ufeff{json.dumps(row)}\n" for row in ROWS),
    "json.txt": json.dumps(ROWS, indent=2),
    "array.json": json.dumps(ROWS, indent=2),
    "lines.json": "\n".join(json.dumps({"target": t, "source": s}) for s, t in ROWS),
    "lines.jsonl": "\n\n".join(map(json.dumps, ROWS)),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_people_save_them(name, tmp_path):
    assert labelled_rows(save(tmp_path, name, FILES[name]), UnilmSms) == ROWS


UNKNOWN_HEADERS = {
    "other-names-no-id.csv": sheet([["before", "after"], *ROWS]),
    "chinese-names-no-id.csv": sheet([["伪装短信", "还原短信"], *ROWS]),
    "long-names.csv": sheet([["记录在系统里的流水号", *LONG_NAMES], *NUMBERED]),
    "long-names-pandas.csv": sheet([["", *LONG_NAMES], *NUMBERED]),
    "one-long-name.csv": sheet([["source", "What it says, once it is mended?"], *ROWS]),
    "snake-names.csv": sheet([["sms_body_as_it_was_received", "sms_body_after_mending"], *ROWS]),
    "default-names.csv": sheet([["0", "1"], *ROWS]),
    "pandas.csv": sheet([["", "甲方", "乙方"], *NUMBERED]),
    "title.csv": sheet([["三月的短信"], ["before", "after"], *ROWS]),
}


@pytest.mark.parametrize("name", UNKNOWN_HEADERS)
def test_an_unknown_header_is_a_question_that_a_flag_answers(name, tmp_path):
    path = save(tmp_path, name, UNKNOWN_HEADERS[name])
    with pytest.raises(NlpkitError, match="Pass --header or --no-header"):
        labelled_rows(path, UnilmSms, skip_bad=True)
    assert labelled_rows(path, UnilmSms, header=True) == ROWS


cells = st.text('好天a1 ,;"\n\u2028', min_size=1, max_size=8).filter(str.strip)


@given(
    rows=st.lists(st.tuples(cells, cells), min_size=1, max_size=6),
    separator=st.sampled_from(",;\t"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_a_spreadsheet_writes_reads_back(rows, separator, encoding, tmp_path_factory):
    content = sheet([("source", "target"), *rows], separator).encode(encoding)
    assert labelled_rows(save(tmp_path_factory.getbasetemp(), "a.csv", content), UnilmSms) == rows


@pytest.mark.parametrize("last", ["丁", '丁"'])
def test_a_stray_quote_swallows_no_rows_of_a_tsv(last, tmp_path):
    path = save(tmp_path, "a.tsv", f'甲\t"乙\n丙\t{last}\n')
    assert labelled_rows(path, UnilmSms) == [("甲", '"乙'), ("丙", last)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "甲,乙\n丙,丁\n戊\n己,庚\n", "line 3 has 1 columns"),
        ("a.csv", "source,target\n甲,乙,丙\n", "line 2 has 3 columns"),
        ("a.csv", 'source,target\n甲,"乙\n丙,丁\n', "line 2"),
        ("a.csv", "甲,乙,丙\n丁,戊,己\n", "Pass --columns DISGUISED,RESTORED"),
        ("a.csv", "id,source\n1,甲\n", "needs 2 columns"),
        ("a.csv", "", "no rows"),
        ("a.csv", sheet([["三月的短信"], *ROWS]), "line 1 .* may be a title or data"),
        ("a.csv", sheet([LONG_NAMES, *ROWS]), "line 1 may be a header or data"),
        ("a.csv", "As it came in,As it ought to be\n甲,乙\n丙,丁\n戊,己", "may be a header"),
        ("a.csv", "你好。,约1\n甲,0\n乙,1\n丙,1", "line 1 may be a header or data"),
        ("a.json", "```json\n[]\n```", "not valid JSON near '```json"),
        ("a.csv", "1,甲\n2,乙\n", "needs 2 columns"),
        ("a.csv", "id,disguised,restored\n1,甲,\n2,乙,\n", "line 2: the restored is empty"),
        (
            "a.jsonl",
            '{"source": "甲", "target": "乙"}\n{"source": "丙"}',
            "line 2: the restored is",
        ),
        ("a.jsonl", '["甲", "乙"]\n["丙", ', "line 2 is not valid JSON"),
        ("a.json", '[["甲", ["乙"]]]', "item 1: the restored column takes text"),
        ("a.json", '[["甲", "\\ud83d"]]', "half of a character"),
        ("a.json", "[" * 100_000, "JSON"),
        ("a.xlsx", b"PK\x03\x04", "as an Excel workbook"),
    ],
    ids=range(19),
)
def test_faults_are_named(name, content, message, tmp_path):
    with pytest.raises(NlpkitError, match=message):
        labelled_rows(save(tmp_path, name, content), UnilmSms)


def test_columns_by_name_or_number(tmp_path):
    path = save(tmp_path, "a.csv", "x,Long Text,z\n甲,乙,丙\n")
    assert labelled_rows(path, UnilmSms, "z,long text") == [("丙", "乙")]
    assert labelled_rows(path, UnilmSms, [2, 1], header=True) == [("乙", "甲")]
    with pytest.raises(NlpkitError, match="2: 'Long Text'"):
        labelled_rows(path, UnilmSms, "x,4")


def test_a_doubtful_header_is_settled_by_naming_it(tmp_path):
    path = save(tmp_path, "a.csv", sheet([LONG_NAMES, *ROWS]))
    assert labelled_rows(path, UnilmSms, LONG_NAMES) == ROWS
    assert labelled_rows(path, UnilmSms, header=False) == [tuple(LONG_NAMES), *ROWS]


def test_a_long_header_above_labels_or_scores(tmp_path):
    rows = [(f"第{n}条", "好差"[n % 2]) for n in range(8)]
    header = ["顾客在下单之后留下的话", "逐条判断之后给出的情感类别"]
    path = save(tmp_path, "a.csv", sheet([header, *rows]))
    with pytest.raises(NlpkitError, match="--header"):
        labelled_rows(path, Classify)
    assert labelled_rows(path, Classify, header=True) == rows
    rows = [(f"甲{n}", f"乙{n}", f"{n}.5") for n in range(4)]
    header = ["What was asked at first", "What was asked later on", "How alike (0 to 5)"]
    path = save(tmp_path, "a.csv", sheet([header, *rows]))
    with pytest.raises(NlpkitError, match="--header"):
        labelled_rows(path, SentenceTransformer)
    assert labelled_rows(path, SentenceTransformer, header=True) == rows


@pytest.mark.parametrize("gap", ["", "n/a", "１"])
def test_an_odd_cell_above_numbers_does_not_make_a_header(gap, tmp_path):
    content = f"甲,乙,{gap}\n" + "".join(f"丙{n},丁{n},{n % 2}\n" for n in range(9))
    rows = labelled_dataset(save(tmp_path, "a.csv", content), SentenceTransformer).rows()
    assert next(rows) == ("甲", "乙", gap)


def test_a_decimal_comma_separates_nothing(tmp_path):
    path = save(tmp_path, "a.csv", "甲;乙;4,5\n丙;丁;0,25\n")
    assert labelled_rows(path, SentenceTransformer) == [("甲", "乙", "4,5"), ("丙", "丁", "0,25")]


def test_an_optional_column_does_not_make_up_for_a_missing_one(tmp_path):
    with pytest.raises(NlpkitError, match="has no text_a"):
        labelled_rows(save(tmp_path, "a.csv", "sentence2,label\n甲,1\n"), SentenceTransformer)


def test_a_tilde_that_names_no_user_is_part_of_the_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    done = invoke("check", "unilm-sms", "--train", "~nouser/a.csv")
    assert (done.exit_code, "Can't read ~nouser/a.csv" in done.stderr) == (2, True)
    write_records("~nouser/a.csv", [{"source": "甲", "target": "乙"}])
    assert labelled_rows("~nouser/a.csv", UnilmSms) == [("甲", "乙")]


def test_documents_keep_their_commas_and_tabs(tmp_path):
    documents = ["甲,乙", '"丙,丁', "戊\t己,庚"]
    path = save(tmp_path, "a.txt", "\n\n".join(documents))
    assert labelled_rows(path, ErnieGen) == [(document,) for document in documents]


def inputs(folder, name, content):
    return input_dataset(
        save(folder, name, content), UnilmSms.columns[:1], UnilmSms.columns[1:], None
    )


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.txt", "text\n甲,乙\n\n丙\t丁\r\n", ["text", "甲,乙", "", "丙\t丁"]),
        ("a.txt", "", []),
        ("a.txt", "+86加微\n", ["+86加微"]),
        ("a.txt", "加\u2062微\u2062".encode("gb18030"), ["加\u2062微\u2062"]),
        ("a.csv", sheet(NUMBERED), [row[0] for row in ROWS]),
        ("a.csv", "序号,短信\n1,天地\n2,你好", ["天地", "你好"]),
        ("a.csv", "三月的短信,\n\n1,天地\n2,你好", ["天地", "你好"]),
        ("a.csv", "1,\n2,天地\n3,你好", ["", "天地", "你好"]),
        ("a.csv", "a1,天地\na2,你好", ["天地", "你好"]),
        ("a.csv", "短信内容\n天地\n你好", ["天地", "你好"]),
        ("a.csv", "花呗还款时间\n怎么办卡", ["花呗还款时间", "怎么办卡"]),
        ("a.csv", "How do I pay\nWhere?", ["How do I pay", "Where?"]),
        ("a.csv", "message\n天地\n" + "好" * 200_000, ["天地", "好" * 200_000]),
    ],
    ids=range(13),
)
def test_inputs(name, content, texts, tmp_path):
    assert [text for (text,) in inputs(tmp_path, name, content).rows()] == texts


def test_other_columns_are_carried_along(tmp_path):
    table = inputs(tmp_path, "a.csv", ",raw_data,备注\n7,,x\n")
    assert list(table.records()) == [{"id": "7", "raw_data": "", "备注": "x"}]
    lines = ['{"text": "甲"}'] * 2000 + ['{"text": "乙", "late": 1}']
    *_, last = inputs(tmp_path, "a.jsonl", "\n".join(lines)).records()
    assert last == {"text": "乙", "late": 1}


def test_a_row_that_looks_like_a_header_drops_nothing_above_it(tmp_path):
    path = save(tmp_path, "a.tsv", "a b\tc d.\ninput\toutput\nx\ty.")
    assert len(labelled_rows(path, UnilmSms)) == 3


def test_a_documents_metadata_is_not_taken_for_its_target(tmp_path):
    path = save(tmp_path, "a.jsonl", '{"date": "2020年", "text": "甲乙"}')
    with pytest.raises(NlpkitError, match="--columns SOURCE"):
        labelled_rows(path, ErnieGen)
    assert labelled_rows(path, ErnieGen, "text") == [("甲乙",)]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("qid\tlabel\ttext_a\ttext_b\n7\t1\t甲\t乙\n", [("甲", "乙", "1")]),
        (
            "review\tmood\n" + "nice\tgood\nawful\tbad\n" * 4,
            [("nice", "good"), ("awful", "bad")] * 4,
        ),
        ("query\ttitle\tlabel\n甲\t乙\t1\n", [("甲", "乙", "1")]),
        ("label\ttext_a\n007\t甲\n", [("甲", "007")]),
        ("to label\t甲\tno\n" * 5, [("甲", "no")] * 5),
        ("甲\t乙\t好\n", [("甲", "乙", "好")]),
    ],
)
def test_texts_and_pairs_to_classify(content, expected, tmp_path):
    assert labelled_rows(save(tmp_path, "a.tsv", content), Classify) == expected


def test_spreadsheet_output_stays_text_and_loses_no_column(tmp_path):
    write_records(tmp_path / "a.csv", [with_results({"output": "@旧"}, results_of("=1+1"))])
    assert (
        tmp_path / "a.csv"
    ).read_bytes().decode() == "\ufeffinput_output,output\r\n'@旧,'=1+1\r\n"


def test_a_failed_write_leaves_the_old_file(tmp_path):
    def records():
        yield {"output": "甲"}
        raise KeyboardInterrupt

    path = save(tmp_path, "a.jsonl", "old")
    with pytest.raises(KeyboardInterrupt):
        write_records(path, records())
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("name", "task", "count", "width"),
    [
        ("sms/train.csv", UnilmSms, 5749, 2),
        ("announcements/train.json", ErnieGen, 5630, 2),
        ("announcements/documents.txt", ErnieGen, 900, 1),
        ("lcqmc/train.csv", SentenceTransformer, 20000, 3),
        ("lcqmc/dev.txt", SentenceTransformer, 8802, 3),
        ("stsb/en_dev.csv", SentenceTransformer, 1500, 3),
        ("stsb/zh_train.txt", SentenceTransformer, 5231, 3),
        ("csl/category_train.tsv", Classify, 8000, 2),
        ("ner/train.tsv", Tag, 800, 2),
    ],
)
def test_real_files(name, task, count, width):
    rows = labelled_rows(real_data(name), task)
    assert (len(rows), {len(row) for row in rows}) == (count, {width})


@pytest.mark.parametrize(
    ("piped", "expected"),
    [
        ('{"id": 1, "source": "甲"}\n{"id": 2, "source": "乙"}\n', ["甲", "乙"]),
        ('"raw_data","right_data"\n"甲,丙",丁\n乙,丁\n', ["甲,丙", "乙"]),
        ("source\ttarget\n甲\t丁\n", ["甲"]),
        ('{"code": 1}\n\n甲\t乙,丙\n', ['{"code": 1}', "", "甲\t乙,丙"]),
    ],
)
def test_a_pipe_that_names_its_columns_is_a_table(piped, expected, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped.encode())))
    rows = input_dataset("-", UnilmSms.columns[:1], UnilmSms.columns[1:], None).rows()
    assert [text for (text,) in rows] == expected


def test_a_file_that_lacks_a_column_is_not_told_to_choose_one(tmp_path):
    with pytest.raises(NlpkitError, match=r"has no restored.*Add it to each row"):
        labelled_rows(save(tmp_path, "a.txt", "甲\n乙\n"), UnilmSms)


def test_a_review_is_the_text_whatever_stands_before_it(tmp_path):
    path = save(tmp_path, "a.csv", "cat,label,review\n书籍,1,好看\n水果,0,太酸\n")
    assert labelled_rows(path, Classify) == [("好看", "1"), ("太酸", "0")]


def test_score_finds_the_references_or_says_how_to_name_them(tmp_path):
    lines = save(tmp_path, "p.txt", "甲\n乙\n")
    command = ["score", "--metric", "exact-match", "--json", "--predictions", lines, "--references"]
    named = save(tmp_path, "r.csv", "正文,摘要\n甲丙,甲\n乙丙,丙\n")
    unnamed = save(tmp_path, "r.tsv", "甲丙\t甲\n乙丙\t丙\n")
    assert "--columns PREDICTION,REFERENCE" in invoke(*command, unnamed).stderr
    for references in ([named], [unnamed, "--columns", ",2"]):
        assert json.loads(invoke(*command, *references).stdout)["metrics"] == {"exact-match": 0.5}


def test_a_labelled_table_gives_its_other_column_as_the_input(tmp_path):
    (path := tmp_path / "news.csv").write_text("标题,类别\n公司中标,财经\n球队夺冠,体育\n", "utf-8")
    columns = registry().load("task", "classify").columns
    assert list(input_dataset(path, columns[:1], columns[-1:], None).rows()) == [
        ("公司中标",),
        ("球队夺冠",),
    ]
