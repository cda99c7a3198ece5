"""`Trainer` checkpoints that format version 1 wrote resume to the adapter that they led to then."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import Trainer

from optlinear import LoRAConfig, PVeRAConfig
from tests.support import ROOT, close, load, trainable, training_arguments

STORED = ROOT / "tests/fixtures/v1_trainer"
CONFIGS = {
    "lora": LoRAConfig(2, 4, target_mods=["q_proj", "experts"], modules_to_save=["norm"]),
    "pvera": PVeRAConfig(r=4, target_mods=["v_proj"], kl_weight=0.1),
}


def trainer_for(kind, output, **changes):
    torch.manual_seed(0)
    model = load(STORED.parent / "v1/base", CONFIGS[kind])
    data = [{"input_ids": [3 + i, 9, 4, 7 + i], "labels": [3 + i, 9, 4, 7 + i]} for i in range(8)]
    arguments = training_arguments(output, max_steps=4, adam_epsilon=1e-3, **changes)
    return Trainer(model, arguments, train_dataset=data)


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_checkpoint_of_version_1_resumes(kind, tmp_path):
    trainer = trainer_for(kind, tmp_path)
    trainer.train(resume_from_checkpoint=str(STORED / kind))
    close(trainable(trainer.model), load_file(STORED / f"{kind}-finished.safetensors"), 1e-4)
