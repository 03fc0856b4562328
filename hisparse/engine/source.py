"""A model folder with its config and tokenizer read, and its weights not yet."""

import os
from pathlib import Path
from typing import NamedTuple

import torch

from hisparse.checkpoint.folder import find_folder
from hisparse.engine.vocabulary import Vocabulary
from hisparse.layout.config import ModelConfig, load_config
from hisparse.memory.device import require_memory
from hisparse.models.deepseek_v4.checkpoint import Checkpoint
from hisparse.models.deepseek_v4.config import BodyConfig
from hisparse.models.deepseek_v4.model import Model
from hisparse.models.deepseek_v4.moe_backends import BackendName, choose_variant
from hisparse.progress import Track, silent


class ModelSource(NamedTuple):
    config: ModelConfig
    folder: Path
    vocabulary: Vocabulary

    @classmethod
    def open(cls, model: str | os.PathLike[str]) -> "ModelSource":
        config = load_config(model)
        BodyConfig.of(config)  # A model that cannot run is refused before its weights are downloaded.
        folder = find_folder(model)
        return cls(config, folder, Vocabulary(config, folder))

    def load(
        self,
        dtype: torch.dtype,
        device: torch.device,
        max_tokens: int,
        moe_backend: BackendName = "auto",
        track: Track = silent,
    ) -> Model:
        checkpoint = Checkpoint(self.config, self.folder, dtype, device)
        # A back end that does not fit is refused before the first weight is read.
        for encoding in checkpoint.expert_encodings:
            choose_variant(moe_backend, device, encoding)
        require_memory(checkpoint.device_bytes, device, f"the model {self.config.name}", "gpu")
        return Model(self.config, checkpoint, max_tokens, moe_backend, track)
