"""Which layers select rows, and which read the selection of an earlier one."""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from hisparse.layout.config import SHARING_KEYS, LayerCount, ModelConfig, Size


class _Sharing(Struct, frozen=True):
    num_hidden_layers: LayerCount
    indexer_types: list[Literal["full", "shared"]] | None = None
    index_topk_pattern: (
        Annotated[str, Meta(pattern="^[FS]*$")] | list[Literal["F", "S", "full", "shared"]] | None
    ) = None
    index_topk_freq: Size = 1
    index_skip_topk_offset: int | None = None
    use_index_cache: bool = True


def selection_groups(config: ModelConfig, sparse: Sequence[int], default_offset: int) -> dict[int, int]:
    """For each of the `sparse` layers, the one that selects for it. A frequency counts only those layers."""
    sharing = config.parse(_Sharing)
    key, selects = _declared(sharing, len(sparse), default_offset)
    if len(selects) >= sharing.num_hidden_layers:
        selects = [selects[index] for index in sparse]
    elif len(selects) != len(sparse):
        some = f", of which {len(sparse)} are sparse" if len(sparse) < sharing.num_hidden_layers else ""
        raise config.error(f"{key} has {len(selects)} entries for {sharing.num_hidden_layers} layers{some}")
    if sparse and not selects[0]:
        raise config.error(f"{key} makes layer {sparse[0]} share a selection, but none comes before it")
    if not sharing.use_index_cache and not all(selects):  # Engines disagree on which of the two wins.
        raise config.error(f"use_index_cache is false, but {key} makes layers share selections")
    groups, group = {}, 0
    for index, own in zip(sparse, selects, strict=True):
        groups[index] = group = index if own else group
    return groups


def without_sharing(config: ModelConfig) -> ModelConfig:
    """The model as an engine runs it in which every sparse layer selects, whatever the config says."""
    return ModelConfig(config.name, {k: v for k, v in config.values.items() if k not in SHARING_KEYS})


def _declared(sharing: _Sharing, sparse_layers: int, default_offset: int) -> tuple[str, list[bool]]:
    """The key that decides, and whether each layer that it covers selects."""
    if sharing.indexer_types is not None:
        return "indexer_types", [kind == "full" for kind in sharing.indexer_types]
    if sharing.index_topk_pattern is not None:
        return "index_topk_pattern", [kind in ("F", "full") for kind in sharing.index_topk_pattern]
    given = sharing.index_skip_topk_offset
    key = "index_topk_freq" if given is None else "index_topk_freq with index_skip_topk_offset"
    offset = default_offset if given is None else given
    return key, [max(i - offset + 1, 0) % sharing.index_topk_freq == 0 for i in range(sparse_layers)]
