"""The ComfyUI nodes: sockets in, engine call, sockets out. Nothing heavy is imported until a node runs."""

from .audit import CCEAudit
from .check import CCECheck
from .erase import CCEErase
from .guards import CCEGuidedSampler, CCENegativePrompt, CCESafeLatentDiffusion, CCESafree
from .harden import CCEHarden
from .invert import CCEInvert
from .loaders import CCEApplyErasure, CCELoadErasedCheckpoint, CCELoadImages

_TITLES = {
    CCELoadErasedCheckpoint: "Load Erased Checkpoint (CCE)",
    CCEApplyErasure: "Apply Erasure (CCE)",
    CCELoadImages: "Load Example Pictures (CCE)",
    CCEInvert: "Concept Inversion (CCE)",
    CCEAudit: "Audit Erasure (CCE)",
    CCECheck: "Check (CCE)",
    CCEErase: "Erase Concept (CCE)",
    CCEHarden: "Harden Erasure (CCE)",
    CCENegativePrompt: "Negative Prompt Guard (CCE)",
    CCESafeLatentDiffusion: "Safe Latent Diffusion (CCE)",
    CCESafree: "SAFREE Guard (CCE)",
    CCEGuidedSampler: "Guarded KSampler (CCE)",
}
NODE_CLASS_MAPPINGS = {node.__name__: node for node in _TITLES}
NODE_DISPLAY_NAME_MAPPINGS = {node.__name__: title for node, title in _TITLES.items()}
