"""What a message may show of a URL, however malformed the URL is."""

import pytest

from aiotensor.core import urls


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://user:hunter2@host/a/m?sig=hunter2#hunter2", "https://host/a/m"),
        ("redis://:hunter2@host:1/m?db=3", "redis://host:1/m?db=3"),
        ("http://user:ab/hunter2@host/m", "http://host/m"),
        ("http://user:123/hunter2@host/m", "http://***@host/m"),
        ("http://user:a@b/hunter2@host:1/m", "http://***@host:1/m"),
        ("http://host:bad/m?u=a@b&sig=hunter2", "http://***"),
        ("http://user:a?hunter2@host/m", "http://***"),
        ("redis://user:hunter2/m", "redis://user:***"),
        ("hf://user:hunter2@org/repo@main/m?token=hunter2", "hf://org/repo@main/m"),
        ("hf://hf_hunter2@org/repo", "hf://org/repo"),
        ("s3://bucket/m?X-Amz-Signature=hunter2", "s3://bucket/m"),
        ("host:1/m?X-Amz-Signature=hunter2", "host:1/m"),
        ("user:hunter2@host/m", "***@host/m"),
        ("user:a/hunter2@host/m", "***@host/m"),
        ("data/user:hunter2@host/m", "data/***@host/m"),
        ("//user:hunter2@host/m?k=hunter2", "//***@host/m"),
        ("/home/me/https:/user:hunter2@host/m?k=hunter2", "/home/me/https:/***@host/m"),
        ("--url=https://user:hunter2@host/m?k=hunter2", "--url=https://***@host/m"),
        ("/data/\x1b[2J\ud800", "/data/\\x1b[2J\\ud800"),
    ],
)
def test_secrets_and_control_characters_are_left_out(url, shown):
    assert urls.redact(url) == shown


@pytest.mark.parametrize(
    "url",
    [
        "/data/a?b=c/run:1@2/m",
        "what?.aiot",
        "me@home/m",
        "runs/2024-01-01T12:30/model@best.aiot",
        "s3://bucket/a?b=c#d",
        "hf://org/repo@main/m",
        "hf://gpt2@main/m",
        "http://host:8080/model@v2.aiot",
        "http://[::1]:8080/m",
        "https://host/package@1.0/m",
        "memory://a:b@c?d=e",
        "zip://m::file:///data/a.zip",
    ],
)
def test_an_ordinary_name_is_shown_whole(url):
    assert urls.redact(url) == url


def test_a_name_is_not_taken_from_the_form_for_messages():
    assert urls.name_of("s3://bucket/no\xa0break.aiot") == "no\xa0break.aiot"
    assert urls.without_secrets("redis://:pw@host:1/run@2/m") == "redis://host:1/run@2/m"
