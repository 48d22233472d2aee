import pytest

from training import CHATS, SMALL, TEXT, train, write_rows


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "text.txt"
    path.write_text(TEXT)
    return path


@pytest.fixture(scope="session")
def chats(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("data") / "chats.jsonl", CHATS)


@pytest.fixture(scope="session")
def base_model(tmp_path_factory, text):
    """A model that runlore pre-trained, for others to go on from."""
    folder = tmp_path_factory.mktemp("base")
    train("pretrain", folder, "--data", text, settings=SMALL)
    return folder
