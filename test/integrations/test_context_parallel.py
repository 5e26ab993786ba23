"""examples/context_parallel.py on two CPU ranks, which talk over loopback."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from accuracy import check_attention, normal

import tilewright as tw

EXAMPLE = Path(__file__).parents[2] / "examples" / "context_parallel.py"
RANK = """
import runpy, sys
import torch, torch.distributed as dist

example, folder, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
ring_attention = runpy.run_path(example)["ring_attention"]
dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", 2), rank=rank, world_size=2)
parts = [x.chunk(2, 1)[rank] for x in torch.load(f"{folder}/inputs")]
torch.save([ring_attention(*parts, causal=x) for x in (False, True)], f"{folder}/{rank}")
dist.destroy_process_group()
"""


def test_two_ranks_give_the_attention_of_the_whole_sequence(tmp_path):
    whole = [normal(2, 140, h, 32, dtype=torch.bfloat16, seed=n) for n, h in enumerate((4, 2, 2))]
    for causal in False, True:  # into the cache, or each rank would compile these
        tw.ops.attention(*whole, causal=causal)
    torch.save(whole, tmp_path / "inputs")
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-c", RANK, str(EXAMPLE), str(tmp_path)]
    ranks = [subprocess.Popen([*command, rank], env=loopback) for rank in "01"]
    try:
        assert [x.wait(180) for x in ranks] == [0, 0]
    finally:
        for x in ranks:
            x.kill()
    for causal, *parts in zip((False, True), *(torch.load(tmp_path / rank) for rank in "01")):
        outputs, lses = zip(*parts)
        check_attention((torch.cat(outputs, 1), torch.cat(lses, 2)), *whole, causal=causal)
