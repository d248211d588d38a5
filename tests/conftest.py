import functools
import gc
import os
import shutil
import signal
import sys

import hypothesis
import pytest

for variable in [name for name in os.environ if name.startswith("WANDB_")]:
    del os.environ[variable]
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    GLOO_SOCKET_IFNAME="lo",
    HF_HUB_DISABLE_TELEMETRY="1",
    MASTER_ADDR="127.0.0.1",
    OMP_NUM_THREADS="1",  # more gain nothing on tiny models, and make them crawl when the cores are shared
    WANDB_ERROR_REPORTING="false",
    WANDB_X_DISABLE_STATS="true",
)
if not shutil.which("nvidia-smi"):
    os.environ["TRITON_INTERPRET"] = "1"  # read as Triton is imported
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits it as ignored
gc.set_threshold(100_000)  # or importing the libraries sets off one collection after another
pytest.register_assert_rewrite("launches", "support")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
hypothesis.settings.load_profile("seeded")

SUMMARY_TOKENS = ["_start_", "_delimiter_", "_classify_", "_article_", "_summary_"]


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """A file stays on one worker, so that its tests share their launches, servers and references."""
    from xdist.scheduler import LoadFileScheduling

    return LoadFileScheduling(config, log)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def cache_home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    os.environ["XDG_CACHE_HOME"] = str(folder)
    return folder


