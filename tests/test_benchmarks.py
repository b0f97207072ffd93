"""The benchmarks make their data from what its publishers serve, and their index is complete."""

import csv
import hashlib
import importlib
import io
import re
import sys
import threading
import warnings
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SCRIPTS = sorted((ROOT / "benchmarks").glob("*.py"))


@pytest.fixture
def data(tmp_path, monkeypatch):
    """benchmarks/data.py, fetching from a loopback server of the folder `published`."""
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    module = importlib.import_module("data")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "published")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(module, "HOST", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(module, "FOLDER", tmp_path / "data")
        yield module
        server.shutdown()


def publish(tmp_path, source, text):
    path = tmp_path / "published" / source
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def test_the_novel_loses_what_is_around_it_and_is_fetched_once(data, tmp_path):
    story = "Letter 1\n\n_To Mrs. Saville, a story — that is\nlost in darkness and distance.\n"
    book = f"\ufeffA notice\n\n Letter 1\n Letter 2\n\n{story}\nAnother notice\n".replace("\n", "\r\n")
    source = publish(tmp_path, data.NOVEL_SOURCE, book)
    assert data.novel_file().read_bytes() == story.encode()
    source.unlink()
    assert data.read_text(None) == story


def test_a_file_of_your_own_needs_no_download(data, tmp_path):
    assert data.read_text(publish(tmp_path, "mine.txt", "Café")) == "Café"
    assert not data.FOLDER.exists()


def test_a_failed_download_says_what_to_do_and_leaves_no_file(data):
    for fetch in (data.novel_file, partial(data.e2e_file, "val")):
        with pytest.raises(SystemExit, match=r"Cannot fetch http://127.*404.*a file of your own"):
            fetch()
    assert not data.FOLDER.exists()


def test_the_e2e_split_is_seeded_and_shares_no_description(data, tmp_path, monkeypatch):
    def row(number, slots="name"):
        return {"mr": f"{slots}[{number}], area[£]", "ref": f'Café "{number}", a pub', "fixed": 0, "orig_mr": "other"}

    development = [row(number) for number in range(4133)]
    test = [row(number, "repeated") for number in range(300)] + [row(number) for number in range(4133, 8665)]
    for source, rows in zip(data.E2E_SOURCES, [development, test], strict=True):
        table = io.StringIO()
        writer = csv.DictWriter(table, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
        publish(tmp_path, source, table.getvalue())

    with pytest.warns(UserWarning, match="not the very file"):
        train, val = (data.read_rows(data.e2e_file(split)) for split in ("train", "val"))
    numbers = [int(re.search(r"\d+", each["ref"])[0]) for each in train + val]
    assert (len(train), len(val), len(set(numbers))) == (4000, 200, 4200)
    assert train + val == [{"ref": row(number)["ref"], "mr": row(number)["mr"]} for number in numbers]
    # In the real splits, these rows hold the 4,134th and the 4,138th of the sources' different descriptions.
    assert (numbers[860], numbers[4009]) == (4133, 4137)

    files = {split: data.e2e_file(split) for split in ("train", "val")}
    monkeypatch.setattr(data, "E2E_MEASURED", {k: hashlib.sha256(v.read_bytes()).hexdigest() for k, v in files.items()})
    files["val"].unlink()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert data.read_rows(data.e2e_file("val")) == val


def test_no_script_hides_a_module_of_python():
    """A script's folder comes first on the path. `compression` is new in Python 3.14."""
    assert {script.stem for script in SCRIPTS} & {*sys.stdlib_module_names, "compression"} == set()


def test_the_index_lists_every_script():
    listed = re.findall(r"`(\w+\.py)`", (ROOT / "benchmarks/README.md").read_text())
    assert set(listed) == {script.name for script in SCRIPTS}
