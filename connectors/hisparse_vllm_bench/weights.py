"""Dummy weights under which a model computes something.

vLLM's own are so small that every token goes to the same experts, and no row changes the output.
"""

import torch
from torch import Tensor, nn
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

_FP8_SCALE = 2.0**-12


def enliven_dummy_weights() -> None:
    """Changes what `--load-format dummy` gives, in this process."""
    stock = DummyModelLoader.load_weights

    def load_weights(loader: object, model: nn.Module, config: object) -> None:
        stock(loader, model, config)
        weights = {name: weight for name, weight in model.named_parameters() if not weight.is_meta}
        generator = torch.Generator(next(iter(weights.values())).device).manual_seed(0)
        for name, weight in weights.items():
            if weight.is_floating_point() and not name.endswith("attn_sink"):
                weight.data.copy_(_values(name, weight, generator))
            elif name.endswith("tid2eid"):
                experts: int = model.config.n_routed_experts  # type: ignore[union-attr, assignment]
                noise = torch.rand((len(weight), experts), generator=generator, device=weight.device)
                weight.data.copy_(noise.topk(weight.shape[1]).indices)

    DummyModelLoader.load_weights = load_weights


def _values(name: str, weight: Tensor, generator: torch.Generator) -> Tensor:
    noise = torch.randn(weight.shape, generator=generator, device=weight.device)
    if name.endswith("norm.weight"):
        return noise.fill_(1)
    if name.endswith("correction_bias"):
        return noise.zero_()
    if "weight_scale" in name:
        return noise.fill_(_FP8_SCALE)
    if weight.dtype == torch.float8_e4m3fn:
        return noise.mul_(64).clamp_(-448, 448)
    if name.endswith("embed_tokens.weight"):
        return noise
    return noise.mul_(weight.shape[-1] ** -0.5 if weight.dim() > 1 else 0.1)
