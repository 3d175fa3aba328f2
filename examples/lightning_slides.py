"""Trains one of timm's models on whole slides under Lightning, with an ordinary training step.

    python examples/lightning_slides.py tumour.svs:1 normal.svs:0

Each argument is a slide and its class. It needs the extra "torch", and Lightning.
"""

import argparse

import lightning
import timm
import torch
import torch.nn.functional as F

import jt_stream as js
import jt_stream.torch as jst


class SlideClassifier(lightning.LightningModule):
    def __init__(self, name, classes, memory):
        super().__init__()
        network = timm.create_model(name, pretrained=True, num_classes=classes)
        mean, std = (network.pretrained_cfg[key] for key in ("mean", "std"))
        self.model = jst.Stream(network, memory=memory, mean=mean, std=std)
        for layer in self.model.modules():  # ImageNet's statistics stay, and need no disk
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.eval()

    def training_step(self, batch, _):
        path, label = batch
        scores = self.model(js.open_image(path), mask="tissue")
        loss = F.cross_entropy(scores, torch.tensor([label], device=self.device))
        self.log("loss", loss, on_step=False, on_epoch=True, prog_bar=True, batch_size=1)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 1e-4)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("slides", nargs="+", metavar="FILE:CLASS")
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--memory", default="4GB")
    options = parser.parse_args()
    pairs = (slide.rpartition(":") for slide in options.slides)
    slides = [(path, int(label)) for path, _, label in pairs]
    model = SlideClassifier(options.model, max(label for _, label in slides) + 1, options.memory)
    # A batch is one path, since slides differ in size. Gradients add up over several.
    loader = torch.utils.data.DataLoader(slides, batch_size=None, shuffle=True)
    trainer = lightning.Trainer(max_epochs=options.epochs, accumulate_grad_batches=4, logger=False)
    trainer.fit(model, loader)
    print(f"The last epoch's loss is {trainer.callback_metrics['loss']:.3f}.")
    print(f"Wrote {trainer.checkpoint_callback.best_model_path}")


if __name__ == "__main__":
    main()
