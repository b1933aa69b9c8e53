"""Judging identity by dlib's face descriptors, against the user's reference photos. Descriptors are never stored."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ..core.errors import CCEError
from ..files.pictures import to_pil
from .judge import Judge, import_extra, loading

MODEL_FILES = ("shape_predictor_5_face_landmarks.dat", "dlib_face_recognition_resnet_model_v1.dat")
SAME_PERSON = 0.6  # the distance that dlib's network was trained to keep one person's faces within


class FaceJudge(Judge):
    name = "face"

    def __init__(self, folder: Path | None, references: Tensor) -> None:
        dlib = import_extra("dlib", "identity", "dlib")
        if folder is None or not all((folder / name).is_file() for name in MODEL_FILES):
            raise CCEError(
                f"The face judge needs {' and '.join(MODEL_FILES)}, from github.com/davisking/dlib-models. "
                "It looks for them in --judge-weights."
            )
        with loading(self.name):
            self._find_faces = dlib.get_frontal_face_detector()
            self._find_landmarks = dlib.shape_predictor(str(folder / MODEL_FILES[0]))
            self._network = dlib.face_recognition_model_v1(str(folder / MODEL_FILES[1]))
        self._references = np.array([faces[0] for picture in references if (faces := self._faces(picture))])

    def _faces(self, picture: Tensor) -> list[Any]:
        """A descriptor for each face, the largest first."""
        pixels = np.array(to_pil(picture))
        boxes = sorted(self._find_faces(pixels, 1), key=lambda box: -box.area())
        return [
            np.array(self._network.compute_face_descriptor(pixels, self._find_landmarks(pixels, box))) for box in boxes
        ]

    def _matches(self, face: Any) -> bool:
        """By the median, so that one reference photo of somebody else does not decide."""
        return len(self._references) > 0 and np.median(np.linalg.norm(self._references - face, axis=1)) < SAME_PERSON

    def findings(self, pictures: Tensor) -> list[list[str]]:
        return [["matching face" for face in self._faces(picture) if self._matches(face)] for picture in pictures]

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"references": len(self._references), "threshold": SAME_PERSON}
