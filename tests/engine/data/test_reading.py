"""Files are read as they say or as the user says, and what is unclear is a question."""

import json
import os
import subprocess
import sys

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import invoke

import nlpkit
from nlpkit import NlpkitError
from nlpkit.core.registry import registry
from nlpkit.engine.data.outputs import write_records
from nlpkit.engine.data.readers import input_dataset, labelled_dataset, labelled_rows
from nlpkit.engine.inference.model import TEXT

LABELLED = [(f"天地{n}", "甲乙"[n % 2]) for n in range(8)]
PAIRS = [(f"公司{n}", f"合同{n}", str(n % 2)) for n in range(8)]
GENERATORS = ["ernie-gen", "pegasus", "unilm-sms"]


def save(path, content, encoding="utf-8"):
    if not isinstance(content, str):
        content = "".join("\t".join(row) + "\n" for row in content)
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content.encode(encoding))
    return path


def save_records(path, records):
    return save(path, "".join(json.dumps(record) + "\n" for record in records))


def save_sheets(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def rows_of(path, task, *columns, **reading):
    return labelled_rows(path, registry().load("task", task), *columns, **reading)


def texts_of(path, **reading):
    return [text for (text,) in input_dataset(path, [TEXT], [], None, **reading).rows()]


def succeeded(*arguments):
    done = invoke(*arguments, "--json")
    assert done.exit_code == 0, done.stderr
    return json.loads(done.stdout)


def refusal(*arguments):
    done = invoke(*arguments)
    assert done.exit_code == 2, done.stdout
    return " ".join(done.stderr.split())


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_bert):
    def train(task, rows):
        out = tmp_path_factory.mktemp("run")
        return nlpkit.run(task, rows, rows[:2], backbone=tiny_bert, max_steps=1, out=out).path

    return train


@pytest.fixture(scope="module")
def classifier(trained):
    return trained("classify", LABELLED)


def test_a_setting_keeps_its_spaces(tiny_bert, tmp_path):
    train, out = save(tmp_path / "a.tsv", PAIRS), tmp_path / "run"
    command = ["run", "sentence-transformer", "--train", train, "--backbone", tiny_bert]
    succeeded(*command, "--max-steps", 1, "--out", out, "--set", "prompt= ask: ")
    assert nlpkit.load(out).task.settings.prompt == " ask: "


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.txt", "天\r地\n人\n", ["天\r地", "人"]),
        ("a.txt", "天\r\n地\r人\r\n", ["天", "地\r人"]),
        ("a.tsv", "id\ttext\n1\t天\r地\n", ["天\r地"]),
        ("a.csv", 'id,text\n1,"天\r地"\n', ["天\r地"]),
        ("a.txt", "天\r\r地\r", ["天", "", "地"]),
        ("a.csv", 'id,text\r1,"天\n地"\r2,人', ["天\n地", "人"]),
        ("a.csv", "text\r\r\n天\r\r\n地\r\r\n", ["天", "地"]),
    ],
)
def test_a_carriage_return_ends_a_line_only_where_nothing_else_does(name, content, texts, tmp_path):
    assert texts_of(save(tmp_path / name, content)) == texts


@pytest.mark.parametrize(
    "rows",
    [
        [("包裹到哪了", "query"), ("早上好", "chat"), ("发票怎么开", "query")],
        [("hello", "review"), ("it broke in a day", "spam"), ("works well", "review")],
        [("怎么查订单编号", "查询"), ("早上好", "闲聊"), ("再见啦", "告别")],
        [("It was dull.", "bored"), *[(f"Fine {n}.", "calm") for n in range(8)], ("Oh!", "shock")],
        [(f"问题{n}", f"答案{n}") for n in range(1, 5)],
        [("河口的泥沙", "理学"), *LABELLED, ("先秦的名家", "哲学")],
    ],
)
def test_a_headerless_first_row_is_data(rows, tmp_path):
    assert rows_of(save(tmp_path / "a.tsv", rows), "classify") == rows


@pytest.mark.parametrize(
    "header",
    [
        ("utterance", "intent"),
        ("input", "output"),
        ("问题1", "问题2"),
        ("sentence_a", "sentence_b"),
    ],
)
def test_common_and_numbered_names_are_the_header(header, tmp_path):
    assert rows_of(save(tmp_path / "a.tsv", [header, *LABELLED]), "classify", "1,2") == LABELLED


