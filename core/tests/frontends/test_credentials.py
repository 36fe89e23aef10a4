"""Key files, restriction flags and certificates that are wrong fail at start, and never show a secret."""

import pytest
import trustme

from despina import Error
from despina.builtin.api_keys.keys import ApiKeys, ApiKeySettings, read_keys
from despina.frontends.net.tls import load_tls
from despina.frontends.settings import GrpcSettings

SECRET = "s3cret-s3cret-s3cret"


@pytest.mark.parametrize(
    "line", [SECRET, f"{SECRET} inference", f"admin {SECRET}", "inference s3cret", f'inference "{SECRET}"']
)
def test_a_faulty_line_is_named_by_its_number(tmp_path, line):
    (tmp_path / "keys").write_text(f"# keys\n{line}\n")
    with pytest.raises(Error, match="keys:2: ") as caught:
        read_keys(tmp_path / "keys")
    assert "s3cret" not in caught.value.message


def test_a_key_may_have_both_rights_and_hold_a_hash_sign(tmp_path):
    (tmp_path / "keys").write_text(f"inference, administration {SECRET}#1 # both\n")
    access = ApiKeys(ApiKeySettings(api_key_file=str(tmp_path / "keys")), print)
    assert access.rights({b"authorization": f"bearer {SECRET}#1".encode()}) == {"inference", "administration"}


@pytest.mark.parametrize(
    ("items", "words"),
    [
        ([f"health={SECRET}"], "takes GROUP"),
        ([f"helth:k={SECRET}"], "did you mean 'health'"),
        (["trace:a=b", "trace:c=d"], "twice"),
    ],
)
def test_a_faulty_restriction(items, words):
    with pytest.raises(Error, match=words) as caught:
        ApiKeys(ApiKeySettings(http_restricted_api=tuple(items)), print)
    assert "s3cret" not in caught.value.message


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"grpc_use_ssl": False}, "no effect without --grpc-use-ssl"),
        ({"grpc_use_ssl_mutual": True}, "needs --grpc-root-cert"),
        ({"grpc_server_key": "absent"}, "cannot read --grpc-server-key"),
        ({"grpc_server_key": "other"}, "do not belong together"),
        ({"grpc_server_cert": "key"}, "must be a certificate and its key"),
        ({"grpc_use_ssl_mutual": True, "grpc_root_cert": "key"}, "holds no certificate"),
    ],
)
def test_faulty_certificates(tmp_path, monkeypatch, changes, words):
    monkeypatch.chdir(tmp_path)
    ours, other = (trustme.CA().issue_cert("localhost") for _ in range(2))
    for name, blob in {
        "cert": ours.cert_chain_pems[0],
        "key": ours.private_key_pem,
        "other": other.private_key_pem,
    }.items():
        blob.write_to_path(name)
    with pytest.raises(Error, match=words):
        load_tls(
            "grpc",
            GrpcSettings(**{"grpc_use_ssl": True, "grpc_server_cert": "cert", "grpc_server_key": "key"} | changes),
        )
