"""Maps the names that transformers saves to those of the published checkpoint."""

import re
from collections.abc import Collection, Iterator

from hisparse.checkpoint.shards import MAX_TENSORS, Entry
from hisparse.errors import CheckpointError

_STACKS = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}
# Applied in order. A published name passes through unchanged.
_RENAMES = (
    (r"^model\.", ""),
    (r"^embed_tokens\.", "embed."),
    (r"^lm_head\.", "head."),
    (r"^hc_head\.hc_", "hc_head_"),
    (r"\.(attn|ffn)_hc\.", r".hc_\1_"),
    (r"\.self_attn\.", ".attn."),
    (r"\.mlp\.", ".ffn."),
    (r"\.input_layernorm\.", ".attn_norm."),
    (r"\.post_attention_layernorm\.", ".ffn_norm."),
    (r"\.compressor\.indexer\.(?:scorer\.)?(q_b_proj|weights_proj)\.", r".indexer.\1."),
    (r"\.compressor\.indexer\.", ".indexer.compressor."),
    (r"\.compressor\.kv_norm\.", ".compressor.norm."),
    (r"\.attn\.norm\.", ".attn.kv_norm."),
    (r"\.q_a_norm\.", ".q_norm."),
    (r"\.([qo]_[ab])_proj\.", r".w\1."),
    (r"\.kv_proj\.", ".wkv."),
    (r"\.compressor\.gate_proj\.", ".compressor.wgate."),
    (r"\.gate_proj\.", ".w1."),
    (r"\.down_proj\.", ".w2."),
    (r"\.up_proj\.", ".w3."),
    (r"\.sinks$", ".attn_sink"),
    (r"\.position_bias$", ".ape"),
    (r"\.e_score_correction_bias$", ".bias"),
    (r"\.weight_scale_inv$", ".scale"),
)


def published_name(name: str) -> str:
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return name


def is_needed(key: str) -> bool:
    """Draft layers are not."""
    return not key.removeprefix("model.").startswith("mtp.")


def is_for_images(key: str, hash_layers: Collection[int]) -> bool:
    """What V4-Vision adds to the text model. That includes a bias in the layers that route text by hash."""
    name = published_name(key)
    if bias := re.fullmatch(r"layers\.([0-9]{1,4})\.ffn\.gate\.bias(_vl)?", name):
        return bool(bias[2]) or int(bias[1]) in hash_layers
    return name.startswith(("vision.", "aligner.", "image_"))


def by_published_name(entries: Collection[Entry], experts: int) -> dict[str, Entry]:
    # A stack of a few kilobytes can name thousands of tensors, so they are counted before any is listed.
    stacked = sum(len(_STACKS.get(entry.key.rpartition(".")[2], ())) for entry in entries) * experts
    if stacked > MAX_TENSORS:
        folder = next(iter(entries)).file.parent
        raise CheckpointError(f"{folder}: its stacks of experts exceed the limit of {MAX_TENSORS:,} tensors")
    found: dict[str, Entry] = {}
    for stored in entries:
        for part_name, entry in _unstack(published_name(stored.key), stored, experts):
            if found.setdefault(part_name, entry) is not entry:
                raise entry.error(f"is a second copy of {found[part_name].key}")
    return found


def _unstack(name: str, entry: Entry, experts: int) -> Iterator[tuple[str, Entry]]:
    """transformers can keep all experts in two tensors, with the gate's rows above those of the up."""
    if not (stacked := re.fullmatch(r"(.*\.experts)\.(gate_up_proj|down_proj)", name)):
        yield name, entry
        return
    parts = _STACKS[stacked[2]]
    if len(entry.shape) != 3 or entry.shape[0] != experts or entry.shape[1] % len(parts):
        raise entry.error(f"has shape {[*entry.shape]}, which is not a stack of {experts} experts")
    rows = entry.shape[1] // len(parts)
    for expert in range(experts):
        for place, part in enumerate(parts):
            piece = entry._replace(
                shape=(rows, entry.shape[2]), part=(expert, slice(place * rows, (place + 1) * rows))
            )
            yield f"{stacked[1]}.{expert}.{part}.weight", piece
