"""Reading a file to predict on."""

import pytest

from workbench.data.describe import describe_inputs
from workbench.errors import UserError
from workbench.spec import Spec

FILES = {
    "named.csv": 'id,Sentence,label\n1,It was good.,1\n2,,0\n3,"Bad, sadly.",0\n',
    "alone.csv": "text\nIt was good.\n\nBad, sadly.\n",
    "headerless.tsv": "It was good.\t1\n\t0\nBad, sadly.\t0\n",
    "bare.csv": "It was good.\n\nBad, sadly.\n",
    "lines.txt": "It was good.\n\nBad, sadly.",
    "records.jsonl": [{"sentence": "It was good."}, {"sentence": None}, {"sentence": "Bad, sadly."}],
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("settings", [Spec(), Spec(max_rows=1, skip_rows=1, header=True, separator=";")])
def test_no_row_is_skipped_even_if_it_is_blank(name, settings, write, values):
    split = describe_inputs(write(name, FILES[name]), "labels", ["sentence"], settings)
    assert values(split) == [("It was good.",), ("",), ("Bad, sadly.",)]
    assert list(split.dialect["convert"]) == ["sentence"]


def test_a_sentence_pair_is_matched_by_position_only_without_a_header(write, values):
    split = describe_inputs(write("a.tsv", "It rains.\tIt is wet.\n"), "labels", ["first", "second"], Spec())
    assert values(split) == [("It rains.", "It is wet.")]
    for name in (write("b.csv", "text,review\nA b.,C d.\n"), write("c.txt", "It rains.\n")):
        with pytest.raises(UserError, match="has no column 'first'"):
            describe_inputs(name, "labels", ["first", "second"], Spec())


def test_plain_text_becomes_a_prompt_to_continue_or_a_user_message(write, values):
    write("a.txt", "Hello\n")
    assert values(describe_inputs("a.txt", "stream", ["text"], Spec())) == [("Hello",)]
    asked = [{"role": "user", "content": "Hello"}]
    for name in ("a.txt", write("a.jsonl", [{"messages": asked}])):
        assert values(describe_inputs(name, "chat", ["conversations"], Spec())) == [(asked,)]


def test_a_chat_model_takes_texts_conversations_and_prompt_lists_with_their_context(write, rows):
    asked = [{"role": "user", "content": "Hello"}]
    context = {"system_prompt": "Be kind.", "reasoning": "Greet."}
    for record in ({"question": "Hello", "id": 1}, {"conversations": asked}, {"prompt": asked, "completion": "Hi"}):
        write("a.jsonl", [record | context])
        assert rows(describe_inputs("a.jsonl", "chat", ["messages"], Spec())) == [{"messages": asked}]
        split = describe_inputs("a.jsonl", "chat", ["messages"], Spec(), with_context=True)
        assert rows(split) == [{"messages": asked, "system": "Be kind."}]
    split = describe_inputs(write("b.csv", "system,query\nBe kind.,Hello\n"), "answers", ["query"], Spec(), True)
    assert rows(split) == [{"query": "Hello", "system": "Be kind."}]
