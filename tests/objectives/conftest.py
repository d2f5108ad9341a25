import peft
import pytest
import torch
import transformers


@pytest.fixture(scope="session")
def adapter(base, tmp_path_factory):
    """One that PEFT made, and whose B is not zero."""
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=3,
        lora_alpha=5,
        target_modules="all-linear",
        init_lora_weights=False,
        task_type="CAUSAL_LM",
    )
    made = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    made.save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
    return folder
