"""Train a tiny model through one library, and print the losses and a layer's dtypes as JSON.

    python -m ampshim run -m tests.clients.drivers LIBRARY LEVEL

The libraries look for apex as they are imported, so each run has a process of its own.
"""

import json
import sys
import tempfile

import torch
from torch import nn

GPU = torch.cuda.is_available()


def toy():
    inputs = torch.randn(32, 8)
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2)), (inputs, (inputs[:, 0] > 0).long())


def fit_with_trainer(model, rows, level, **options):
    """`level` None is plain fp32. Returns the Trainer."""
    from transformers import Trainer, TrainingArguments

    if level is not None:
        options.update(fp16=True, half_precision_backend="apex", fp16_opt_level=level)
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "logging_steps": 1}
        trainer = Trainer(model, TrainingArguments(folder, use_cpu=not GPU, **quiet, **options), train_dataset=rows)
        assert trainer.use_apex == (level is not None)
        trainer.train()
    return trainer


def transformers(level, watch):
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    model = BertForSequenceClassification(
        BertConfig(20, **sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    )
    watch(model.classifier)
    rows = [{"input_ids": torch.tensor([1 + index % 2, 3 + index, 4]), "labels": index % 2} for index in range(16)]
    options = {"max_steps": 30, "gradient_accumulation_steps": 2, "learning_rate": 1e-2, "adam_epsilon": 1e-4}
    history = fit_with_trainer(model, rows, level, **options).state.log_history
    return [entry["loss"] for entry in history if "loss" in entry]


def ignite(level, watch):
    from apex import amp
    from ignite.engine import Events, create_supervised_trainer

    (model, batch), losses, device = toy(), [], "cuda" if GPU else "cpu"
    watch(model.to(device)[0])
    model, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters(), 0.2, 0.9), opt_level=level)
    options = {"device": device, "amp_mode": "apex", "gradient_accumulation_steps": 2}
    trainer = create_supervised_trainer(model, optimizer, nn.CrossEntropyLoss(), **options)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda engine: losses.append(engine.state.output))
    trainer.run([batch] * 60)
    return losses


def lightning(level, watch):
    import pytorch_lightning as pl

    (net, batch), losses = toy(), []
    watch(net[0])

    class Module(pl.LightningModule):
        def forward(self, inputs):
            return self.net(inputs)

        def training_step(self, batch, index):
            loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
            losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.2, 0.9)

    module, plugin = Module(), pl.plugins.ApexMixedPrecisionPlugin(amp_level=level)
    module.net = net
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = pl.Trainer(accelerator="auto", devices=1, plugins=[plugin], max_epochs=1, gradient_clip_val=1.0, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader([batch] * 30, batch_size=None))
    assert "loss_scaler0" in plugin.state_dict()
    return losses


if __name__ == "__main__":
    torch.manual_seed(0)
    dtypes = set()

    def watch(layer):
        layer.register_forward_hook(lambda module, args, output: dtypes.add(str(output.dtype)))

    losses = {"transformers": transformers, "ignite": ignite, "lightning": lightning}[sys.argv[1]](sys.argv[2], watch)
    print(json.dumps({"losses": losses, "dtypes": sorted(dtypes)}))
