"""Words with a tag for each: CoNLL files, lists, and tables with a word in each row."""

import datasets
import pandas as pd
import pytest

from workbench.data.describe import describe_inputs
from workbench.spec import Spec

SENTENCES = [
    (["Ferries", "leave", "New", "York", "daily"], ["O", "O", "B-LOC", "I-LOC", "O"]),
    (["#", "1", "is", "#Oslo"], ["O", "O", "O", "B-LOC"]),
    (["#travel", '"', "null", ",", "Åland", "."], ["O", "O", "O", "O", "B-LOC", "O"]),
] * 2
NAMES = ["O", "B-LOC", "I-LOC"]
RECORDS = [{"tokens": words, "ner_tags": tags} for words, tags in SENTENCES]
NUMBERED = [{"tokens": words, "labels": list(map(NAMES.index, tags))} for words, tags in SENTENCES]
WORDS = pd.DataFrame(
    {"Sentence #": f"Sentence: {index}", "Word": word, "POS": "NN", "Tag": tag}
    for index, sentence in enumerate(SENTENCES)
    for word, tag in zip(*sentence, strict=True)
)


def conll(template="{word}\t{tag}", before="", gap="\n"):
    def lines(index, sentence):
        pairs = enumerate(zip(*sentence, strict=True), 1)
        return "".join(template.format(word=word, tag=tag, n=n, index=index) + "\n" for n, (word, tag) in pairs)

    return gap.join(before + lines(index, sentence) for index, sentence in enumerate(SENTENCES))


FILES = {
    "lists.jsonl": [{"id": index, **record} for index, record in enumerate(RECORDS)],
    "joined.jsonl": [{"text": " ".join(words), "labels": " ".join(tags)} for words, tags in SENTENCES],
    "commas.jsonl": [{"sentence": " ".join(words), "label": ",".join(tags)} for words, tags in SENTENCES],
    "lists.csv": pd.DataFrame(RECORDS).to_csv(),
    "tabs.tsv": conll(),
    "header.tsv": "# Exported in May\nword\ttag\n" + conll(),
    "windows.txt": "\ufeff" + conll(gap="\t\n \n").replace("\n", "\r\n"),
    "utf16.txt": conll("{word}  {tag} ").encode("utf-16"),
    "conll2003.txt": "-DOCSTART- -X- -X- O\n\n" + conll("{word} NN B-NP {tag}"),
    "comments.iob2": conll("{n}\t{word}\t{tag}\t-", "# sent_id = 1\n# text = A b\n"),
    "germeval.tsv": conll("{n}\t{word}\t{tag}\tO", "#\tsource\n"),
    "multiconer.conll": conll("{word} _ _ {tag}", "# id 7 domain=en\n"),
    "ids.tsv": conll("s{index}\t{word}\t{tag}"),
    "reversed.bio": conll("{tag}\t{word}"),
    "folder/set17train.conll": conll(),
    "words.csv": WORDS.to_csv(index=False),
    "kaggle.csv": WORDS.assign(**{"Sentence #": WORDS["Sentence #"].drop_duplicates()}).to_csv(index=False),
    "blank_rows.csv": "word;tag\n" + conll("{word};{tag}", gap=";\n").replace('"', '""""'),
}


@pytest.mark.parametrize("name", FILES)
def test_words_and_tags_are_proposed(name, write, facts, values):
    write(name, FILES[name])
    found = facts(location := name.partition("/")[0], "encoder")
    assert (found.task, found.layout) == ("token_classification", "tags") and values(found.train) == SENTENCES
    assert list(found.label_counts.items()) == [("B-LOC", 6), ("I-LOC", 2), ("O", 22)] and "words" in found.notes[0]
    assert facts(location, task="token_classification", text=found.text, target=found.target).train == found.train
    assert values(facts(write("train.conll", conll()), validation=name).validation) == SENTENCES


def test_another_column_of_tags_is_named_and_can_be_chosen(write, facts):
    found = facts(write("a.txt", FILES["conll2003.txt"].replace("is NN", "is VB")))
    assert "'column_2' and 'column_3' are not used" in found.warnings[0]
    assert facts("a.txt", target="column_2").label_counts == {"NN": 28, "VB": 2}


def test_parts_of_speech(write, facts, values):
    lines = ["# text = Im Zug", "1-2 Im _ _", "1 In in ADP", "2 dem der DET", "3 Zug Zug NOUN", "3.1 ist sein AUX"]
    text = "".join((line if line[0] == "#" else (line + " _" * 6).replace(" ", "\t")) + "\n" for line in lines)
    sentence = (["In", "dem", "Zug"], ["ADP", "DET", "NOUN"])
    assert values(facts(write("a.conllu", text)).train) == [sentence]
    write("b.tsv", "In\tADP\ndem\tDET\nZug\tNOUN\n\n" * 4)
    assert values(facts("b.tsv").train) == [sentence] * 4
    assert facts("b.tsv", task="classification", header=False).train.rows == 12


