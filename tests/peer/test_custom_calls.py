"""The ways in which a module, its loss and its data can be given to the client."""

import copy
from collections import namedtuple

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import traind
from sample_data import write_image_folder
from traind.batches import Data
from traind.objective import Objective
from traind.onnx_export import export_module

pytestmark = pytest.mark.filterwarnings("ignore:.*validation samples are in the training set")

BATCH, RATE = 4, 0.1
SPEC = {
    "batch": BATCH,
    "epochs": 1,
    "data": {"shuffle": False},
    "optimizer": {"name": "sgd", "lr": RATE, "momentum": 0},
    "schedule": {"name": "constant", "warmup_epochs": 0},
}
X, MASK = torch.randn(2, 2 * BATCH, 3, generator=torch.Generator().manual_seed(0))
Y = torch.arange(2 * BATCH) % 3
entropy = functional.cross_entropy


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.fc = nn.Linear(3, 3)

    def forward(self, features, mask=None):
        return self.fc(features if mask is None else features * mask)


class Scoring(Net):
    def forward(self, features, labels=None, **_):
        logits = self.fc(features)
        return {"logits": logits} | ({} if labels is None else {"loss": entropy(logits, labels)})


class Trailing(Net):
    def forward(self, features, targets=None):
        return (logits := self.fc(features)), None if targets is None else entropy(logits, targets)


class Whole(Net):
    def forward(self, batch):
        return entropy(self.fc(batch["features"]), batch["labels"])


def plain(net, x, mask, y):
    return entropy(net.fc(x), y)


def masked(net, x, mask, y):
    return entropy(net.fc(x * mask), y)


def reconstruction(net, x, mask, y):
    return functional.mse_loss(net.fc(x), x)


NAMED = {"labels": Y, "features": X}
CALLS = {
    "a pair and a function": (Net, (X, Y), entropy, plain),
    "a pair and a module": (Net, (X, Y), nn.CrossEntropyLoss(), plain),
    "a pair as a batch": (Net, (X, Y), lambda out, batch: entropy(out, batch[1]), plain),
    "a triple": (Net, (X, MASK, Y), lambda out, y: entropy(out, y), masked),
    "a named tuple": (Net, namedtuple("Sample", "y mask features")(Y, MASK, X), entropy, masked),
    "a dict and a function": (Net, NAMED | {"mask": MASK}, entropy, masked),
    "other names": (Net, {"label": Y, "image": X}, entropy, plain),
    "a field by name": (Net, {"kind": Y, "image": X}, lambda out, kind: entropy(out, kind), plain),
    "the batch": (Net, NAMED, lambda out, batch: entropy(out, batch["labels"]), plain),
    "the module": (Net, NAMED, lambda model, b: entropy(model(b["features"]), b.labels), plain),
    "the module and a pair": (Net, (X, Y), lambda model, x, y: entropy(model(x), y), plain),
    "the module's own": (Scoring, {"label": Y, "features": X}, None, plain),
    "the module's own, picked": (Scoring, NAMED, lambda out: out["loss"], plain),
    "the module's own, last": (Trailing, (X, Y), None, plain),
    "a trainer's": (Scoring, NAMED, lambda outputs, labels, items=None: entropy(outputs["logits"], labels), plain),
    "a module that takes the batch": (Whole, NAMED, None, plain),
    "no target": (Net, (X,), lambda out, x: functional.mse_loss(out, x), reconstruction),
    "an input as the target": (
        Net,
        (X, Y),
        lambda out, features, y: functional.mse_loss(out, features),
        reconstruction,
    ),
}


@pytest.mark.parametrize("call", CALLS)
def test_module_and_loss_get_what_their_parameters_say(call):
    kind, batch, loss, reference = CALLS[call]
    module, data = kind(), Data(batch, "the batch")
    objective = Objective(module, loss, data.form, list(data.first), None, wants_loss=True)
    found = objective(*map(torch.from_numpy, data.first.values()))["loss"]
    torch.testing.assert_close(found, reference(module, X[:2], MASK[:2], Y[:2]))


def check_training(client, module, reference, spec=SPEC, **own):
    twin = copy.deepcopy(module)
    optimizer = torch.optim.SGD(twin.parameters(), RATE)
    for batch in zip(X.split(BATCH), MASK.split(BATCH), Y.split(BATCH), strict=True):
        optimizer.zero_grad()
        reference(twin, *batch).backward()
        optimizer.step()
    job = client.run(spec, model=module, progress=False, **own)
    torch.testing.assert_close(client.load_into(job, module).state_dict(), twin.state_dict(), rtol=0, atol=1e-6)
    return job


