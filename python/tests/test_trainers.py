"""The usual trainers follow stock PEFT on a packed model, also when they are resumed."""

import pytest
import torch
import transformers
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from test_transformers import assert_near, tiny, tokenizer
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

import moekit

WORDS = torch.randint(3, 64, (16, 12), generator=torch.Generator().manual_seed(0)).tolist()
ARGUMENTS = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "gradient_checkpointing": True,
    "optim": "sgd",
    "learning_rate": 0.1,
    "max_steps": 4,
    "save_steps": 2,
    "use_cpu": True,
    "bf16": False,
    "report_to": [],
    "disable_tqdm": True,
}


def text(ids):
    return "".join(f"w{i} " for i in ids)


def lora():
    torch.manual_seed(1)
    return LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")


def plain(model, folder):
    data = Dataset.from_list([{"input_ids": ids, "labels": ids} for ids in WORDS])
    arguments = transformers.TrainingArguments(folder, **ARGUMENTS)
    return transformers.Trainer(get_peft_model(model, lora()), arguments, train_dataset=data)


def sft(model, folder):
    data = Dataset.from_list([{"text": text(ids)} for ids in WORDS])
    options = {"train_dataset": data, "processing_class": tokenizer(), "peft_config": lora()}
    return SFTTrainer(model, SFTConfig(folder, **ARGUMENTS), **options)


def dpo(model, folder):
    rows = [{"prompt": text(w[:4]), "chosen": text(w[4:8]), "rejected": text(w[8:])} for w in WORDS]
    options = {"train_dataset": Dataset.from_list(rows), "processing_class": tokenizer()}
    return DPOTrainer(model, args=DPOConfig(folder, **ARGUMENTS), peft_config=lora(), **options)


@pytest.mark.parametrize("trainer_of", [plain, sft, dpo])
def test_training_and_resuming_follow_stock(trainer_of, tmp_path):
    balanced = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    tiny("qwen3_moe", **balanced).save_pretrained(tmp_path / "base")

    def train(load, name, checkpoint=None):
        trainer = trainer_of(load(tmp_path / "base"), str(tmp_path / name))
        trainer.train(checkpoint)
        return {k: v.detach() for k, v in trainer.model.named_parameters() if "lora_B" in k}

    expected = train(transformers.AutoModelForCausalLM.from_pretrained, "stock")
    assert all(values.any() for values in expected.values())
    assert any("experts" in name for name in expected)
    found = train(moekit.load_model, "ours")
    assert_near(found, expected, 1e-3)
    assert_near(
        train(moekit.load_model, "resumed", str(tmp_path / "ours/checkpoint-2")), found, 1e-5
    )
