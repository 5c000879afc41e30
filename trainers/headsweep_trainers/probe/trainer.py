"""The probe trainer."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from headsweep import InputError, Metric, Split, Trainer
from headsweep.toolkit import Checkpoint, Exportable, Measures, Picture, RawInputs, Rows, Signature
from headsweep_trainers.arrays import compute_mean_and_std
from headsweep_trainers.probe import error_plots, example, scores, targets
from headsweep_trainers.probe.examples import Examples, read_examples
from headsweep_trainers.probe.features import Features, get_backbone_settings
from headsweep_trainers.probe.head import Head
from headsweep_trainers.probe.hub import find_revision
from headsweep_trainers.probe.images import find_pixel_range
from headsweep_trainers.probe.predictor import Probe
from headsweep_trainers.probe.prepared_data import PreparedData
from headsweep_trainers.probe.settings import Data, Params
from headsweep_trainers.probe.splitting import split_examples

Batch = dict[str, Tensor]
WEIGHT_POWERS = {"none": 0, "sqrt": 0.5, "balanced": 1}
METRICS_BY_GOAL: dict[Any, list[str]] = {
    "maximize": ["dev_accuracy", "dev_macro_f1", "dev_r2"],
    "minimize": ["dev_mae", "dev_loss", "dev_ece"],
}
LINEAR_BASELINE_SUFFIX = "_linear"
# On a small dev split, accuracy is too noisy to rank trials: one or two predictions can change the best trial.
MIN_DEV_EXAMPLES_FOR_ACCURACY = 1000


class ProbeTrainer(Trainer):
    Params = Params
    Data = Data
    metrics = {
        name: Metric(goal, baselines={"linear": "a linear model on the default features"})
        for goal, names in METRICS_BY_GOAL.items()
        for name in names
    }
    default_metric = "dev_accuracy"
    usage = (
        "from headsweep_trainers.probe import load_probe\n\n"
        'probe = load_probe("{path}")\n'
        "outputs = probe.predict(inputs)  # texts, images' paths or rows of numbers; probe.classes names the columns"
    )
    dev_batch_size = 1024
    classes: list[str] | None
    target_scale: list[float] | None
    """The mean and standard deviation of the regression targets."""
    columns: list[str]
    kind: str
    get_prepared_data: Callable[[], PreparedData]
    """`get_prepared_data` is cached, so that all trials' copies of this trainer share one `PreparedData`."""

    def split(self) -> Split:
        is_new = not hasattr(self, "classes")  # A trainer restored from a checkpoint already has `classes`.
        examples, label_case = self._read_examples(), self.data.label_case if self.data.rules > 1 else "merge"
        if is_new and examples.kind == "image" and self.data.rules > 1 and not self.data.pixel_range:
            self.data = self.data.model_copy(update={"pixel_range": find_pixel_range(examples.inputs)})
        examples = replace(examples, pixel_range=self.data.pixel_range)
        self.keep(classes=targets.find_classes(examples, self.data.task, label_case) if is_new else None)
        values = targets.encode_targets(examples, self.classes)
        indices = split_examples(examples, values.numpy(), self.classes, self.data)
        self.keep(target_scale=None if self.classes else list(map(float, compute_mean_and_std(values[indices.train]))))
        self._prepare_data(examples, values, indices.train)
        if is_new:
            self.get_prepared_data().fit_baseline()
        if not self.classes:
            self.default_metric = "dev_mae"
        elif len(indices.dev) * (self.data.folds or 1) < MIN_DEV_EXAMPLES_FOR_ACCURACY:
            self.default_metric = "dev_loss"
        train, dev, test = map(self.get_prepared_data().build_dataset, (indices.train, indices.dev, indices.test))
        self._get_dev_indices = cache(lambda: torch.from_numpy(indices.dev))
        return Split(train, dev, indices.dev_groups, examples.files, test if len(test) else None, indices.notes)

    def examples(self, split: str) -> Any:
        """Return the examples of `split`. For "all" or a predefined "test", no train/dev split is computed."""
        examples = self._read_examples()
        rows = np.arange(len(examples.inputs))
        if split == "test" and examples.split_labels is not None and "test" in examples.split_labels:
            rows = rows[examples.split_labels == "test"]
        elif split != "all":
            return super().examples(split)
        self._prepare_data(examples, targets.encode_targets(examples, self.classes), rows)
        return self.get_prepared_data().build_dataset(rows)

    def describe(self, params: Any) -> dict[str, Any]:
        if not self.classes and (params.class_weight != "none" or params.label_smoothing):
            raise InputError(
                "parameters: class_weight and label_smoothing require classification, but the task is regression."
            )
        return {"features": list(self._get_output_names(params)), "classes": len(self.classes or ())}

    def model(self, params: Any) -> Head:
        prepared, head = self.get_prepared_data(), Head(**self._get_head_arguments(params), dropout=params.dropout)
        head.mean, head.std = (tensor.clone() for tensor in prepared.get_mean_and_std(self._get_output_names(params)))
        if prepared.class_sizes is not None:
            # `class_weight` and `smoothing` are buffers, so that trials with different values can be stacked.
            weights = prepared.class_sizes.float() ** -WEIGHT_POWERS[params.class_weight]
            head.register_buffer("class_weight", weights / weights.mean(), persistent=False)
            head.register_buffer("smoothing", torch.tensor(params.label_smoothing), persistent=False)
        return head

    def prepare(self, batch: Any, pack: Sequence[Any], training: bool) -> Batch:
        (rows, values), prepared = batch, self.get_prepared_data()
        required_outputs = {self._get_output_names(params) for params in pack}
        batch = {
            "+".join(outputs): prepared.features.gather_rows(outputs, rows).to(rows.device)
            for outputs in required_outputs
        }
        if not training and (linear := prepared.predict_baseline(rows)) is not None:
            measures = scores.measure_outputs(linear.to(rows.device), values, self.target_scale)
            batch |= {name + LINEAR_BASELINE_SUFFIX: column for name, column in measures.items()}
        return batch | {"target": values}

    def loss(self, model: Any, batch: Batch, params: Any) -> tuple[Tensor, Any]:
        """Return the loss of `F.cross_entropy` with `weight` and `label_smoothing`, or the squared error."""
        outputs, values = self._run_head(model, batch, params), batch["target"]
        if not self.classes:
            return (outputs[:, 0] - values).square().sum(), len(values)
        weighted = -outputs.log_softmax(1) * model.class_weight
        total = torch.lerp(weighted.gather(1, values[:, None]).sum(), weighted.mean(1).sum(), model.smoothing)
        return total, model.class_weight[values].sum()

    def measure(self, model: Head, batch: Batch, params: Any) -> Measures:
        measures = scores.measure_outputs(self._run_head(model, batch, params), batch["target"], self.target_scale)
        return {
            **measures,
            **{name: x for name, x in batch.items() if name.endswith(LINEAR_BASELINE_SUFFIX) or name == "target"},
        }

    def summarise(self, rows: Rows, params: Any) -> dict[str, float]:
        linear = {
            name.removesuffix(LINEAR_BASELINE_SUFFIX): values
            for name, values in rows.items()
            if name.endswith(LINEAR_BASELINE_SUFFIX)
        }
        baseline = scores.summarise_rows(linear, rows["target"]) if linear else {}
        baseline_scores = {name + LINEAR_BASELINE_SUFFIX: value for name, value in baseline.items()}
        return scores.summarise_rows(rows, rows["target"]) | baseline_scores

    def checkpoint(self, model: Head, params: Any) -> Checkpoint:
        return {
            "head": model.state_dict(),
            "arguments": self._get_head_arguments(params),
            "outputs": list(self._get_output_names(params)),
            "classes": self.classes,
            "columns": self.columns,
            "target_scale": self.target_scale,
            "backbone": get_backbone_settings(self.data, self.kind) if self.data.backbone else None,
        }

    def restore(self, checkpoint: Checkpoint, params: Any) -> Head:
        expected_width, actual_width = checkpoint["arguments"]["width"], self._get_head_arguments(params)["width"]
        if expected_width != actual_width:
            raise InputError(f"The head expects {expected_width} features, but {self.data.path} has {actual_width}.")
        head = Head(**checkpoint["arguments"])
        head.load_state_dict(checkpoint["head"])
        return head

    def pictures(self, model: Head, batch: Batch, params: Any) -> list[Picture]:
        prepared, rows = self.get_prepared_data(), self._get_dev_indices()
        output_names = self._get_output_names(params)
        outputs = torch.cat([model(prepared.features.gather_rows(output_names, chunk)) for chunk in rows.split(1024)])
        values = prepared.targets[rows]
        if self.classes:
            measures = scores.measure_outputs(outputs, values, None)
            return error_plots.plot_classification_errors(measures, values, rows, prepared.examples, self.classes)
        mean, std = self.target_scale or (0, 1)
        return error_plots.plot_regression_errors(
            outputs[:, 0] * std + mean, values * std + mean, rows, prepared.examples
        )

    def raw_inputs(self, params: Any) -> RawInputs | None:
        if self.kind == "numbers" and self.data.path.lower().endswith(".npy"):
            return None
        examples = self._read_examples(has_labels=False)
        return RawInputs(examples.inputs, examples.display_columns)

    def prediction_columns(self, outputs: np.ndarray) -> dict[str, Any]:
        if not self.classes:
            return {"prediction": outputs}
        return {
            "prediction": [self.classes[class_index] for class_index in outputs.argmax(1)],
            "probability": outputs.max(1),
        }

    @classmethod
    def predictor(cls, checkpoint: Checkpoint) -> Callable[[Any], Tensor]:
        # Rebuild the backbone settings from `data`, because `predict --set` may override `data.backbone`.
        if stored_backbone := checkpoint["backbone"]:
            data = Data(**dict(Data.inherited) | checkpoint["headsweep"]["data"])
            checkpoint = checkpoint | {"backbone": get_backbone_settings(data, stored_backbone["kind"])}
        probe = Probe(checkpoint).to("cuda" if torch.cuda.is_available() else "cpu")
        return lambda inputs: probe.predict(inputs).cpu()

    @classmethod
    def exportable(cls, checkpoint: Checkpoint) -> Exportable:
        probe = Probe(checkpoint)
        if probe.backbone is None:
            return Exportable(probe, {"input": torch.zeros(2, len(probe.head.mean))})
        if probe.backbone.kind == "text":
            return Exportable(probe, probe.backbone.read(["a text", "and a longer one than that"]), (1,))
        return Exportable(probe, probe.backbone.read([Image.new("RGB", (64, 64))] * 2))

    @classmethod
    def signature(cls, checkpoint: Checkpoint) -> Signature:
        width, classes = checkpoint["arguments"]["width"], checkpoint["classes"]
        output = np.zeros((1, len(classes)) if classes else 1, np.float32)
        columns = tuple(cls.from_checkpoint(checkpoint)[0].columns)
        if checkpoint["backbone"]:
            return Signature(np.array([""]), output, ("pandas", "pillow", "transformers"), columns)
        names = columns if len(columns) == width else ()  # The counts differ if a column holds vectors.
        return Signature(np.zeros((1, width), np.float32), output, ("pandas", "pillow"), names)

    def _read_examples(self, has_labels: bool = True) -> Examples:
        data = self.data.model_copy(update={"inputs": self.data.inputs or getattr(self, "columns", None) or None})
        if data.path == "example":
            data, self.terms = data.model_copy(update={"path": example.build_example(data.backbone)}), example.TERMS
        examples = read_examples(data, has_labels)
        self.keep(columns=examples.input_columns, kind=examples.kind)
        if examples.kind != self.kind:
            raise InputError(f"The head was trained on {self.kind} inputs, but {data.path} has {examples.kind} inputs.")
        if data.backbone and has_labels:
            self.data = self.data.model_copy(update={"revision": find_revision(data.backbone, data.revision)})
        return examples

    def _prepare_data(self, examples: Examples, values: Tensor, train_indices: np.ndarray) -> None:
        if self.target_scale:
            values = ((values - self.target_scale[0]) / self.target_scale[1]).float()
        features, class_count = Features(self, examples), len(self.classes or ())
        self.get_prepared_data = cache(partial(PreparedData, examples, features, values, train_indices, class_count))

    def _get_output_names(self, params: Any) -> tuple[str, ...]:
        return self.get_prepared_data().get_output_names(params.layer, params.pooling)

    def _run_head(self, model: Head, batch: Batch, params: Any) -> Tensor:
        return model(batch["+".join(self._get_output_names(params))])

    def _get_head_arguments(self, params: Any) -> dict[str, Any]:
        width = sum(self.get_prepared_data().features.widths[name] for name in self._get_output_names(params))
        return {"width": width, "widths": params.widths, "outputs": len(self.classes or [0])}