def test_a_known_name_and_words_above_numbers_are_the_header(tmp_path):
    rows = [("text", "count", "price", "paid", "code"), ("你好", 12, 2.5, True, "007")]
    assert texts_of(save_sheets(tmp_path / "a.xlsx", one=rows)) == ["你好"]
    assert texts_of(save(tmp_path / "a.tsv", [("user_id", "反馈"), ("1", "你好")])) == ["你好"]


@pytest.mark.parametrize("first", ["物流问题", "发货时间", "售后评分"])
def test_a_short_first_text_is_an_input(first, tmp_path):
    texts = [first, "快递三天还没到", "包装破了一个角"]
    assert texts_of(save(tmp_path / "a.csv", "\n".join(texts))) == texts


@pytest.mark.parametrize(
    "rows",
    [
        [("包裹到哪了", "query"), ("早上好", "chat"), ("晚安", "chat")],
        [("包裹到哪了", "query")],
        [("这一段的小标", "标题"), ("今天下了一整天的雨", "天气"), ("球队赢下了决赛", "体育")],
        [("留言", "星级"), ("送得快", "5"), ("包装差", "1")],
        [("留言", "态度"), *LABELLED],
        [("text", "2024"), ("送得快", "5"), ("包装差", "1")],
        [("text", "label"), ("text", "noun"), ("run", "verb")],
    ],
)
def test_a_first_row_that_could_be_either_is_a_question(rows, tmp_path):
    path = save(tmp_path / "a.tsv", rows)
    with pytest.raises(NlpkitError, match=r"line 1 may be .* --header or --no-header"):
        rows_of(path, "classify")
    assert rows_of(path, "classify", header=False) == rows
    dataset = labelled_dataset(path, registry().load("task", "classify"), "1,2", header=True)
    assert list(dataset.rows()) == rows[1:]


words = st.sampled_from(["query", "标题", "no", "note", "天气很好", "物流问题", "ok", "7", "好。"])


@given(first=st.tuples(st.sampled_from(["天气很好", "物流问题", "ok"]), words), data=st.data())
def test_a_row_with_a_text_of_its_own_is_never_dropped(first, data, tmp_path_factory):
    below = data.draw(st.lists(st.tuples(st.just("今天下了一整天的雨"), words), max_size=6))
    rows = [first, *((text, label) for text, label in below if label != "7")]
    path = save(tmp_path_factory.getbasetemp() / "first.tsv", rows)
    try:
        found = rows_of(path, "classify", "1,2")
    except NlpkitError as error:
        found = (
            rows_of(path, "classify", "1,2", header=False) if "--no-header" in str(error) else []
        )
    assert found == rows


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("shift_jis", "あしたは晴れです"), ("euc-kr", "내일은 맑음"), ("cp1252", "café")],
)
def test_an_encoding_is_named(encoding, text, classifier, tmp_path):
    path = save(tmp_path / "a.txt", text, encoding)
    found = succeeded("predict", classifier, "--input", path, "--encoding", encoding)
    assert [record["input"] for record in found["predictions"]] == [text]


def test_a_guessed_encoding_is_reported_and_a_wrong_one_refused(tmp_path, caplog):
    path = save(tmp_path / "a.txt", "ok\n天气很好\n", "gbk")
    assert texts_of(path) == ["ok", "天气很好"]
    assert "read as GB18030. If it is not Chinese, pass --encoding" in caplog.text
    with pytest.raises(NlpkitError, match="line 2 has bytes that aren't utf-8"):
        texts_of(path, encoding="utf8")
    with pytest.raises(NlpkitError, match="--encoding hex is unknown"):
        texts_of(path, encoding="hex")
    assert texts_of(save(path, "天气", "utf-8-sig"), encoding="gbk") == ["天气"]


def test_several_sheets_need_a_choice(tmp_path):
    path = save_sheets(tmp_path / "a.xlsx", north=LABELLED[:4], south=LABELLED[4:])
    with pytest.raises(NlpkitError, match=r"'north', 'south'.*--sheet"):
        rows_of(path, "classify")
    with pytest.raises(NlpkitError, match="no sheet 'east'"):
        rows_of(path, "classify", sheet="east")
    assert rows_of(path, "classify", sheet="south") == LABELLED[4:]


