"""Fine-tune a pretrained encoder through the Trainer, and print its loss before and after.

    python -m ampshim run -m tests.clients.fine_tune [LEVEL]

The task is to tell which chapter of Python's language reference a paragraph comes from.
"""

import json
import sys
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from .drivers import fit_with_trainer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
CHAPTERS = ("assignment", "calls", "comparisons", "execmodel", "formatstrings", "import", "debugger", "try")


def main(level=None):
    tokenizer, rows = AutoTokenizer.from_pretrained(MODEL), []
    for label, chapter in enumerate(CHAPTERS):
        paragraphs = [text for text in topics[chapter].split("\n\n") if len(text.split()) > 20 and text[0].isalpha()]
        for text in paragraphs[:6]:
            rows.append(
                {"input_ids": torch.tensor(tokenizer(text, max_length=16, truncation=True).input_ids), "labels": label}
            )
    torch.manual_seed(0)
    steady = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(CHAPTERS), **steady)

    def loss():
        with torch.no_grad():
            tokens = torch.stack([row["input_ids"] for row in rows]).to(model.device)
            return model(tokens, labels=torch.tensor([row["labels"] for row in rows], device=model.device)).loss.item()

    before = loss()
    fit_with_trainer(
        model, rows, level, max_steps=36, per_device_train_batch_size=4, learning_rate=1e-4, warmup_steps=6
    )
    print(json.dumps([before, loss()]))


if __name__ == "__main__":
    main(*sys.argv[1:])
