"""Text encodings: which one is detected, what the user is told, and how a guess is overruled."""

import gzip
import json

import pytest

RUSSIAN = "Этот фильм был очень хорошим, и я хочу посмотреть его ещё раз"
JAPANESE = "この映画はとても面白かったので、もう一度見たいと思います"
CZECH = "Příliš žluťoučký kůň úpěl ďábelské ódy"
PLAIN = "the film was rather slow"


def table(*texts):
    return "text\tlabel\n" + "".join(f"{text}\t{index % 2}\n" for index, text in enumerate(texts))


def texts_of(rows):
    return [row[0] for row in rows]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (RUSSIAN, "cp1251"),
        (RUSSIAN, "koi8-r"),
        (JAPANESE + "～①", "cp932"),
        (CZECH, "cp1250"),
        ("Η ταινία ήταν πολύ καλή και θέλω να τη δω ξανά", "cp1253"),
        ("这部电影非常好看，我想再看一遍", "gb18030"),
        ("이 영화는 정말 재미있어서 다시 보고 싶습니다", "cp949"),
    ],
)
def test_a_legacy_encoding_is_detected_and_shown_with_a_sample(text, encoding, write, facts, values):
    found = facts(write("a.tsv", table(text, text + "!").encode(encoding)))
    assert texts_of(values(found.train)) == [text, text + "!"]
    (warning,) = found.warnings
    assert f"a.tsv, line 2 is not UTF-8, and is read as {encoding}: '{text[:20]}" in warning
    assert "set encoding" in warning


@pytest.mark.parametrize(
    "words", ["café", "naïve", "voilà", "très bien", "château", "così", "piñata", "größer", "it’s “fine”", "€5", "£20"]
)
@pytest.mark.parametrize(("plain_rows", "repeats"), [(1, 1), (300, 1), (1, 300)])
def test_a_single_western_word_is_enough_for_cp1252(words, plain_rows, repeats, write, facts, values):
    texts = [PLAIN] * plain_rows + [words] * repeats
    assert texts_of(values(facts(write("a.tsv", table(*texts).encode("cp1252"))).train)) == texts


def test_long_english_sentences_do_not_drown_out_the_greek_words_in_them(write, facts, values):
    texts = [f"{PLAIN}, {PLAIN}, and {PLAIN}: {word}, {PLAIN}, {PLAIN}, and {PLAIN}" for word in ("ταινία", "καλή")]
    assert texts_of(values(facts(write("a.tsv", table(*texts).encode("cp1253"))).train)) == texts


@pytest.mark.parametrize(("text", "encoding"), [("très bien", "cp1252"), (RUSSIAN, "cp1251"), ("très bien", "utf-8")])
@pytest.mark.parametrize("name", ["a.tsv", "one-line.json"])
def test_the_first_accent_may_come_after_megabytes_of_ascii(text, encoding, name, write, facts, values):
    texts = [PLAIN * 40] * 2500 + [text]
    content = table(*texts) if name == "a.tsv" else json.dumps(texts, ensure_ascii=False)
    found = facts(write(name, content.encode(encoding)))
    assert texts_of(values(found.train)) == texts
    assert [text[:9] in warning for warning in found.warnings] == ([] if encoding == "utf-8" else [True])


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("byte_order_mark", ["", "\ufeff"], ids=["no BOM", "BOM"])
@pytest.mark.parametrize("text", [PLAIN, JAPANESE], ids=["ASCII", "Japanese"])
def test_utf16_and_utf32_are_a_guess_only_without_a_bom(text, byte_order_mark, encoding, write, facts, values):
    found = facts(write("a.tsv", (byte_order_mark + table(text, text)).encode(encoding)))
    assert texts_of(values(found.train)) == [text, text]
    assert [f"is read as {encoding}" in warning for warning in found.warnings] == ([] if byte_order_mark else [True])


@pytest.mark.parametrize(
    "first_line", ['<meta charset="koi8-r">', '<meta charset="koi8-r"> \0', "+/v8 a+AGE-b", "\x1b$B$3$s\x1b(B", "a\0b"]
)
def test_valid_utf8_is_read_as_utf8_whatever_else_it_resembles(first_line, write, facts, values):
    lines = [first_line, *[PLAIN] * 10_000, "café"]
    found = facts(write("a.txt", "\n".join(lines)))
    assert (texts_of(values(found.train)), found.warnings) == ([line + "\n" for line in lines], [])


def test_the_setting_overrules_the_guess(write, facts, values, refusal):
    write("a.tsv", table("Łódź", PLAIN).encode("cp852"))
    found = facts("a.tsv", encoding="cp852")
    assert (texts_of(values(found.train)), found.warnings) == (["Łódź", PLAIN], [])
    assert "There is no encoding 'base64'" in refusal("a.tsv", encoding="base64")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le"])
def test_the_setting_does_not_garble_a_validation_file_in_unicode(encoding, write, facts, values):
    write("a.tsv", table("café", PLAIN).encode("cp1252"))
    found = facts("a.tsv", encoding="cp1252", validation=write("b.tsv", table("café", PLAIN).encode(encoding)))
    assert values(found.validation) == values(found.train)


@pytest.mark.parametrize("setting", ["auto", "utf-8"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_line_in_another_encoding_among_utf8_is_refused_by_its_number(setting, line_end, write, refusal):
    content = table("très bien", PLAIN).encode() + "café\t0\n".encode("cp1252")
    assert "a.tsv, line 4 is not" in refusal(
        write("a.tsv", content.replace(b"\n", line_end.encode())), encoding=setting
    )


@pytest.mark.parametrize(("first", "last", "line"), [("utf-8", "cp1252", 2503), ("cp1252", "utf-8", 2)])
def test_two_encodings_far_apart_in_one_file_are_refused(first, last, line, write, refusal):
    content = table("très bien", *[PLAIN * 40] * 2500).encode(first) + "café\t0\n".encode(last)
    assert f"a.tsv, line {line} is not UTF-8, although other lines are" in refusal(write("a.tsv", content))


def test_a_rare_utf8_line_in_a_legacy_file_is_named_in_a_warning(write, facts):
    found = facts(write("a.tsv", table(*["très bien"] * 10).encode("cp1252") + "café\t0\n".encode()))
    assert "a.tsv, line 12 looks like UTF-8, but is read as cp1252" in found.warnings[1]


def test_the_files_of_a_folder_share_one_encoding(write, facts, values):
    for name, text in (("a", PLAIN), ("b", "naïve"), ("c", "déjà vu")):
        write(f"shards/{name}.tsv.gz", gzip.compress(table(text, PLAIN).encode("cp1252")))
    found = facts("shards")
    assert texts_of(values(found.train))[::2] == [PLAIN, "naïve", "déjà vu"]
    assert len(found.warnings) == 1 and "b.tsv.gz, line 2" in found.warnings[0]


@pytest.mark.parametrize(("text", "encoding"), [("café", "utf-8"), (RUSSIAN, "cp1251"), (PLAIN, "utf-16")])
def test_files_in_different_encodings_are_refused_by_name(text, encoding, write, refusal):
    write("shards/a.tsv", table("très bien", PLAIN).encode("cp1252"))
    write("shards/b.tsv", table(text, PLAIN).encode(encoding))
    message = refusal("shards")
    assert "a.tsv, line 2 is cp1252" in message and "b.tsv" in message and f"is {encoding}" in message


def test_a_binary_file_is_refused(write, refusal):
    assert "is not text in any common encoding" in refusal(write("a.csv", bytes(range(256)) * 20))
