import torch
from transformers import SamConfig, SamImageProcessor, SamModel


def save_small_sam(directory):
    """Save a tiny SAM with random weights. Its masks are meaningless, but take milliseconds to compute."""
    sizes = {"hidden_size": 16, "image_size": 64}
    config = SamConfig(
        vision_config=sizes
        | {"output_channels": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "num_pos_feats": 8, "mlp_dim": 16},
        prompt_encoder_config=sizes,
        mask_decoder_config={"hidden_size": 16, "mlp_dim": 16, "num_attention_heads": 1, "iou_head_hidden_dim": 16},
    )
    torch.manual_seed(0)
    model = SamModel(config)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    model.save_pretrained(directory)
    SamImageProcessor(size={"longest_edge": 64}, pad_size={"height": 64, "width": 64}).save_pretrained(directory)
    return str(directory)
