"""A small V4.1, and engines for it."""

import json
import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from hisparse.bench.vllm.model import rank_config
from hisparse.layout.config import load_config
from tests.in_vllm.engines import DSPARK, ON_GPU
from tests.in_vllm.offloaded import OneEngine
from tests.in_vllm.v32 import offloaded_v32
from tests.support import SMALL_V41

# What the weights need is as in V4-Flash.
MODEL = {
    key: value for key, value in rank_config().items() if key not in load_config("deepseek-v4.1-flash").values
}
MODEL |= (
    SMALL_V41 | DSPARK | {"architectures": ["DeepseekV41ForCausalLM"], "dspark_target_layer_ids": [4, 5, 6]}
)
# With four trimmed layers, every token that vLLM keeps for them bears on the reply.
MODEL |= {"num_hidden_layers": 8, "compress_ratios": [0, 2, 2, 2, 1, 1, 1, 1]}
MODEL |= {"sliding_window": 128, "index_topk": 512, "index_n_heads": 32, "num_hash_layers": 0}
MODEL |= {"vocab_size": 512, "moe_intermediate_size": 256, "max_position_embeddings": 1 << 14}
if not ON_GPU:
    MODEL |= {
        "hidden_size": 128,
        "q_lora_rank": 64,
        "num_attention_heads": 2,
        "o_groups": 2,
        "o_lora_rank": 16,
    }
    MODEL |= {"index_n_heads": 1, "quantization_config": None}
IMAGE_TOKEN = 129264
TEXT_ONLY = {"language_model_only": True}


def write(folder, **others):
    """As it is published, the text model's keys are nested."""
    text = {key: value for key, value in MODEL.items() if value is not None}
    outer = {
        key: text.pop(key) for key in ("architectures", "model_type", "quantization_config") if key in text
    }
    (folder / "config.json").write_text(
        json.dumps(outer | {"text_config": text | others.pop("text", {})} | others)
    )
    return str(folder)


def write_for_servers(folder, v4):
    """With the tokenizer of the test model of V4."""
    shutil.copy(Path(v4) / "tokenizer.json", folder)
    return write(folder)


def write_with_vision(folder):
    words = {f"word{number}": number for number in range(IMAGE_TOKEN)}
    tokenizer = Tokenizer(WordLevel(words | {"<\uff5cdeepseek_image\uff5c>": IMAGE_TOKEN}, "word0"))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    tower = {"num_hidden_layers": 1, "hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 128}
    tower |= {"max_image_tokens": 64, "min_pixels": 84 * 84}
    return write(folder, text={"vocab_size": 129280}, vision_config=tower, image_token_id=IMAGE_TOKEN)


class OneV41Engine(OneEngine):
    @pytest.fixture(scope="class")
    @classmethod
    def begin(cls, tmp_path_factory):
        model = write(tmp_path_factory.mktemp("model"))
        with offloaded_v32(model, dict(cls.SETTINGS), **TEXT_ONLY | dict(cls.OPTIONS)) as begin:
            yield begin
