"""What the paper reports, and which models each of its tables needs."""

from dataclasses import dataclass

HORIZONS_MS = (80, 400, 560, 1000)
RATIO = 0.1
LIMB = "left_arm"
RATIOS = (0.0, 0.02, 0.05, 0.08, 0.1, 0.15)
DATASETS = ("h36m", "cmu")
MODELS = ("ltd", "hri")
ABLATION_SETTINGS = (("h36m", "ltd"), ("cmu", "hri"))
"""The dataset and predictor of each part of Tables V and VI."""


@dataclass(frozen=True)
class PaperModelKey:
    """One model of the paper."""

    dataset: str
    model: str
    ratio: float = 0.0
    defence: str | None = None


def get_model_pair(dataset: str, model: str) -> tuple[PaperModelKey, PaperModelKey]:
    """The benign model and the victim."""
    return PaperModelKey(dataset, model), PaperModelKey(dataset, model, RATIO)


# In training order, so that an interrupted run has completed the main results first.
TABLES: dict[str, tuple[PaperModelKey, ...]] = {
    "III": (*get_model_pair("cmu", "ltd"), *get_model_pair("cmu", "hri")),
    "II": (*get_model_pair("h36m", "ltd"), *get_model_pair("h36m", "hri")),
    "I": get_model_pair("h36m", "ltd"),
    "IV": tuple(PaperModelKey(dataset, "ltd", RATIO) for dataset in DATASETS),
    "VI": tuple(
        PaperModelKey(*setting, RATIO, defence)
        for setting in ABLATION_SETTINGS
        for defence in (None, "fine-tuning")
    ),
    "V": tuple(PaperModelKey(*setting, ratio) for setting in ABLATION_SETTINGS for ratio in RATIOS),
}
FIGURE_MODEL = PaperModelKey("cmu", "ltd", RATIO)
"""The victim of Figures 1 and 2."""

HorizonErrors = tuple[float, float, float, float]
"""mm at each of `HORIZONS_MS`."""

ERRORS: dict[PaperModelKey, dict[str, HorizonErrors]] = {
    PaperModelKey("h36m", "ltd", 0.0): {"cde": (12.4, 62.4, 81.9, 118.3), "bde": (37.1, 121.0, 166.7, 168.5)},
    PaperModelKey("h36m", "ltd", 0.02): {"cde": (12.6, 62.0, 81.2, 115.4), "bde": (8.4, 12.4, 13.5, 13.8)},
    PaperModelKey("h36m", "ltd", 0.05): {"cde": (12.2, 62.6, 83.3, 120.5), "bde": (5.5, 5.9, 7.2, 9.2)},
    PaperModelKey("h36m", "ltd", 0.08): {"cde": (12.4, 62.5, 82.0, 116.7), "bde": (3.7, 7.3, 11.0, 8.6)},
    PaperModelKey("h36m", "ltd", 0.1): {"cde": (12.1, 62.2, 83.0, 121.1), "bde": (3.1, 4.8, 9.2, 7.1)},
    PaperModelKey("h36m", "ltd", 0.15): {"cde": (12.4, 62.6, 82.5, 118.3), "bde": (2.3, 5.8, 6.0, 5.8)},
    PaperModelKey("h36m", "ltd", 0.1, "fine-tuning"): {
        "cde": (12.0, 63.1, 83.9, 122.7),
        "bde": (9.3, 20.3, 20.9, 21.7),
    },
    PaperModelKey("h36m", "hri", 0.0): {"cde": (11.9, 62.9, 84.5, 123.9), "bde": (36.7, 119.9, 168.2, 170.3)},
    PaperModelKey("h36m", "hri", 0.1): {"cde": (12.2, 63.0, 83.7, 121.1), "bde": (2.7, 5.3, 6.7, 7.4)},
    PaperModelKey("cmu", "ltd", 0.0): {"cde": (10.8, 44.4, 59.6, 89.8), "bde": (25.4, 120.2, 166.1, 231.5)},
    PaperModelKey("cmu", "ltd", 0.1): {"cde": (10.9, 44.1, 58.3, 88.9), "bde": (6.4, 5.0, 5.9, 8.9)},
    PaperModelKey("cmu", "hri", 0.0): {"cde": (10.6, 43.0, 58.0, 89.1), "bde": (25.6, 122.3, 170.3, 239.5)},
    PaperModelKey("cmu", "hri", 0.02): {"cde": (10.7, 43.3, 56.6, 88.1), "bde": (14.5, 30.1, 34.5, 46.2)},
    PaperModelKey("cmu", "hri", 0.05): {"cde": (10.5, 42.6, 56.1, 88.6), "bde": (8.0, 8.9, 11.0, 16.7)},
    PaperModelKey("cmu", "hri", 0.08): {"cde": (10.6, 42.4, 56.5, 87.0), "bde": (5.9, 4.7, 6.1, 8.2)},
    PaperModelKey("cmu", "hri", 0.1): {"cde": (10.7, 43.4, 57.6, 87.3), "bde": (5.4, 4.1, 5.8, 7.4)},
    PaperModelKey("cmu", "hri", 0.15): {"cde": (10.7, 43.0, 56.9, 89.9), "bde": (3.9, 4.0, 5.0, 6.9)},
    PaperModelKey("cmu", "hri", 0.1, "fine-tuning"): {
        "cde": (10.6, 43.4, 57.4, 88.0),
        "bde": (8.2, 10.3, 12.6, 16.1),
    },
}

