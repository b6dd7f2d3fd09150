"""The dataset, model and metric of `baseline_sweep.py`, written from the paper and sharing no code with petreid."""

import math

import torch
from PIL import Image, ImageOps
from pytorch_metric_learning.distances import CosineSimilarity
from pytorch_metric_learning.evaluation import AccuracyCalculator, CustomKNN
from pytorch_metric_learning.losses import ArcFaceLoss
from torch import nn
from torch.nn.functional import affine_grid, grid_sample, normalize
from torchvision.transforms import v2


class PhotoDataset(torch.utils.data.Dataset):
    def __init__(self, rows, config, augment):
        self.paths, self.names = rows["path"].tolist(), rows["identity"].tolist()
        self.labels, self.size = rows["identity"].factorize()[0], config["image_size"]
        self.augment, self.crop, jitter = augment, config["augment.crop"], config["augment.jitter"]
        self.transform = v2.Compose([v2.RandomHorizontalFlip(), v2.ColorJitter(jitter, jitter, jitter)])

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        image = Image.open(self.paths[index])
        image.draft("RGB", (self.size, self.size))
        image = ImageOps.exif_transpose(image).convert("RGB")
        margin, offset = torch.rand(2) * self.crop * self.augment, torch.rand(2)
        box = torch.cat([margin * offset, 1 - margin * (1 - offset)]) * torch.tensor(image.size * 2)
        image = image.resize((self.size, self.size), Image.Resampling.BICUBIC, box.tolist())
        tensor = v2.functional.pil_to_tensor(self.transform(image) if self.augment else image)
        return tensor, self.labels[index], self.names[index]


class DualStream(nn.Module):
    def __init__(self, config, backbone, clip, classes):
        super().__init__()
        self.config, self.backbone, self.clip = config, backbone, clip
        backbone_dim, dim = backbone.num_features, config["neck.dim"]
        if clip is not None:
            self.projection = nn.Sequential(
                nn.Linear(clip.num_features, config["neck.clip_dim"]), nn.LayerNorm(config["neck.clip_dim"])
            )
        fused_dim = backbone_dim + (config["neck.clip_dim"] if clip is not None else 0)
        self.neck = nn.Sequential(
            nn.Linear(fused_dim, dim, bias=False), nn.BatchNorm1d(dim), nn.ReLU(), nn.Dropout(config["neck.dropout"])
        )
        self.arcface = ArcFaceLoss(classes, dim, margin=config["arcface.margin"], scale=config["arcface.scale"])
        nn.init.xavier_uniform_(self.arcface.weight)
        if config["dve.weight"]:
            self.descriptor = nn.Sequential(nn.Linear(backbone_dim, config["dve.dim"]), nn.LayerNorm(config["dve.dim"]))

    def train(self, mode=True):
        super().train(mode)
        self.backbone.eval()  # Disables its dropout and freezes its batch norm statistics.
        return self

    def enable_autocast(self, images):
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(self.config["precision"])
        return torch.autocast(images.device.type, dtype, enabled=dtype is not None)

    def forward(self, images, blocks=()):
        with self.enable_autocast(images):
            final, outputs = self.backbone.forward_intermediates(
                normalize_images(images, self.backbone), list(blocks) or 1
            )
            pooled = self.clip(normalize_images(images, self.clip)) if self.clip is not None else None
        if final.ndim == 4:
            features = final.float().mean((2, 3))
        else:
            token, patches = final[:, 0].float(), final[:, 1:].float()
            norms, indices = patches.norm(dim=-1).topk(self.config["parts.count"])
            parts = patches.take_along_dim(indices[..., None], 1)
            features = (token + (norms.softmax(1)[..., None] * parts).sum(1)) / 2
        if pooled is not None:
            features = torch.cat([self.projection(pooled.float()), features], 1)
        return self.neck(features), outputs[0]

    def compute_loss(self, images, labels):
        images, weight = images / 255, self.config["dve.weight"]
        embeddings, block = self(images, [self.config["dve.block"]] if weight else [])
        identity_loss = self.arcface(embeddings, labels)
        return identity_loss + weight * self.compute_dve_loss(images, block) if weight else identity_loss

    def compute_dve_loss(self, images, block):
        config = self.config
        u_angle, u_scale, u_x, u_y = 2 * torch.rand(4, len(images), device=images.device) - 1  # Uniform in [-1, 1).
        angle, scale = u_angle * math.radians(config["dve.rotation"]), 1 + u_scale * config["dve.scale"]
        cos, sin, shift = angle.cos(), angle.sin(), 2 * config["dve.shift"] * torch.stack([u_x, u_y], 1)[..., None]
        rotation = torch.stack([cos, -sin, sin, cos], 1).view(-1, 2, 2)
        transform, inverse = rotation * scale[:, None, None], rotation.mT / scale[:, None, None]
        grid = affine_grid(torch.cat([inverse, -inverse @ shift], 2), images.shape, align_corners=False)
        warped = normalize_images(grid_sample(images, grid, align_corners=False), self.backbone)
        with self.enable_autocast(images):
            (warped_block,) = self.backbone.forward_intermediates(
                warped, [config["dve.block"]], stop_early=True, intermediates_only=True
            )
        source, target = (
            normalize(self.descriptor(feature_map.float().flatten(2).mT), dim=-1)
            for feature_map in (block, warped_block)
        )
        identity = torch.eye(2, 3, device=block.device)[None]
        positions = affine_grid(identity, block[:1].shape, align_corners=False).view(-1, 2)
        expected = positions @ transform.mT + shift.mT
        errors = ((source @ target.mT / config["dve.temperature"]).softmax(-1) @ positions - expected).square().sum(-1)
        in_frame = expected.abs().amax(-1) <= 1
        return (errors * in_frame).sum() / in_frame.sum()

    @torch.inference_mode()
    def embed_dataset(self, loader, device):
        self.eval()
        batches = [(self(images.to(device) / 255)[0].cpu(), names) for images, _, names in loader]
        return torch.cat([rows for rows, _ in batches]), [name for _, names in batches for name in names]


def normalize_images(images, network):
    normalized = v2.functional.normalize(images, network.pretrained_cfg["mean"], network.pretrained_cfg["std"])
    return normalized.contiguous(memory_format=torch.channels_last)


def compute_map(query, gallery=None):
    """Return the mAP of (embeddings, names) pairs. Without a gallery, each query is ranked against the others."""
    codes = {name: code for code, name in enumerate({*query[1], *(gallery or query)[1]})}
    tensors = [
        tensor
        for rows, names in filter(None, (query, gallery))
        for tensor in (rows, torch.tensor([*map(codes.get, names)]))
    ]
    calculator = AccuracyCalculator(
        ("mean_average_precision",), knn_func=CustomKNN(CosineSimilarity()), device=torch.device("cpu")
    )
    return calculator.get_accuracy(*tensors, ref_includes_query=gallery is None)["mean_average_precision"]
