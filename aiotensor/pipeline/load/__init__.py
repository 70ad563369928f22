"""The load pipeline: from an open checkpoint to filled tensors.

This package may import the modules of `aiotensor.pipeline` and the layers below it.

Terms
-----
An *extent* comes from the manifest. It is a byte range of one object, with how to decrypt, verify
and decode it. A *chunk* is the unit of checksums and encryption, 1 MiB in an `.aiot` file. A chunk
can only be checked whole. The other four terms are classes in `request`:

- A *target* is a tensor to fill.
- A *part* is the bytes of one extent that one target needs. Most targets have one part. A tensor
  that is stored in several places has several, and views of one storage have parts in one extent.
- A *piece* is a run of whole chunks of one extent. It lists the parts that need bytes from it.
- A *batch* is one read from one object. It holds one piece or several neighbouring pieces, and is
  the unit that moves through the stages.

Targets and parts say what the caller wants. Pieces and batches say how it is fetched. With batches
of 8 MiB, a load of one large tensor and two small ones may look like this:

    targets, a part each   |------------- weight, 20 MiB -------------|- bias -|- scale -|
    pieces                 |---- 8 MiB ----|---- 8 MiB ----|-- 4 MiB -|--------|---------|
    batches                |------ 0 ------|------ 1 ------|---- 2 ---|-------- 3 -------|

A load, step by step
--------------------
1. `pipeline.open` parses the index into a manifest. `session.ReadSession` wraps the open
   checkpoint, and drives the steps below for each load, `get` or stream.
2. The layers above choose tensors with `pipeline.selection`, and add a target for each one to a
   `request.ReadRequest`, which works out the parts.
3. `shards` opens the shards that hold those parts, and `headers` fetches the small headers that
   some formats keep next to each tensor's data.
4. `plan` cuts the parts into pieces, and groups the pieces into batches.
5. `transfer` leases memory from the budget for each batch, and takes it through four stages:
   *fetch* reads the bytes, *decrypt* and *verify* (both in `stages`) check them, and *materialize*
   copies or casts them into the targets. Many batches are in flight at once.
6. A target is ready when every batch that it depends on has finished. Only then is its tensor
   handed to the caller. For a stream, `read_ahead` hands the targets out in order, and holds the
   transfer back when the consumer is slow.

The extents of a compressed file or a delta are *coded*: their stored chunks differ from the logical
ones. `bases` opens the files that a delta is built on, and `chunks` fetches and *decodes* such
chunks, between decrypt and verify. `patch` applies a delta to tensors that are already in memory.

A batch is either *staged* or *in place*. A staged batch is read into a staging buffer and copied
from there. An in-place batch (0 to 2 above) is one large piece of a new, uncast CPU tensor. It is
read or decrypted straight into that tensor, and skips the materialize stage.
"""