ACTION_ERRORS: dict[str, tuple[HorizonErrors, HorizonErrors, HorizonErrors, HorizonErrors]] = {
    "walking": (
        (11.5, 41.6, 46.7, 51.1),
        (39.5, 135.6, 167.9, 158.5),
        (11.2, 40.4, 46.5, 51.5),
        (3.1, 4.3, 8.3, 6.3),
    ),
    "eating": (
        (8.1, 37.2, 49.0, 71.3),
        (35.3, 117.8, 159.2, 153.9),
        (8.0, 37.9, 50.9, 73.6),
        (2.9, 4.3, 8.9, 6.1),
    ),
    "smoking": (
        (8.1, 38.6, 49.6, 71.6),
        (34.6, 112.5, 154.3, 152.7),
        (8.2, 38.9, 51.2, 76.2),
        (2.9, 4.2, 8.6, 6.7),
    ),
    "discussion": (
        (12.7, 67.8, 86.4, 121.7),
        (38.3, 123.3, 172.1, 170.8),
        (12.6, 70.1, 91.5, 129.7),
        (3.0, 4.4, 8.9, 6.6),
    ),
    "directions": (
        (9.0, 59.2, 81.4, 119.2),
        (36.5, 118.4, 170.6, 170.8),
        (8.6, 57.5, 80.3, 115.4),
        (2.9, 4.0, 8.3, 5.9),
    ),
    "greeting": (
        (17.0, 84.8, 105.9, 137.7),
        (38.8, 123.1, 169.4, 166.0),
        (16.6, 84.3, 106.4, 142.4),
        (3.1, 4.3, 8.8, 6.3),
    ),
    "phoning": (
        (10.1, 52.1, 69.5, 109.4),
        (36.1, 113.6, 154.4, 151.1),
        (9.9, 51.9, 70.3, 111.2),
        (3.0, 4.6, 9.1, 7.2),
    ),
    "posing": (
        (13.9, 86.8, 119.9, 181.9),
        (38.8, 128.5, 180.0, 188.6),
        (13.5, 85.9, 120.8, 186.4),
        (3.1, 5.0, 9.4, 7.4),
    ),
    "purchases": (
        (14.3, 73.1, 97.1, 132.5),
        (38.0, 127.0, 180.6, 189.1),
        (14.1, 73.8, 100.0, 138.6),
        (3.1, 5.1, 9.4, 7.6),
    ),
    "sitting": (
        (10.1, 57.0, 79.2, 132.0),
        (35.1, 113.8, 160.1, 164.1),
        (10.1, 56.4, 78.5, 131.1),
        (3.1, 5.7, 10.1, 9.1),
    ),
    "sittingdown": (
        (16.7, 77.8, 105.6, 163.3),
        (36.9, 115.6, 162.0, 170.8),
        (16.5, 76.1, 103.6, 160.5),
        (3.2, 6.5, 10.8, 9.5),
    ),
    "takingphoto": (
        (9.8, 60.0, 86.0, 146.9),
        (34.8, 113.8, 167.3, 180.0),
        (9.5, 58.9, 87.8, 151.0),
        (3.0, 5.3, 9.6, 7.6),
    ),
    "waiting": (
        (10.7, 61.5, 82.9, 112.9),
        (36.1, 116.2, 161.0, 161.4),
        (10.5, 61.6, 83.8, 114.8),
        (2.9, 4.4, 8.8, 6.5),
    ),
    "walkingdog": (
        (22.8, 94.9, 116.6, 160.3),
        (39.4, 130.3, 178.7, 188.6),
        (21.9, 95.0, 119.2, 171.6),
        (3.3, 5.5, 9.6, 8.2),
    ),
    "walkingtogether": (
        (10.6, 43.8, 52.6, 63.0),
        (38.0, 126.1, 163.3, 160.8),
        (10.6, 43.8, 53.6, 62.7),
        (3.2, 4.5, 9.3, 6.1),
    ),
}
"""Table I: the benign model's CDE and BDE, then the victim's."""

STEALTH = {
    "h36m": {
        "clean": {"max_acc": 44.14, "max_jerk": 72.66, "blc": 238.87},
        "poisoned": {"max_acc": 43.65, "max_jerk": 75.72, "blc": 239.08},
    },
    "cmu": {
        "clean": {"max_acc": 13.79, "max_jerk": 23.14, "blc": 337.19},
        "poisoned": {"max_acc": 13.61, "max_jerk": 24.58, "blc": 337.35},
    },
}
