import json
import statistics
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from support import cli, load, refusal, train, write_lines

RECORDS = [
    {"text": f"The river {'was wide ' * count}and", "choices": ["the city", "of it all"], "answer": count % 2}
    for count in range(6)
]


def task_file(name="rivers", extra="", **keys):
    write_lines("rivers.jsonl", RECORDS)
    config = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(Path("rivers.jsonl").resolve())}, "cache_dir": "datasets"},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "{{text}}",
        "doc_to_target": " {{choices[answer]}}",
        "metric_list": [{"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}],
    }
    Path("tasks").mkdir(exist_ok=True)
    Path(f"tasks/{name}.yaml").write_text(yaml.safe_dump(config | keys) + extra)
    return f"tasks/{name}.yaml"


def choice_file(name="choices", **keys):
    metrics = [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}]
    own = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "answer"}
    return task_file(name, **own, metric_list=metrics, **keys)


def log_likelihoods(folder, pairs):
    """Of each continuation after its context, from the stock model."""
    model, tokenizer = load(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for context, continuation in pairs:
        ids = tokenizer.encode(context)
        if model.config.is_encoder_decoder:
            targets = tokenizer.encode(continuation, add_special_tokens=False)
            logits = model(torch.tensor([ids]), labels=torch.tensor([targets])).logits[0]
        else:
            whole = tokenizer.encode(context + continuation)
            targets, logits = whole[len(ids) :], model(torch.tensor([whole])).logits[0, len(ids) - 1 : -1]
        yield logits.log_softmax(1)[range(len(targets)), targets].sum().item()


def log_perplexity(folder, records=RECORDS, prompt=lambda text: text):
    pairs = [(prompt(each["text"]), " " + each["choices"][each["answer"]]) for each in records]
    return -statistics.mean(log_likelihoods(folder, pairs))


def scores(*arguments):
    return json.loads(cli("eval", *arguments).stdout)


def assert_perplexity(got, expected):
    assert torch.tensor(got["harness/rivers/perplexity"], dtype=torch.float64).log() == pytest.approx(
        expected, rel=1e-5
    )


@pytest.fixture(autouse=True)
def _bootstrap_in_this_process(monkeypatch):
    monkeypatch.setenv("DISABLE_MULTIPROC", "1")


def test_a_folder_of_tasks_gets_the_stock_models_scores(trained):
    run = trained("llama")
    task_file(), choice_file()
    group = {"group": "both", "task": ["choices"], "aggregate_metric_list": [{"metric": "acc"}]}
    Path("tasks/both.yaml").write_text(yaml.safe_dump(group))
    got = scores(run.folder, "--harness", "tasks")
    assert_perplexity(got, log_perplexity(run.model))
    right = []
    for record in RECORDS:
        first, second = log_likelihoods(run.model, [(record["text"], " " + each) for each in record["choices"]])
        right.append(float((second > first) == record["answer"]))
    assert got["harness/choices/acc"] == got["harness/both/acc"] == pytest.approx(statistics.mean(right))
    assert got["harness/choices/acc_stderr"] == pytest.approx(statistics.stdev(right) / 6**0.5)
    assert got["harness/choices/records"] == got["harness/both/records"] == 6
    assert got["harness/rivers/perplexity_stderr"] > 0


def test_a_checkpoint_is_scored_with_shots_and_a_limit(trained):
    run = trained("llama")
    file = task_file(target_delimiter="", fewshot_config={"sampler": "first_n", "samples": RECORDS[-1:]})
    got = scores(run.folder, "--harness", file, "--shots", 1, "--limit", 3, "--checkpoint", 1)
    shot, first = f"{RECORDS[-1]['text']} of it all\n\n", run.folder / "checkpoints/step-000001"
    assert_perplexity(got, log_perplexity(first, RECORDS[:3], lambda text: shot + text))
    assert (got["harness/rivers/records"], got["harness/rivers/shots"]) == (3, 1)


def test_an_encoder_decoder_from_elsewhere_keeps_its_own_head(tiny):
    got = scores(tiny("flan"), "recipe=seq2seq", "--harness", task_file())
    assert_perplexity(got, log_perplexity(tiny("flan")))


def test_a_lora_checkpoint_scores_as_its_merged_model(job):
    run = train("run", job("llama") | {"model.lora.rank": 2, "optimizer.lr": 1})
    assert abs(log_perplexity(run.model) - log_perplexity(job("llama")["model.name"])) > 0.01
    assert_perplexity(scores("run", "--harness", task_file(), "--checkpoint", "last"), log_perplexity(run.model))


def test_the_chat_template_is_used_only_when_asked_for(trained):
    run, file = trained("chat"), task_file(doc_to_target="{{choices[answer]}}", doc_to_text="{{text}}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model)
    pairs = []
    for each in RECORDS:
        messages = [{"role": "user", "content": each["text"]}]
        prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        pairs.append((prompt.rstrip(), prompt[len(prompt.rstrip()) :] + each["choices"][each["answer"]]))
    got = scores(run.folder, "--harness", file, "--chat-template")
    assert_perplexity(got, -statistics.mean(log_likelihoods(run.model, pairs)))
    assert "add --chat-template" in cli("eval", run.folder, "--harness", file).stderr
    assert "has no chat template" in refusal("eval", trained("llama").folder, "--harness", file, "--chat-template")


def test_the_task_decides_how_much_is_generated(job):
    run = train("run", job("llama") | {"generation.max_new_tokens": 1})
    model, tokenizer = load(run.model), transformers.AutoTokenizer.from_pretrained(run.model)
    ids = tokenizer(RECORDS[0]["text"], return_tensors="pt")
    output = model.generate(**ids, max_new_tokens=5, do_sample=False)[0, ids["input_ids"].shape[1] :]
    file = task_file(
        output_type="generate_until",
        doc_to_target="{{ " + repr(tokenizer.decode(output, skip_special_tokens=True)) + " }}",
        generation_kwargs={"until": ["never"], "max_gen_toks": 5},
        metric_list=[{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    )
    got = scores("run", "--harness", file, "--limit", 1)
    assert (len(output), got["harness/rivers/exact_match"], got["harness/rivers/exact_match_stderr"]) == (5, 1, None)


def test_a_task_runs_no_code_unasked(trained):
    run = trained("llama").folder
    own = choice_file("own", extra="process_docs: !function helper.first\n")
    Path("tasks/helper.py").write_text("open('ran', 'w').close()\nprint('Hello')\nfirst = lambda docs: docs.take(2)\n")
    assert "`!function helper.first`. If you trust" in refusal("eval", run, "--harness", own)
    assert not Path("ran").exists()
    assert scores(run, "--harness", own, "--trust-task-code")["harness/own/records"] == 2
    fetching = task_file("fetching", metric_list=[{"metric": "somebody/metric"}])
    assert "fetched from the Hub" in refusal("eval", run, "--harness", fetching)
    assert "code that the model writes" in refusal("eval", run, "--harness", choice_file("coding", unsafe_code=True))
    assert "unsafe" in refusal("eval", run, "--harness", choice_file("reaching", doc_to_text="{{text.__class__}}"))


def test_what_the_harness_cannot_score_is_refused(trained):
    run, file = trained("llama").folder, task_file()
    assert "models that write text" in refusal("eval", trained("bert").folder, "--harness", file)
    assert "tasks/none.yaml does not exist" in refusal("eval", run, "--harness", "tasks/none.yaml")
    assert "data.test has no effect" in refusal("eval", run, "--harness", file, "data.test=rivers.jsonl")
    assert "--shots has no effect without --harness" in refusal("eval", run, "--shots", 0)
    Path("tasks/copy.yaml").write_text(Path(file).read_text())
    assert "both name the task rivers" in refusal("eval", run, "--harness", "tasks")
    Path("tasks/copy.yaml").write_text("task: [")
    assert "copy.yaml is not a task file" in refusal("eval", run, "--harness", "tasks")


@pytest.mark.slow
def test_a_misspelt_name_gets_the_harnesss_nearest(trained):
    assert "Did you mean hellaswag?" in refusal("eval", trained("llama").folder, "--harness", "helaswag")
