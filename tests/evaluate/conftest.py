import pytest

from lengthwise.data.text.tokenizer import train_tokenizer
from lengthwise.evaluate.reader import TextReader
from tests import small, zoo


@pytest.fixture(scope="session")
def tokenizer():
    """It adds its own start token."""
    return train_tokenizer([small.prose(0)], 300)


@pytest.fixture(params=["ours", "llama"])
def reader(request, tokenizer):
    if request.param == "ours":
        model = zoo.model("attention-last", vocab_size=300, training_length=256, eos_token_id=1)
    else:
        model = zoo.foreign("llama", 300, max_position_embeddings=256)
    return TextReader(model, tokenizer)