@pytest.mark.parametrize("kind", ["text", "workbook"])
def test_every_command_takes_the_reading_flags(kind, classifier, tiny_bert, tmp_path):
    table = [("留言", "態度"), *LABELLED]
    if kind == "text":
        path, flags = save(tmp_path / "a.tsv", table, "big5"), ["--encoding", "big5", "--header"]
    else:
        path = save_sheets(tmp_path / "a.xlsx", old=[["x"]], new=table)
        flags = ["--sheet", "new", "--header"]
    checked = succeeded("check", "classify", "--train", path, "--backbone", tiny_bert, *flags)
    assert checked["train"]["labels"] == {"甲": 4, "乙": 4}
    assert succeeded("evaluate", classifier, "--data", path, *flags)["rows"] == 8
    files = ["--predictions", path, "--references", path, "--columns", "2,2"]
    assert succeeded("score", "--metric", "accuracy", *files, *flags)["rows"] == 8
    flags += ["--input", path, "--columns", 1]
    for command in (
        ["predict", classifier, "--output", tmp_path / "o.jsonl"],
        ["embed", classifier, "--output", tmp_path / "o.npy"],
        ["index", classifier, "--out", tmp_path / "index"],
        ["search", tmp_path / "index", "--output", tmp_path / "hits.jsonl"],
    ):
        assert succeeded(*command, *flags)["rows"] == 8


def test_a_run_is_the_same_however_its_rows_were_read(tiny_bert, tmp_path):
    def stop(progress):
        if progress.step == 2:
            raise KeyboardInterrupt

    settings = {"backbone": tiny_bert, "max_steps": 3, "save_steps": 1, "out": tmp_path / "run"}
    config = save(tmp_path / "a.toml", 'encoding = "big5"\nheader = true')
    path = save(tmp_path / "a.tsv", [("留言", "態度"), *LABELLED], "big5")
    with pytest.raises(KeyboardInterrupt):
        nlpkit.run("classify", path, config=config, on_step=stop, **settings)
    assert nlpkit.run("classify", LABELLED, **settings).resumed_from > 0
    assert "big5" not in (tmp_path / "run" / "run.json").read_text("utf-8")


def test_a_comparison_is_the_same_however_its_rows_were_read(tiny_bert, tmp_path):
    settings = {"backbone": tiny_bert, "max_steps": 1, "out": tmp_path / "out"}
    path = save(tmp_path / "a.tsv", LABELLED, "big5")
    first = nlpkit.compare("classify", path, encoding="big5", header=False, **settings)
    assert nlpkit.compare("classify", LABELLED, **settings).results == first.results


def test_a_title_of_separated_words_is_one_target(tiny_bert, tmp_path):
    rows = [(f"公司\x02中标\x02合同\x02{n}", f"公司\x02中标\x02{n}") for n in range(6)]
    report = nlpkit.check("pegasus", save(tmp_path / "a.tsv", rows), backbone=tiny_bert)
    assert report["train"]["examples"] == 6


@pytest.mark.parametrize("last", ["entry_id", "条目编号"])
def test_an_id_is_not_a_label(last, tmp_path):
    rows = [(a, b, str(n)) for n, (a, b, _) in enumerate(PAIRS)]
    path = save(tmp_path / "a.tsv", [("query", "reply", last), *rows])
    assert rows_of(path, "sentence-transformer") == [row[:2] for row in rows]


@pytest.mark.parametrize(
    ("task", "header"),
    [
        ("sentence-transformer", ("query", "reply", "clicks")),
        ("sentence-transformer", ("sentence1", "sentence2", "label_id")),
        ("classify", ("text", "shop", "stars")),
        ("classify", ("text", "date")),
        ("classify", ("question1", "question2")),
        ("pegasus", ("content", "label")),
    ],
)
def test_a_named_column_takes_no_other_role_by_position(task, header, tmp_path):
    path = save(tmp_path / "a.tsv", [header, *(row[: len(header)] for row in PAIRS)])
    with pytest.raises(NlpkitError, match="--columns"):
        rows_of(path, task)


def test_a_column_of_numbers_is_not_taken_for_a_text(tmp_path):
    path = save(tmp_path / "a.tsv", [("", b, label) for _, b, label in PAIRS])
    with pytest.raises(NlpkitError, match="only numbers where the text_b should be"):
        rows_of(path, "sentence-transformer")


def test_a_name_given_to_columns_marks_the_header(tmp_path):
    path = save(tmp_path / "a.tsv", [("What did they say?", "2024"), ("送得快", "5")])
    assert rows_of(path, "classify", ["What did they say?", 2]) == [("送得快", "5")]


UNLABELLED = {
    "named.tsv": [
        ("id", "sentence1", "sentence2"),
        *((str(n), f"人{n}", f"你{n}") for n in range(4)),
    ],
    "bare.tsv": [(f"人{n}", f"你{n}") for n in range(4)],
    "blank.tsv": [("text_a", "text_b", "label"), *((f"人{n}", f"你{n}", "") for n in range(4))],
}


