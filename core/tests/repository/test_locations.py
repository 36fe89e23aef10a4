"""URLs and credentials, read without a connection."""

import json

import pytest

from despina.base.errors import Error
from despina.builtin.cloud_storage.credentials import settings_for
from despina.builtin.cloud_storage.location import Location


@pytest.mark.parametrize(
    ("url", "parts"),
    [
        ("s3://bucket", ("bucket", "", "", "")),
        ("s3://my.bucket/a//b:c/", ("my.bucket", "a/b:c", "", "")),
        ("s3://host:9000/bucket/a@b", ("bucket", "a@b", "http://host:9000", "")),
        ("s3://https://host:443/bucket/a", ("bucket", "a", "https://host:443", "")),
        ("s3://https://host/bucket", ("bucket", "", "https://host", "")),
        ("s3://[::1]:9000/bucket", ("bucket", "", "http://[::1]:9000", "")),
        ("gs://bucket/a", ("bucket", "a", "", "")),
        ("as://account/container/a", ("container", "a", "", "account")),
        ("as://account.blob.core.windows.net/container", ("container", "", "", "account")),
    ],
)
def test_tritons_forms(url, parts):
    location = Location.parse(url)
    assert (location.bucket, location.prefix, location.endpoint, location.account) == parts


@pytest.mark.parametrize(
    "url",
    [
        "s3://",
        "s3://host:9000",
        "s3://host:port/bucket",
        "gs://bucket/../other",
        "as://account",
        "s3://key:hunter2@host:9000/bucket",
        "s3://key:hunter2/more@host:9000/bucket",
        "as://account/container?sig=hunter2",
    ],
)
def test_a_malformed_url_is_shown_the_form_and_no_secret(url):
    with pytest.raises(Error, match=f"write {url[:2]}://") as caught:
        Location.parse(url)
    assert "hunter2" not in caught.value.message


def settings(tmp_path, url, file=None, **env):
    if file is not None:
        (tmp_path / "keys.json").write_text(file if isinstance(file, str) else json.dumps(file))
        env["TRITON_CLOUD_CREDENTIAL_PATH"] = str(tmp_path / "keys.json")
    return settings_for(Location.parse(url), {"HOME": str(tmp_path), **env})


def test_variables_come_before_what_aws_configure_wrote(tmp_path):
    (tmp_path / ".aws").mkdir()
    (tmp_path / ".aws/config").write_text("[default]\nregion = eu-west-1\n[profile sso]\nsso_session = a\n")
    (tmp_path / ".aws/credentials").write_text("[default]\naws_access_key_id = 'a' # x\naws_secret_access_key = b%\n")
    assert settings(tmp_path, "s3://b") == {"access_key_id": "a", "secret_access_key": "b%", "region": "eu-west-1"}
    env = {"AWS_ACCESS_KEY_ID": "c", "AWS_SECRET_ACCESS_KEY": "d", "AWS_DEFAULT_REGION": "e"}
    assert settings(tmp_path, "s3://b", **env) == {"access_key_id": "c", "secret_access_key": "d", "region": "e"}
    with pytest.raises(Error, match="profile 'sso' has no aws_access_key_id"):
        settings(tmp_path, "s3://b", AWS_PROFILE="sso")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_aws_files_are_read_as_editors_save_them(tmp_path, encoding):
    (tmp_path / ".aws").mkdir()
    config = "[profile work]\r\n# Zürich\r\nregion = old\r\nregion = eu-central-2\r\ns3 =\r\n  max_queue_size = 5\r\n"
    keys = "[work]\r\naws_access_key_id = old\r\n[work]\r\naws_access_key_id = a\r\naws_secret_access_key = b\r\n"
    (tmp_path / ".aws/config").write_bytes(config.encode(encoding))
    (tmp_path / ".aws/credentials").write_bytes(keys.encode(encoding))
    found = settings(tmp_path, "s3://b", AWS_PROFILE="work")
    assert found == {"access_key_id": "a", "secret_access_key": "b", "region": "eu-central-2"}


