"""Equal false-positive rates over identity groups for two pretrained text models, served through ONNX.

Needs the `examples` extra, and downloads 700 MB of models. HateCheck holds slurs, so no row is ever printed.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import onnxruntime
import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from fairtorch_avg import FairAveragingHead, FairAveragingModule, FalsePositiveParity

from .datasets import load_hatecheck
from .report import quiet_trainer

TOXICITY = "unitary/toxic-bert"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"  # has the same vocabulary


class Toxic(nn.Module):
    """toxic-bert scores six overlapping labels, of which the first is "toxic"."""

    def __init__(self) -> None:
        super().__init__()
        self.model = AutoModelForSequenceClassification.from_pretrained(TOXICITY)

    def forward(self, **tokens: Tensor) -> Tensor:
        return self.model(**tokens).logits[:, 0]


def main(folder: Path = Path("outputs/text_moderation")) -> None:
    # As many hateful rows as others: it is the others that measure false positives.
    frame = load_hatecheck().frame
    frame = frame.groupby("label").sample(frame["label"].value_counts().min(), random_state=0)
    # A 0/1 column for each identity that a text mentions. A text may mention several, or none.
    mentions = pd.get_dummies(frame["target_group"], dtype=int).drop(columns="none")
    tokenizer = AutoTokenizer.from_pretrained(TOXICITY)

    def batch(rows: list[int]) -> tuple[dict[str, Tensor], Tensor, pd.DataFrame]:
        texts = frame.loc[rows, "text"].tolist()
        tokens = tokenizer(texts, padding=True, return_token_type_ids=False, return_tensors="pt")
        return dict(tokens), torch.tensor((frame.loc[rows, "label"] == "hateful").tolist()), mentions.loc[rows]

    def loader(part: pd.DataFrame) -> DataLoader[Any]:
        by_length = part["text"].str.len().sort_values().index.tolist()  # for less padding
        return DataLoader(by_length, batch_size=64, collate_fn=batch)

    # The sentiment model goes in as it is. Its class 1 is "positive", which the fitted weights allow for.
    backbones = {"toxicity": Toxic(), "sentiment": AutoModelForSequenceClassification.from_pretrained(SENTIMENT)}
    head = FairAveragingHead(backbones, task="binary", output="decision", from_logits=True, group_aware=True)
    module = FairAveragingModule(head, FalsePositiveParity(grouping="membership"), max_gap=0.05)
    calibration = frame.sample(frac=0.6, random_state=0)
    quiet_trainer().fit(module, loader(calibration), loader(frame.drop(calibration.index)))
    print(head.summary())
    held_out = module.validation_front
    print(
        f"Held out, toxicity model alone: error {held_out.backbones['error'][0]:.3f}, "
        f"gap {held_out.backbones['gap'][0]:.3f}. Head: error {held_out.chosen.point['error'][0]:.3f}, "
        f"gap {held_out.chosen.point['gap'][0]:.3f}. With about 50 harmless texts a group, chance alone "
        "gives a gap near 0.2: only more rows can show that the goal holds."
    )

    folder.mkdir(parents=True, exist_ok=True)
    tokens, _, groups = batch(frame.index[:4].tolist())
    rows, length = torch.export.Dim("rows"), torch.export.Dim("length", max=512)
    torch.onnx.export(
        head.cpu().eval(),
        (tokens, torch.tensor(groups.to_numpy())),
        folder / "moderation.onnx",
        input_names=[*tokens, "mentions"],
        dynamic_shapes=({name: {0: rows, 1: length} for name in tokens}, {0: rows}),
        dynamo=True,
        verbose=False,
    )
    session = onnxruntime.InferenceSession(folder / "moderation.onnx")
    for size in (1, 50):
        tokens, _, groups = batch(frame.sample(size, random_state=size).index.tolist())
        feed = {name: values.numpy() for name, values in tokens.items()} | {"mentions": groups.to_numpy()}
        agree = (session.run(None, feed)[0] == head(tokens, groups).numpy()).sum()
        print(f"ONNX and PyTorch agree on {agree} of {size} texts, padded to {feed['input_ids'].shape[1]} tokens.")


if __name__ == "__main__":
    main()
