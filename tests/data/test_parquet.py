import numpy as np
import pyarrow as pa
import pytest
import torch

from cia_cli import InputError
from tests.samples import load_data, noisy_table, picture_table, png, save

PICTURES = np.random.default_rng(0).integers(256, size=(4, 6, 5, 3), dtype=np.uint8)
LABELS = [0, 1, 0, 1]


def load(table, tmp_path, label="label", client_column=None):
    return load_data(
        save(table, tmp_path / "table.parquet"), label=label, client_column=client_column
    )


def test_folder_gives_train_rows_then_test_rows_scaled_to_unit_range(tmp_path):
    save(picture_table(PICTURES[:2], ["dog", "cat"]), tmp_path / "d/train-00000-of-00002.parquet")
    save(picture_table(PICTURES[2:3], ["dog"]), tmp_path / "d/train-00001-of-00002.parquet")
    save(picture_table(PICTURES[3:], ["cat"]), tmp_path / "d/test.parquet")
    dataset = load_data(tmp_path / "d")
    assert (dataset.train_size, dataset.classes) == (3, ("cat", "dog"))
    assert dataset.records.labels.tolist() == [1, 0, 1, 0]
    expected = torch.from_numpy(PICTURES).permute(0, 3, 1, 2) / 255 * 2 - 1
    torch.testing.assert_close(dataset.records.inputs, expected)


def test_grey_pictures_in_a_binary_column_have_one_channel(tmp_path):
    table = pa.table({"img": [png(picture[..., 0]) for picture in PICTURES], "label": LABELS})
    np.testing.assert_array_equal(load(table, tmp_path).records.stored[:, 0], PICTURES[..., 0])


def test_numbers_are_standardised_and_the_client_column_is_no_input(tmp_path):
    site = pa.array(["b", "a", "b", "a"]).dictionary_encode()
    table = pa.table({"x": [1, 1, 5, 5], "same": [True] * 4, "site": site, "y": LABELS})
    dataset = load(table, tmp_path, "y", "site")
    assert dataset.records.inputs.tolist() == [[-1, 0], [-1, 0], [1, 0], [1, 0]]
    assert dataset.sites == ("b", "a", "b", "a")


def test_index_saved_by_pandas_is_no_input(tmp_path):
    table = pa.table({"x": [1, 2, 3, 4], "label": LABELS, "__index_level_0__": [7, 3, 9, 1]})
    table = table.replace_schema_metadata({"pandas": '{"index_columns": ["__index_level_0__"]}'})
    assert load(table, tmp_path).records.inputs.shape == (4, 1)


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (pa.table({"x": [1, 2], "lable": [0, 1]}), "no column 'label'.*Did you mean 'lable'"),
        (pa.table({"x": [1, 2, 3], "label": [0, None, 1]}), "'label' .* empty in row 1"),
        (pa.table({"x": [np.inf, 1], "label": [0, 1]}), "infinite"),
        (pa.table({"x": [{"a": 1}] * 2, "label": [0, 1]}), "neither numbers nor categories"),
        (pa.table({"x": [1, 2], "label": [0, 0]}), "1 distinct"),
        (pa.table({"x": range(2000), "label": range(2000)}), "2,000 distinct"),
        (pa.table({"x": [1, 2], "label": [[0], [1]]}), "not classes"),
        (pa.table({"label": [0, 1]}), "no column to learn from"),
        (pa.table([[1, 2], [3, 4], [0, 1]], names=["x", "x", "label"]), "columns named 'x'"),
        (pa.table({"id": [b"a", b"b"], "x": [1, 2], "label": [0, 1]}), "column 'id'"),
        (noisy_table().slice(0, 0), "no rows"),
        (picture_table([PICTURES[0], PICTURES[1][:3]], [0, 1]), "record 1 .* 5x3, .* first is 5x6"),
        (pa.table({"a": [png(PICTURES[0]), png(PICTURES[0])[:70]], "label": [0, 1]}), "record 1"),
        (pa.table({"a": [b"", b""], "b": [b"", b""], "label": [0, 1]}), "several columns"),
    ],
)
def test_unusable_table_is_refused_with_its_cause(tmp_path, table, words):
    with pytest.raises(InputError, match=words):
        load(table, tmp_path)


@pytest.mark.parametrize("keep", [0, 100])
def test_truncated_file_is_refused(data, keep):
    data.write_bytes(data.read_bytes()[:keep])
    with pytest.raises(InputError, match="not a whole Parquet file"):
        load_data(data)


@pytest.mark.parametrize(
    "labels", [pa.array(list("abab"), pa.string_view()), pa.array(np.float16(LABELS))]
)
def test_labels_of_newer_arrow_types(tmp_path, labels):
    table = pa.table({"x": [1, 2, 3, 4], "label": labels})
    assert load(table, tmp_path).records.labels.tolist() == LABELS


def test_unlabelled_test_part_is_refused(tmp_path):
    save(picture_table(PICTURES, LABELS), tmp_path / "d/train.parquet")
    save(picture_table(PICTURES, [-1] * 4), tmp_path / "d/test.parquet")
    with pytest.raises(InputError, match="unlabelled"):
        load_data(tmp_path / "d")


def test_folder_without_a_training_part_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"no train\.parquet"):
        load_data(tmp_path)


def test_real_cifar10_sample(real_data):
    dataset = load_data(real_data / "cifar10-lossless-sample")
    assert dataset.records.stored.shape == (1000, 3, 32, 32)
    assert (dataset.train_size, len(dataset.classes)) == (500, 10)