class Stream(IterableDataset):
    def __iter__(self):
        return ({"features": x, "labels": int(y), "text": "a"} for x, y in zip(X, Y, strict=True))


def test_every_kind_of_data_set_makes_the_same_upload(client):
    pairs = TensorDataset(X, Y)
    sources = [pairs, Subset(pairs, range(len(X))), DataLoader(pairs, 3), (X, Y), {"x": X.double(), "y": Y.tolist()}]
    assert len({client.upload(source) for source in sources}) == 1
    assert client.upload(Stream()) == client.upload(DataLoader(Stream(), 3)) == client.upload(NAMED)


@pytest.mark.full
@pytest.mark.parametrize("example", [None, X[:1], (X, Y)], ids=["none", "input", "batch"])
def test_a_data_set_trains_with_a_loss_of_pytorchs(client, example):
    check_training(client, Net(), plain, example=example, loss=nn.CrossEntropyLoss(), data=TensorDataset(X, Y))


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "data", "fields", "reference"),
    [
        (Net, (X, Y), {}, plain),
        (Net, NAMED | {"mask": MASK}, {}, masked),
        (Scoring, NAMED, {"task": "classify"}, plain),
    ],
)
def test_without_a_loss_the_task_is_a_built_in_one(client, kind, data, fields, reference):
    job = check_training(client, kind(), reference, SPEC | fields, data=data, validation_data=data)
    assert "top1" in job.validation.scores


@pytest.mark.full
def test_a_loss_may_reach_the_module_and_a_teacher_from_outside(client):
    module, teacher = Net(), nn.Linear(3, 3)

    def penalised(net, x, mask, y):
        with torch.no_grad():
            soft = teacher(x).softmax(1)
        return entropy(net.fc(x), soft) + sum(weight.square().sum() for weight in net.parameters())

    check_training(
        client, module, penalised, data=X, loss=lambda out, x: penalised(module, x, None, None) + 0 * out.sum()
    )


@pytest.mark.full
def test_len_leaves_the_batch_open_and_a_loop_gets_the_jobs(client):
    def by_len(net, x, mask, y):
        return entropy(net.fc(x) @ x.T, torch.arange(len(x)))

    def by_loop(net, x, mask, y):
        return sum(row.square().sum() * place for place, row in enumerate(net.fc(x))) / 10

    check_training(client, Net(), by_len, data=X, validation_data=X[:7], loss=lambda model, x: by_len(model, x, 0, 0))
    check_training(client, Net(), by_loop, data=X, loss=lambda model, x: by_loop(model, x, 0, 0))


def test_a_convolution_of_one_pixel_leaves_the_batch_open(tmp_path):
    export_module(nn.Conv2d(3, 2, 1), torch.zeros(2, 3, 4, 4), tmp_path / "model.onnx")
    assert onnx.load(tmp_path / "model.onnx").graph.input[0].type.tensor_type.shape.dim[0].dim_param
    assert torch.backends.mkldnn.enabled


@pytest.mark.full
def test_scores_and_predictions_are_the_modules(client, tmp_path):
    def loss(out, labels):
        return {"loss": entropy(out["logits"], labels), "accuracy": (out["logits"].argmax(1) == labels).float().mean()}

    held_out = {name: field[:7] for name, field in NAMED.items()}
    job = check_training(client, module := Scoring(), plain, loss=loss, data=NAMED, validation_data=held_out)
    expected = loss(module(X[:7]), Y[:7])
    assert job.validation.scores == pytest.approx({name: score.item() for name, score in expected.items()})
    assert client.evaluate(job, client.upload(NAMED)).loss == pytest.approx(plain(module, X, MASK, Y).item())
    np.save(tmp_path / "features.npy", X.numpy())
    predictions = client.predict(job, tmp_path, csv=tmp_path / "logits.csv").predictions
    assert [(one.path, one.index) for one in predictions] == [(str(tmp_path), index) for index in range(len(X))]
    table = np.genfromtxt(tmp_path / "logits.csv", delimiter=",", names=True)[["logits_0", "logits_1", "logits_2"]]
    for logits in ([one.outputs["logits"].values for one in predictions], table.tolist()):
        torch.testing.assert_close(torch.tensor(logits), module(X)["logits"])

    wider = Net()
    wider.fc.bias = nn.Parameter(torch.zeros(4))
    with pytest.raises(ValueError, match=r"fc\.bias has the shape \(3,\) in the job"):
        client.load_into(job, wider)
    assert torch.equal(wider.fc.weight, Net().fc.weight)


