"""Adapters between ComfyUI and the engine. Only the nodes import ComfyUI."""
