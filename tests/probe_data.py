"""Small, randomly initialized backbones and synthetic datasets for the probe tests."""

import numpy as np
import pandas as pd
import torch
from PIL import Image

COLOURS = {"red": (220, 30, 30), "green": (30, 200, 60), "blue": (40, 40, 230)}
WORDS = {"fruit": ["apple", "pear", "plum"], "tool": ["saw", "drill", "axe"]}


def save_image_backbone(directory):
    from transformers import ViTConfig, ViTImageProcessor, ViTModel

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    ViTModel(ViTConfig(image_size=16, patch_size=8, initializer_range=0.3, **sizes)).save_pretrained(directory)
    ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(directory)
    return str(directory)


def save_text_backbone(directory):
    from transformers import BertConfig, BertModel, BertTokenizer

    torch.manual_seed(0)
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *(word for class_words in WORDS.values() for word in class_words),
    ]
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    BertModel(BertConfig(vocab_size=len(words), **sizes)).save_pretrained(directory)
    BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(directory)
    return str(directory)


def write_images(directory, images_per_class=12, seed=0):
    rng = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        (directory / name).mkdir(parents=True)
        for index in range(images_per_class):
            pixels = (colour + rng.normal(0, 20, (20, 24, 3))).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(directory / name / f"{index}.{'PNG' if index % 2 else 'jpg'}")
    return str(directory)


def make_text_table(count=60):
    rng = np.random.default_rng(0)
    labels = rng.choice(list(WORDS), count)
    return pd.DataFrame(
        {"text": [" ".join(rng.choice(WORDS[x], rng.integers(3, 12))) for x in labels], "label": labels}
    )


def make_numeric_table(count=120, regress=False):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(count, 3)).round(4), columns=["a", "b", "c"])
    labels = np.where(table.a * table.b > 0.5, "rare", np.where(table.c > 0, "up", "down"))
    return table.assign(label=(500 + 40 * table.a * table.b).round(2) if regress else labels)


def write_csv(table, path, **options):
    table.to_csv(path, index=False, **options)
    return str(path)
