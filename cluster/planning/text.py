"""Plans and searches, written for people."""

from collections.abc import Iterator, Mapping, Sequence

from shardline.cluster.planning.report import Plan, PoolPlan
from shardline.cluster.planning.search import Search

LAYOUTS_SHOWN = 10


def plan_lines(plan: Plan) -> Iterator[str]:
    for model in plan.models:
        parts = [f"{' and '.join(model.formats)} layers"] * bool(model.formats) + ["FP8 KV"] * (model.kv_dtype == "fp8")
        precision = f"{model.dtype} with {' and '.join(parts)}" if parts else model.dtype
        yield f"{model.name}: {precision} on {plan.gpu_type if model.device == 'cuda' else 'CPUs'}"
        yield from (f"  {note}" for note in model.notes)
        for pool in model.pools:
            yield from (f"  {line}" for line in _pool_lines(pool, plan.request_tokens))
        yield ""
    if plan.gpu_type:
        scales = any(pool.min_replicas < pool.replicas for model in plan.models for pool in model.pools)
        when = " with every pool at its max" if scales else ""
        yield f"Needs {plan.gpus} x {plan.gpu_type}{when}. For other hardware, give --gpu-type or --device cpu."
    yield "Figures marked ~ are estimates."


def search_lines(search: Search, gpu_type: str) -> Iterator[str]:
    yield f"Layouts for {search.gpus} x {gpu_type}, {search.isl} tokens in and {search.osl} out, the best first:"
    rows = [
        {
            "replicas": layout.replicas,
            "tp": layout.tp,
            "pp": layout.pp,
            "GPUs": layout.gpus,
            "running": f"~{layout.estimated_running:,}",
            "output tok/s": f"~{layout.estimated_output_tokens_per_second:,.10g}",
            "first token, idle": f"~{layout.estimated_first_token_ms:,g} ms",
            "between tokens, full": f"~{layout.estimated_inter_token_ms:,g} ms",
        }
        for layout in search.layouts[:LAYOUTS_SHOWN]
    ]
    yield from (f"  {line}" for line in _table(rows))
    if len(search.layouts) > LAYOUTS_SHOWN:
        yield f"  and {len(search.layouts) - LAYOUTS_SHOWN} more, which --json lists."
    yield "Speeds are estimates from a roofline model, not measurements."
    yield ""


def _pool_lines(pool: PoolPlan, request_tokens: int) -> Iterator[str]:
    placement = "" if pool.tp * pool.pp == 1 else ", the ranks of a stage on one node"
    size = pool.replicas if pool.min_replicas == pool.replicas else f"{pool.min_replicas} to {pool.replicas}"
    yield f"{pool.role}: {size} x (tp={pool.tp}, pp={pool.pp}){placement}. Each replica:"
    has_states = any(rank.state_bytes_per_request for rank in pool.ranks)
    rows = [
        {
            "rank": rank.rank,
            "stage": rank.pp_rank,
            "GPU": "-" if rank.gpu is None else rank.gpu,
            "layers": f"{rank.first_layer}-{rank.first_layer + rank.layers - 1}",
            "heads": rank.heads,
            "KV heads": rank.kv_heads,
            "weights": _size(rank.weight_bytes),
            "KV a token": _size(rank.kv_bytes_per_token),
            **({"state a request": _size(rank.state_bytes_per_request)} if has_states else {}),
            **({"input a request": _size(rank.input_bytes_per_request)} if rank.input_bytes_per_request else {}),
            "KV cache": _estimated_size(rank.estimated_kv_bytes),
            "total": _estimated_size(rank.estimated_total_bytes),
        }
        for rank in pool.ranks
    ]
    has_cache = any(rank.kv_bytes_per_token for rank in pool.ranks)
    rows = [{title: cell for title, cell in row.items() if has_cache or "KV" not in title} for row in rows]
    yield from (f"  {line}" for line in _table(rows))
    if pool.shortfall:
        yield "  Does not fit."
    elif not has_cache:
        yield f"  An encoder has no KV cache. It takes texts of up to {pool.estimated_max_seq_len:,} tokens."
    elif pool.estimated_kv_tokens is None:
        yield "  The KV cache is sized from the host's memory at start. Set kv_cache.max_tokens to fix its size."
    else:
        yield f"  KV for ~{pool.estimated_kv_tokens:,} tokens, in sequences of up to {pool.estimated_max_seq_len:,}."
        if pool.data_parallel_attention:
            yield "  Attention is data-parallel, so each rank of a stage caches only its own requests."
        if pool.estimated_running:
            length = min(request_tokens, pool.estimated_max_seq_len)
            yield f"  Requests of {length:,} tokens that run together: ~{pool.estimated_running:,}."


def _table(rows: Sequence[Mapping[str, object]]) -> list[str]:
    """Returns a table's lines. They are never wrapped or cut to the terminal's width, so that no figure is lost."""
    widths = {title: max(len(title), *(len(str(row[title])) for row in rows)) for title in rows[0]}
    header = {title: title for title in widths}
    return ["  ".join(f"{row[title]:>{width}}" for title, width in widths.items()) for row in (header, *rows)]


def _size(num_bytes: int) -> str:
    unit, scale = ("GB", 1e9) if num_bytes >= 1e9 else ("MB", 1e6) if num_bytes >= 1e6 else ("kB", 1e3)
    return f"{num_bytes / scale:.1f} {unit}"


def _estimated_size(num_bytes: int | None) -> str:
    return "-" if num_bytes is None else f"~{_size(num_bytes)}"
