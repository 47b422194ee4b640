"""Starts `vllm serve` and then `shardline serve` on one GPU, drives both with one client, and prints the ratios.

    python benchmarks/against_vllm.py --vllm-command ~/vllm/bin/vllm
    python benchmarks/against_vllm.py --dtype fp8 --side shardline --row 2048x128/128 --row poisson
    python benchmarks/against_vllm.py --model benchmarks/qwen3-30b-a3b --vllm-command ~/vllm/bin/vllm
    python benchmarks/against_vllm.py --side none

Both sides get the same checkpoint, tokenizer, share of memory, context and requests. A row is one of:

    REQUESTSxINPUT/OUTPUT   greedy requests that are all sent at once
    logprobs                top log-probabilities after three prompts, which must agree between the sides
    capacity                the rate at which a side finishes a burst of sampled requests with log-normal lengths
    poisson                 such requests arriving at half and at nine tenths of vLLM's capacity
    none                    only the start

Each side's figures go to a JSON file in --results after every row, and the tables show all that those files hold. So
what is not run now keeps its earlier figure. A row of one request also gives the host's processor time for a step. The
first start with a folder of --caches is cold, so a second run with `--side shardline --row none` adds the warm one.
"""

import argparse
import json
import shlex
import signal
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np
from comparison import loads, vllm_side
from comparison.client import Client
from comparison.record import SIDES, Logprobs, Record, Run, StepCost
from comparison.server import Server
from comparison.tables import logprob_difference, print_comparison
from random_checkpoint import write_checkpoint

from shardline.cluster.bench.workload import Workload
from shardline.models.cache_dir import cache_folder
from shardline.models.checkpoint.checkpoint import Checkpoint
from shardline.models.checkpoint.weight_files import INDEX_FILE
from shardline.models.errors import InputError, ShardlineError

HERE = Path(__file__).parent
NAMED_ROWS = ("logprobs", "capacity", "poisson", "none")
LOGPROB_TOLERANCE = 0.15
LOGPROB_OUTPUT_TOKENS = 4
NUM_LOGPROBS = 20


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--model", type=Path, default=HERE / "llama-3.1-8b", help="a folder with a config.json, and maybe weights")
    add("--dtype", choices=("bf16", "fp8"), default="bf16", help="fp8 is for weights, activations and KV")
    add("--side", action="append", choices=(*SIDES, "none"), help="repeatable; by default vllm, then shardline")
    add("--row", action="append", help="repeatable; by default the model's rows, or else Llama's")
    add("--memory-fraction", type=float, default=0.92, help="the share of the GPU's memory that each side may use")
    add("--context", type=int, default=33_000, help="the most tokens in a prompt and its answer together")
    add("--poisson-seconds", type=float, default=15, help="how long requests arrive in each Poisson run")
    add("--capacity", type=float, help="requests a second, in place of vLLM's measured capacity")
    add("--vllm-command", default="vllm", help="shell code that runs vllm; its arguments are appended")
    add("--vllm-args", default="", help="more flags for vllm serve, as in --vllm-args='--max-num-seqs 512'")
    add("--api-servers", type=int, default=4, help="vLLM's API processes")
    add("--gateways", type=int, default=1, help="Shardline's API processes")
    add("--results", type=Path, default=HERE / "results", help="the folder for the figures and the servers' logs")
    add("--checkpoints", type=Path, default=Path("/dev/shm"), help="where random weights are written and kept")
    add("--caches", type=Path, default=cache_folder("comparison"), help="for what is compiled; delete it to start cold")
    add("--timeout", type=float, default=300, help="the seconds that a start may take, or a stream be silent")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="Shardline's; cpu is for trying this script")
    return parser.parse_args()


