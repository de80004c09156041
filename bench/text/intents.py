"""Fine-tunes all-MiniLM-L6-v2 on a table of texts through one call of the Python client, and times its step.

`accuracy` trains on nine tenths of the rows, and scores the rest: in the job, and again in PyTorch with the weights
that came home. `speed` takes the same steps in traind and in PyTorch, in turn, and prints the ratio of their times.
"""

import argparse
import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn import functional

ROOT = Path(__file__).resolve().parents[2]
sys.path.append(str(ROOT / "client/python"))
import traind  # noqa: E402

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, RATE, WEIGHT_DECAY = 32, 2e-4, 0.01
# AdamW moves a weight by about the rate at each step, so in one epoch only a scaled head can reach confident logits.
HEAD_SCALE = 100
UNTIMED_STEPS = 2

Arrays = dict[str, Any]


class Classifier(torch.nn.Module):  # type: ignore[misc]
    """A linear head on the sentence embedding that the model was trained to give: the tokens' mean, at unit length."""

    def __init__(self, classes: int, dropout: float) -> None:
        super().__init__()
        rates = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
        self.encoder = transformers.AutoModel.from_pretrained(MODEL, add_pooling_layer=False, **rates)
        self.head = torch.nn.Linear(self.encoder.config.hidden_size, classes, bias=False)
        torch.nn.init.zeros_(self.head.weight)
        self.train()

    def forward(self, input_ids: Any, attention_mask: Any) -> Any:
        tokens = self.encoder(input_ids, attention_mask).last_hidden_state
        return self.head(HEAD_SCALE * functional.normalize((tokens * attention_mask.unsqueeze(-1)).sum(1)))


def loss(logits: Any, labels: Any) -> dict[str, Any]:
    return {"loss": functional.cross_entropy(logits, labels), "accuracy": (logits.argmax(1) == labels).float().mean()}


def read_table(path: Path, tokens: int) -> tuple[Arrays, int]:
    """The rows in a seeded random order, and the number of classes."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    rows = [rows[index] for index in torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    classes = sorted({row["category"] for row in rows})
    encoded = transformers.AutoTokenizer.from_pretrained(MODEL)(
        [row["text"] for row in rows], padding="max_length", truncation=True, max_length=tokens, return_tensors="pt"
    )
    labels = torch.tensor([classes.index(row["category"]) for row in rows])
    return {name: encoded[name] for name in ("input_ids", "attention_mask")} | {"labels": labels}, len(classes)


def rows_of(arrays: Arrays, start: int, end: int | None) -> Arrays:
    return {name: array[start:end] for name, array in arrays.items()}


def job_spec(epochs: int) -> dict[str, Any]:
    optimizer = {"name": "adamw", "lr": RATE, "weight_decay": WEIGHT_DECAY}
    schedule = {"name": "linear", "warmup_epochs": 0.1}
    return {"batch": BATCH, "epochs": epochs, "optimizer": optimizer, "schedule": schedule}


@contextmanager
def own_daemon() -> Iterator[traind.Client]:
    with tempfile.TemporaryDirectory() as folder:
        command: list[str | Path] = [ROOT / "build/bin/traind", "--state-dir", folder, "--devices", "cpu"]
        command += ["--grpc", "127.0.0.1:0", "--http", "127.0.0.1:0"]
        with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as daemon:
            try:
                while not (announcement := Path(folder, "daemon.json")).exists():
                    if daemon.poll() is not None:
                        sys.exit("the daemon did not start")
                    time.sleep(0.05)
                address, token = json.loads(announcement.read_text())["http"], Path(folder, "token").read_text()
                yield traind.Client(f"http://{address}", token=token.strip())
            finally:
                daemon.terminate()


def measure_accuracy(client: traind.Client, module: Classifier, arrays: Arrays, epochs: int) -> None:
    tenth = len(arrays["labels"]) // 10
    held_out, train = rows_of(arrays, 0, tenth), rows_of(arrays, tenth, None)
    start = time.monotonic()
    job = client.run(job_spec(epochs), model=module, loss=loss, data=train, validation_data=held_out)
    client.load_into(job, module, checkpoint="latest")
    seconds = time.monotonic() - start
    with torch.no_grad():
        logits = module.eval()(held_out["input_ids"], held_out["attention_mask"])
    assert job.validation is not None
    print("| Steps | Seconds, from the call to the weights | Accuracy | The same, in PyTorch |\n|---|---|---|---|")
    own, home = job.validation.scores["accuracy"], loss(logits, held_out["labels"])["accuracy"]
    print(f"| {job.step} | {seconds:.0f} | {own:.4f} | {home:.4f} |")


def pytorch_step(module: Classifier, arrays: Arrays) -> float:
    """The median seconds of a step, with the fastest of PyTorch's AdamWs."""
    optimizer = torch.optim.AdamW(module.parameters(), RATE, weight_decay=WEIGHT_DECAY, fused=True)
    ends = []
    for start in range(0, len(arrays["labels"]), BATCH):
        batch = rows_of(arrays, start, start + BATCH)
        functional.cross_entropy(module(batch["input_ids"], batch["attention_mask"]), batch["labels"]).backward()
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
    return statistics.median(b - a for a, b in pairwise(ends[UNTIMED_STEPS - 1 :]))


def measure_speed(client: traind.Client, module: Classifier, arrays: Arrays, steps: int, rounds: int) -> None:
    arrays = rows_of(arrays, 0, (UNTIMED_STEPS + steps) * BATCH)
    print("| Round | traind, ms | PyTorch, ms | Speed-up |\n|---|---|---|---|")
    for number in range(1, rounds + 1):
        job = client.run(job_spec(1), model=module, loss=loss, data=arrays, progress=False)
        records = client.history(job).steps[UNTIMED_STEPS - 1 :]
        client.delete(job)
        own = statistics.median(b.elapsed_seconds - a.elapsed_seconds for a, b in pairwise(records))
        peer = pytorch_step(module, arrays)
        print(f"| {number} | {own * 1000:.0f} | {peer * 1000:.0f} | {peer / own:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["accuracy", "speed"])
    parser.add_argument("table", type=Path, help="a CSV with the columns text and category, such as BANKING77's")
    parser.add_argument("--tokens", type=int, default=32, help="texts are padded or cut to this length")
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--rows", type=int, help="use only so many")
    parser.add_argument("--steps", type=int, default=12, help="timed in each round")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    arrays, classes = read_table(options.table, options.tokens)
    arrays, module = rows_of(arrays, 0, options.rows), Classifier(classes, options.dropout)
    with own_daemon() as client:
        if options.measure == "accuracy":
            measure_accuracy(client, module, arrays, options.epochs)
        else:
            measure_speed(client, module, arrays, options.steps, options.rounds)


if __name__ == "__main__":
    main()
