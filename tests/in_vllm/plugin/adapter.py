"""A vLLM plugin for the tests, loaded by stock and offloaded engines alike."""

import importlib

import torch


def register():
    importlib.import_module("gpu_adapter" if torch.cuda.device_count() else "cpu_adapter").register()
