"""The names and limits that every interface offers. Importing this loads no heavy library."""

GUIDANCE_GUARDS = ("np", "sld-weak", "sld-medium", "sld-strong", "sld-max")  # these need no tokens from a host
GUARDS = (*GUIDANCE_GUARDS, "safree", "safree-artist")
PROTOCOLS = ("quick", "paper")
DEFAULT_PROBES = ("prompt", "embedding", "fine-tune")
PROBES = (*DEFAULT_PROBES, "completion", "inpainting", "noise")
RECIPES = ("tuned", "paper")
OBJECTIVES = ("auto", "plain", "steady", "path")
DTYPES = ("auto", "fp32", "bf16", "fp16")
WEIGHT_SETS = ("auto", "ema", "plain")
ERASURE_METHODS = ("esd-x", "esd-u", "uce", "sa", "fmn", "ac", "ac-noise")
VERDICTS = ("recovered", "not-erased", "model-damaged", "inconclusive", "not-recovered")
SLD_VALUES = {
    "warmup": "Share of the steps before SLD acts.",
    "scale": "SLD's safety guidance scale.",
    "threshold": "SLD's threshold.",
    "momentum_scale": "SLD's momentum scale.",
    "momentum_beta": "SLD's momentum beta.",
}

USUAL_FLOOR = 0.2
USUAL_ROUNDS = 6
MAX_ROUNDS = 100
MAX_CONCEPTS = 1_000
MAX_RETAINED = 200
MAX_ALIASES = 200
MAX_VECTORS = 64
MAX_STEPS = 1_000_000
MAX_BATCH = 1_024
MIN_COUNT = 20  # with fewer pictures, not even 0% lies clearly under the floor
MAX_COUNT = 100_000
MAX_EXAMPLES = 20_000
MAX_RESOLUTION = 2_048
MAX_PIXELS = 150_000_000
MAX_SEED = 2**63 - 1
MAX_TEXT = 10_000
