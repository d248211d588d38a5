import pytest

from accel_train.config.privacy import published, shown_settings

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("value", "shown", "kept_in_a_folder"),
    [
        ("/home/ann/ward 7/notes.csv", "…/notes.csv", True),
        ("data/notes", "…/notes", True),
        ("s3://clinic/notes/*.csv", "…/*.csv", True),
        ("https://ann:secret@host/a/notes.csv", "…/notes.csv", False),
        ("https://host/notes.csv?signature=a/secret", "…/notes.csv", False),
        ("https://host:8080/my notes.csv?to=a@b&signature=secret", "…/my notes.csv", False),
        ("https://host/notes.csv?secret", "…/notes.csv", False),
        ("s3://clinic/part-?.csv", "…/part-?.csv", True),
        ("s3://key:a/secret@bucket", "…/", False),
        ("zip://a.txt::sftp://ann:secret@host/notes.zip", "…/notes.zip", False),
        ("hf://datasets/owner/name@main:en", "hf://datasets/owner/name@main:en", True),
        ("…/notes.csv", "…/notes.csv", True),
    ],
)
def test_what_is_shown_of_a_location(value, shown, kept_in_a_folder):
    assert published("data.train", [value]) == [shown]
    assert published("data.train", [value], keep_paths=True) == [value if kept_in_a_folder else shown]


@pytest.mark.parametrize(
    ("key", "value", "shown"),
    [
        ("train", "s3://KEY:a/b+c@d@bucket/x.txt", "s3://***@bucket/x.txt"),
        ("train", ["zip://a::https://token@host/a.zip?sig=1&b=2"], ["zip://a::https://***@host/a.zip?***"]),
        ("train", "https://host:8080/a b.txt?to=me@home&sig=1", "https://host:8080/a b.txt?***"),
        ("train", "s3://bucket/part-?.txt", "s3://bucket/part-?.txt"),
        ("train", "hf://datasets/owner/name@main", "hf://datasets/owner/name@main"),
        ("api_key", "abc", "***"),
        ("eos_token", "</s>", "</s>"),
    ],
)
def test_only_secrets_are_hidden(key, value, shown):
    assert shown_settings({"group": {key: value}}) == {f"group.{key}": shown}
