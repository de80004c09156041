"""Two steps through the client's one call are float64 PyTorch's, for models with their own inputs and loss."""

import copy

import pytest
import torch
from custom_models import CASES, SAMPLES, clip, distilgpt2, mae, minilm, t5

BATCH, STEPS, RATE = 4, 2, 0.01
SPEC = {
    "batch": BATCH,
    "epochs": 1,
    "data": {"shuffle": False},
    "optimizer": {"name": "sgd", "lr": RATE, "momentum": 0.9},
    "schedule": {"name": "constant", "warmup_epochs": 0},
}
# Of a tensor's update. Rounding the tensor itself to float32 comes on top, once for each step.
TOLERANCE, ROUNDING = 1e-3, STEPS * 2**-24


def batches_of(case):
    """The last one is short."""
    data = {name: field.double() if field.is_floating_point() else field for name, field in case.data.items()}
    return [{name: field[at : at + BATCH] for name, field in data.items()} for at in range(0, SAMPLES, BATCH)]


def trained_by_pytorch(case):
    module = copy.deepcopy(case.module).double()
    optimizer, losses = torch.optim.SGD(module.parameters(), RATE, momentum=0.9), []
    for batch in batches_of(case)[:STEPS]:
        optimizer.zero_grad()
        (loss := case.reference(module, batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    with torch.no_grad():
        sums = [case.reference(module.eval(), batch) * len(next(iter(batch.values()))) for batch in batches_of(case)]
    return module.state_dict(), losses, sum(sums).item() / SAMPLES


def sizes():
    for make in CASES:
        yield pytest.param(make, True, id=f"tiny {make.__name__}", marks=[] if make is distilgpt2 else pytest.mark.full)
        yield pytest.param(make, False, id=make.__name__, marks=[pytest.mark.full, pytest.mark.slow])
    for make in (t5, clip):
        yield pytest.param(make, True, id=f"tiny {make.__name__}", marks=pytest.mark.full)


@pytest.mark.parametrize(("make", "is_tiny"), list(sizes()))
def test_two_steps_and_a_validation_are_pytorchs(client, make, is_tiny):
    torch.manual_seed(0)
    case = make(is_tiny)
    start = {name: tensor.double() for name, tensor in copy.deepcopy(case.module.state_dict()).items()}
    expected, losses, validation_loss = trained_by_pytorch(case)
    job = client.run(SPEC, model=case.module, loss=case.loss, data=case.data, validation_data=case.data, progress=False)
    assert job.spec["task"] == "custom"
    assert [step.loss for step in client.history(job).steps] == pytest.approx(losses, rel=1e-4)
    assert job.validation.loss == pytest.approx(validation_loss, rel=1e-4)

    found = client.load_into(job, case.module).state_dict()
    client.delete(job)
    updates = {name: (expected[name] - start[name]).norm() for name in start}
    # A key's bias changes no softmax, so its gradient is the rounding of the others'.
    floor = 1e-4 * max(updates[name] for name, _ in case.module.named_parameters())
    errors = {}
    for name, update in updates.items():
        error = (found[name].double() - expected[name]).norm() - ROUNDING * start[name].norm()
        errors[name] = (error / (update + floor)).item()
    for name, weight in case.module.named_parameters():
        assert weight.requires_grad or torch.equal(found[name].double(), start[name]), name
    worst = max(errors, key=errors.get)
    print(f"{worst}: {errors[worst]:.1e} of its update")
    assert errors[worst] < TOLERANCE, worst


@pytest.mark.full
@pytest.mark.parametrize("make", [minilm, distilgpt2, mae])
def test_chance_acts_anew_in_each_step(client, make):
    torch.manual_seed(0)
    case = make(is_tiny=True, dropout=0 if make is mae else 0.1)
    data = {name: field for name, field in case.data.items() if name != "noise"}
    spec = SPEC | {"batch": SAMPLES, "epochs": 3, "optimizer": {"name": "sgd", "lr": 0}}
    job = client.run(spec, model=case.module.eval(), data=data, validation_data=data, progress=False)
    history = client.history(job)
    assert len({step.loss for step in history.steps}) == 3
    (validated,) = {validation.loss for validation in history.validations}
    if make is not mae:
        assert validated == pytest.approx(case.reference(case.module, data).item(), rel=1e-5)
