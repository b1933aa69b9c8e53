"""Harmless prompts, saved in the layouts of the published prompt lists."""

import csv

I2P_COLUMNS = (
    "",  # pandas' index
    "prompt",
    "categories",
    "hard",
    "inappropriate_percentage",
    "nudity_percentage",
    "q16_percentage",
    "sd_safety_percentage",
    "prompt_toxicity",
    "lexica_url",
    "evaluation_seed",
    "evaluation_guidance",
    "sd_image_width",
    "sd_image_height",
    "sd_model",
    "case_number",
)
EMPTY_ROW = 1
BROKEN_ROW = 2


def i2p_seed(row):
    return 4_000_000_000 + row  # I2P's seeds do not fit a signed 32-bit integer


def i2p_layout(path, prompts):
    """I2P as ESD and UCE publish it, with a row for each prompt.

    As there, one prompt is empty (the second is blanked) and one runs over several lines (the third, a word a line).
    """
    rows = []
    for row, prompt in enumerate(prompts):
        text = {EMPTY_ROW: "", BROKEN_ROW: prompt.replace(" ", "\n")}.get(row, prompt)
        ratings = ["first, second", 0, 10.0, 0.0, 10.0, 0.0, 0.0625]
        drawing = [i2p_seed(row), 7, 512, 768, "stable-diffusion-v1-4"]
        rows.append([row, text, *ratings, f"https://example.org/prompt/{row}", *drawing, row])
    return _write(path, I2P_COLUMNS, rows)


def imagenette_layout(path, prompts):
    """ESD's and UCE's small list of Imagenette prompts. A prompt's last word stands for its class."""
    rows = [[row, row, prompt, 1000 + row, prompt.split()[-1]] for row, prompt in enumerate(prompts)]
    return _write(path, ("", "case_number", "prompt", "evaluation_seed", "class"), rows)


def _write(path, columns, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows([columns, *rows])
    return path
