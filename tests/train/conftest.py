import numpy as np
import pytest

from runlore.train.world_action.reach import expert_episodes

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


@pytest.fixture(scope="session")
def own_task(tmp_path_factory, base_model):
    """A user's model, prompts and reward function, as settings."""
    folder = tmp_path_factory.mktemp("task")
    (folder / "pay.py").write_text(
        "def letters(completions, wanted, **_):\n"
        "    return [sum(map(text.count, these)) for text, these in zip(completions, wanted)]\n"
    )
    prompts = write_rows(
        folder / "prompts.jsonl", [{"prompt": f"Line {n} of", "wanted": "aeiou"} for n in range(640)]
    )
    return {
        "model.name": str(base_model),
        "data.train": prompts,
        "reward.functions": f"{folder}/pay.py:letters",
    }


@pytest.fixture(scope="session")
def episodes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("episodes")
    for number, episode in enumerate(expert_episodes(20)):
        np.savez_compressed(folder / f"{number}.npz", **episode)
    return folder
