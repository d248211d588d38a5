"""Metrics for which an output is simply right or wrong."""

from sklearn.metrics import accuracy_score, f1_score

from accel_train.metrics.base import TextMetric


class Accuracy(TextMetric):
    """The share of labels that are right."""

    def _compute(self, predictions: list[str], references: list[str]) -> dict[str, float]:
        return {"accuracy": float(accuracy_score(references, predictions))}


class MacroF1(TextMetric):
    """The unweighted mean of F1 over every label that is predicted or expected."""

    def _compute(self, predictions: list[str], references: list[str]) -> dict[str, float]:
        return {"f1_macro": float(f1_score(references, predictions, average="macro", zero_division=0))}


class ExactMatch(TextMetric):
    """The share of outputs that equal their reference, white space at either end aside."""

    def _compute(self, predictions: list[str], references: list[str]) -> dict[str, float]:
        pairs = zip(predictions, references, strict=True)
        return {
            "exact_match": sum(output.strip() == reference.strip() for output, reference in pairs) / len(references)
        }
