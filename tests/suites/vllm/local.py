"""A real vLLM engine in the test's own process, where a test can count its steps and choose its scheduler."""

import contextlib
import itertools
import logging
import os
from unittest import mock

from engine import PAGE, PATIENT, Reply, connector_config
from engine_support import Askable, Reported, text, wait_until
from prometheus_client import REGISTRY
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.distributed.kv_transfer import ensure_kv_transfer_shutdown
from vllm.platforms import current_platform
from vllm.sampling_params import RequestOutputKind

from statecache.vllm._releases import RELEASE

# A GPU's default. Before 0.34 a CPU has a runner of its own, which can't overlap steps.
SCHEDULERS = ["Scheduler", "AsyncScheduler"] if RELEASE >= (0, 34) else ["Scheduler"]
DEFAULTS = {"enforce_eager": True, "skip_tokenizer_init": True, "dtype": "float32", "block_size": PAGE}
DEFAULTS |= {"max_model_len": 1024, "kv_cache_memory_bytes": 64 << 20, "gpu_memory_utilization": 0.1}
DEFAULTS |= {"max_num_seqs": 8, "max_num_batched_tokens": 1024, "disable_log_stats": False}


@contextlib.contextmanager
def _scheduling(scheduler):
    """The CPU platform turns asynchronous scheduling off."""
    check = current_platform.check_and_update_config

    def check_and_choose(config):
        check(config)
        config.scheduler_config.async_scheduling = scheduler == "AsyncScheduler"

    with mock.patch.object(type(current_platform), "check_and_update_config", staticmethod(check_and_choose)):
        yield


class Local(Askable):
    _ids = itertools.count()

    def __init__(self, model, transfer, scheduler=SCHEDULERS[-1], **settings):
        try:
            with _scheduling(scheduler), mock.patch.dict(os.environ, VLLM_ENABLE_V1_MULTIPROCESSING="0"):
                self.llm = LLM(str(model), kv_transfer_config=transfer, **DEFAULTS | settings)
        except BaseException:
            self._clean_up()
            raise
        self.engine = self.llm.llm_engine
        self.core = self.engine.engine_core.engine_core
        self.pool = self.core.scheduler.kv_cache_manager.block_pool
        assert type(self.core.scheduler).__name__ == scheduler
        self.steps = []  # the tokens of each one that computed
        schedule = self.core.scheduler.schedule

        def schedule_and_count(*arguments, **keywords):
            step = schedule(*arguments, **keywords)
            if step.total_num_scheduled_tokens:
                self.steps.append(step.total_num_scheduled_tokens)
            return step

        self.core.scheduler.schedule = schedule_and_count

    @classmethod
    def connected(cls, daemon, model, options=None, **settings):
        return cls(model, connector_config(daemon, **options or {}), **settings)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.core.shutdown()
        self._clean_up()

    @staticmethod
    def _clean_up():
        ensure_kv_transfer_shutdown()
        cleanup_dist_env_and_memory()

    def add(self, prompt, max_tokens=3, cache_salt=None, lora=None, options=None, **more):
        request_id = str(next(self._ids))
        sampling = SamplingParams(
            max_tokens=max_tokens,
            temperature=0,
            logprobs=0,
            ignore_eos=True,
            detokenize=False,
            extra_args=None if options is None else {"kv_transfer_params": {"statecache": options}},
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        salt = {"cache_salt": cache_salt} if cache_salt else {}
        self.engine.add_request(
            request_id, {"prompt_token_ids": prompt} | salt, sampling, lora_request=lora, **more
        )
        return request_id

    def run(self, before_step=lambda: None):
        """The replies of the requests that were added, by id."""
        replies = {}
        while self.engine.has_unfinished_requests():
            before_step()
            for result in self.engine.step():
                (output,) = result.outputs
                logprobs = [
                    step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)
                ]
                replies[result.request_id] = Reply(result.num_cached_tokens, list(output.token_ids), logprobs)
        return replies

    def ask(self, prompt, **fields):
        request_id = self.add(prompt, **fields)
        return self.run()[request_id]

    def forget(self):
        # An asynchronous scheduler frees a request's pages only when the step after its last one has ended.
        while self.core.batch_queue:
            self.engine.step()
        assert self.llm.reset_prefix_cache()

    def assert_hit(self, prompt, cached, tolerance=2e-3):
        reply = self.fresh(prompt)
        assert reply.cached == cached
        reply.assert_like(self.uncached(prompt), tolerance)

    def assert_reports_its_own_counts(self, daemon):
        prompt, reported = text(300, 70), Reported(daemon)
        # Too short for a lookup, a miss, restored, restored beyond what vLLM has, and all in vLLM's cache.
        replies = [self.fresh(each, max_tokens=1) for each in (text(32, 71), prompt)]  # the first isn't timed
        replies += [self.ask(each, max_tokens=1) for each in (prompt[:150], prompt, prompt)]
        assert [reply.cached for reply in replies] == [0, 0, 128, 288, 288]
        totals = reported.after(5)
        assert totals["prompt_tokens"] == 32 + 300 + 150 + 300 + 300
        assert (totals["restored_tokens"], totals["engine_cached_tokens"]) == (128 + 160, 128 + 288)
        assert totals["saved_prefill_seconds"] > 0
        assert totals["not_restored"] == 0

    def assert_follows_options(self, daemon, caplog):
        prompt, salt = text(100, 73), "\xe5sa"  # which is stored under a digest

        def cached(tokens=100, **options):
            return self.fresh(prompt[:tokens], max_tokens=1, cache_salt=salt, options=options).cached

        def blocks():
            return daemon.admin.stats()["blocks"]

        self.forget()
        of_others = blocks()
        cached(40, time_to_live=3600)
        lasting = blocks()
        assert cached(store=False) == 32
        logging.getLogger("statecache").addHandler(caplog.handler)
        try:
            assert cached(time_to_live="1h") == 32
        finally:
            logging.getLogger("statecache").removeHandler(caplog.handler)
        assert "statecache.time_to_live is '1h'" in caplog.text
        assert cached(time_to_live=0.05) == 32
        wait_until(lambda: blocks() == lasting)
        reported = Reported(daemon)
        assert cached() == 32
        assert reported.after(1)["expired"] == 64
        daemon.admin.clear(salt=salt)
        assert blocks() == of_others > 0

    def metric(self, name):
        self.engine.step()  # figures travel with a step
        samples = (sample for family in REGISTRY.collect() for sample in family.samples)
        return sum(each.value for each in samples if each.name in (f"vllm:{name}", f"vllm:{name}_total"))


class Offloading(Local):
    def __init__(self, daemon, model, options=None, **settings):
        tier = {"type": "StatecacheTier", "module_path": "statecache.vllm", "address": daemon.address}
        spec = {"spec_name": "TieringOnHost", "spec_module_path": "peers", "cpu_bytes_to_use": 32 << 20}
        extra = spec | {"secondary_tiers": [tier | PATIENT | (options or {})]}
        transfer = {
            "kv_connector": "OffloadingConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": extra,
        }
        super().__init__(model, transfer, **settings)

    def forget(self):
        """Also empties the host pool, as a sleep does."""
        wait_until(lambda: self.engine.step() or not self.core.scheduler.has_requests())
        self.llm.sleep(1)
        self.llm.wake_up()
