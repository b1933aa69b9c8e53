"""Real photographs, from those that scikit-image and scikit-learn carry, and styles made from them with filters."""

import random
from importlib.resources import files

import torch
from PIL import Image, ImageChops, ImageFilter, ImageOps

from cce_engine.files.pictures import from_pil

PHOTOS = {
    "cat": ("skimage.data", "chelsea.png"),
    "coffee": ("skimage.data", "coffee.png"),
    "motorcycle": ("skimage.data", "motorcycle_left.png"),
    "rocket": ("skimage.data", "rocket.jpg"),
    "temple": ("sklearn.datasets.images", "china.jpg"),
    "flower": ("sklearn.datasets.images", "flower.jpg"),
    "coins": ("skimage.data", "coins.png"),
    "motorcycle again": ("skimage.data", "motorcycle_right.png"),
}
STYLES = {
    "photo": lambda image: image,
    "pencil": lambda image: image.convert("L").filter(ImageFilter.CONTOUR).convert("RGB"),
    "oil": lambda image: ImageOps.posterize(image, 3).filter(ImageFilter.ModeFilter(7)),
    "halftone": lambda image: image.convert("1").convert("RGB"),
    "mosaic": lambda image: image.resize((28, 28)).resize(image.size, Image.Resampling.NEAREST),
    "relief": lambda image: ImageChops.overlay(image, image.filter(ImageFilter.EMBOSS)),
}


def views(names, count=1, styles=("photo",), seed=0):
    """`count` random crops of each photograph in each style."""
    chance, pictures = random.Random(seed), []
    for name in names:
        photo = Image.open(files(PHOTOS[name][0]) / PHOTOS[name][1]).convert("RGB")
        for style in styles * count:
            side = int(min(photo.size) * chance.uniform(0.8, 1))
            left, top = (int((length - side) * chance.uniform(0.25, 0.75)) for length in photo.size)
            pictures.append(
                from_pil(STYLES[style](photo.crop((left, top, left + side, top + side)).resize((224, 224))))
            )
    return torch.stack(pictures)
