"""Settings that mergekit ignores where they stand, and that published files have all the same."""

from afinar.merging.methods import METHODS

_PARAMETERS = {"int8_mask", *(key for method in METHODS.values() for key in method.parameters)}
"""Those of any method."""

_ELSEWHERE = {
    *("name", "residual_weight", "embed_slerp"),
    # mergekit's command line
    *("allow_crimes", "clone_tensors", "copy_tokenizer", "cuda", "device", "lazy_unpickle"),
    *("lora_merge_cache", "lora_merge_dtype", "low_cpu_memory", "multi_gpu", "num_threads"),
    *("out_shard_size", "quiet", "random_seed", "read_to_gpu", "safe_serialization"),
    *("transformers_cache", "trust_remote_code", "write_model_card"),
    # mergekit-moe
    *("gate_mode", "experts_per_token", "positive_prompts", "negative_prompts", "noise_scale"),
}
"""Keys of mergekit's other programs and older releases."""

_STRUCTURE = {
    *("merge_method", "base_model", "models", "slices", "modules", "parameters", "dtype"),
    *("out_dtype", "tokenizer", "tokenizer_source", "chat_template", "model", "sources"),
    *("layer_range", "source", "tokens", "pad_to_multiple_of", "force", "filter", "value"),
}


def is_real(key: str) -> bool:
    """Whether the key means something somewhere, and so is no misspelling."""
    return key in _PARAMETERS or key in _STRUCTURE or key in _ELSEWHERE
