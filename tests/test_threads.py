"""One model, used from several threads at once."""

import threading

import pytest
import tiny

from litcache import LLM, CacheError

PROMPT = tiny.tokens(20)


def run_together(*jobs, while_looping):
    """Each job once, while other threads repeat theirs. A deadlock fails the test, and leaves only daemons behind."""
    errors, finished = [], threading.Event()

    def guarded(job, repeat):
        try:
            job()
            while repeat and not finished.is_set():
                job()
        except BaseException as error:
            errors.append(error)

    loops = [threading.Thread(target=guarded, args=(job, True), daemon=True) for job in while_looping]
    threads = [threading.Thread(target=guarded, args=(job, False), daemon=True) for job in jobs]
    for thread in (*loops, *threads):
        thread.start()
    for thread in threads:
        thread.join(120)
    finished.set()
    for thread in loops:
        thread.join(60)
    assert not any(thread.is_alive() for thread in (*loops, *threads)) and errors == []


def test_threads_that_generate_distribute_finetune_and_save_all_finish(folder, tmp_path):
    llm, lengths = LLM.load(folder), []
    options = {"max_new_tokens": 12, "ignore_eos": True}

    def distribute():
        for size in (None, 256, None) * 3:
            llm.distribute("cpu", fixed_kv_cache_size=size)

    run_together(
        distribute,
        lambda: llm.finetune([{"prompt": "a", "completion": "b"}], tmp_path / "tuned", train={"max_steps": 2}),
        lambda: [llm.save(tmp_path / f"saved-{number}") for number in range(3)],
        while_looping=[
            lambda: lengths.append(len(llm.complete(PROMPT, **options).token_ids)),
            lambda: list(llm.generate(PROMPT[:5], stream=True, **options)),
        ],
    )
    assert set(lengths) == {12}
    assert llm.generate(PROMPT, **options) == LLM.load(tmp_path / "tuned").generate(PROMPT, **options)


def test_a_reply_goes_on_unchanged_when_the_model_is_moved(tokenizer_dir):
    llm = tiny.llm("hybrid", tokenizer_dir)
    options = {"max_new_tokens": 30, "ignore_eos": True}
    expected = llm.generate(PROMPT, **options)
    stream = llm.generate(PROMPT, stream=True, **options)
    first = next(stream)
    llm.distribute("cpu")
    assert not llm.kv_cache_initialized()
    assert first + "".join(stream) == expected


def test_a_reply_that_no_longer_fits_says_so(tokenizer_dir):
    llm = tiny.llm("dense", tokenizer_dir)
    stream = llm.generate(PROMPT, max_new_tokens=30, ignore_eos=True, stream=True)
    next(stream)
    llm.distribute("cpu", fixed_kv_cache_size=16)
    with pytest.raises(CacheError, match="only 16 tokens"):
        list(stream)
    assert len(llm.complete([1, 2], max_new_tokens=3, ignore_eos=True).token_ids) == 3
