"""The probe's metrics and its linear baseline."""

import torch
import torch.nn.functional as F
from torch import Tensor

from headsweep.toolkit import Rows, mean
from headsweep_trainers import calibration

L2_PENALTIES = (1e-1, 1e-2, 1e-3, 1e-4)
MAX_ITERATIONS = 60


def measure_outputs(outputs: Tensor, targets: Tensor, target_scale: list[float] | None) -> Rows:
    """Return per-example metric values. `target_scale` is the (mean, std) of a regression's original targets."""
    if target_scale:
        error = outputs[:, 0] - targets
        return {"dev_loss": error.square(), "dev_mae": error.abs() * target_scale[1]}
    log_p = outputs.log_softmax(1)
    max_log_p, predicted = log_p.max(1)
    return {"dev_loss": -log_p.gather(1, targets[:, None])[:, 0], "confidence": max_log_p.exp(), "predicted": predicted}


def summarise_rows(rows: Rows, targets: Tensor) -> dict[str, float]:
    loss = mean(rows["dev_loss"])
    if "dev_mae" in rows:
        return {
            "dev_mae": mean(rows["dev_mae"]),
            "dev_r2": float(1 - loss / targets.var(correction=0)),
            "dev_loss": loss,
        }
    predicted, class_count = rows["predicted"], int(max(rows["predicted"].max(), targets.max())) + 1
    is_correct = predicted == targets
    true_positives = targets[is_correct].bincount(minlength=class_count)
    occurrences = torch.cat([targets, predicted]).bincount(minlength=class_count)
    return {
        "dev_accuracy": mean(is_correct),
        "dev_macro_f1": mean((2 * true_positives / occurrences)[occurrences > 0]),
        "dev_loss": loss,
        "dev_ece": float(calibration.compute_ece(calibration.compute_calibration_sums(rows["confidence"], is_correct))),
    }


def fit_linear_model(x: Tensor, y: Tensor, class_count: int) -> Tensor:
    """Fit a logistic regression, or a ridge regression if `class_count` is 0.

    Return weights of shape (width + 1, outputs), whose last row is the bias.
    `x` must be standardised and shuffled. The L2 penalty is selected on the first 10% of its rows.
    """
    x, validation_size = F.pad(x, (0, 1), value=1), -(-len(x) // 10)
    weights, best = x.new_zeros(x.shape[1], class_count or 1), (float("inf"), L2_PENALTIES[0], None)
    for penalty in L2_PENALTIES if len(x) > validation_size else ():
        weights = _fit_weights(x[validation_size:], y[validation_size:], penalty, weights)
        if (loss := float(_compute_loss(x[:validation_size] @ weights, y[:validation_size]))) >= best[0]:
            break
        best = loss, penalty, weights  # type: ignore[assignment]
    return _fit_weights(x, y, best[1], weights if best[2] is None else best[2])


def _compute_loss(outputs: Tensor, y: Tensor) -> Tensor:
    return F.mse_loss(outputs[:, 0], y) if y.is_floating_point() else F.cross_entropy(outputs, y)


@torch.enable_grad()
def _fit_weights(x: Tensor, y: Tensor, penalty: float, initial_weights: Tensor) -> Tensor:
    weights = initial_weights.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([weights], max_iter=MAX_ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

    def evaluate_loss() -> Tensor:
        optimizer.zero_grad()
        loss = _compute_loss(x @ weights, y) + penalty / 2 * weights[:-1].square().sum()
        loss.backward()
        return loss

    optimizer.step(evaluate_loss)
    return weights.detach()