def test_a_title_shows_as_an_odd_tag(write, facts):
    assert "line 1: the tag 'report'" in facts(write("a.txt", "Ferry report\n\n" + conll())).warnings[0]


def test_a_table_or_a_poem_with_blank_lines_is_not_taken_for_tagged_words(write, facts):
    lines = "".join(f"Ticket {n} is here,{n % 2}\n" + "\n" * (n % 4 == 3) for n in range(20))
    assert facts(write("a.csv", "text,label\n" + lines)).layout == "labels"
    assert facts(write("b.txt", "Ferries leave\nFerries come\n\n" * 9)).layout == "stream"
    assert facts(write("c.txt", "word,tag\n" + "In,O\nOslo,B-LOC\n\n" * 9)).train.rows == 9


def test_tags_by_number(write, facts, values):
    for records in (NUMBERED, [record | {"tokens": " ".join(record["tokens"])} for record in NUMBERED]):
        found = facts(write("a.jsonl", records))
        assert found.label_counts == {"0": 22, "1": 6, "2": 2} and "entities cannot be scored" in found.warnings[0]
    found = facts("a.jsonl", label_names=NAMES)
    assert values(found.train) == SENTENCES and list(found.label_counts) == NAMES and not found.warnings
    classes = datasets.Sequence(datasets.ClassLabel(names=NAMES))
    features = {"tokens": datasets.Sequence(datasets.Value("string")), "pos_tags": classes, "ner_tags": classes}
    records = [
        {"tokens": row["tokens"], "pos_tags": row["labels"][::-1], "ner_tags": row["labels"]} for row in NUMBERED
    ]
    datasets.Dataset.from_list(records, datasets.Features(features)).to_parquet("a.parquet")
    found = facts("a.parquet")
    assert values(found.train) == SENTENCES and list(found.label_counts) == NAMES
    assert found.columns == list(features) and "'pos_tags' is not used" in found.warnings[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", [*RECORDS, {"tokens": ["A", "b"], "ner_tags": ["O"]}], "line 7, column 'ner_tags': the words"),
        ("a.jsonl", [*NUMBERED[:3], {"tokens": ["A", "b"], "labels": [0]}], "line 4, column 'labels': the words"),
        ("a.jsonl", [*RECORDS, {"tokens": ["A", None], "ner_tags": ["O", "O"]}], "line 7, column 'tokens'"),
        ("a.jsonl", [*NUMBERED, {"tokens": ["A"], "labels": [-100]}], "line 7: the label -100"),
        ("a.txt", conll().replace("York\tI-LOC", "York", 1), "line 4: the file has 2 columns, this line 1"),
        ("a.txt", conll().replace("\n", "\n\n"), "which words make a sentence"),
        ("a.csv", WORDS[["Word", "Tag"]].to_csv(index=False), "which words make a sentence"),
    ],
)
def test_bad_tags_are_refused_with_their_line(name, content, message, write, refusal):
    assert message in refusal(write(name, content))


def test_another_task_is_refused_unless_it_has_its_own_target(write, facts, refusal):
    for name in ("tabs.tsv", "lists.jsonl"):
        for task in ("classification", "multi_label"):
            assert "task = token_classification" in refusal(write(name, FILES[name]), task=task)
    assert facts("tabs.tsv", file_format="text").layout == "stream"
    write("a.jsonl", [record | {"intent": f"intent {index % 2}"} for index, record in enumerate(FILES["joined.jsonl"])])
    assert facts("a.jsonl", "encoder", target="intent").layout == "labels"
    assert facts("a.jsonl", task="causal_lm", target="labels").layout == "answers"
    assert facts("a.jsonl", task="token_classification").target == "labels"


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("b.txt", "Ferries leave Oslo.\n[1]\n", ["Ferries leave Oslo.", "[1]"]),
        ("b.txt", "Hello Oslo\n\nBye Paris\n", ["Hello Oslo", "", "Bye Paris"]),
        ("b.csv", "id,text\n1,[Music] in Oslo [end]\n", ["[Music] in Oslo [end]"]),
        ("b.csv", "id,tokens\n1,\"['In', 'Oslo']\"\n", [["In", "Oslo"]]),
        ("b.jsonl", [{"id": 1, "tokens": ["In", "Oslo"]}], [["In", "Oslo"]]),
        ("b.txt", conll("{word}"), [words for words, _ in SENTENCES]),
        ("b.conll", conll("{word} _"), [words for words, _ in SENTENCES]),
    ],
)
def test_files_without_tags_hold_words_or_raw_text(name, content, expected, write, facts, rows):
    found = facts(write("a.conll", conll()), test=write(name, content))
    for split in (found.tests["test"], describe_inputs(name, "tags", ["tokens"], Spec())):
        assert rows(split) == [{"tokens": value} for value in expected]
    assert "predictions only" in found.warnings[0]
