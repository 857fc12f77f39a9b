"""DataFrames and in-memory datasets, which are stored as Parquet for the script."""

import datasets
import pandas as pd
import pytest

from workbench.errors import UserError
from workbench.frames import store_frame
from workbench.spec import Spec


def test_equal_frames_are_stored_in_the_same_file():
    frame = pd.DataFrame({"text": ["a b", "c d"], "label": [0, 1]})
    assert Spec(train=frame).train == Spec(train=frame.copy()).train != Spec(train=frame[:1]).train


@pytest.mark.parametrize("labels", [[0, "1", 1.0], [0.0, 1.0, 1.0], pd.Categorical([0, 1, 1])])
def test_a_column_of_mixed_types_is_read_as_it_would_be_from_a_file(labels, facts, values):
    found = facts(pd.DataFrame({"text": ["a b", 42, None], "label": labels, 7: [object()] * 3}, index=[5, 3, 9]))
    assert values(found.train) == [("a b", "0"), ("42", "1"), ("", "1")]
    assert "row 3: the text is empty" in found.warnings[0]


def test_a_named_index_is_a_column(facts, values):
    frame = pd.DataFrame({"text": ["a b", "c d"], "label": [0, 1]}).set_index("text")
    assert values(facts(frame).train) == [("a b", "0"), ("c d", "1")]


def test_a_dataset_keeps_its_selection_and_class_names(facts, values):
    rows = datasets.Dataset.from_dict({"text": ["a b", "c d", "e f"], "label": ["no", "yes", "no"]})
    assert values(facts(rows.class_encode_column("label").select([2, 1])).train) == [("e f", "no"), ("c d", "yes")]


@pytest.mark.parametrize(
    ("frame", "cause"),
    [
        (pd.DataFrame({"text": []}), "has rows"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "more than one column named 'text'"),
        (pd.DataFrame({"text": ["a", ["b"]]}), "position 1"),
    ],
)
def test_a_frame_that_cannot_be_stored_says_why(frame, cause):
    with pytest.raises(UserError, match=cause):
        store_frame(frame)
