"""DeepSeek-V4 offload inside transformers' `generate`. docs/transformers.md describes the names below."""

from hisparse_transformers.generate import OffloadedGenerate, disable, enable

__all__ = ["OffloadedGenerate", "disable", "enable"]
