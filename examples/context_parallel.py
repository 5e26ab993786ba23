"""Ring attention: each rank holds a part of one long sequence, and keys travel round the ranks.

    torchrun --nproc-per-node 2 examples/context_parallel.py --causal

It uses NCCL if there is a GPU for every rank, and gloo on the CPU otherwise.
"""

import argparse
import os

import torch
import torch.distributed as dist

import tilewright as tw


def ring_attention(q, k, v, causal=False):
    """This rank's rows of the output and LSE. The ranks hold equal parts, in their own order."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    held, outputs, lses = torch.stack([k, v]), [], []
    for step in range(ranks):
        # The next keys travel while these are used.
        arriving, transfers = torch.empty_like(held), []
        if step + 1 < ranks:
            send = dist.P2POp(dist.isend, held, (rank + 1) % ranks)
            receive = dist.P2POp(dist.irecv, arriving, (rank - 1) % ranks)
            transfers = dist.batch_isend_irecv([send, receive])

        owner = (rank - step) % ranks
        if not causal or owner <= rank:  # no query here sees a later rank's keys
            out, lse = tw.ops.attention(q, *held, causal=causal and owner == rank, return_lse=True)
            outputs.append(out)
            lses.append(lse)

        for transfer in transfers:
            transfer.wait()
        held = arriving
    return tw.ops.merge_attention(torch.stack(outputs), torch.stack(lses))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=256, help="on each rank")
    parser.add_argument("--causal", action="store_true")
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun, as in: torchrun --nproc-per-node 2 " + __file__)

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    # Every rank makes the whole sequence, only so that it can check its own rows.
    torch.manual_seed(0)
    shapes = [(1, ranks * arguments.tokens, heads, 64) for heads in (8, 2, 2)]
    whole = [torch.randn(shape).to(device, torch.bfloat16) for shape in shapes]
    out, _ = ring_attention(*(x.chunk(ranks, 1)[rank] for x in whole), causal=arguments.causal)
    expected = tw.ops.attention(*whole, causal=arguments.causal).chunk(ranks, 1)[rank]
    print(f"rank {rank} on {device}: off from one device by {(out - expected).abs().max():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
