import json
import platform
import textwrap

import pytest

from lightning_llm.data.sources.listing import demo_file
from lightning_llm.errors import UserError


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return demo_file("text", tmp_path_factory.mktemp("demo") / "new")


def test_the_demo_text_is_distinct_documents_from_the_standard_library(corpus):
    texts = [json.loads(line)["text"] for line in corpus.read_bytes().splitlines()]
    assert 1.5e6 < corpus.stat().st_size < 3e6
    assert len(set(texts)) == len(texts)
    assert min(map(len, texts)) >= 200
    assert any(textwrap.wrap.__doc__.splitlines()[0] in text for text in texts)


def test_the_demo_text_is_written_once_for_a_python_version(corpus):
    written = corpus.stat().st_mtime_ns
    assert demo_file("text", corpus.parent).stat().st_mtime_ns == written
    assert list(corpus.parent.iterdir()) == [corpus]
    assert platform.python_version() in corpus.name


def test_an_unknown_demo_lists_the_known_ones(tmp_path):
    with pytest.raises(UserError, match=r"demo://txt .*demo://text"):
        demo_file("txt", tmp_path)