def test_a_faulty_aws_file_is_named_and_not_repeated(tmp_path):
    (tmp_path / "keys").write_text("aws_secret_access_key = hunter2\n")
    with pytest.raises(Error, match="keys is not in the form") as caught:
        settings(tmp_path, "s3://b", AWS_SHARED_CREDENTIALS_FILE=str(tmp_path / "keys"))
    assert "hunter2" not in caught.value.message


def test_the_longest_match_in_the_credential_file_wins(tmp_path):
    identity = {"account_str": "mi", "account_key": "unused", "auth_type": "managed_identity", "client_id": "id"}
    file = {"gs": {"": "any.json", "gs://two": "two.json"}, "as": {"as://mi/c": identity}}
    assert settings(tmp_path, "gs://one/a", file) == {"application_credentials": "any.json"}
    assert settings(tmp_path, "gs://two/a", file) == {"application_credentials": "two.json"}
    assert settings(tmp_path, "as://mi/c/a", file) == {
        "account_name": "mi",
        "client_id": "id",
        "credential_type": "managed_identity",
    }
    assert settings(tmp_path, "as://x/c", file, AZURE_STORAGE_KEY="k") == {
        "account_name": "x",
        "account_key": "k",
        "credential_type": "access_key",
    }


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ("[default]\nsso_session = a", "profile 'default' has no aws_access_key_id"),
        ("[profile default]\ncredential_process = a", "profile 'default' has no aws_access_key_id"),
        ("[default]\nrole_arn = a\naws_access_key_id = b\naws_secret_access_key = c", "assumes a role"),
    ],
)
def test_a_default_profile_that_cannot_be_followed_is_not_passed_over(tmp_path, config, words):
    (tmp_path / "config").write_text(config)
    with pytest.raises(Error, match=words):
        settings(tmp_path, "s3://b", AWS_CONFIG_FILE=str(tmp_path / "config"))
    keys = {"AWS_ACCESS_KEY_ID": "d", "AWS_SECRET_ACCESS_KEY": "e"}
    assert settings(tmp_path, "s3://b", AWS_CONFIG_FILE=str(tmp_path / "config"), **keys)["access_key_id"] == "d"


@pytest.mark.parametrize(
    ("url", "switch", "other_way"),
    [
        ("s3://b", "AWS_EC2_METADATA_DISABLED", "AWS_SKIP_SIGNATURE"),
        ("s3://b", "AWS_EC2_METADATA_DISABLED", "AWS_WEB_IDENTITY_TOKEN_FILE"),
        ("gs://b", "NO_GCE_CHECK", "GOOGLE_SERVICE_ACCOUNT"),
    ],
)
def test_the_clouds_switches_against_metadata_are_kept(tmp_path, url, switch, other_way):
    """Only the settings are made here, and no store."""
    with pytest.raises(Error, match=f"no credentials for {url}, and {switch} forbids"):
        settings(tmp_path, url, **{switch: "True"})
    assert settings(tmp_path, url, **{switch: "true", other_way: "true"}) == settings(tmp_path, url) == {}


def test_gclouds_own_folder_is_found(tmp_path):
    (file := tmp_path / "application_default_credentials.json").write_text("{}")
    assert settings(tmp_path, "gs://b", CLOUDSDK_CONFIG=str(tmp_path)) == {"application_credentials": str(file)}


@pytest.mark.parametrize(
    "text", ['{"s3": hunter2}', '["hunter2"]', '{"s3": {"": "hunter2"}}', '{"s3": {"": {"a": 1}}}']
)
def test_a_faulty_credential_file_is_not_repeated(tmp_path, text):
    with pytest.raises(Error, match=r"keys\.json") as caught:
        settings(tmp_path, "s3://bucket", text)
    assert "hunter2" not in caught.value.message
