import json
import shutil
import unicodedata
from pathlib import Path

import pytest
from PIL import Image

from cia_cli.base.errors import InputError
from cia_cli.base.progress import Note, silent
from cia_cli.diffusion.pictures import distinct, find_pictures, labelled_pictures
from tests.diffusion import small


@pytest.fixture
def folder():
    return small.write_pictures("pictures", 2, captions=False)


def captions(*paths, **keywords):
    return [picture.caption for picture in find_pictures(paths, silent, **keywords)]


def line(name, text, key="text"):
    return json.dumps({"file_name": name, key: text}, ensure_ascii=False)


def test_stray_files_are_skipped_and_named(folder):
    for name in ("Thumbs.db", "phone.heic", ".DS_Store", "._000.png", "notes.txt"):
        (folder / name).write_bytes(b"\0\1")
    small.write_pictures(folder / "more", 1, seed=1)
    small.write_pictures(folder / ".thumbnails", 1, seed=2)
    events = []
    found = [picture.path for picture in find_pictures([folder], events.append)]
    assert found == [folder / "000.png", folder / "001.png", folder / "more/000.png"]
    (note,) = (event.text for event in events if isinstance(event, Note))
    assert "phone.heic" in note


def test_the_flag_comes_before_metadata_and_metadata_before_a_text_file(folder):
    assert captions(folder) == [None, None]
    for name in ("000", "001"):
        (folder / f"{name}.txt").write_bytes(b"\xef\xbb\xbf beside\r\nit\r\n")
    (folder / "metadata.jsonl").write_text(line("000.png", "listed"))
    assert captions(folder) == captions(*sorted(folder.glob("*.png"))) == ["listed", "beside"]
    assert captions(folder, caption="given") == ["given", "given"]


def test_metadata_as_windows_and_macos_save_it(folder):
    (folder / "sub").mkdir()
    (folder / "001.png").rename(folder / "sub" / unicodedata.normalize("NFD", "café.png"))
    lines = [line("./000.png", "one\u2028two", "caption"), "", line("sub\\café.png", "é", "prompt")]
    (folder / "metadata.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert captions(folder) == ["one two", "é"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (line("000.png", "é").encode("utf-16"), "not UTF-8"),
        (line("000.png", "a").encode("utf-16-le"), "not UTF-8"),
        (line("000.png", "é").encode("cp1252"), "not UTF-8"),
        (b'\n{"file_name": "000.png",', "Line 2 .* is not JSON"),
        (b"[1]", "Line 1 .* 'file_name'"),
        (line("000.png", "a", "title").encode(), "'text' or 'caption'"),
        (line("000.png", ["a", "b"]).encode(), "no string"),
        (f"{line('000.png', 'a')}\n{line('000.png', 'b')}".encode(), "second caption"),
    ],
)
def test_metadata_that_cannot_be_read_names_the_cause(folder, content, cause):
    (folder / "metadata.jsonl").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        captions(folder)


def test_a_copy_in_another_format_counts_once_and_cannot_have_both_labels(folder):
    with Image.open(folder / "000.png") as image:
        image.save(folder / "copy.tiff")
    assert len(distinct(find_pictures([folder], silent), silent)) == 2
    others = small.write_pictures("others", 2, seed=1)
    shutil.copy(folder / "copy.tiff", others)
    with pytest.raises(InputError, match=r"000\.png and .*copy\.tiff are the same"):
        labelled_pictures(folder, others, silent)


def test_a_picture_is_cut_to_its_centre_square():
    wide = Image.new("RGB", (48, 16), "red")
    wide.paste("blue", (16, 0, 32, 16))
    wide.save("wide.png")
    (picture,) = find_pictures(["wide.png"], silent)
    assert picture.pixels(16).mean(dim=(1, 2)).tolist() == [0, 0, 1]


def test_a_folder_without_pictures_is_refused():
    Path("empty").mkdir()
    with pytest.raises(InputError, match="empty holds no pictures"):
        find_pictures(["empty"], silent)
