"""What the built-in metrics share."""

import datasets
import evaluate


class TextMetric(evaluate.Metric):
    """An `evaluate` module that compares each output with one reference, both strings.

    Those on the Hub download their code, so they fail offline. A subclass gives `_compute`, and a docstring.
    """

    def _info(self) -> evaluate.MetricInfo:
        features = datasets.Features(predictions=datasets.Value("string"), references=datasets.Value("string"))
        return evaluate.MetricInfo(description=self.__doc__ or "", citation="", features=features)
