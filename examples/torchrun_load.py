"""Load a model on several ranks that share one download, then save a sharded checkpoint.

torchrun --nnodes 1 --nproc-per-node 2 -m examples.torchrun_load FOLDER_URL
"""

import sys

import torch
import torch.distributed.checkpoint as dcp
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import aiotensor


def build_model():
    return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))


def main(folder):
    url = f"{folder}/model.aiot"
    if distributed.get_rank() == 0:
        aiotensor.sync.save(build_model(), url)
    distributed.barrier()

    # Replicas: every rank gets all the tensors, but the store sends them only once.
    replica = build_model()
    replica.load_state_dict(aiotensor.sync.distributed.load(url))

    # Shards: every rank reads only its own rows.
    with aiotensor.empty_weights():
        sharded = build_model()
    fully_shard(sharded, mesh=init_device_mesh("cpu", (distributed.get_world_size(),)))
    aiotensor.sync.load_into(sharded, url)
    writer = aiotensor.distributed.StorageWriter(f"{folder}/step-0.aiot")
    dcp.save({"model": sharded.state_dict(), "step": 0}, storage_writer=writer)

    # A single process can read the sharded checkpoint like any other.
    aiotensor.sync.verify(f"{folder}/step-0.aiot", root="model", module=replica)
    inputs = torch.ones(1, 64)
    assert torch.equal(sharded(inputs), replica(inputs))
    print(f"rank {distributed.get_rank()} agrees")


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    main(sys.argv[1])
    distributed.destroy_process_group()
