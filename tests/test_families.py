"""Each family against transformers: uncached, cached and saved."""

import json

import oracles
import pytest
import tiny
import torch
from tiny import assert_close

from litcache import LLM

IDS = tiny.tokens(70)


@pytest.fixture(scope="module", params=list(oracles.FAMILIES))
def family(request, tmp_path_factory):
    folder, oracle = tmp_path_factory.mktemp("family"), oracles.make(request.param)
    oracle.save_pretrained(folder)
    return folder, oracle


def test_uncached(family):
    folder, oracle = family
    model = LLM.load(folder, distribute=None).model
    for length in (20, 70):
        assert_close(tiny.uncached(model, IDS[:length]), oracles.logits(oracle, IDS[:length]))


def test_cached_and_ragged(family, backend):
    folder, oracle = family
    llm = LLM.load(folder, distribute=None, precision="32-true", backend=backend, threads=2)
    llm.model.set_kv_caches(batch_size=2)
    texts, lengths = [IDS, IDS[::-1]], [0, 0]
    for counts in [(2, 11), (1, 1), (1, 1), (25, 3), (1, 40), (39, 1), (1, 1)]:
        output = llm.model.step({seq: texts[seq][lengths[seq] : lengths[seq] + n] for seq, n in enumerate(counts)})
        for seq, n in enumerate(counts):
            lengths[seq] += n
            assert_close(output[seq], oracles.logits(oracle, texts[seq][: lengths[seq]])[-n:])
    assert llm.complete(IDS, max_new_tokens=2).backend == {"auto": "native", "torch": "torch"}[backend]


def test_no_python_runs_inside_a_recorded_step(family):
    llm = LLM.load(family[0], distribute=None)
    llm.complete([1], max_new_tokens=2)
    (recording,) = llm.model.executor.runner.recordings.values()
    assert sum(map(callable, recording.program._steps)) == 0


def test_saved_folder_opens_in_both_libraries(family, tmp_path):
    folder, oracle = family
    LLM.load(folder, distribute=None).save(tmp_path / "saved")
    assert json.loads((tmp_path / "saved/config.json").read_text())["model_type"] == oracle.config.model_type
    expected = oracles.logits(oracle, IDS)
    assert_close(oracles.logits(oracles.load(tmp_path / "saved"), IDS), expected, 1e-5)  # Mamba's chunks may differ
    assert_close(tiny.uncached(LLM.load(tmp_path / "saved", distribute=None).model, IDS), expected)
    tiny.edit_json(tmp_path / "saved/config.json", rope_parameters=...)  # what transformers 4 reads of it
    assert_close(oracles.logits(oracles.load(tmp_path / "saved"), IDS), expected, 1e-5)


def test_a_hybrid_split_at_every_point(tmp_path, backend):
    oracle, ids = oracles.make("qwen3_5"), tiny.tokens(2 * 64 + 3)
    oracle.save_pretrained(tmp_path)
    model, expected = LLM.load(tmp_path, distribute=None, backend=backend).model, oracles.logits(oracle, ids)
    memory = model.set_kv_caches()
    for point in range(1, len(ids)):
        memory.reset()
        assert_close(torch.cat([model.step({0: part})[0] for part in (ids[:point], ids[point:])]), expected)


def test_longrope_rewinds_across_its_switch(tmp_path, backend):
    oracle = oracles.make("phi3-longrope")
    oracle.save_pretrained(tmp_path)
    model = LLM.load(tmp_path, distribute=None, backend=backend).model
    memory = model.set_kv_caches()
    model.step({0: IDS[:28]})
    model.step({0: IDS[28:30]}, tentative=True)
    assert_close(model.step({0: IDS[30:40]}, tentative=True)[0], oracles.logits(oracle, IDS[:40])[30:])
    memory.truncate(0, 29)
    assert_close(model.step({0: IDS[29:31]})[0], oracles.logits(oracle, IDS[:31])[29:])
