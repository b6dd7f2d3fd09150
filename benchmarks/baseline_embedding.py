"""The baseline of `petreid embed`, a timm loop: ``python benchmarks/baseline_embedding.py NAME SIZE DIRECTORY``."""

import sys

import timm
import torch
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from petreid.config.hardware import detect_hardware

if __name__ == "__main__":
    name, size, directory = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(detect_hardware().precision)
    network = timm.create_model(
        name, pretrained=True, num_classes=0, img_size=size, pretrained_cfg_overlay={"custom_load": False}
    )
    network.to(device).eval()
    transforms = [v2.Resize((size, size)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    normalize = v2.Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
    loader = torch.utils.data.DataLoader(
        ImageFolder(directory, v2.Compose([*transforms, normalize])), 32, num_workers=1
    )
    with torch.inference_mode(), torch.autocast(device, dtype, enabled=dtype is not None):
        torch.cat([network(images.to(device)).cpu() for images, _ in loader])
