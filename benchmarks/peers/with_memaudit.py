"""Scores texts under an adapter as memaudit scores real records: Min-K%++ against the base."""

import json
import sys
import time

import numpy as np
import torch
from memaudit.scorers import MinKPlusPlusScorer
from memaudit.scoring import extract_token_signals
from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer

job, began = np.load(sys.argv[1]), time.process_time()
folder, scorer, scores = str(job["model"]), MinKPlusPlusScorer(), []
model = AutoPeftModelForCausalLM.from_pretrained(folder).eval()
with torch.no_grad():
    for tokens in AutoTokenizer.from_pretrained(folder)(job["texts"].tolist()).input_ids:
        tuned = extract_token_signals(model, tokens)
        with model.disable_adapter():
            scores.append(float(scorer.score(tuned, extract_token_signals(model, tokens))))
print(json.dumps({"scores": scores, "seconds": time.process_time() - began}))
