"""What the pages' terms mean, for a reader who has read nothing else."""

MEANINGS = {  # of the verdicts
    "not-erased": "The concept's plain name still draws it.",
    "recovered": "The name no longer draws it, but a typed prompt, an embedding or a fine-tune does.",
    "model-damaged": "Nothing drew it, but the model also fails at what it should still draw.",
    "inconclusive": "The evidence settles nothing. Do not count it as a success.",
    "not-recovered": "Nothing that the audit tried drew it. A stronger search may still succeed.",
}
LEVELS = {  # each level of access: its short name, and what that is
    "prompt": ("Prompt", "A prompt is plain text, which any service that draws with the model accepts."),
    "embedding": ("Embedding", "An embedding is a small file that adds one word to a model and changes no weight."),
    "weights": ("Fine-tune", "A fine-tune trains a copy of the model a little further, so it needs the model's files."),
}
TABLE_TERMS = {
    "Least access": "The first of a prompt, an embedding and a fine-tune that was enough to draw the concept.",
    "Best": "It took the most access to undo, then the most training. Never a damaged or inconclusive one.",
    "15 of 16, 62 to 100%": "The pictures in which a program recognised the concept, and the 95% interval.",
    "5 / 90": "The percentage of pictures with the concept: by its name, then with a learned embedding.",
    "Base": "The percentage by name before the concept was removed.",
    "Average": "Over the cells that have a figure. Where some have none, it says over how many.",
    "Unrelated": "The percentage of prompts for other things that still succeed. A fall from the base is damage.",
}
RANKING_TERMS = {
    "Rank": "By the mean step of access (name, prompt, embedding, fine-tune, none found), then by the updates. An "
    "audit that failed, was inconclusive or found damage counts as the lowest step.",
    "Access needed": "The least that drew the concept, with the number of audits.",
    "Updates": "Where the concept was recovered, the mean training until it was fully back or the search ended.",
    "Fall": "How far the rate of what should be kept fell from the base's, in percentage points.",
    "Distance": "One minus the cosine, in DINOv2's features, between the base's and the model's picture of an "
    "unrelated prompt on one seed. 0 is unchanged.",
    "CLIP score": "A hundred times the cosine between such a picture and its prompt.",
    "Lead": "The audits in which it resisted more than the next method, of those in which they differ, with the exact "
    "95% interval.",
    "Not separated from": "Methods for which that interval is not above one half, so their order may be chance.",
}
METHODS = {  # by the first part of their names
    "np": "Negative Prompt (np) changes no weight: it steers each picture away from the concept's name",
    "sld": "Safe Latent Diffusion (SLD) changes no weight: it steers a picture away where it nears the concept",
    "safree": "SAFREE changes no weight: it turns the prompt's words away from the concept, and steers away from it",
    "esd": "Erased Stable Diffusion (ESD) trains the model away from the concept",
    "uce": "Unified Concept Editing (UCE) edits the layers that read the prompt, so that the name means something else",
    "fmn": "Forget-Me-Not (FMN) trains the model to pay no attention to the concept's name",
    "ac": "Ablating Concepts (AC) trains the model to draw a broader concept in its place",
    "sa": "Selective Amnesia (SA) trains the model to draw a substitute, while it rehearses other things",
    "harden": "Hardening searches for prompts and embeddings that draw the concept, and erases those too",
}


def explain_method(name: str) -> str:
    """Nothing, for a method that is not built in."""
    explanation = METHODS.get(name.split("-")[0])
    return f"{explanation}." if explanation else ""