@pytest.mark.full
def test_photos_on_the_daemons_disk_train_with_a_loss_of_the_callers(client, daemon):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3))
    spec = SPEC | {"data": {"train": write_image_folder(daemon.ctl.folder / "photos", 30)}, "epochs": 5, "size": 12}
    job = client.run(spec, model=module, loss=entropy, example=(torch.randn(1, 3, 8, 8), Y[:1]), progress=False)
    assert job.validation.loss < 0.5 * np.log(3)
    (prediction,) = client.predict(job, daemon.ctl.folder / "photos/red/2.jpg").predictions
    assert np.argmax(prediction.outputs["output"].values) == 2


@pytest.mark.full
def test_a_table_of_the_photos_gives_them_their_other_inputs(client, daemon):
    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.zeros(()))

        def forward(self, image, age):
            return image.mean((1, 2, 3)) * self.scale + age

    write_image_folder(folder := daemon.ctl.folder / 'a "b" é', 6)
    ages = {path: age for age, path in enumerate(folder.glob("*/*"))}
    rows = [f"{path.relative_to(folder)},{age}\n" for path, age in ages.items()]
    (table := folder / "ages.csv").write_text("file,age\n" + "".join(rows))
    example = {"image": torch.randn(1, 3, 8, 8), "age": torch.ones(1)}
    spec = {"data": {"train": table, "validation_fraction": 0}, "batch": 2, "max_steps": 0}
    job = client.run(spec, model=Shifted(), loss=lambda out: out.mean(), example=example, progress=False)
    found = {one.path: one.outputs["output"].values for one in client.predict(job, [table, folder]).predictions}
    assert found == {str(path): [age] for path, age in ages.items()}


@pytest.mark.full
def test_lora_comes_home_merged(client):
    module = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 3))
    start = copy.deepcopy(module)
    spec = SPEC | {"model": {"lora": {"rank": 1, "targets": ["0"]}}}
    job = client.run(spec, model=module, loss=entropy, data=(X, Y), validation_data=(X[:5], Y[:5]), progress=False)
    client.load_into(job, module)
    assert torch.linalg.matrix_rank(module[0].weight - start[0].weight, rtol=1e-3) == 1
    assert job.validation.loss == pytest.approx(entropy(module(X[:5]), Y[:5]).item())


@pytest.mark.full
@pytest.mark.parametrize(("field", "index"), [("tokens", 3), ("tokens", -1), ("labels", -1)])
def test_an_index_that_pytorch_refuses_fails_the_job(client, field, index):
    data = {"tokens": Y.clone(), "labels": Y.clone()}
    data[field][5] = index
    loss = nn.CrossEntropyLoss(label_smoothing=0.1)
    with pytest.raises(traind.JobFailed, match='sample "5" has an index outside'):
        client.run(SPEC, model=nn.Embedding(3, 3), loss=loss, data=data, progress=False)


@pytest.mark.full
@pytest.mark.parametrize("options", [{"mode": "sum"}, {"mode": "mean", "padding_idx": 0}], ids=str)
def test_a_bag_of_embeddings_trains(client, options):
    def reference(bag, x, mask, y):
        return entropy(bag((x > 0).long() + (x > 1)), y)

    data = ((X > 0).long() + (X > 1), Y)
    check_training(client, nn.EmbeddingBag(3, 3, **options), reference, data=data, loss=entropy)


@pytest.mark.full
def test_a_field_that_nothing_reads_is_named(client):
    with pytest.warns(UserWarning, match="reads attention of `data`"):
        client.plan(SPEC, model=Scoring(), data=NAMED | {"attention": MASK})


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"data": {"a": X, "b": X, "y": Y}, "loss": entropy}, "forward takes features, and the batch has only a, b, y"),
        ({"example": X, "loss": entropy}, "the loss takes target"),
        ({"example": X, "loss": lambda out, clean: functional.mse_loss(out, clean)}, "the loss takes clean"),
        ({"data": NAMED, "example": {"features": X, "mask": MASK}}, "`data` lacks mask"),
        ({"data": NAMED, "example": X[:, :2]}, r"features has the shape \(3,\) in `data`, and \(2,\) in `example`"),
        ({"data": NAMED, "loss": lambda out: out}, "return its mean"),
        ({"data": NAMED, "loss": lambda out: out.sum().detach()}, "no gradient"),
        ({"data": NAMED, "loss": lambda out: nn.Linear(3, 1)(out).sum()}, "is not the module's"),
    ],
)
def test_a_call_that_cannot_be_meant_is_refused(client, own, message):
    with pytest.raises(ValueError, match=message):
        client.submit(SPEC, model=Net(), **own)
