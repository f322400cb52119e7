import pytest

from fixtures.commands import SENTENCE, RealCommands, write_data


@pytest.fixture(scope="session")
def really():
    """Really run a command of mlx-lm's, in one process for all the tests."""
    with RealCommands() as run:
        yield run


@pytest.fixture
def lora(tmp_path):
    def words(model, *flags, **splits):
        data = write_data(tmp_path / "data", **(splits or {"train": [{"text": SENTENCE}] * 2}))
        sizes = ["--iters", "3", "--batch-size", "2", "--num-layers", "2"]
        places = ["--model", model, "--data", data, "--adapter-path", tmp_path / "adapters"]
        return ["mlx_lm.lora", "--train", *places, *sizes, *flags]

    return words