class Comparison:
    """One model in one dtype, with the files that hold what each side has measured."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._model = options, options.model.resolve()
        checkpoint = Checkpoint(self._model)
        self._config, self._is_stored_quantized = checkpoint.config, bool(checkpoint.quantization.stored)
        self._is_fp8 = options.dtype == "fp8"
        self._context = min(options.context, self._config.max_positions)
        self._records = {side: Record.read(self._path(side, "json")) for side in SIDES}
        self._rows = list(dict.fromkeys(options.row or self._default_rows()))
        batches = [Workload.parse(row) for row in self._rows if row not in NAMED_ROWS]
        needed = max([loads.LEAST_CONTEXT, *(each.input_tokens + each.output_tokens for each in batches)])
        if needed > self._context:
            raise InputError(f"These rows need a context of {needed} tokens, and it is {self._context}.")
        options.results.mkdir(parents=True, exist_ok=True)

    def run_side(self, side: str, client: Client) -> bool:
        """Starts a side, runs the rows on it and stops it. Returns whether all of them finished."""
        options, record, rows = self._options, self._records[side], self._rows
        if side == "vllm" and "poisson" in rows and "capacity" not in rows and not self._capacity():
            rows = [*rows[: rows.index("poisson")], "capacity", *rows[rows.index("poisson") :]]
        command = self._vllm_command() if side == "vllm" else self._shardline_command()
        record.setups = list(dict.fromkeys([*record.setups, self._setup(side)]))
        caches = options.caches.resolve() / self._path(side, "json").stem
        server = Server(command, caches, self._path(side, "log"), options.timeout)
        finished = False
        try:
            record.start_seconds[server.cache_state] = seconds = server.await_first_token()
            record.host_memory, record.kernels = server.host_memory, vllm_side.kernels(server.read_log())
            self._save(side, f"first token after {seconds:.1f} s, with {server.cache_state} caches")
            if rows != ["none"]:
                self._warm_up(server, client)
            outcomes = [server.is_running and self._try_row(side, row, server, client) for row in rows]
            finished = all(outcomes)
        except ShardlineError as error:
            say(f"{side} failed to start: {error}")
        finally:
            if not finished:
                say(f"{side} did not finish. Its log ends with:\n{server.log_tail()}")
            server.stop()
            say(f"{side} has stopped")
        return finished

    def report(self) -> bool:
        """Prints the tables, and returns whether the log-probabilities that both sides have given agree."""
        ours, theirs = self._records["shardline"], self._records["vllm"]
        print(f"\n{self._model.name} in {self._options.dtype}")
        print_comparison(ours, theirs, self._config, self._is_fp8)
        print()
        lengths = sorted(ours.logprobs.keys() & theirs.logprobs.keys())
        differences = [logprob_difference(ours.logprobs[length], theirs.logprobs[length]) for length in lengths]
        for length, difference in zip(lengths, differences, strict=True):
            verdict = "agree" if difference <= LOGPROB_TOLERANCE else "DISAGREE"
            print(f"After {length:,} tokens the top logprobs {verdict}: they differ by up to {difference:.3f}.")
        return all(difference <= LOGPROB_TOLERANCE for difference in differences)

    def _default_rows(self) -> list[str]:
        """Quantisation and routing both magnify rounding, so only dense bf16 models have their logprobs compared."""
        checks = [] if self._is_fp8 or self._is_stored_quantized or self._config.experts else ["logprobs"]
        return [*checks, *loads.ROWS.get(self._model.name.lower(), loads.DEFAULT_ROWS)]

    def _warm_up(self, server: Server, client: Client) -> None:
        vocab_size = self._config.vocab_size
        for workload in loads.WARM_UPS:
            client.run(server.url, loads.batch(f"warm-up {workload}", workload, vocab_size))
        for length in loads.WARM_UP_PROMPT_TOKENS:
            server.complete(loads.completion_body(loads.random_prompt(f"warm-up {length}", length, vocab_size), 1))

    def _try_row(self, side: str, row: str, server: Server, client: Client) -> bool:
        try:
            self._run_row(side, row, server, client)
        except ShardlineError as error:
            say(f"{side} {row} failed: {error}")
            return False
        return True

    def _run_row(self, side: str, row: str, server: Server, client: Client) -> None:
        record, vocab_size = self._records[side], self._config.vocab_size
        if row == "logprobs":
            for length in (min(each, self._context - LOGPROB_OUTPUT_TOKENS) for each in loads.LOGPROB_PROMPT_TOKENS):
                prompt = loads.random_prompt(f"{row} {length}", length, vocab_size)
                choice = server.complete(loads.completion_body(prompt, LOGPROB_OUTPUT_TOKENS, logprobs=NUM_LOGPROBS))
                record.logprobs[length] = Logprobs.model_validate(choice["logprobs"])
            self._save(side, "gave its logprobs")
        elif row == "capacity":
            record.capacity = measure(server, client, loads.chat(row, loads.CAPACITY_REQUESTS, 0, vocab_size))
            self._save(side, f"capacity: {record.capacity.requests_per_second:.1f} req/s, {describe(record.capacity)}")
        elif row == "poisson":
            if (capacity := self._capacity()) is None:
                raise InputError("The Poisson runs need vLLM's capacity. Run its side first, or give --capacity.")
            seconds = self._options.poisson_seconds
            for share in loads.CAPACITY_SHARES:
                name = f"{share:.0%} of {capacity:.1f} req/s for {seconds:g} s"
                requests = loads.chat(name, max(round(share * capacity * seconds), 1), seconds, vocab_size)
                record.poisson[name] = run = measure(server, client, requests)
                self._save(side, f"{name}: {describe(run)}, first token {run.first_token_ms}, gap {run.gap_ms} ms")
        elif row != "none":
            requests, before = loads.batch(row, Workload.parse(row), vocab_size), server.processor_seconds()
            record.rows[row] = run = measure(server, client, requests)
            if run.requests == 1:
                rank_ms, server_ms = np.subtract(server.processor_seconds(), before) * 1000 / run.output_tokens
                record.step_cost = StepCost(rank_ms=rank_ms, server_ms=server_ms)
            self._save(side, f"{row}: {describe(run)}")

    def _capacity(self) -> float | None:
        measured = self._records["vllm"].capacity
        return self._options.capacity or (measured and round(measured.requests_per_second, 1))

    def _checkpoint(self) -> Path:
        """Returns the model's folder if it has weights, and else one with random weights, written at first use."""
        if any(self._model.glob("*.safetensors")):
            return self._model
        config_hash = zlib.crc32((self._model / "config.json").read_bytes())
        folder = self._options.checkpoints.resolve() / f"{self._model.name}-{config_hash:08x}"
        if not (folder / INDEX_FILE).exists():
            write_checkpoint(self._model, folder)
            say(f"wrote {folder}")
        return folder

    def _shardline_command(self) -> list[str]:
        options = self._options
        model = {
            "name": loads.MODEL_NAME,
            "checkpoint": str(self._checkpoint()),
            "device": options.device,
            "max_seq_len": self._context,
            "gpu_memory_fraction": options.memory_fraction,
        } | ({"quantization": "fp8", "kv_cache": {"dtype": "fp8"}} if self._is_fp8 else {})
        options.caches.mkdir(parents=True, exist_ok=True)
        topology = options.caches / "topology.json"
        topology.write_text(json.dumps({"version": 1, "gateways": options.gateways, "models": [model]}))
        return [sys.executable, "-m", "shardline.cluster.cli", "serve", str(topology)]

    def _vllm_command(self) -> list[str]:
        return vllm_side.command(self._options.vllm_command, str(self._checkpoint()), self._vllm_flags())

    def _vllm_flags(self) -> list[str]:
        options = self._options
        flags = vllm_side.common_flags(options.memory_fraction, self._context, options.api_servers)
        flags += vllm_side.model_flags(self._config, self._is_stored_quantized, self._is_fp8)
        return flags + shlex.split(options.vllm_args)

    def _setup(self, side: str) -> str:
        options, card = self._options, "the CPU"
        if options.device == "cuda":
            card = subprocess.check_output(["nvidia-smi", "-L"], text=True).strip()
        ours = f"memory {options.memory_fraction}, context {self._context}, gateways {options.gateways}"
        return f"{shlex.join(self._vllm_flags()) if side == 'vllm' else ours}, on {card}"

    def _path(self, side: str, suffix: str) -> Path:
        return self._options.results / f"{self._model.name}-{self._options.dtype}-{side}.{suffix}"

    def _save(self, side: str, news: str) -> None:
        self._records[side].write(self._path(side, "json"))
        say(f"{side} {news}")


def measure(server: Server, client: Client, requests: list[loads.Request]) -> Run:
    logged = len(server.read_log())
    run = client.run(server.url, requests)
    run.late_compilations = vllm_side.late_compilations(server.read_log()[logged:])
    server.note_host_memory()
    return run


def describe(run: Run) -> str:
    return f"{run.tokens_per_second:,.1f} tok/s in {run.seconds:.1f} s, client load {run.client_load:.0%}"


def say(news: str) -> None:
    print(time.strftime("%X"), news, flush=True)


def interrupt(*_: object) -> None:
    """Unwinds the command, and so stops the running server. A repeated signal must not cut that short."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt


def main() -> None:
    options = parse_options()
    comparison, client = Comparison(options), Client(options.timeout)
    signal.signal(signal.SIGTERM, interrupt)
    try:
        sides = [side for side in options.side or ("vllm", "shardline") if side != "none"]
        finished = [comparison.run_side(side, client) for side in sides]
    finally:
        agree = comparison.report()
    sys.exit(0 if agree and all(finished) else 1)


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted. The rows that had finished are saved.")
