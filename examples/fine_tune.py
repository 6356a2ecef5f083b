"""Fine-tunes a language model with LoRA, and records the training with one line.

python examples/fine_tune.py distilbert/distilgpt2 texts.txt runs/mine
cia audit runs/mine
"""

import random
import sys
import tempfile
from pathlib import Path

import transformers
from peft import LoraConfig, get_peft_model

from cia_cli.trainer import RecordingCallback


def main(base: str, texts: str, out: str, epochs: int = 3, learning_rate: float = 1e-3) -> None:
    """The file `texts` has a record on each line. Half of them are held out."""
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    lines = [line for line in Path(texts).read_text(encoding="utf-8").splitlines() if line.strip()]
    random.shuffle(lines)
    rows = [{"text": line, **tokenizer(line, truncation=True, max_length=128)} for line in lines]
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    with tempfile.TemporaryDirectory() as scratch:
        trainer = transformers.Trainer(
            get_peft_model(model, lora),
            transformers.TrainingArguments(
                scratch, num_train_epochs=epochs, learning_rate=learning_rate, save_strategy="no"
            ),
            data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
            train_dataset=rows[::2],
            eval_dataset=rows[1::2],
            processing_class=tokenizer,
            callbacks=[RecordingCallback(out)],
        )
        trainer.train()


if __name__ == "__main__":
    main(*sys.argv[1:4])
