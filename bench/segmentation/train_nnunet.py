"""Trains nnU-Net v2 on all of a preprocessed data set for a given time, in one process.

The network, batches, loss, optimiser and augmentation are nnU-Net's own. Its polynomial schedule runs by the clock
instead of by 1,000 epochs, and it spends no time on validation.
"""

import argparse
import os
import time

import torch
from nnunetv2.run.run_training import get_trainer_from_args

SCHEDULE_EXPONENT = 0.9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("configuration")
    parser.add_argument("seconds", type=float)
    arguments = parser.parse_args()

    torch.set_num_threads(len(os.sched_getaffinity(0)))
    trainer = get_trainer_from_args(arguments.dataset, arguments.configuration, "all", device=torch.device("cpu"))
    trainer.on_train_start()
    trainer.network.train()
    start, steps = time.monotonic(), 0
    while (done := (time.monotonic() - start) / arguments.seconds) < 1:
        for group in trainer.optimizer.param_groups:
            group["lr"] = trainer.initial_lr * (1 - done) ** SCHEDULE_EXPONENT
        trainer.train_step(next(trainer.dataloader_train))
        steps += 1
    trainer.current_epoch = 1
    trainer.on_train_end()
    print(steps, trainer.batch_size, "x".join(map(str, trainer.configuration_manager.patch_size)))


if __name__ == "__main__":
    main()
