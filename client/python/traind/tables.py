"""Predictions as a table for spreadsheets. trainctl's `predict --csv` has the same columns."""

import io
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .files import whole_file
from .messages import Prediction
from .replies import Predictions

FORMULA = re.compile(r"[ \n]*(?!-(\d+\.?\d*|\.\d+)\Z)[=+\-@\t\r]")
CONTROL_CODE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]")
# Spreadsheets may also split at semicolons and tabs, which the csv module would not quote.
NEEDS_QUOTES = re.compile(r'[,;"\t\r\n]')


def text_cell(text: str) -> str:
    """Puts an apostrophe before text that a spreadsheet would run. A plain negative number stays a number."""
    shown = CONTROL_CODE.sub(lambda code: f"\\x{ord(code[0]):02x}", text)
    cell = f"'{shown}" if FORMULA.match(text) else shown
    return '"' + cell.replace('"', '""') + '"' if NEEDS_QUOTES.search(cell) else cell


def write_box_csv(answer: Predictions, path: Path) -> None:
    """Writes a row for each box, and an empty one for a photo that has none."""
    with whole_file(path) as file, io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="") as text:
        print("path,label,score,x,y,width,height,error", file=text)
        for one in answer.predictions:
            if not one.boxes:
                print(text_cell(one.path), *[""] * 6, text_cell(one.error), sep=",", file=text)
            for box in one.boxes:
                numbers = (f"{number:.15g}" for number in (box.score, box.x, box.y, box.width, box.height))
                print(text_cell(one.path), text_cell(box.label), *numbers, "", sep=",", file=text)


def _numbers_of_outputs(prediction: Prediction) -> dict[str, float]:
    return {
        name if len(output.values) == 1 else f"{name}_{index}": value
        for name, output in sorted(prediction.outputs.items())
        for index, value in enumerate(output.values)
    }


def _with_outputs_as_values(prediction: Prediction) -> Prediction:
    return (
        replace(prediction, values=list(_numbers_of_outputs(prediction).values())) if prediction.outputs else prediction
    )


def write_csv(answer: Predictions, path: Path, label_separator: str) -> None:
    """Writes a row for each sample. The first prediction without an error shows which columns apply."""
    example = next((one for one in answer.predictions if not one.error), None)
    columns = []
    if example and not example.values and not example.outputs:
        columns = ["mask" if example.mask else "label" if example.label else "labels"]
    classes = [] if example and example.mask else answer.classes
    if example and example.outputs:
        classes = list(_numbers_of_outputs(example))
    if example and not classes:  # An array's targets have no names, so they go by their numbers.
        classes = [str(target) for target in range(len(example.values))]
    features = [f"embedding_{index}" for index in range(len(example.embedding) if example else 0)]
    own = {"path", "index", *columns, *features, "error"}
    with whole_file(path) as file, io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="") as text:
        titles = [text_cell(f"{name}_" if name in own else name) for name in classes]
        print("path", "index", *columns, *titles, *features, "error", sep=",", file=text)
        for one in map(_with_outputs_as_values, answer.predictions):
            verdict = [text_cell(one.mask or one.label or label_separator.join(one.labels))] if columns else []
            numbers: Sequence[object] = one.values or one.probabilities or ("",) * len(classes)
            embedding: Sequence[object] = one.embedding or ("",) * len(features)
            print(
                text_cell(one.path), one.index, *verdict, *numbers, *embedding, text_cell(one.error), sep=",", file=text
            )
