"""The GPU's path on a pretend GPU, whose graphs freeze all that a real capture would."""

import gpu_cases
import pretend_gpu
import pytest
import tiny


@pytest.fixture
def gpu():
    with pretend_gpu.installed() as installed:
        yield installed


@pytest.mark.parametrize("name", gpu_cases.CASES)
def test_steps_equal_the_reference(gpu, name):
    gpu_cases.check_case(name, "cpu")


def test_a_replay_counts_the_launches_of_its_graph(gpu):
    model = tiny.model("hybrid")
    model.set_kv_caches()
    for _ in range(3):
        with gpu.counting() as counts:
            logits = model.step({0: [1]})[0]
            logits.argmax().item()
    assert (counts.replays, counts.read_backs, counts.uploads) == (1, 1, 1)
    assert counts.eager_launches < 4 and counts.launches > 40