@pytest.fixture(scope="session", autouse=True)
def _wandb_offline(tmp_path_factory):
    """By its settings file, as `wandb offline` does it: WANDB_MODE would also turn W&B on in every run."""
    folder = tmp_path_factory.mktemp("wandb")
    (folder / "settings").write_text("[default]\nmode = offline\n")
    os.environ.update(dict.fromkeys(["WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"], str(folder)))


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def sample(cache_home):
    """sample(name, count): the first lines of a file of the built-in sample."""
    from accel_train.data.sample import sample_folder

    folder = sample_folder(cache_home / "accel-train")
    return lambda name, count: (folder / name).read_text("utf-8").split("\n")[:count]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, sample):
    """tiny(kind, dropout): the folder of a two-layer model and its tokenizer, made with no download."""
    import torch
    import transformers as tf
    from support import roughened

    root = tmp_path_factory.mktemp("models")

    @functools.cache
    def tokenizer(cls):
        made = cls().train_new_from_iterator([sample("prose.txt", 600)], 600, show_progress=False)
        if cls is tf.OpenAIGPTTokenizer:
            made.add_tokens(SUMMARY_TOKENS, special_tokens=True)
        made.save_pretrained(root / cls.__name__)
        return cls.from_pretrained(root / cls.__name__)

    @functools.cache
    def build(kind, rate=0.0):
        wide = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
        bert = {**wide, "hidden_dropout_prob": rate, "attention_probs_dropout_prob": rate}
        gpt = {"n_embd": 32, "n_layer": 2, "n_head": 4, "embd_pdrop": rate, "attn_pdrop": rate, "resid_pdrop": rate}
        t5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4, "dropout_rate": rate}
        t5 |= {"decoder_start_token_id": 0, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": kind == "t5"}
        bart = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "dropout": rate}
        bart |= {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
        cls, tokenizer_class, options = {
            "bert": (tf.BertForMaskedLM, tf.BertTokenizer, bert),
            "roberta": (tf.RobertaForMaskedLM, tf.RobertaTokenizer, bert),
            "deberta": (tf.DebertaV2ForMaskedLM, tf.BertTokenizer, bert),
            "classifier": (tf.BertForSequenceClassification, tf.BertTokenizer, bert),
            "tagger": (tf.BertForTokenClassification, tf.BertTokenizer, {**bert, "num_labels": 5}),
            "encoder": (tf.BertModel, tf.BertTokenizer, bert),
            "gpt2": (tf.GPT2LMHeadModel, tf.GPT2Tokenizer, gpt),
            "llama": (tf.LlamaForCausalLM, tf.GPT2Tokenizer, {**wide, "num_key_value_heads": 2}),
            "mixtral": (
                tf.MixtralForCausalLM,
                tf.GPT2Tokenizer,
                {**wide, "num_key_value_heads": 2, "num_local_experts": 4},
            ),
            "openai": (tf.OpenAIGPTLMHeadModel, tf.OpenAIGPTTokenizer, {**gpt, "n_positions": 64}),
            "t5": (tf.T5ForConditionalGeneration, tf.T5Tokenizer, t5),
            "flan": (tf.T5ForConditionalGeneration, tf.T5Tokenizer, t5),
            "bart": (tf.BartForConditionalGeneration, tf.RobertaTokenizer, bart),
        }[kind]
        own = tokenizer(tokenizer_class)
        ids = {f"{role}_token_id": getattr(own, f"{role}_token_id") for role in ("pad", "bos", "eos")}
        torch.manual_seed(0)
        model = cls(cls.config_class(vocab_size=len(own), **ids, **options))
        if kind == "flan":
            model.lm_head.weight = torch.nn.Parameter(0.1 * torch.randn_like(model.lm_head.weight))
        folder = root / f"{kind}-{rate}"
        roughened(model).save_pretrained(folder)
        own.save_pretrained(folder)
        return folder

    return build


@pytest.fixture(scope="session")
def job_in(tiny, sample):
    """job_in(folder, name): as `job`, for a fixture that outlives a test."""
    from support import write_lines

    def settings(folder, name, dropout=0.0, lines=40):
        blocks, pairs = {"data.max_length": 32}, {"data.max_length": 40, "data.max_target_length": 16}
        recipe, kind, file, own = {
            "bert": ("bert_mlm", "bert", "prose.txt", blocks),
            "roberta": ("mlm_continue", "roberta", "prose.txt", blocks),
            "deberta": ("mlm_continue", "deberta", "prose.txt", blocks),
            "gpt2": ("causal_lm", "gpt2", "tweets.jsonl", blocks),
            "llama": ("causal_lm", "llama", "prose.txt", blocks),
            "mixtral": ("causal_lm", "mixtral", "prose.txt", blocks),
            "summaries": ("gpt_summarization", "openai", "summaries.jsonl", pairs),
            "t5": ("t5_denoising", "t5", "pairs.tsv", pairs),
            "flan": ("t5_denoising", "flan", "pairs.tsv", pairs),
            "bart": ("seq2seq", "bart", "pairs.tsv", pairs),
            "preferences": ("dpo", "llama", "preferences.jsonl", {"data.max_length": 96}),
            "embeddings": ("embedding", "encoder", "passages.jsonl", blocks),
            "tags": ("token_classification", "tagger", "tags.conll", {"data.max_length": 16}),
            "spans": ("t5_span_corruption", "t5", "prose.txt", blocks),
            "labels": ("text_classification", "classifier", "prose.txt", blocks),
        }[name]
        rows = sample(file, lines * (10 if name == "tags" else 1))
        if name == "labels":
            file, rows = "labels.jsonl", [{"text": row, "label": len(row) % 2} for row in rows]
        return {
            "recipe": recipe,
            "model.name": tiny(kind, dropout),
            "data.train": write_lines(folder / f"{name}-{lines}-{file}", rows),
            "data.validation_fraction": 0,
            "stages": None,
            "train.steps": 3,
            "train.batch_size": 7,
            "train.precision": "fp32",
            "optimizer.name": "sgd",
            "optimizer.lr": 0.05,
            "optimizer.weight_decay": 0,
            "optimizer.max_grad_norm": 0,
            "schedule.name": "constant",
            "schedule.warmup": 0,
            "eval.generate_examples": 0,
            "log.every": 1,
            **own,
        }

    return settings


@pytest.fixture
def job(job_in, tmp_path):
    """job(name): settings for three steps of a recipe, in fp32 with SGD, on a tiny model."""
    return functools.partial(job_in, tmp_path)


@pytest.fixture
def adam(job):
    """Settings for a run with all that resuming has to restore: dropout, and an optimizer's state."""
    return job("bert", dropout=0.1) | {"optimizer.name": "adamw", "optimizer.lr": 1e-3, "train.steps": 8}


@pytest.fixture(scope="session")
def _runs(tmp_path_factory):
    return tmp_path_factory.mktemp("runs"), {}


@pytest.fixture
def trained(job, _runs):
    """trained(name): a finished run of `job(name)` or of chats, named `my-<name>`. It is shared: do not change it."""
    from support import train, write_lines

    root, runs = _runs

    def run(name):
        if name not in runs:
            own = {"name": f"my-{name}", "train.steps": 2, "data.validation_fraction": 0.2}
            own |= {"checkpoint.every": 1, "eval.every": 1}
            if name == "chat":
                rows = [{"prompt": f"Count to {each}.", "response": "1 " * each} for each in range(1, 21)]
                own |= {"recipe": "sft", "data.train": write_lines(root / "chats.jsonl", rows), "data.max_length": 64}
            runs[name] = train(root / name, job("llama" if name == "chat" else name) | own)
        return runs[name]

    return run


@pytest.fixture
def forget_plugins(tmp_path_factory, monkeypatch):
    """forget_plugins(): as if the next command ran in a new process. The test ends with it."""
    from accel_train.config.plugins import import_installed
    from accel_train.registry import unload

    root = str(tmp_path_factory.getbasetemp().resolve())
    monkeypatch.setattr(sys, "path", [*sys.path])

    def forget():
        files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in sys.modules.copy().items()}
        unload({name for name, file in files.items() if str(file).startswith(root)})
        import_installed.cache_clear()

    import_installed.cache_clear()
    yield forget
    forget()
