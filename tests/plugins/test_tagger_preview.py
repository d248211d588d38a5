import shutil
from pathlib import Path

from support import cli, write_lines

EXAMPLE = Path(__file__).parents[2] / "examples" / "tagging" / "accel_train_tagging"


def test_a_taggers_labels_are_shown_by_name_and_are_not_taken_for_text(job):
    plugin = Path(shutil.copytree(EXAMPLE, "tagger"))
    source = (plugin / "__init__.py").rename(plugin / "previewed_tagger.py")
    data = write_lines("tags.jsonl", [{"tokens": ["the", "頭"], "tags": ["O", "B-PER"]}])
    own = {"recipe": "token_classification", "plugins": f"./{source}", "data.train": data}
    shown = cli("preview", "--count", 1, **job("bert") | own).stdout
    assert "[CLS] ⟦the→O⟧ ⟦[UNK]→B-PER⟧ [SEP]" in shown
    assert "unknown     50.00% of the tokens" in shown
    assert "1 of the first 1 texts" in shown
