from datetime import date

import pytest

from warmfront.config import Settings, default_config, load_settings
from warmfront.errors import InputError


@pytest.fixture
def load(tmp_path):
    def load(content):
        (path := tmp_path / "config.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(path)

    return load


def test_the_users_own_file_is_read_if_it_is_there():
    assert load_settings() == Settings()
    default_config().parent.mkdir()
    default_config().write_text("port = 1")
    assert load_settings().port == 1


def test_a_file_from_windows_reads_like_any_other(load):
    text = 'keep_alive = 2\n\n[[prices]]\nmodel = "é"\nsince = 2027-01-01\n'
    assert load("\ufeff" + text.replace("\n", "\r\n")) == load(text)
    assert (load(text).keep_alive, load(text).prices[0].since) == (2.0, date(2027, 1, 1))


BAD_CONFIGS = {
    "not UTF-8 text": "port = 1".encode("utf-16"),
    "over 1 MB": "#" * 2**21,
    "nested too deeply": "rules = " + "[" * 100_000,
    r"and a billion - at `\$.keep_alive`": "keep_alive = inf",
    r"and a billion - at `\$.prices\[0].plain`": "prices = [{ plain = nan }]",
    r"and a billion - at `\$.rules\[0].lifetimes\[1]`": f"rules = [{{ lifetimes = [300, {10**400}] }}]",
    r"a billion - at `\$.rules\[0].bytes_per_token`": "rules = [{ bytes_per_token = 1e-320 }]",
    "digits": "port = " + "9" * 5000,
    r"no null character - at `\$.ledger`": r'ledger = "a\u0000b"',
}


@pytest.mark.parametrize("cause", BAD_CONFIGS)
def test_a_config_that_cannot_be_used_is_refused_with_its_cause(load, cause):
    with pytest.raises(InputError, match=cause):
        load(BAD_CONFIGS[cause])
