"""The text halves of the tiny models as GGUF files, with the same weights."""

import gguf
import torch

from tests.tools.tiny_models import PLAIN, SPECIAL, TOKENS

ARCHITECTURES = {
    "llama": "llama",
    "qwen2_5_vl_text": "qwen2vl",
    "qwen3_vl_text": "qwen3vl",
    "qwen3_5_text": "qwen35",
    "deepseek_v3": "deepseek2",
    "minimax_m2": "minimax-m2",
}
DEEPSEEK_SETTINGS = {"attention.kv_lora_rank": 32, "rope.dimension_count": 16}
DEEPSEEK_SETTINGS |= {
    "leading_dense_block_count": 1,
    "expert_weights_scale": 2.5,
    "expert_weights_norm": True,
}
HYBRID_SETTINGS = {"ssm.conv_kernel": 4, "ssm.inner_size": 64, "ssm.state_size": 32, "ssm.group_count": 2}
HYBRID_SETTINGS |= {"ssm.time_step_rank": 2, "attention.recurrent_layers": [True, False, False]}
EXPERT_SETTINGS = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 32}
EXPERT_SETTINGS |= {"expert_shared_count": 1, "expert_gating_func": 2}


def write(model, path, chat_template, architecture=None, **splitting):
    """`architecture="bailingmoe"` turns a MiniMax-M2 into Ling-lite's shape, which transformers lacks."""
    config = model.config.get_text_config()
    source = ARCHITECTURES[config.model_type]
    tensors = dict(_tensors(model, source, config.num_hidden_layers))
    if architecture == "bailingmoe":
        tensors = {k: v for k, v in tensors.items() if not any(s in k for s in ("q_norm", "k_norm", "probs"))}
        tensors |= {k.replace("_exps", "_shexp"): v[0] for k, v in tensors.items() if "_exps" in k}
    writer = gguf.GGUFWriter(path, architecture or source, **splitting)
    for key, value in _settings(model, config, source).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{architecture or source}.{key}", value, kind)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(TOKENS)
    writer.add_token_types([gguf.TokenType.NORMAL] * len(PLAIN) + [gguf.TokenType.CONTROL] * len(SPECIAL))
    writer.add_token_merges(["Ġ Ġ"])
    writer.add_eos_token_id(TOKENS.index("<|im_end|>"))
    writer.add_add_bos_token(False)
    if chat_template:
        writer.add_chat_template(chat_template)
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _settings(model, config, architecture):
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
    }
    if sections := config.rope_parameters.get("mrope_section"):
        settings["rope.dimension_sections"] = [*sections, 0]
    if architecture == "qwen3vl":
        settings["n_deepstack_layers"] = len(model.config.vision_config.deepstack_visual_indexes)
    if architecture == "deepseek2":
        settings["attention.q_lora_rank"] = config.q_lora_rank or 0
    more = {"deepseek2": EXPERT_SETTINGS | DEEPSEEK_SETTINGS, "minimax-m2": EXPERT_SETTINGS}
    return settings | (more | {"qwen35": HYBRID_SETTINGS}).get(architecture, {})


def _tensors(model, architecture, blocks):
    [key] = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    names = gguf.get_tensor_name_map(key, blocks)
    decoder = {f"model.{name}": tensor for name, tensor in model.get_decoder().state_dict().items()}
    for name, tensor in (decoder | {"lm_head.weight": model.lm_head.weight.data}).items():
        block = f"blk.{name.split('.')[2]}" if ".layers." in name else None
        if name.endswith("experts.gate_up_proj"):
            yield from zip(
                (f"{block}.ffn_gate_exps.weight", f"{block}.ffn_up_exps.weight"),
                tensor.chunk(2, 1),
                strict=True,
            )
        elif name.endswith("experts.down_proj"):
            yield f"{block}.ffn_down_exps.weight", tensor
        elif name.endswith("e_score_correction_bias"):
            yield f"{block}.exp_probs_b.bias", tensor
        elif name.endswith("dt_bias"):
            yield f"{block}.ssm_dt.bias", tensor
        elif name.endswith("A_log"):
            yield f"{block}.ssm_a", -torch.exp(tensor)
        else:
            is_zero_centered = architecture == "qwen35" and "norm" in name and "linear_attn" not in name
            yield names.get_name(name, (".weight", ".bias")), tensor.squeeze() + is_zero_centered
