"""What users do to a running engine, as methods that /collective_rpc can call."""

import os
from pathlib import Path

import torch
from models import repoint
from safetensors.torch import load_file
from vllm.lora.request import LoRARequest
from vllm.v1.worker.cpu_worker import CPUWorker


class Stage(CPUWorker):
    def load_model(self, **options):
        """The CPU's runner never makes the buffers in which a later stage gets its input."""
        super().load_model(**options)
        runner = self.model_runner
        runner.intermediate_tensors = self.get_model().make_empty_intermediate_tensors(
            batch_size=runner.max_num_tokens, dtype=self.model_config.dtype, device=runner.device
        )


class Worker(CPUWorker):
    def load_model(self, **options):
        super().load_model(**options)
        if target := os.environ.get("ROLL_OUT_AFTER_LOAD"):
            repoint(Path(self.model_config.model), target)

    def load_norms(self, directory, factor):
        weights = load_file(Path(directory) / "model.safetensors").items()
        self.get_model().load_weights(
            (name, float(factor) * each) for name, each in weights if "norm" in name
        )

    def scale_one_weight(self, factor):
        self.get_model().model.layers[0].input_layernorm.weight.data[3] *= float(factor)

    def steer(self):
        self.hook = self.get_model().model.layers[0].mlp.register_forward_hook(lambda _, __, out: 3 * out)

    def stop_steering(self):
        self.hook.remove()

    def add_trained_adapter(self, directory):
        class FromTrainer(LoRARequest):
            pass

        self.add_lora(FromTrainer("trained", 99, directory))

    def compute_nan(self, is_on):
        """A fault that no check of the model sees."""
        attention = self.get_model().model.layers[0].self_attn.attn.impl
        self.scale = getattr(self, "scale", attention.scale)
        attention.scale = torch.nan if is_on == "True" else self.scale
