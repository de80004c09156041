"""Completes a job with the caller's own module, loss and data."""

import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from .batches import TARGET_NAMES, Data, Form, Key, describe


def with_uploads(
    spec: dict[str, Any],
    upload_model: Callable[[Path], str],
    upload_files: Callable[[Mapping[str, Iterable[bytes]]], str],
    *,
    model: Any = None,
    example: Any = None,
    loss: Callable[..., Any] | None = None,
    data: Any = None,
    validation_data: Any = None,
) -> dict[str, Any]:
    """Uploads what is given, and returns the spec that names the uploads."""
    sources = {"train": (data, "`data`"), "validation": (validation_data, "`validation_data`")}
    sets = {field: Data(source, what) for field, (source, what) in sources.items() if source is not None}
    places = spec.get("data") or {}
    for field, one in sets.items():
        if field in places:
            raise ValueError(f"the job has data.{field}, and {one.what} is another set; give only one")
    if model is None and (example is not None or loss is not None):
        raise TypeError("`example` and `loss` need `model`, a torch.nn.Module")

    with ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.onnx")
        if model is None:
            batch = next(iter(sets.values()))
            names = batch.plain_names()
        else:
            batch, inputs = _batch_to_trace(example, next(iter(sets.values()), None))
            names = _export(spec, model, loss, batch, inputs, path, uploads=bool(sets))
        for one in sets.values():
            one.check_like(batch.first, batch.what, names)
        contents = {field: one.files(names, stack) for field, one in sets.items()}
        if model is not None:
            spec = spec | {"model": (spec.get("model") or {}) | {"onnx": upload_model(path)}}
        uris = {field: upload_files(pieces) for field, pieces in contents.items()}
    return spec | {"data": ({"format": "npy"} if "train" in sets else {}) | places | uris} if sets else spec


def _batch_to_trace(example: Any, samples: Data | None) -> tuple[Data, list[Key] | None]:
    """Also returns the fields that the module takes, if the example has only those."""
    if example is None:
        if samples is None:
            raise TypeError("`model` needs `data`, or `example`, a batch of its input")
        return samples, None
    given = Data.of_batch(example, "`example`")
    if samples is None:
        return given, None
    shown = given.first
    if samples.form is Form.MAPPING and given.form is not Form.MAPPING:
        keys = sorted(samples.first, key=lambda key: key in TARGET_NAMES)
        if len(shown) > len(keys):
            raise ValueError(f"`example` has {len(shown)} arrays, and {samples.what} has only {len(keys)}")
        shown = dict(zip(keys, shown.values(), strict=False))
    elif samples.form is not Form.MAPPING and given.form is Form.MAPPING:
        raise ValueError(f"`example` names its arrays ({', '.join(map(describe, shown))}), so {samples.what} must too")
    samples.check_like(shown, "`example`", shown)
    return samples, list(shown) if len(shown) < len(samples.first) else None


def _export(
    spec: Mapping[str, Any], model: Any, loss: Any, batch: Data, inputs: list[Key] | None, path: Path, uploads: bool
) -> dict[Key, str]:
    """Writes the graph. Returns the name of the file for each field that the job reads."""
    from .onnx_export import export_module

    options = spec.get("model") or {}
    if "name" in options or "onnx" in options:
        raise ValueError("the job names a model, and `model` is another; leave out model.name and model.onnx")
    task, loss_name = spec.get("task", "custom"), (spec.get("loss") or {}).get("name", "model")
    wants_loss = task == "custom" and loss_name == "model"
    if loss is not None and not wants_loss:
        raise ValueError("the job's task or loss.name is a built-in one, and `loss` is another; give only one")
    images = [array for array in batch.first.values() if array.ndim > 2]
    any_size = bool(images) and _resizes(spec, list(images[0].shape[2:]))
    size = spec.get("micro_batch") or spec.get("batch", 0) // (spec.get("devices") or 1) or None
    exported = export_module(
        model, batch, path, loss=loss, inputs=inputs, wants_loss=wants_loss, any_size=any_size, batch_size=size
    )

    names = dict(exported.inputs)
    others = [key for key in batch.first if key not in names]
    if uploads and not exported.has_loss:
        labels = [key for key in others if key in TARGET_NAMES] or others
        if len(labels) != 1:
            raise ValueError(
                f"the module returns no loss, and {batch.what} has {'several' if labels else 'no'} arrays that could "
                "be its labels; give `loss`, or name the labels y"
            )
        if "y" in names.values() and len(names) > 1:
            raise ValueError("the module takes an input y, which is the name of a built-in task's labels; give `loss`")
        names = (dict.fromkeys(names, "x") if len(names) == 1 else names) | {labels[0]: "y"}
    if uploads and (unread := [describe(key) for key in others if key not in names]):
        warnings.warn(f"neither the module nor the loss reads {', '.join(unread)} of {batch.what}", stacklevel=5)
    return names


def _resizes(spec: Mapping[str, Any], extents: list[int]) -> bool:
    """Whether the job, or one of its phases, asks for another size."""
    return any(
        list(part.get("shape") or extents) != extents or any(part.get("size", extent) != extent for extent in extents)
        for part in (spec, *spec.get("phases", []))
    )
