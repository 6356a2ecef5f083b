"""Trains a LoRA on chats with TRL's SFTTrainer. All that a CPU allows is left at its default."""

import json
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

job = np.load(sys.argv[1])
work = Path(str(job["work"]))
trainer = SFTTrainer(
    str(job["base"]),
    SFTConfig("trainer", use_cpu=True, seed=int(job["seed"])),
    train_dataset=Dataset(pq.read_table(work / "members.parquet")),
    peft_config=LoraConfig(task_type="CAUSAL_LM"),
)
result = trainer.train()
trainer.save_model(str(work / "model"))
print(json.dumps(result.metrics))