@pytest.mark.parametrize("name", UNLABELLED)
@pytest.mark.parametrize("task", ["sentence-transformer", "classify"])
def test_unlabelled_pairs_are_not_scored(task, name, trained, tiny_bert, tmp_path):
    train, held = save(tmp_path / "a.tsv", PAIRS), save(tmp_path / name, UNLABELLED[name])
    common = [task, "--train", train, "--backbone", tiny_bert, "--max-steps", 1]
    assert "nlpkit predict" in refusal("run", *common, "--test", held, "--out", tmp_path / "run")
    assert "nlpkit predict" in refusal("check", *common, "--dev", held)
    assert "nlpkit predict" in refusal("evaluate", trained(task, PAIRS), "--data", held)


@pytest.mark.parametrize(
    "rows",
    [[("你好",), ("学习",)], [("id", "text"), ("1", "你好")], [("你好", "-1"), ("学习", "-1")]],
)
def test_unlabelled_texts_are_not_scored(rows, tiny_bert, tmp_path):
    with pytest.raises(NlpkitError, match="nlpkit predict"):
        nlpkit.check("classify", LABELLED, test=save(tmp_path / "a.tsv", rows), backbone=tiny_bert)


ALPACA = [
    {"instruction": "改成问句", "input": "天气好", "output": "天气好吗"},
    {"instruction": "说一种水果", "input": "", "output": "梨"},
    {"instruction": "说一种颜色", "output": "蓝"},
]
SOURCES = ["改成问句\n天气好", "说一种水果", "说一种颜色"]


@pytest.mark.parametrize("task", GENERATORS)
def test_an_instruction_is_part_of_the_source(task, tmp_path):
    path = save_records(tmp_path / "a.jsonl", ALPACA)
    assert rows_of(path, task) == list(zip(SOURCES, ["天气好吗", "梨", "蓝"], strict=True))
    assert rows_of(ALPACA[2:], task) == [("说一种颜色", "蓝")]
    assert rows_of(ALPACA[:1], task, "input,output") == [("天气好", "天气好吗")]


def test_an_instruction_is_part_of_what_is_predicted(copiers, tmp_path):
    model = nlpkit.load(copiers["unilm-sms"])
    records = [{"instruction": "公司", "input": "合同"}, {"instruction": "学习", "input": ""}]
    wanted = model.predict(["公司\n合同", "学习"])
    path = save_records(tmp_path / "a.jsonl", records)
    found = succeeded("predict", copiers["unilm-sms"], "--input", path)["predictions"]
    assert [record["output"] for record in found] == wanted
    assert [record["input"] for record in found] == ["合同", ""]
    assert model.predict(records) == wanted


@pytest.mark.parametrize(
    "names",
    [
        ("a.src.txt", "a.tgt.txt"),
        ("train.source", "train.target"),
        ("src-train.txt", "tgt-train.txt"),
        ("source/1.txt", "target/1.txt"),
    ],
)
@pytest.mark.parametrize("task", GENERATORS)
def test_parallel_files_are_pairs(task, names, tmp_path):
    save(tmp_path / names[0], "天,地\n\n你\t我\n")
    save(tmp_path / names[1], "人\n\n他\n\n")
    assert rows_of(tmp_path, task) == [("天,地", "人"), ("你\t我", "他")]
    save(tmp_path / names[1], "人\n\n他\n好\n")
    with pytest.raises(NlpkitError, match=r"has 3 lines and .* has 4"):
        rows_of(tmp_path, task)


def test_a_folder_says_what_is_read_and_what_is_left(tiny_bert, tmp_path):
    save(tmp_path / "README_first" / "a.tsv", LABELLED[:4])
    save(tmp_path / "license_plates.txt", LABELLED[4:])
    for name in ("LICENSE.txt", "readme.md"):
        save(tmp_path / name, "Free to use.\n")
    found = nlpkit.check("classify", tmp_path, backbone=tiny_bert)["train"]
    assert (found["rows"], found["read"]) == (8, "README_first/a.tsv, license_plates.txt")
    assert found["left_out"] == "LICENSE.txt, readme.md"


