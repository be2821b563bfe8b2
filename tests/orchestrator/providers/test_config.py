import re
import sys
from pathlib import Path

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

import orchestrator as orc
from orchestrator.providers import open_provider
from orchestrator.providers.base import Site
from orchestrator.providers.config import POOLS, parse_config, read_config
from tests.damage import damaged, edits
from tests.manual import examples

from .support import pool_text

PAGE = Path(__file__).parents[3] / "docs/providers.md"
SAMPLE = """\
[head]
host = "127.0.0.1"
price = 0.10

[[pool]]
name = "small"
provider = "local"
price = 0.36
max_nodes = 4
env = { PLACE = "Zürich", THREADS = 2, QUIET = true }
setup = '''
module load a
module load b'''
"""


def test_prices_become_whole_micro_dollars():
    config = parse_config(SAMPLE)
    (pool,) = config.pools
    assert (config.head.price, pool.price, pool.max_nodes) == (100_000, 360_000, 4)
    assert pool.env == {"PLACE": "Zürich", "THREADS": "2", "QUIET": "true"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_file_reads_alike_however_it_was_saved(tmp_path, encoding, line_end):
    (path := tmp_path / "cluster.toml").write_text(SAMPLE, encoding, newline=line_end)
    assert read_config(path) == parse_config(SAMPLE)


@pytest.mark.parametrize(
    ("walltime", "seconds"), [("90m", 5400), ("04:30:00", 16200), ("1-00:00:10", 86410)]
)
def test_a_walltime_is_a_duration_or_as_slurm_writes_it(walltime, seconds):
    assert parse_config(pool_text(provider="slurm", walltime=walltime)).pools[0].walltime == seconds


def local(**keys):
    return pool_text(provider="local", **keys)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (local(max_node=2), "pool 'p' has no key 'max_node'. Did you mean 'max_nodes'?"),
        (local(partition="gpu"), "no key 'partition'. It is for pools of slurm."),
        (local(price="$0.36"), "`price` of pool 'p' must be dollars, such as 0.36"),
        (local(price=-1), "must be dollars"),
        (local() + "price = nan", "must be dollars"),
        (local(cpus=0), "`cpus` of pool 'p' must be a whole number of at least 1, not 0"),
        (local(env={"A B": "x"}), "must be the name of an environment variable, not 'A B'"),
        (local(name="../up"), "`name` of pool '../up' must be up to 40 ASCII"),
        (local() + local(), "Two pools are named 'p'"),
        (pool_text(provider="slurn"), "Did you mean 'slurm'?"),
        (pool_text(provder="slurm"), "Did you mean 'provider'?"),
        (pool_text(), "pool 'p' needs a provider"),
        (pool_text(provider="ssh"), "pool 'p' needs the key `hosts`"),
        (pool_text(provider="ssh", hosts=[]), "`hosts` of pool 'p' is empty"),
        (pool_text(provider="ssh", hosts=["-v"]), "must be a host's name or address"),
        (pool_text(provider="ssh", hosts="a,b"), "must be a host's name or address"),
        (pool_text(provider="slurm", walltime=60), "needs a unit"),
        (pool_text(provider="slurm", walltime="10s"), "must be at least 300 s"),
        (pool_text(provider="slurm", memory=4096), "is only 4096 bytes. Give a unit"),
        (local().replace("[[pool]]", "[pool]"), "in double brackets"),
        (local().replace("[[pool]]", "[[pools]]"), "Did you mean 'pool'?"),
        ("[head]\nhots = 'a'", "[head] has no key 'hots'. Did you mean 'host'?"),
        ("[head]\nprice = 0,10", "line 2"),
        ("[head]\nhost = \u201ca\u201d", "Use straight quotes"),
        ("[head]\nhost =\u00a0'a'", "no-break spaces"),
        ("```toml\n[head]\n```", "Remove the lines"),
        ("# nothing", "It is empty"),
    ],
)
def test_a_mistake_is_named(text, complaint):
    with pytest.raises(orc.ConfigError, match=re.escape(complaint)):
        parse_config(text)


toml_values = st.recursive(
    st.sampled_from(["-1", "0.5", "nan", "true", "1979-05-27", "9" * 30, '""', '"x"', '"1:00:00"']),
    lambda inner: inner.map("[{}]".format) | inner.map("{{ a = {} }}".format),
    max_leaves=3,
)


@given(toml_values)
def test_any_value_of_any_key_is_read_or_refused_by_name(value):
    for provider, kind in POOLS.items():
        for key in attrs.fields_dict(kind).keys() - {"provider"}:
            needed = {f.name: '"x"' for f in attrs.fields(kind) if f.default is attrs.NOTHING}
            keys = needed | {"provider": f'"{provider}"', key: value}
            try:
                parse_config("[[pool]]\n" + "".join(f"{k} = {v}\n" for k, v in keys.items()))
            except orc.ConfigError as error:
                assert key in str(error)


@given(changes=edits)
def test_a_damaged_file_is_read_or_named(tmp_path_factory, changes):
    path = tmp_path_factory.getbasetemp() / "damaged.toml"
    path.write_bytes(damaged(SAMPLE.encode(), changes))
    try:
        read_config(path)
    except orc.ConfigError as error:
        assert str(path) in str(error)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(orc.ConfigError, match=r"Cannot read .*none\.toml"):
        read_config(tmp_path / "none.toml")


def test_a_missing_sdk_names_the_extra_that_has_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lightkube", None)
    monkeypatch.delitem(sys.modules, "orchestrator.providers.kubernetes", raising=False)
    (pool,) = parse_config(pool_text(provider="kubernetes", image="x")).pools
    with pytest.raises(orc.ConfigError, match=re.escape('pip install ".[kubernetes]"')):
        open_provider(pool, Site("tag", tmp_path, None))


def test_the_manual_shows_every_provider_and_key():
    manual = PAGE.read_text()
    configs = map(parse_config, examples(PAGE, "toml"))
    assert {pool.provider for config in configs for pool in config.pools} == set(POOLS)
    keys = {field.name for kind in POOLS.values() for field in kind.__attrs_attrs__}
    assert not {key for key in keys if f"`{key}`" not in manual}