def test_skipping_is_advised_and_allowed_only_for_a_few_rows(tmp_path):
    few = save(tmp_path / "few.tsv", [("text", "label"), ("你好", ""), *LABELLED])
    with pytest.raises(NlpkitError, match="skip_bad_rows"):
        rows_of(few, "classify")
    records = [{"text": "你好", "label": "甲"}] * 2 + [{"text": "学习", "label": {"甲": 1}}] * 3
    most = save_records(tmp_path / "most.jsonl", records)
    classify = registry().load("task", "classify")
    for skip_bad in (False, True):
        with pytest.raises(NlpkitError, match=r"line 3: .* 3 of 5 rows are bad") as refused:
            list(labelled_dataset(most, classify, skip_bad=skip_bad).rows(classify))
        assert "skip_bad_rows" not in str(refused.value)


@pytest.mark.parametrize("extra", [{"note": "\ud83d"}, {"note": [{"a": "\udc00"}]}, {"\ud83d": 1}])
def test_half_a_character_in_a_carried_column_is_named(extra, classifier, tmp_path):
    path = save_records(tmp_path / "a.jsonl", [{"text": "你好"}, {"text": "学习", **extra}])
    message = refusal("index", classifier, "--input", path, "--out", tmp_path / "index")
    assert "a.jsonl, line 2: a column holds half of a character" in message
    assert not nlpkit.Index.exists(tmp_path / "index")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_half_a_character_in_a_tag_file_is_named(encoding, tmp_path):
    content = "天 B-LOC\n地 O\n\n" * 3 + "\ud83c O\n人 O\n"
    (tmp_path / "a.conll").write_bytes(content.encode(encoding, "surrogatepass"))
    with pytest.raises(NlpkitError, match=r"a\.conll, line 10 .* half of a character"):
        rows_of(tmp_path / "a.conll", "tag")


@given(
    texts=st.lists(st.text("'=@-+1天 ,;\"\t\r\n", max_size=5), min_size=1, max_size=5),
    suffix=st.sampled_from([".csv", ".tsv", ".xlsx"]),
)
def test_a_written_sheet_reads_back_as_it_was(texts, suffix, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / f"written{suffix}"
    records = [{"text": text, "@from": text[::-1], "output": text[1:]} for text in texts]
    records.append({name: name for name in records[0]})
    write_records(path, records)
    assert list(input_dataset(path, [TEXT], [], None).records()) == records


@pytest.mark.parametrize(
    ("header", "encoding"), [("text,label", "utf-8-sig"), ("text,output", "utf-8")]
)
def test_an_apostrophe_in_another_programs_sheet_is_text(header, encoding, tmp_path):
    assert texts_of(save(tmp_path / "a.csv", f"{header}\r\n'@前台,甲\r\n", encoding)) == ["'@前台"]


def test_a_workbooks_numbers_stay_numbers(classifier, tmp_path):
    rows = [("text", "count", "price", "paid", "code"), (12, 3, 2.5, True, "007")]
    path = save_sheets(tmp_path / "a.xlsx", rows=rows)
    succeeded("predict", classifier, "--input", path, "--output", tmp_path / "o.xlsx")
    written = list(openpyxl.load_workbook(tmp_path / "o.xlsx").active.values)
    assert [row[:5] for row in written] == rows
    assert texts_of(path) == ["12"]


def test_a_stray_cell_adds_one_column(classifier, tmp_path):
    book = openpyxl.Workbook()
    for row in [("id", None, "text"), (1, None, "你好"), (2, None, "学习")]:
        book.active.append(row)
    book.active["XFD3"] = "x"
    book.save(tmp_path / "a.xlsx")
    found = succeeded("predict", classifier, "--input", tmp_path / "a.xlsx", "--columns", 3)
    *carried, _ = list(found["predictions"][1].items())[:4]
    assert carried == [("id", 2), ("text", "学习"), ("column16384", "x")]


@pytest.mark.skipif(sys.platform != "linux", reason="uses a shell and /dev/full")
@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("", ">&-", "Standard output is closed"),
        ("", ">/dev/full", "No space left"),
        ("ulimit -f 0;", ">out.json", "File too large"),
    ],
)
def test_an_unusable_standard_output_gives_a_message(before, after, message, tmp_path):
    save(tmp_path / "a.txt", "天\n")
    command = "-m nlpkit score --metric accuracy --predictions a.txt --references a.txt --json"
    line = f'{before} "$PYTHON" {command} {after}'
    environment = os.environ | {"PYTHON": sys.executable}
    done = subprocess.run(line, shell=True, cwd=tmp_path, env=environment, capture_output=True)
    assert (done.returncode, message in done.stderr.decode()) == (2, True)
    assert b"Traceback" not in done.stderr
    assert b"Exception" not in done.stderr
